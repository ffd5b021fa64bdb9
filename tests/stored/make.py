"""Writes tiny saved models, calibrators and a run for a new format version, with their answers.

    python tests/stored/make.py

It refuses a version that has its folder: what a release stored must stay as it was.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.linear_model import Ridge

from cardcp import (
    CARDClassifier,
    CARDForecaster,
    CARDRegressor,
    ConformalClassifier,
    ConformalRegressor,
    load,
)
from cardcp.cli.main import train
from cardcp.files import FORMAT_VERSION

ROOT = Path(__file__).resolve().parent / str(FORMAT_VERSION)
NETWORK = {"backbone.widths": [4], "n_samples": 20}
CARD = NETWORK | {"backbone.waves": 0, "model.prior.members": 2, "model.diffusion.members": 2}
CARD |= {"model.diffusion.width": 3, "model.diffusion.components": 2, "model.prior.tiles": False}
TINY = {
    "card_paper": NETWORK | {"model.diffusion.width": 3, "model.diffusion.timesteps": 5},
    "ensemble": NETWORK | {"model.prior.members": 2},
    "mc_dropout": NETWORK | {"model.passes": 3},
    "gcds": NETWORK,
    "pbp": NETWORK,
}
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "area": RANDOM.lognormal(3, 1.3, 260).round(2),
        "age": np.where(RANDOM.random(260) < 0.1, np.nan, RANDOM.integers(0, 9, 260)),
        "town": [f"t{i}" for i in RANDOM.integers(0, 26, 260)],
        "sold": [f"2020-0{1 + i % 3}-{10 + i % 19}" for i in RANDOM.permutation(260)],
    }
)
Y = X.area * RANDOM.lognormal(0, 0.3, 260)
NEW = X[:4].assign(town=["t1", "t2", "new", None], age=[1, 2, None, 3])
COLUMNS = {name: json.loads(NEW[name].to_json(orient="values")) for name in NEW}


def keep(name, model, x, given, *methods):
    if not (ROOT / name).exists():
        model.save(ROOT / name)
    answers = {method: np.asarray(getattr(model, method)(x)).tolist() for method in methods}
    (ROOT / name / "expected.json").write_text(json.dumps({"x": given} | answers) + "\n")


def estimators():
    numbers = NEW, COLUMNS, "predict", "predict_interval"
    for name, key in {"regressor": "tiles", "kriging": "neighbours"}.items():
        settings = CARD | {f"model.prior.{key}": True if key == "tiles" else 32}
        model = CARDRegressor(prior_epochs=30, diffusion_epochs=20, settings=settings)
        prior = model.fit(X[:200], Y[:200]).predictor_.model.prior
        assert len(prior.tiles.starts if prior.tiles else prior.kriging.x), "it should be kept"
        keep(name, model.calibrate(X[200:], Y[200:]), *numbers)
    for kind, settings in TINY.items():
        model = CARDRegressor(model=kind, prior_epochs=5, diffusion_epochs=5, settings=settings)
        keep(kind, model.fit(X[:200], Y[:200]).calibrate(X[200:], Y[200:]), *numbers)
    labels = np.where(Y > 40, "large", np.where(Y > 10, "middling", "small"))
    model = CARDClassifier(prior_epochs=30, diffusion_epochs=5, settings=CARD)
    model.fit(X[:200], labels[:200]).calibrate(X[200:], labels[200:], method="ncp", k=25)
    keep("classifier", model, NEW, COLUMNS, "predict_proba", "predict_set")


def newer_estimators():
    def regressor(settings=CARD, **arguments):
        return CARDRegressor(prior_epochs=10, diffusion_epochs=5, settings=settings, **arguments)

    numbers, old, new = (NEW, COLUMNS, "predict", "predict_interval"), slice(200), slice(200, None)
    counts = (Y / 40).round()
    keep("counts", regressor().fit(X[old], counts[old]).calibrate(X[new], counts[new]), *numbers)
    claims, bounded = Y.where(X.age > 3, 0), regressor(CARD | {"data.bounds": [0, 10**4]})
    keep("atom", bounded.fit(X[old], claims[old]).calibrate(X[new], claims[new]), *numbers)
    keep("cv_plus", regressor().fit_calibrate(X, Y, folds=2), *numbers)
    model = regressor().fit(X[old], Y[old]).calibrate(X[200:240], Y[200:240], method="online")
    keep("online", model.update(X[240:], Y[240:]), *numbers)
    keep("shift", model.calibrate(X[new], Y[new], alpha=0.3, shift=X[:60]), *numbers)
    pair = np.stack([Y, np.log(Y) + RANDOM.normal(size=260)], 1)
    model = regressor(denoiser="mlp").fit(X[old], pair[old])
    keep("joint", model.calibrate(X[new], pair[new], score="density"), *numbers, "region_size")
    settings = {key: value for key, value in CARD.items() if "diffusion" in key}
    model = regressor(settings, prior=Ridge()).fit(X[old], Y[old])
    keep("estimator_prior", model.calibrate(X[new], Y[new]), *numbers)

    sided = X.assign(side=np.arange(260) % 2)
    model = regressor().fit(X[old], Y[old]).calibrate(sided[new], Y[new], by="side")
    given = COLUMNS | {"side": [0, 1, 0, 1]}
    keep("segments", model, pd.DataFrame(given), given, "predict_interval")

    labels = np.stack([Y > 10, Y > 40, X.age > 4], 1).astype(int)
    model = CARDClassifier(prior_epochs=10, diffusion_epochs=5, settings=CARD)
    model.fit(X[old], labels[old]).calibrate(X[new], labels[new], method="risk")
    keep("labels", model, NEW, COLUMNS, "predict_proba", "predict_set")


def distilled():
    x = (random := np.random.default_rng(0)).normal(size=(3200, 1)).round(2)
    y = random.choice([-1, 1], 3200) + 0.1 * random.normal(size=3200)
    settings = CARD | {"model.diffusion.components": 1, "model.diffusion.width": 16}
    model = CARDRegressor(prior_epochs=2, diffusion_epochs=100, settings=settings)
    assert model.fit(x[200:], y[200:]).validation_metrics_["denoiser_kept"]
    keep("distilled", model.calibrate(x[:200], y[:200]), x[:4], x[:4].tolist(), "predict_interval")


def forecasters():
    days = pd.date_range("2024-01-01", periods=64).strftime("%Y-%m-%d")
    frame = pd.DataFrame({"ds": days, "offer": RANDOM.integers(0, 2, 64)})
    frame["y"] = (
        (RANDOM.normal(size=64).cumsum() + 3 * frame.offer).round(2).where(frame.index < 62)
    )
    keys = {"backbone.width": 3, "backbone.depth": 1, "model.prior.members": 2, "n_samples": 20}
    keys |= {"model.diffusion.width": 3, "denoiser.depth": 1, "data.calibration": 12}
    arguments = {"id": None, "known": "offer", "method": "online", "prior_epochs": 2}
    model = CARDForecaster(2, 14, settings=keys, **arguments).fit(frame[:56]).update(frame)
    given = {name: json.loads(frame[name][-20:].to_json(orient="values")) for name in frame}
    keep("forecaster", model, pd.DataFrame(given), given, "predict_summary")


def calibrators():
    logits, means = 2 * RANDOM.normal(size=(100, 4)).round(2), RANDOM.normal(size=100).round(2)
    labels = (logits + RANDOM.gumbel(size=logits.shape)).argmax(1)
    sets = ConformalClassifier().calibrate(logits, labels)
    keep("sets", sets, logits[:9], logits[:9].tolist(), "predict_set")
    bands = ConformalRegressor("ncp", k=25).calibrate(means, RANDOM.normal(means, np.exp(means)))
    keep("bands", bands, means[:9], means[:9].tolist(), "predict_interval")
    online = ConformalClassifier(method="online").calibrate(logits[:60], labels[:60])
    online.update(logits[60:], labels[60:])
    keep("online_sets", online, logits[:9], logits[:9].tolist(), "predict_set")


def runs():
    keys = [f"{key}={value}" for key, value in CARD.items()]
    keys += ["model.prior.epochs=30", "model.diffusion.epochs=2", "trainer=cpu"]
    sys.argv[1:] = ["data=toy_sinusoidal", "data.rows=150", *keys, "run=run"]
    train()
    shutil.copytree("run", ROOT / "run", ignore=shutil.ignore_patterns(".*", "report.html"))
    rows = RANDOM.uniform(0, 1, (3, 1)).round(2)
    keep("run", load("run"), rows, rows.tolist(), "predict", "predict_interval")

    names = ["red", "green"]
    for channel, name in enumerate(names):
        Path("photos", name).mkdir(parents=True)
        for i in range(40):
            pixels = RANDOM.integers(0, 200, (8, 8, 3), np.uint8)
            pixels[..., channel] += 40
            Image.fromarray(pixels).save(f"photos/{name}/{i}.png")
    sys.argv[1:] = ["data=folder", "data.path=photos", "backbone=cnn", "backbone.width=1"]
    sys.argv += ["model.diffusion.width=2", *keys[-3:], "run=images"]
    train()
    files, given = [f"photos/{name}/0.png" for name in names], [f"{name}.png" for name in names]
    keep("images", load("images"), files, given, "predict_proba", "predict_set")
    for source, name in zip(files, given, strict=True):
        shutil.copy(source, ROOT / "images" / name)


if __name__ == "__main__":
    ROOT.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        estimators()
        newer_estimators()
        distilled()
        forecasters()
        calibrators()
        runs()
