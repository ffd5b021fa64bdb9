from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from cardcp.errors import CardcpError, CardcpWarning
from cardcp.tables import Dialect, stream_table

NUMBER = {"a": "number"}


@pytest.fixture
def stream(tmp_path):
    def stream(content, kinds, keep=(), **trained):
        path = tmp_path / "new"
        if isinstance(content, str):
            path.write_text(content, encoding="utf-8")
        else:
            content.to_parquet(path)
        return list(stream_table(path, Dialect(), kinds, keep, Dialect(**trained)))

    return stream


def test_columns_are_matched_by_name_and_kept_as_they_are(stream):
    [(inputs, kept)] = stream(
        "id,b,junk,a\n007,1.0,inf,2\nNA,,x,\n", NUMBER | {"b": "category"}, ["id"]
    )
    assert list(inputs.columns) == ["a", "b"]
    assert inputs.iloc[0].tolist() == [2, "1"]
    assert inputs.iloc[1].isna().all()
    assert kept["id"].tolist() == ["007", "NA"]


def test_all_missing_columns_are_named(stream):
    with pytest.raises(CardcpError, match=r"'size' \(did you mean 'Size'\?\), 'id'"):
        stream("a,Size\n1,2\n", NUMBER | {"size": "number"}, ["id"])


def test_a_clue_in_the_last_row_settles_the_first(stream):
    content = "a;d\n" + "1.234;01/02/2024\n" * 9000 + "0,5;13/02/2024\n"
    pieces = stream(content, NUMBER | {"d": "date"}, decimal=".", dayfirst=False)
    assert [len(inputs) for inputs, _ in pieces] == [8192, 809]
    assert pieces[0][0].iloc[0].tolist() == [1234, datetime(2024, 2, 1)]


def test_the_training_file_settles_what_one_row_cannot(stream):
    content, kinds = "a;d;m\n1,234;01/02/2024;-9\n", NUMBER | {"d": "date", "m": "number"}
    [(inputs, _)] = stream(content, kinds, decimal=",", dayfirst=True, missing=["-9"])
    assert inputs.iloc[0, :2].tolist() == [1.234, datetime(2024, 2, 1)]
    assert inputs["m"].isna().all()
    with pytest.raises(CardcpError, match="on line 2"):
        stream(content, kinds)


@pytest.mark.parametrize(
    ("content", "kind", "expected"),
    [("red,NA\n", "category", "red"), ("x1,x0\n1,2\n", "number", 2), ("1,5\n", "number", 1.5)],
)
def test_columns_may_be_unnamed(stream, content, kind, expected):
    [(inputs, _)] = stream(content, {"x0": kind}, header=False, decimal=",")
    assert inputs["x0"].tolist() == [expected]


@pytest.mark.parametrize("content", ["a,b,c\n", pd.DataFrame(columns=["a", "b", "c"])])
def test_no_rows_give_one_empty_piece(stream, content):
    [(inputs, kept)] = stream(content, NUMBER | {"b": "category", "c": "date"}, ["a"])
    assert (inputs.shape, kept.shape) == ((0, 3), (0, 1))
    assert list(map(str, inputs.dtypes)) == ["float64", "category", "datetime64[us]"]


def test_parquet_keeps_its_values(stream):
    ids = pd.array([2**60 + 1, None, None], "Int64")
    [(inputs, kept)] = stream(pd.DataFrame({"id": ids, "a": [None, 1.5, None]}), NUMBER, ["id"])
    np.testing.assert_array_equal(inputs["a"], [np.nan, 1.5])
    assert kept["id"].tolist() == [2**60 + 1, pd.NA]


def test_a_footer_is_left_out_with_a_warning(stream):
    with pytest.warns(CardcpWarning, match="from line 4 on are left out"):
        [(inputs, _)] = stream("b,a\nx,1\ny,2\nTotal,3\n", NUMBER)
    assert len(inputs) == 2
