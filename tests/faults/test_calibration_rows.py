"""Which rows may calibrate or update, and what a calibrator keeps of them."""

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from cardcp import (
    CARDClassifier,
    CardcpError,
    CardcpWarning,
    CARDRegressor,
    ConformalClassifier,
    ConformalRegressor,
    load,
)

PLAIN = {"model.prior.tiles": False, "model.prior.trees": False}
QUICK = {"model": "prior", "prior_epochs": 1, "settings": PLAIN}


def smooth(n, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(n, 3))
    return x, x[:, 0] + random.normal(size=n)


def discrete(n, seed, levels):
    random = np.random.default_rng(seed)
    x = random.integers(0, levels, (n, 3))
    return x, (random.random(n) < 0.2 + 0.6 * (x[:, 0] % 2)).astype(int)


@pytest.mark.parametrize("copies", ["once", "twice", "five times", "uneven", "bootstrap"])
def test_training_rows_are_refused(copies, tmp_path):
    (x, y), (new, later), random = smooth(500, 0), smooth(300, 1), np.random.default_rng(2)
    counts = {"once": 1, "twice": 2, "five times": 5, "uneven": random.integers(1, 4, 500)}
    rows = np.arange(500).repeat(counts.get(copies, random.poisson(1, 500)))
    model = CARDRegressor(**QUICK).fit(x[rows], y[rows]).calibrate(new, later)
    before = model.predict_interval(new)
    model.save(tmp_path)
    some, distinct = random.permutation(rows)[:200], random.permutation(np.unique(rows))
    mixed = np.r_[x[distinct[:150]], new[:150]], np.r_[y[distinct[:150]], later[:150]]
    cases = [(x[k], y[k]) for k in (rows, rows[::-1], distinct, some)] + [mixed]
    for each in (model, load(tmp_path)):
        # A small part of a bootstrap sample is just like an honest sample of a discrete table.
        for given in cases[: 3 if copies == "bootstrap" else None]:
            with pytest.raises(CardcpError, match="The model trained on"):
                each.calibrate(*given)
        assert each.predict_interval(new) == pytest.approx(before)


@pytest.mark.parametrize("levels", [2, 5, 10, 20])
def test_honest_rows_of_a_discrete_table_are_accepted(levels):
    x, y = discrete(1000, 0, levels)
    model = CARDClassifier(**QUICK).fit(x, y)
    for seed, n in enumerate([30, 300, 2000], 1):
        new, later = discrete(n, seed, levels)
        assert model.calibrate(new, later, score="lac").fitted_["n_level"] > 0
        few = new[:, 1] == 0  # another mix of the same cells
        assert n < 2000 or model.calibrate(new[few], later[few], score="lac").fitted_["n_level"]
    with pytest.raises(CardcpError, match="The model trained on"):
        model.calibrate(x[::-1], y[::-1])


def test_rows_that_were_counted_into_weights_accept_honest_rows():
    x, y = discrete(5000, 0, 6)
    cells, counts = np.unique(np.c_[x, y], axis=0, return_counts=True)
    model = CARDClassifier(**QUICK).fit(cells[:, :3], cells[:, 3], sample_weight=counts)
    assert model.calibrate(*discrete(300, 1, 6)).fitted_["n_level"] > 0


def test_rows_of_training_groups_are_left_out(tmp_path):
    names = np.array([f"Patient {k}" for k in range(80)]).repeat(5)
    x, y = smooth(200, 0)
    CARDRegressor(**QUICK).fit(x, y, groups=names[:200]).calibrate(
        *smooth(200, 1), groups=names[200:]
    ).save(tmp_path)
    assert not any(b"Patient" in path.read_bytes() for path in tmp_path.rglob("*.*s*"))
    model = load(tmp_path)
    with pytest.raises(CardcpError, match="All the calibration rows are of groups"):
        model.calibrate(*smooth(200, 2), groups=np.char.upper(names[:200]))
    with pytest.warns(CardcpWarning, match="of the 400 calibration rows are of groups"):
        assert 190 <= model.calibrate(*smooth(400, 2), groups=names).fitted_["n_level"] <= 200
    with pytest.warns(CardcpWarning, match="Without groups="):
        model.calibrate(*smooth(200, 2))
    with pytest.warns(CardcpWarning, match="own group"):
        model.calibrate(*smooth(200, 2), method="ncp", k=20, groups=names[200:])


def stored(folder):
    files = folder.rglob("calibrator.safetensors")
    return np.concatenate([v.ravel() for path in files for v in load_file(path).values()])


@pytest.mark.parametrize("n", [9, 41, 400])
@pytest.mark.parametrize("even", [False, True])
def test_a_calibrator_holds_no_salary(n, even, tmp_path):
    random = np.random.default_rng(0)
    salary = 30_000 + 500.0 * np.arange(2 * n + 60) if even else random.lognormal(11, 1, 2 * n + 60)
    x, y = pd.DataFrame({"salary": salary.round()}), random.normal(size=len(salary))
    model, own = CARDRegressor(**QUICK).fit(x[:60], y[:60]), slice(60, 60 + n)
    model.calibrate(x[own], y[own]).save(tmp_path / "cp")
    model.calibrate(x[own], y[own], method="online").save(tmp_path / "online")
    if n > 20:
        bands = ConformalRegressor().calibrate(0 * y[own], y[own], x[own], shift=x[own][1:])
        bands.save(tmp_path / "shift")
    assert not np.isin(stored(tmp_path).astype(np.float32), x.salary).any()


@pytest.mark.parametrize("size", [1, 10, 25])
def test_equal_batches_all_count_unless_they_share_a_name(size):
    random = np.random.default_rng(0)
    logits = np.tile([3.0, 0.0], (size, 1))
    sets = ConformalClassifier("online", "lac", classes=[0, 1])
    sets.calibrate(np.tile([3.0, 0.0], (200, 1)), (random.random(200) < 0.03).astype(int))
    for _ in range(40):
        sets.update(logits, (random.random(size) < 0.03).astype(int))
    sets.update(logits, [0] * size, batch="monday").update(logits, [0] * size, batch="tuesday")
    with pytest.warns(CardcpWarning, match="monday was given before"):
        sets.update(logits, [1] * size, batch="monday")
    assert sets.fitted_["n_updated"] == 42 * size
