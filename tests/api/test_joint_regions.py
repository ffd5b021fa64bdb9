"""Several targets through the estimator, and what format 1 stored of them."""

import json
from pathlib import Path

import numpy as np
import pytest

from cardcp import CardcpError, CARDRegressor, load

STORED = Path(__file__).parents[1] / "stored" / "1-more" / "two_targets"
QUICK = {"model.prior.members": 2, "model.prior.neighbours": 0, "model.diffusion.width": 16}


def table(n, seed):
    """A skewed target, and one that errs with it or against it, as x says."""
    random = np.random.default_rng(seed)
    x, shared, own = random.uniform(-1, 1, (n, 1)), *random.normal(size=(2, n))
    return x, np.c_[np.exp(1.2 * shared), x[:, 0] + np.sign(x[:, 0]) * shared + 0.2 * own]


@pytest.fixture(scope="module")
def model():
    settings = QUICK | {"model.diffusion.components": 2, "model.diffusion.members": 2}
    return CARDRegressor(prior_epochs=3, diffusion_epochs=30, settings=settings).fit(*table(900, 0))


def test_the_covariance_follows_x(model):
    draws = model.sample([[-0.7], [0.7]], 1000)
    found = [np.corrcoef(np.log(each[:, 0] + 0.01), each[:, 1])[0, 1] for each in draws]
    assert found[0] < -0.8 and found[1] > 0.8
    assert model.predict([[0.7]])[0] == pytest.approx(draws[1].mean(0), rel=0.25)
    assert model.validation_metrics_["denoiser_kept"] is False
    assert model.validation_metrics_["denoiser_gain"] < 0.02


def test_a_trajectory_ends_in_the_closed_forms_draws(model):
    paths, draws = model.trajectory([[0.7]], 50), model.sample([[0.7]], 50)
    np.testing.assert_allclose(paths[:, :, -1], draws)
    np.testing.assert_allclose(paths[:, :, -2], draws, atol=0.1, rtol=0.1)


@pytest.mark.parametrize("score", ["density", "hdr"])
def test_level_sets_cover_beat_boxes_and_depend_on_the_row_alone(model, score, tmp_path):
    (x, y), calibration = table(600, 2), table(600, 1)
    boxes = model.calibrate(*calibration).region_size(x[:30])
    sizes = model.calibrate(*calibration, score=score).region_size(x[:30])
    covered, box = model.covers(x, y), model.predict_interval(x)
    assert covered.mean() == pytest.approx(0.9, abs=0.04) and sizes.mean() < 0.4 * boxes.mean()
    assert ((box[..., 0] <= y) & (y <= box[..., 1]))[covered].all()
    model.save(tmp_path / "saved")
    np.testing.assert_allclose(load(tmp_path / "saved").region_size(x[7:8]), sizes[7:8], 1e-6)
    assert all(np.allclose(curve[0], curve[-1]) for curve in model.region_outline(x[:1])[0])


def test_mlp_keeps_its_network_and_mixture_has_none(tmp_path):
    (x, y), keys = table(200, 0), {"prior_epochs": 1, "diffusion_epochs": 3, "settings": QUICK}
    mlp = CARDRegressor(denoiser="mlp", **keys).fit(x[:150], y[:150])
    mlp.calibrate(x[150:], y[150:], score="density").save(tmp_path / "saved")
    assert mlp.validation_metrics_["denoiser_kept"] and mlp.covers(x[150:], y[150:]).mean() >= 0.88
    np.testing.assert_allclose(
        load(tmp_path / "saved").region_size(x[:1]), mlp.region_size(x[:2])[0]
    )
    mixture = CARDRegressor(denoiser="mixture", **keys).fit(x, y)
    assert mixture.validation_metrics_["denoiser_gain"] is None


def test_rows_that_lack_a_target_are_refused(model):
    x, y = table(50, 0)
    y[3, 1] = np.nan
    for call in (CARDRegressor().fit, model.calibrate):
        with pytest.raises(ValueError, match="y contains NaN"):
            call(x, y)


def test_format_1_keeps_its_denoiser_and_its_balls_even_when_saved_anew(tmp_path):
    expected = json.loads((STORED / "expected.json").read_text())
    x, y = np.array(expected["x"]), np.array(expected["y"])
    load(STORED).save(tmp_path / "anew")
    for old in (load(STORED), load(tmp_path / "anew")):
        np.testing.assert_allclose(old.predict(x), expected["predict"], 1e-5)
        np.testing.assert_allclose(old.predict_interval(x), expected["predict_interval"], 1e-5)
        assert old.covers(x, y).tolist() == expected["covers"]
    with pytest.raises(CardcpError, match="needs the joint density"):
        old.calibrate(x, y, alpha=0.5, score="hdr")
