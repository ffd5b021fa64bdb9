from dataclasses import dataclass

import numpy as np
import pytest

from cardcp.data.base import DataModule
from cardcp.data.table import Table
from cardcp.runs import storage
from cardcp.runs.catalogue import Catalogue
from cardcp.runs.settings import updated


@dataclass(kw_only=True, eq=False, repr=False)
class Arrays(DataModule):
    table: Table

    def read(self):
        return self.table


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
        catalogue = Catalogue()
        settings = {group: {"kind": "auto"} for group in ("data", "backbone", "sampler", "score")}
        settings |= {
            "model": {"kind": kind, **catalogue.defaults("model", kind)},
            "method": {"kind": "cp"},
        }
        settings = updated(settings, {"seed": 0, "n_samples": 100, **dict(changes)})
        settings = catalogue.resolve(
            settings, catalogue.cls("model", kind).automatic(settings, data)
        )
        return storage.new_model(settings, data.preprocessing, catalogue), data, settings

    return build
