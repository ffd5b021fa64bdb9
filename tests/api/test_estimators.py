"""CARDRegressor and CARDClassifier, as Python programs use them."""

import logging
import os
import random
import runpy
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cardcp import CARDClassifier, CardcpError, CARDRegressor, load

TESTS = Path(__file__).resolve().parents[1]
SHORT = {"prior_epochs": 40, "diffusion_epochs": 10}


@pytest.fixture(scope="module")
def parts(houses):
    frames = [houses(n, seed) for seed, n in enumerate([300, 300, 500])]
    return [(frame.drop(columns="price"), frame.price) for frame in frames]


@pytest.fixture(scope="module")
def regressor(parts):
    return CARDRegressor(**SHORT).fit(*parts[0])


def test_a_frame_to_intervals_that_cover(regressor, parts):
    x, y = parts[2]
    lower, upper = regressor.calibrate(*parts[1]).predict_interval(x).T
    covered = regressor.covers(x, y)
    assert np.array_equal(covered, y.between(lower, upper)) and 0.85 < covered.mean() < 0.95
    assert regressor.score(x, y) > 0.7 and list(regressor.feature_names_in_) == list(x)


def test_draws_quantiles_and_density_agree(parts):
    regressor = CARDRegressor(**SHORT, settings={"data.discrete": False}).fit(*parts[0])
    x = parts[2][0][:1]
    draws, levels = regressor.sample(x, 20_000)[0], [0.05, 0.5, 0.95]
    free = draws[draws > 0]  # the others lie on the target's bound
    assert len(np.unique(free)) == len(free) > 19_950 and regressor.sample(x, 1) == draws[0]
    assert regressor.predict_quantiles(x, levels)[0] == pytest.approx(
        np.quantile(draws, levels), rel=0.02
    )
    assert regressor.predict(x)[0] == pytest.approx(draws.mean(), rel=0.01)
    grid = np.linspace(*np.quantile(draws, [0.05, 0.95]), 100)
    density = np.exp(regressor.log_prob(pd.concat([x] * 100), grid))
    assert np.trapezoid(density, grid) == pytest.approx(0.9, abs=0.01)


def test_a_row_gets_the_same_interval_in_any_batch(regressor, parts):
    x = parts[2][0][:70]
    whole = regressor.calibrate(*parts[1], method="ncp", k=60).predict_interval(x)
    for rows in (x[:1], x[:7], x[::-1].iloc[:, ::-1], x[3:4].to_numpy()):
        places = getattr(rows, "index", [3])
        np.testing.assert_allclose(regressor.predict_interval(rows), whole[places], rtol=1e-10)


def test_regions_have_a_piece_for_each_mode():
    generator = np.random.default_rng(0)
    x, y = (
        generator.normal(size=(900, 1)),
        generator.choice([-3, 3], 900) + generator.normal(0, 0.2, 900),
    )
    model = CARDRegressor(prior_epochs=3).fit(x[:600], y[:600])
    region = model.calibrate(x[600:], y[600:], score="density").predict_region([[0.0]])[0]
    assert region.mean(1) == pytest.approx([-3, 3], abs=0.2)
    assert model.covers([[0.0]] * 2, [0, 3]).tolist() == [False, True]


@pytest.mark.parametrize("d", [1, 3])
def test_an_axis_of_targets_is_kept(d):
    x = torch.randn(80, 3, generator=torch.Generator().manual_seed(0))
    model = CARDRegressor(prior_epochs=3, diffusion_epochs=1, settings={"n_samples": 20})
    model.fit(x[:50], x[:50, :d]).calibrate(x[50:], x[50:, :d])
    shapes = [model.predict(x), model.sample(x, 7), model.predict_quantiles(x, [0.1, 0.9])]
    assert [each.shape for each in shapes] == [(80, d), (80, 7, d), (80, 2, d)]
    assert model.predict_interval(x).shape == ((80, 2) if d == 1 else (80, d, 2))
    with pytest.raises(CardcpError, match="y has shape"):
        model.covers(x, x[:, :2])


def test_classes_come_back_as_given(houses, tmp_path):
    train, held_out, new = (houses(300, seed).set_index("id") for seed in range(3))
    model = CARDClassifier(**SHORT).fit(train.drop(columns="kind"), train.kind)
    sets = model.calibrate(held_out, held_out.kind).predict_set(new)
    assert model.classes_.tolist() == ["flat", "terrace", "villa"]
    assert model.covers(new, new.kind).mean() > 0.85 and sets.sum(1).mean() < 2
    draws, table = model.sample(new[:20], 500), model.confidence(new)
    assert draws.mean(1) == pytest.approx(model.predict_proba(new[:20]), abs=0.1)
    assert table.index.equals(new.index) and (table.label == model.predict(new)).all()
    assert table.probability[table.rejected].min() > table.probability[~table.rejected].min()
    assert np.allclose(draws.max(2), 1, atol=0.05) and table.piw.nunique() == len(new)
    assert table.piw.corr(table.probability, method="spearman") < -0.9
    pd.testing.assert_frame_equal(model.confidence(new[7:3:-1]), table[7:3:-1])
    with pytest.raises(CardcpError, match="'yurt', which is not one of"):
        model.calibrate(held_out, held_out.kind.replace("flat", "yurt"))
    model.save(tmp_path / "saved")
    assert np.array_equal(load(tmp_path / "saved").predict_set(new), sets)


