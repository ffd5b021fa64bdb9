import csv

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from cardcp.errors import CardcpError
from cardcp.tables import writing

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\r=1"]
HARMLESS = ["-1", "+3.5", "-1,5", "007", "a\r=1", "<script>", "${oc.env:HOME}", 'a, "b"']


@pytest.mark.parametrize(("ending", "separator"), [("csv", ","), ("tsv", "\t")])
@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_a_spreadsheet_runs_nothing(tmp_path, ending, separator, dtype):
    path = tmp_path / f"out.{ending}"
    with writing(path) as write:
        write(pd.DataFrame({"=name": FORMULAS + HARMLESS}, dtype=dtype))
    with path.open(newline="") as stream:
        cells = [cell for [cell] in csv.reader(stream, delimiter=separator)]
    assert cells == [f"'{text}" for text in ["=name", *FORMULAS]] + HARMLESS


def test_parquet_is_verbatim_and_its_schema_holds(tmp_path):
    pieces = [{"=a": ["=1+1"], "b": [np.nan]}, {"=a": [None], "b": [0.5]}]
    with writing(tmp_path / "out.parquet") as write:
        for piece in pieces:
            write(pd.DataFrame(piece))
    found = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert found == {"=a": ["=1+1", None], "b": [None, 0.5]}
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_failure_leaves_the_older_file(tmp_path, name):
    (tmp_path / name).write_text("older")
    with pytest.raises(KeyboardInterrupt), writing(tmp_path / name, overwrite=True) as write:
        write(pd.DataFrame({"a": [1]}))
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


def test_other_endings_are_refused_on_entry(tmp_path):
    with pytest.raises(CardcpError, match=r"\.parquet"), writing(tmp_path / "out.xlsx"):
        pytest.fail("the block ran")
