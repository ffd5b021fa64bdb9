from dataclasses import dataclass

import hydra
import numpy as np
import pytest

from cardcp.cli.config import CONF, catalogue
from cardcp.data.base import DataModule
from cardcp.data.table import Table
from cardcp.runs import storage
from cardcp.runs.settings import resolve, updated


@dataclass(kw_only=True, eq=False, repr=False)
class Arrays(DataModule):
    table: Table

    def read(self):
        return self.table


@pytest.fixture(scope="module", autouse=True)
def composing():
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        yield


@pytest.fixture(scope="module")
def untrained():
    """Builds a model from the real configs: (model, data, settings) for arrays x and y."""

    def build(kind, x, y, changes=(), **data_keys):
        y = y.reshape(len(y), -1)
        inputs, targets = (
            [f"{c}{j}" for j in range(v.shape[1])] for c, v in zip("xy", (x, y), strict=True)
        )
        table = Table(inputs + targets, np.column_stack([x, y]).astype(float))
        data = Arrays(table=table, target=targets, **{"calibration": 0} | data_keys)
        data.setup()
        choice = catalogue("model", kind)
        settings = {group: {"kind": "auto"} for group in ("data", "backbone", "sampler", "score")}
        settings |= {"model": {"kind": kind, **choice.defaults}, "method": {"kind": "cp"}}
        settings = updated(settings, {"seed": 0, "n_samples": 100, **dict(changes)})
        settings = resolve(settings, choice.cls.automatic(settings, data), catalogue)
        return storage.new_model(settings, data.preprocessing, catalogue), data, settings

    return build
