"""The default taken apart: one change at a time, on Concrete's first five splits."""

import time
from typing import Any
from unittest import mock

import pandas as pd
import torch

from benchmarks.harness import CPU, Targets
from benchmarks.uci.protocol import show
from cardcp.data.tabular import DataModule
from cardcp.diffusion.samplers import Ancestral, ProbabilityFlow, Sampler
from cardcp.diffusion.sampling import Sampling
from cardcp.metrics import regression
from cardcp.models.prior import OutOfFold
from cardcp.models.table_prior import TablePrior
from cardcp.progress import silent
from cardcp.runs import building, resolution
from cardcp.runs.registry import Registry
from cardcp.runs.settings import updated
from cardcp.training.trainer import trainer_maker

ODE = ProbabilityFlow(16)
METRICS = ["rmse", "crps", "nll", "picp"]
PRIORS: dict[str, dict[str, Any]] = {
    "kriging, for the tilings": {"model.prior.neighbours": 32},
    "no tilings": {"model.prior.tiles": False},
    "no tilings, and Adam": {"model.prior.tiles": False, "model.prior.optimizer": "adam"},
    "the paper's network as f_φ": {"backbone.kind": "mlp_paper", "backbone.dropout": 0.1},
}


def fitted(split: int, changes: dict[str, Any]) -> tuple[Any, Any]:
    registry, keys = Registry(), {"data.split": split, "data.calibration": 0} | changes
    asked = updated(registry.compose({"data": "concrete"}), keys)
    asked, data = resolution.load_data(asked, [], registry, silent, CPU)
    settings = resolution.for_training(asked, data, registry)
    model = building.new_model(settings, data.preprocessing, registry)
    model.fit(data, trainer_maker(CPU))
    return model, data


def judged(model: Any, data: Any, sampler: Sampler = ODE) -> dict[str, Any]:
    start, (x, y) = time.process_time(), data.test_rows
    prediction = model.predict(x, Sampling(sampler, 1000))
    assert prediction.distribution.draws.shape == (len(y), 1000, 1)
    seconds = time.process_time() - start
    return regression.summary(regression.by_row(prediction, y)) | {"draw_seconds": seconds}


def in_sample(prior: TablePrior, data: DataModule) -> OutOfFold:
    with torch.no_grad():
        f, x, _ = prior(prior.encode(data.train_rows.x))
    rows = data.feature_cache.rows(data.ordered_dataloader())
    rows = rows._replace(x=torch.cat([f, x], 1), y=prior.target.encode(rows.y))
    return OutOfFold(rows, prior.folds(data))


def one_split(split: int) -> pd.DataFrame:
    default = fitted(split, {})
    rows = {"default": judged(*default)}
    rows |= {name: judged(*fitted(split, changes)) for name, changes in PRIORS.items()}
    with mock.patch.object(TablePrior, "out_of_fold", in_sample):
        rows["in-sample residuals"] = judged(*fitted(split, {}))
    rows["1,000 ancestral steps"] = judged(*default, Ancestral())
    rows["a Gaussian around f_φ"] = {key: rows["default"][f"prior_{key}"] for key in METRICS}
    return pd.DataFrame(rows).T[[*METRICS, "draw_seconds"]].astype(float)


if __name__ == "__main__":
    torch.set_num_threads(1)
    means = pd.concat(map(one_split, range(5))).groupby(level=0, sort=False).mean()
    show(means)
    targets, seconds = Targets(), means.draw_seconds
    targets.check("ancestral over ODE", seconds["1,000 ancestral steps"] / seconds["default"], 1000)
    targets.finish()
