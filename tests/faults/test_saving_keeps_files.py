"""`save` replaces only what an earlier `save` wrote, and a kill leaves the old one or the new."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from cardcp import CardcpError, CARDRegressor, ConformalRegressor, load

STORED = Path(__file__).resolve().parents[1] / "stored"
X = np.random.default_rng(0).normal(size=(160, 2))
Y = X[:, 0] + np.random.default_rng(1).normal(size=160)
MINE = [
    *("README.md", "config.yaml", "metrics.json", "report.html", "logs/prior.csv", ".git/HEAD"),
    *("model/README.md", "calibration/labels.csv", "calibration/mine/metrics.json"),
    "calibration/cp-quantile-0.1/notes.txt",
]


@pytest.fixture(scope="module")
def estimators():
    def fitted(seed, alpha):
        model = CARDRegressor(prior_epochs=10, diffusion_epochs=3, random_state=seed)
        return model.fit(X[:100], Y[:100]).calibrate(X[100:], Y[100:], alpha=alpha)

    return fitted(0, 0.1), fitted(1, 0.3)


@pytest.fixture(params=["estimator", "calibrator"])
def pair(request):
    """An older and a newer thing to save."""
    if request.param == "estimator":
        return request.getfixturevalue("estimators")
    return [ConformalRegressor(alpha=alpha).calibrate(X[:, 0], Y) for alpha in (0.1, 0.3)]


def answer(model):
    return model.predict_interval(X[:3] if isinstance(model, CARDRegressor) else X[:3, 0]).tolist()


def add_mine(folder):
    for name in MINE:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def mine(folder):
    return [name for name in MINE if (folder / name).read_text() == "mine"]


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("hard_links", [True, False])
def test_the_users_files_outlive_a_second_save(pair, tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise PermissionError

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    pair[0].save(tmp_path / "a"), pair[1].save(tmp_path / "fresh")
    add_mine(tmp_path / "a")
    pair[1].save(tmp_path / "a")
    assert mine(tmp_path / "a") == MINE and answer(load(tmp_path / "a")) == answer(pair[1])
    assert names(tmp_path / "a") == names(tmp_path / "fresh") | {*MINE}


def test_the_working_folder_stays_the_working_folder(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for model in pair:
        model.save(".")
        assert Path().samefile(tmp_path) and answer(load(".")) == answer(model)


@pytest.mark.parametrize("name", ["1/regressor", "2/regressor", "2/cv_plus", "1/bands", "2/bands"])
def test_saves_of_earlier_formats_are_replaced_as_safely(estimators, tmp_path, name):
    new = ConformalRegressor().calibrate(X[:, 0], Y) if "bands" in name else estimators[1]
    old = shutil.copytree(STORED / name, tmp_path / "old")
    add_mine(old)
    new.save(old), new.save(tmp_path / "fresh")
    assert names(old) == names(tmp_path / "fresh") | {*MINE, "expected.json"}
    assert mine(old) == MINE and answer(load(old)) == answer(new)


def test_what_is_no_earlier_save_is_refused(pair, tmp_path):
    run = shutil.copytree(STORED / "2/run", tmp_path / "run")
    for name in ("estimator.json", "calibrator.json"):
        (tmp_path / name).write_text('{"mine": 1}')
    before = names(tmp_path)
    for folder in (tmp_path, run, run / "calibration/cp-quantile-0.1", tmp_path / "absent/.."):
        with pytest.raises(CardcpError, match="holds other files"):
            pair[0].save(folder)
    assert names(tmp_path) == before and (tmp_path / "estimator.json").read_text() == '{"mine": 1}'


def test_a_model_that_another_save_shares_by_a_link_is_kept(estimators, tmp_path):
    estimators[0].save(tmp_path / "a"), estimators[0].save(tmp_path / "b")
    shutil.rmtree(tmp_path / "b/model")
    (tmp_path / "b/model").symlink_to(tmp_path / "a/model")
    estimators[1].save(tmp_path / "b")
    assert [answer(load(tmp_path / name)) for name in "ab"] == [*map(answer, estimators)]


def test_a_kill_at_any_step_leaves_the_old_save_or_the_new(pair, tmp_path, monkeypatch):
    folder, kills = tmp_path / "saved", []
    pair[0].save(folder), pair[1].save(tmp_path / "fresh")
    add_mine(folder)

    def copying(step):
        def after_a_copy(*args, **keys):
            skipped = shutil.ignore_patterns("*.lock*")  # this process still lives
            kills.append(shutil.copytree(folder, tmp_path / str(len(kills)), ignore=skipped))
            return step(*args, **keys)

        return after_a_copy

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "link", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        pair[1].save(folder)
    found = [[*map(answer, pair)].index(answer(load(each))) for each in kills]
    assert found == sorted(found) and {*found} == {0, 1}
    for each in kills:
        pair[1].save(each)
        assert names(each) == names(tmp_path / "fresh") | {*MINE} and mine(each) == MINE
