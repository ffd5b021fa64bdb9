from sklearn.utils.estimator_checks import parametrize_with_checks

from cardcp import CARDClassifier, CARDRegressor

SMALL = {"model.prior.members": 2, "model.prior.tiles": False, "model.prior.trees": False}
SHORT = {
    "prior_epochs": 10,
    "diffusion_epochs": 1,
    "trainer": {"check_val_every_n_epoch": 10},
    "settings": SMALL | {"model.diffusion.members": 1, "sampler.steps": 2, "n_samples": 8},
}
STOCHASTIC = {
    f"check_sample_weight_equivalence_on_{form}_data": "Training is stochastic, so repeated rows "
    "fall into other batches and folds than a weighted row does."
    for form in ("dense", "sparse")
}


@parametrize_with_checks(
    [CARDRegressor(**SHORT), CARDClassifier(**SHORT)], expected_failed_checks=lambda _: STOCHASTIC
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)