def test_it_works_in_scikit_learns_tools():
    x = np.random.default_rng(0).normal(size=(60, 2))
    pipeline = make_pipeline(StandardScaler(), CARDClassifier(diffusion_epochs=1))
    search = GridSearchCV(pipeline, {"cardclassifier__prior_epochs": np.array([1, 30])}, cv=2)
    assert search.fit(x, x[:, 0] > 0).best_params_ == {"cardclassifier__prior_epochs": 30}
    assert cross_val_score(CARDRegressor(**SHORT), x, x[:, 0], cv=2).min() > 0.5


def test_it_prints_nothing_and_leaves_nothing(parts, tmp_path, monkeypatch, capfd, recwarn):
    def state():
        return (
            torch.get_rng_state().tolist(),
            repr(np.random.get_state()),  # noqa: NPY002
            random.getstate(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            dict(os.environ),
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            logging.getLogger("lightning.pytorch").level,
            parts[0][0].to_json(date_format="iso"),
        )

    monkeypatch.chdir(tmp_path)
    before = state()
    CARDRegressor(None, prior_epochs=1, diffusion_epochs=1).fit(*parts[0]).calibrate(*parts[1])
    assert state() == before and not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")
    assert [" id" in str(each.message) for each in recwarn] == [True]  # the column that is dropped
    CARDRegressor(prior_epochs=1, diffusion_epochs=1, verbose=True).fit(*parts[0])
    assert "Diffusion" in capfd.readouterr().err


def test_calls_that_cannot_work_say_why(parts):
    (x, y), model = parts[0], CARDRegressor(prior_epochs=1, diffusion_epochs=1)
    with pytest.raises(NotFittedError):
        model.predict_interval(x)
    for call, said in [
        (lambda: model.fit(x, y).predict_interval(x), "Call calibrate first"),
        (lambda: model.predict(x.drop(columns="area")), "'area'"),
        (lambda: model.calibrate(x, y[:5]), "y has 5"),
        (lambda: model.calibrate(x, y, method="npc"), "Did you mean ncp"),
        (lambda: model.calibrate(x, y, score="raps"), "is for classification"),
        (lambda: model.predict_quantiles(x, [5, 95]), "below 1"),
        (lambda: CARDRegressor(settings={"model.prior.rl": 1}).fit(x, y), "model.prior.lr"),
    ]:
        with pytest.raises(CardcpError, match=said):
            call()
    with pytest.raises(CardcpError, match="trained on all of these 300"):
        model.calibrate(x, y)


def test_saving_replaces_only_an_earlier_save(regressor, parts, tmp_path):
    x = parts[2][0][:9]
    for alpha in (0.1, 0.2):
        regressor.calibrate(*parts[1], alpha=alpha).save(tmp_path / "a")
    again = load(tmp_path / "a")
    assert np.array_equal(again.predict_interval(x), regressor.predict_interval(x))
    assert again.get_params() == regressor.get_params()
    with pytest.raises(CardcpError, match="other files"):
        regressor.save(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("model/model.json", lambda b: b.replace(b'version": 1', b'version": 99'), "Upgrade"),
        ("model/model.json", lambda b: b[:-9], "damaged"),
        ("model/model.json", lambda b: b.replace(b'"features"', b'"f"'), "damaged"),
        ("model/model.json", lambda b: b.replace(b'"card"', b'"os.system"'), "model_class="),
        ("model/weights.safetensors", lambda b: b[:-9], "damaged"),
        ("model/weights.safetensors", lambda b: b[:-9] + bytes(1 ^ c for c in b[-9:]), "damaged"),
        ("calibration/cp-quantile-0.1/calibrator.safetensors", lambda b: b"", "damaged"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(tmp_path, name, change, said):
    folder = shutil.copytree(TESTS / "stored/1/regressor", tmp_path / "copy")
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(CardcpError, match=said):
        load(folder)


@pytest.mark.parametrize("name", ["table_to_intervals", "classifier_to_sets", "own_trainer"])
def test_the_examples_run_and_cover(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(TESTS.parent / f"examples/{name}.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert 80 < float(out.split("Coverage: ")[1].split("%")[0]) <= 100
