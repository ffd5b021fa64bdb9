"""Shortcuts in prediction give the answers of the long way, and import little."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from cardcp import CARDRegressor


def test_clean_numbers_predict_as_they_do_when_they_must_be_parsed():
    frame = pd.DataFrame({"a": np.arange(40) % 7, "b": np.arange(40) / 4 - 3})
    model = CARDRegressor(model="prior", prior_epochs=1, settings={"model.prior.tiles": False})
    parsed = model.fit(frame, frame.a + frame.b).predict(frame.astype(str))
    for x in (frame, frame[["b", "a"]], frame.to_numpy(), frame.to_numpy(np.float32)):
        assert np.array_equal(model.predict(x), parsed)


def test_loading_and_predicting_import_neither_lightning_nor_hydra():
    code = (
        "import sys, json, cardcp; x = json.load(open(sys.argv[1] + '/expected.json'))['x'];"
        "cardcp.load(sys.argv[1]).predict_interval(x); print(*sys.modules)"
    )
    folder = Path(__file__).parents[1] / "stored/1/regressor"
    modules = subprocess.check_output([sys.executable, "-c", code, folder], text=True).split()
    assert not {"lightning", "hydra", "omegaconf", "matplotlib", "clevercsv"} & set(modules)
