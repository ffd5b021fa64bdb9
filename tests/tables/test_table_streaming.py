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
    assert inputs.iloc[0].tolist() == [2, "1.0"]
    assert inputs.iloc[1].isna().all()
    assert kept["id"].tolist() == ["007", "NA"]


def test_all_missing_columns_are_named(stream):
    with pytest.raises(CardcpError, match=r"'size' \(did you mean 'Sizes'\?\), 'id'"):
        stream("a,Sizes\n1,2\n", NUMBER | {"size": "number"}, ["id"])


def test_evidence_in_the_last_row_resolves_the_first(stream):
    content = "a;d\n" + "1.234;01/02/2024\n" * 9000 + "0,5;13/02/2024\n"
    chunks = stream(content, NUMBER | {"d": "date"}, decimal=".", dayfirst=False)
    assert [len(inputs) for inputs, _ in chunks] == [8192, 809]
    assert chunks[0][0].iloc[0].tolist() == [1234, datetime(2024, 2, 1)]


def test_the_training_file_resolves_what_one_row_cannot(stream):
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
def test_no_rows_give_one_empty_chunk(stream, content):
    [(inputs, kept)] = stream(content, NUMBER | {"b": "category", "c": "date"}, ["a"])
    assert (inputs.shape, kept.shape) == ((0, 3), (0, 1))
    assert list(map(str, inputs.dtypes)) == ["float64", "category", "datetime64[us]"]


def test_parquet_keeps_its_values(stream):
    ids = pd.array([2**60 + 1, None, None], "Int64")
    [(inputs, kept)] = stream(pd.DataFrame({"id": ids, "a": [None, 1.5, None]}), NUMBER, ["id"])
    np.testing.assert_array_equal(inputs["a"], [np.nan, 1.5])
    assert kept["id"].tolist() == [2**60 + 1, pd.NA]


@pytest.mark.parametrize(
    ("content", "rows", "where"),
    [
        ("a,b\n1,x\n,\n3,x\n4,x\n5,x\n", 4, "line 3"),
        ("a,b\n1,x\n,\n\n", 1, "line 3"),
        ("a\n1\n\n3\n\n", 2, "line 3"),
        ("a,b\n" + "1,x\n,\n" * 9, 9, "line 3, 5, 7, 9, 11 and more"),
        (pd.DataFrame({"a": [1, None, 3]}), 2, "row 2"),
    ],
)
def test_a_blank_row_is_named(stream, content, rows, where):
    with pytest.warns(CardcpWarning, match=rf"blank rows .*\({where}\)"):
        [(inputs, _)] = stream(content, NUMBER)
    assert len(inputs) == rows


@pytest.mark.filterwarnings("error")
def test_empty_lines_around_the_table_or_within_a_cell_are_no_rows(stream):
    [(inputs, _)] = stream('Title\n\na,b\n1,"x\n\ny"\n2,z\n\n\n', NUMBER)
    assert inputs["a"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("kind", "unclear", "other", "key", "turned"),
    [
        ("date", "01/02/2024", "12/25/2024", "dayfirst", datetime(2024, 1, 2)),
        ("number", "1,234", "0.5", "decimal", 1234),
    ],
)
def test_a_stray_cell_never_changes_how_others_are_read(stream, kind, unclear, other, key, turned):
    trained = {"separator": ";", "decimal": ",", "dayfirst": True}
    with pytest.raises(CardcpError, match=f"'{other}' on line 3, .* in training.*data.{key}"):
        stream(f"a;b\n{unclear};x\n{other};x\n", {"a": kind}, **trained)
    [(inputs, _)] = stream(f"a;b\n{unclear};x\n" + f"{other};x\n" * 9, {"a": kind}, **trained)
    assert inputs["a"][0] == turned  # the whole file was saved another way


def test_a_footer_is_left_out_with_a_warning(stream):
    with pytest.warns(CardcpWarning, match="from line 4 on are left out"):
        [(inputs, _)] = stream("b,a\nx,1\ny,2\nTotal,3\n", NUMBER)
    assert len(inputs) == 2
