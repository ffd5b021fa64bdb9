from sklearn.utils.estimator_checks import parametrize_with_checks

from cardcp import CARDClassifier, CARDRegressor

SHORT = {
    "prior_epochs": 20,
    "diffusion_epochs": 1,
    "settings": {"sampler.steps": 2, "n_samples": 8},
}


@parametrize_with_checks([CARDRegressor(**SHORT), CARDClassifier(**SHORT)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)
