"""An exported file gives what Python gives, on rows that `export` never checked."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn
from torch.utils.data import TensorDataset

import cardcp
from cardcp import (
    CARDClassifier,
    CardcpError,
    CARDForecaster,
    CARDRegressor,
    ConformalClassifier,
    ConformalRegressor,
)

pytestmark = pytest.mark.exports
STORED = Path(__file__).parents[1] / "stored"
QUICK = {"prior_epochs": 10, "diffusion_epochs": 5}
TINY = {"prior_epochs": 1, "diffusion_epochs": 1}
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(900, 3))
Y = X[:, 0] + np.sin(9 * X[:, 1]) + 0.1 * RANDOM.normal(size=900)
LOGITS = 2 * RANDOM.normal(size=(900, 4))
LABELS = (LOGITS + RANDOM.gumbel(size=LOGITS.shape)).argmax(1)


class File:
    def __init__(self, model, folder, *rows):
        model.export(path := folder / "model.onnx", *rows)
        onnx.checker.check_model(path, full_check=True)
        assert str(Path(cardcp.__file__).parent).encode() not in path.read_bytes()
        self.session = onnxruntime.InferenceSession(path)
        self.about = self.session.get_modelmeta().custom_metadata_map
        self.inputs = [each.name for each in self.session.get_inputs()]

    def __call__(self, given):
        names = [each.name for each in self.session.get_outputs()]
        feed = given if isinstance(given, dict) else {"X": given}
        return dict(zip(names, self.session.run(None, feed), strict=True))

    def of_frame(self, frame):
        names = zip(self.inputs, json.loads(self.about["columns"]), strict=True)
        kinds = json.loads(self.about["inputs"])
        return self({name: cells(frame[column], kinds[name]) for name, column in names})


def cells(column, kind):
    if kind == "category":
        return np.array(["" if pd.isna(cell) else str(cell) for cell in column], object)
    if kind == "date":
        return column.to_numpy("datetime64[s]").astype(float)  # as in the manual: a gap is -2⁶³
    return column.to_numpy(float)


def assert_ends(found, ends, prefix=""):
    own = np.stack([found[f"{prefix}lower"], found[f"{prefix}upper"]], -1)
    is_finite = np.isfinite(ends).all(-1)
    assert (own[~is_finite] == ends[~is_finite]).all()
    assert (abs(own[is_finite] - ends[is_finite]) <= 1e-3 * np.diff(ends[is_finite])).all()


def dirty(frame):
    frame = frame.astype({"garden": object})
    for row, (name, value) in enumerate(
        [
            *[(name, None) for name in ("area", "age", "kind", "town", "garden", "sold")],
            *[("kind", word) for word in ("castle", "VILLA", " flat", "N/A", "žluťoučký")],
            *[("area", number) for number in (0.0, -999.0, 1e7, 1e300, 1e-300)],
            ("sold", pd.Timestamp("1900-01-01")),
            ("sold", pd.Timestamp("2031-07-05 13:30:15")),
        ]
    ):
        frame.loc[row, name] = value
    return frame


def test_a_dirty_table_with_a_skewed_target_and_segments(houses, tmp_path):
    def parts(n, seed):
        frame = houses(n, seed).assign(mean=RANDOM.normal(size=n), area=lambda f: f.area**2)
        return frame.drop(columns="price"), frame.price**3 / 1e24  # of order 1e-9

    model = CARDRegressor(**QUICK).fit(*parts(600, 0)).calibrate(*parts(300, 1), by="kind")
    file, new = File(model, tmp_path), dirty(parts(500, 2)[0])
    found, ends = file.of_frame(new), model.predict_interval(new)
    assert_ends(found, ends)
    assert np.isinf(ends[6]).all() and np.isfinite(ends[7]).all()  # a new segment, and VILLA
    np.testing.assert_allclose(found["mean"], model.predict(new), 1e-3)
    np.testing.assert_allclose(found["novelty"], model.novelty(new).p_value, atol=2 / 300)
    assert "id" not in file.inputs and "input_mean" in file.inputs
    assert (file.about["alpha"], file.about["version"]) == ("0.1", cardcp.__version__)

    alone = file.of_frame(new[40:41])  # which has nothing to widen
    assert_ends(alone, ends[40:41])
    new.loc[40, "area"] = np.inf
    with pytest.raises(CardcpError):
        model.predict_interval(new)
    for name, values in file.of_frame(new).items():
        assert np.isnan(values[40]) and (np.delete(values, 40) == np.delete(found[name], 40)).all()


def test_declared_gaps_and_times_of_day(call, tmp_path):
    frame = pd.DataFrame({"y": Y, "size": X[:, 0], "shop": RANDOM.choice([1, 2, -999], 900)})
    frame["grade"] = RANDOM.choice(["fair", "good", "unknown"], 900)
    frame["opened"] = [
        f"{minute // 60}:{minute % 60:02}" for minute in RANDOM.integers(0, 1440, 900)
    ]
    frame.loc[::9, "size"] = -999
    frame.assign(y=Y + (frame.grade == "unknown")).to_csv("rows.csv", index=False)
    data = "data=table", "data.path=rows.csv", "data.target=y", "data.missing=[unknown,-999]"
    short = "model=prior", "model.prior.epochs=5", "model.prior.tiles=false"
    call("train", *data, *short, "method.by=shop", "run=run").ok()
    call("predict", "run=run", "input=rows.csv").ok()
    frame["opened"] = pd.to_timedelta(frame.opened + ":00").dt.total_seconds()
    found = File(cardcp.load("run"), tmp_path).of_frame(frame)
    assert_ends(found, ends := pd.read_csv("predictions.csv")[["lower", "upper"]].to_numpy())
    assert np.isfinite(ends).all()


def test_an_array_with_tilings(tmp_path):
    model = CARDRegressor(**QUICK).fit(X[:600], Y[:600]).calibrate(X[600:], Y[600:])
    assert len(model.predictor_.model.prior.tiles.starts)
    file, new = File(model, tmp_path), 1.5 * RANDOM.normal(size=(3000, 3))
    new[:5, 1] = np.nan
    assert file.inputs == ["X"]
    assert_ends(found := file(new), ends := model.predict_interval(new))
    assert (abs(found["mean"] - model.predict(new)) < 1e-3 * np.diff(ends)[:, 0]).all()
    assert file(new[:0])["lower"].shape == (0,)


def test_counts_stay_whole(tmp_path):
    y = RANDOM.poisson(np.exp(X[:, 0]))
    model = CARDRegressor(**QUICK).fit(X[:600], y[:600]).calibrate(X[600:], y[600:])
    found, ends = File(model, tmp_path)(X), model.predict_interval(X)
    assert (np.c_[found["lower"], found["upper"]] == ends).all(1).mean() > 0.995
    np.testing.assert_allclose(found["mean"], model.predict(X), 1e-3, 1e-4)


def test_a_correction_that_earns_its_cost_is_distilled_and_exports(tmp_path):
    x = RANDOM.normal(size=(2300, 3))
    y = np.sign(RANDOM.normal(size=2300)) + 0.1 * RANDOM.normal(size=2300)
    settings = {"model.diffusion.components": 1, "model.prior.tiles": False}
    model = CARDRegressor(prior_epochs=3, settings=settings).fit(x[300:], y[300:])
    model.calibrate(x[:300], y[:300]).save(tmp_path / "saved")
    between = (abs(cardcp.load(tmp_path / "saved").sample(X[:50], 200)) < 0.5).mean()
    assert between < 0.2  # one Gaussian would put 38% there
    assert_ends(File(model, tmp_path)(X), model.predict_interval(X))


def test_a_table_of_classes_draws_the_same_sets(houses, tmp_path):
    x = houses(1200)
    y = pd.qcut(x.pop("price"), 3, ["cheap", "middling", "dear"]).astype(str)
    model = CARDClassifier(**QUICK).fit(x[:500], y[:500])
    model.calibrate(x[500:800], y[500:800], score="aps", empty="allow")
    new = dirty(x[800:].reset_index(drop=True))
    found = (file := File(model, tmp_path)).of_frame(new)
    assert json.loads(file.about["classes"]) == [*model.classes_]
    np.testing.assert_allclose(found["probabilities"], model.predict_proba(new), atol=1e-4)
    assert (found["set"] == model.predict_set(new)).all()


def test_images(tmp_path):
    y = torch.arange(360) % 3
    x = torch.rand(360, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    x = x * (0.7 + 0.3 * nn.functional.one_hot(y)[..., None, None])
    model = CARDClassifier(**TINY).fit(TensorDataset(x[:150], y[:150]))
    model.calibrate(TensorDataset(x[150:300], y[150:300]), score="aps")
    file, new = File(model, tmp_path), TensorDataset(x[300:], y[300:])
    found = file(x[300:].numpy())
    assert json.loads(file.about["view"])["size"] == 16
    np.testing.assert_allclose(found["probabilities"], model.predict_proba(new), atol=1e-3)
    assert (found["set"] == model.predict_set(new)).all()


class Reviews(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 4), nn.Linear(7, 1)

    def forward(self, x):
        return self.head(torch.cat([self.words(x["tokens"]).mean(1), x["numbers"]], 1))


class Branching(Reviews):
    def forward(self, x):
        return super().forward(x) * (1 if x["numbers"].sum() < 1e9 else 2)


def on_reviews(backbone):
    x = {
        "tokens": torch.tensor(RANDOM.integers(0, 20, (900, 5))),
        "numbers": torch.tensor(X).float(),
    }
    rows = [({key: each[i] for key, each in x.items()}, float(Y[i])) for i in range(900)]
    train, held_out = (torch.utils.data.Subset(rows, range(k, 900, 2)) for k in (0, 1))
    return CARDRegressor(backbone=backbone, **TINY).fit(train).calibrate(held_out), x


def test_ones_own_backbone_on_a_dict(tmp_path):
    model, x = on_reviews(Reviews())
    found = (file := File(model, tmp_path))({key: each.numpy() for key, each in x.items()})
    wanted = model.predictor_(x)
    assert_ends(found, torch.cat([wanted["lower"], wanted["upper"]], 1).numpy())
    x["tokens"][:2, 0] = torch.tensor([-1, 20])
    found = file({key: each[:3].numpy() for key, each in x.items()})
    assert np.isnan(found["lower"]).tolist() == [True, True, False]


def test_a_forecasters_bands_from_a_window(tmp_path):
    days, steps = pd.date_range("2024-01-01", periods=127), np.arange(127)
    series = [
        {"unique_id": name, "ds": days, "sale": RANDOM.choice(["no", "yes"], 127)}
        | {"y": 20 + 3 * np.sin(2 * np.pi * steps / 7) + RANDOM.normal(size=127)}
        for name in "abcdef"
    ]
    frame = pd.concat(map(pd.DataFrame, series), ignore_index=True)
    frame.loc[[110, 115], "y"] = np.nan
    history, future = frame[frame.ds < days[120]], frame[frame.ds >= days[120]].drop(columns="y")
    model = CARDForecaster(horizon=7, known=["sale"], **TINY).fit(history)
    file = File(model, tmp_path)
    start = 120 - int(file.about["context"])
    kinds = {"y": "number", "ds": "date", "sale": "category"}
    feed = {
        name: cells(frame[name], kind).reshape(6, -1)[:, start:] for name, kind in kinds.items()
    }
    feed["X"] = feed.pop("y")[:, :-7].copy()
    found, wanted = file(feed), model.predict(history, future)
    assert_ends(found, wanted[["lower", "upper"]].to_numpy().reshape(6, 7, 2))
    total = model.predict_summary(history, of="sum", future=future)
    assert_ends(found, total[["lower", "upper"]].to_numpy(), "sum_")
    feed["X"][2] = np.nan
    assert np.isnan(file(feed)["upper"]).any(1).tolist() == [k == 2 for k in range(6)]


@pytest.mark.parametrize(
    "keys", [{"score": "raps"}, {"method": "classwise"}, {"method": "abstain", "alpha": 0.25}]
)
def test_a_classifier_of_logits(tmp_path, keys):
    model = ConformalClassifier(**keys).calibrate(LOGITS, LABELS)
    new = 2 * RANDOM.normal(size=(2000, 4))
    new[0, 1], new[1] = -np.inf, 0
    found = (file := File(model, tmp_path))(new)
    assert (found["set"] == model.predict_set(new)).all()
    if "alpha" in keys:
        assert (found["accepted"] == model.accepts(new)).all() and found["accepted"].any()
    new[0, 1] = np.nan
    assert np.isnan((refused := file(new))["probabilities"][0]).all() and refused["set"][0].all()


def test_a_regressor_of_quantiles_by_segment(tmp_path):
    pairs, by = X[:, :1] + [-1, 1] * X[:, 2:], np.array(["north", "south"], object)[LABELS % 2]
    model = ConformalRegressor(score="quantile").calibrate(pairs, Y, by=by)
    by[0] = "west"
    assert_ends(File(model, tmp_path)({"X": pairs, "by": by}), model.predict_interval(pairs, by=by))


def test_a_model_of_an_earlier_release(tmp_path):
    with pytest.warns(cardcp.CardcpWarning, match="randomises its sets by other numbers"):
        file = File(model := cardcp.load(STORED / "2/images"), tmp_path)
    view = json.loads(file.about["view"])
    x = torch.randint(256, (20, view["channels"], view["size"], view["size"])).float()
    wanted = model.predictor_(x)["probabilities"]
    np.testing.assert_allclose(file(x.numpy())["probabilities"], wanted, atol=0.02)


def regressor(y=Y, **keys):
    return CARDRegressor(**TINY | keys).fit(X[:100] + 0.5, y[:100] + 0.5)


REFUSED = {
    "scikit-learn prior.*prior=auto": lambda: regressor(prior=Ridge()).calibrate(X, Y),
    "not calibrated": regressor,
    "kriging": lambda: cardcp.load(STORED / "2/regressor"),
    "several targets.*for each": lambda: regressor(X[:, :2]).calibrate(X, X[:, :2]),
    "score=density.*score=quantile": lambda: regressor().calibrate(X, Y, score="density"),
    "method=ncp.*method=cp": lambda: ConformalClassifier("ncp").calibrate(LOGITS, LABELS),
    "method=online.*method=cp": lambda: ConformalRegressor("online").calibrate(X[:, 0], Y),
    "weights": lambda: ConformalRegressor().calibrate(X[:, 0], Y, weights=1 + LABELS),
    "Branching.*backbone=auto": lambda: on_reviews(Branching())[0],
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_part_that_cannot_export_is_named_with_one_that_can(tmp_path, message):
    with pytest.raises(CardcpError, match=message):
        REFUSED[message]().export(tmp_path / "model.onnx")
    assert not [*tmp_path.iterdir()]


def test_a_graph_that_disagrees_with_python_is_not_written(tmp_path, monkeypatch):
    from cardcp.runs.export.operators import REPLACED

    model, path = ConformalRegressor().calibrate(X[:, 0], Y), tmp_path / "model.onnx"
    model.export(path)
    before = path.read_bytes()
    monkeypatch.setitem(REPLACED, "sub", lambda a, b: a + 1.01 * -b)
    with pytest.raises(CardcpError, match="lower differs"):
        model.export(path)
    assert path.read_bytes() == before


def test_only_an_earlier_export_is_replaced(tmp_path):
    model, path = ConformalRegressor().calibrate(X[:, 0], Y), tmp_path / "theirs.onnx"
    path.write_text("Someone's own network")
    with pytest.raises(CardcpError, match="overwrite"):
        model.export(path)
    assert path.read_text() == "Someone's own network"
    model.export(path, overwrite=True)
    ConformalRegressor(alpha=0.2).calibrate(X[:, 0], Y).export(path)
    assert onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["alpha"] == "0.2"


def test_a_date_whose_label_has_a_stray_space_keeps_its_zone(tmp_path):
    sold = pd.date_range("2020", periods=900, freq="7h", tz="Asia/Tokyo")
    frame = pd.DataFrame({"size": X[:, 0], "sold ": sold})
    model = CARDRegressor(**TINY).fit(frame[::2], Y[::2]).calibrate(frame[1::2], Y[1::2])
    assert json.loads(File(model, tmp_path).about["zones"]) == {"sold ": ["Asia/Tokyo"]}
