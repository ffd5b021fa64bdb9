"""Shortcuts in prediction give the answers of the long way, and import little."""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from cardcp.data.columns import Number
from cardcp.data.preprocessing import Preprocessing
from cardcp.estimators.fitted import Fitted
from cardcp.estimators.inputs import Schema
from cardcp.models.base import Model
from cardcp.networks.kriging import Index, nearest
from cardcp.runs.pipeline import Pipeline
from cardcp.runs.predicting import _warning_once


def test_the_tree_finds_the_same_neighbours_among_ties():
    rows = torch.randint(4, (600, 3), generator=torch.Generator().manual_seed(0)).double()
    for k in (1, 32):
        assert Index(rows[50:]).nearest(rows[:50], k).equal(nearest(rows[:50], rows[50:], k))


def test_only_clean_numbers_in_the_fitted_order_skip_parsing():
    class Bare(Model):
        fit = predict = None

    known = Preprocessing([Number("a"), Number("b")], [Number("y")])
    schema = Schema.restored(None, known)
    fitted = Fitted(Pipeline(Bare(known, None, 0), {}, None), torch.zeros(0), schema)
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, -3.0]})
    for x in (frame, frame.to_numpy(), frame.to_numpy(np.float32)):
        assert fitted.plain_rows(x).equal(schema.x(x, known, None))
    masked = np.ma.masked_less(frame.to_numpy(), 0)
    for x in (frame[["b", "a"]], frame[:0], frame / 0, frame.astype(str), masked, np.ones(2)):
        assert fitted.plain_rows(x) is None


def test_a_warning_is_given_for_one_chunk_only():
    def chunks():
        for count, name in ((8000, "a"), (7000, "a"), (7000, "b")):
            warnings.warn(f"{count:,} of 8,192 rows (90%) have a gap in {name}", stacklevel=1)
            yield count

    with pytest.warns(UserWarning, match="a gap") as caught:
        assert list(_warning_once(chunks())) == [8000, 7000, 7000]
    assert [str(each.message)[-1] for each in caught] == ["a", "b"]


def test_loading_and_predicting_import_neither_lightning_nor_hydra():
    code = (
        "import sys, json, cardcp; x = json.load(open(sys.argv[1] + '/expected.json'))['x'];"
        "cardcp.load(sys.argv[1]).predict_interval(x); print(*sys.modules)"
    )
    folder = Path(__file__).parents[1] / "stored/1/regressor"
    modules = subprocess.check_output([sys.executable, "-c", code, folder], text=True).split()
    assert not {"lightning", "hydra", "omegaconf", "matplotlib", "clevercsv"} & set(modules)
