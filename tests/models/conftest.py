import numpy as np
import pandas as pd
import pytest

from cardcp.data.tabular import Frame
from cardcp.runs import resolution, storage
from cardcp.runs.registry import Registry
from cardcp.runs.settings import updated


@pytest.fixture(scope="module")
def untrained():
    """Builds a model from the real configs: (model, data, settings) for arrays x and y."""

    def build(kind, x, y, changes=(), **data_keys):
        y = y.reshape(len(y), -1)
        inputs, targets = (
            [f"{c}{j}" for j in range(v.shape[1])] for c, v in zip("xy", (x, y), strict=True)
        )
        registry = Registry()
        asked = updated(registry.compose({"model": kind}), {"n_samples": 100, **dict(changes)})
        asked = resolution.with_scaling(asked, registry)
        frame = pd.DataFrame(np.column_stack([x, y]), columns=inputs + targets)
        keys = {"calibration": 0, "scaling": asked["data"]["scaling"]} | data_keys
        data = Frame(frame=frame, target=targets, **keys)
        data.setup()
        settings = resolution.for_training(asked, data, registry)
        return storage.new_model(settings, data.preprocessing, registry), data, settings

    return build
