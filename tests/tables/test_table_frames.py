from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from cardcp.errors import CardcpError
from cardcp.tables import interpret

ZONED = pd.to_datetime(["2024-01-01 01:00", None]).tz_localize("Europe/Paris")


@pytest.mark.parametrize(
    ("values", "kind", "first"),
    [
        (pd.array([1, None], "Int64"), "number", 1),
        (pd.array([True, None], "boolean"), "category", "true"),
        (pd.array([" a ", None], "string"), "category", "a"),
        (pd.array(["1.5", pd.NA], object), "number", 1.5),
        (pd.Categorical([1.0, None]), "category", "1"),
        (pd.Categorical([1, None], [1, "a"]), "category", "1"),
        (pd.cut([1, 9], [0, 2]), "category", "(0, 2]"),
        (pd.arrays.SparseArray([1.5, np.nan]), "number", 1.5),
        (ZONED, "date", datetime(2024, 1, 1, 1)),
        (ZONED.astype(object), "date", datetime(2024, 1, 1, 1)),
        (pd.PeriodIndex(["2024-02", None], freq="M"), "date", datetime(2024, 2, 1)),
        ([date(2024, 1, 2), None], "date", datetime(2024, 1, 2)),
        (pd.to_timedelta(["90s", None]), "number", 90),
        ([Decimal("0.1"), None], "number", 0.1),
    ],
)
def test_any_dtype_is_understood(values, kind, first):
    frame = pd.DataFrame({5: values}).set_axis(["p", "p"])
    before = frame.copy()
    reading = interpret(frame, {})
    assert reading.kinds == {"5": kind}
    assert reading.frame["5"][0] == first
    assert pd.isna(reading.frame["5"][1])
    assert_frame_equal(frame, before)


def test_numbers_are_never_identifiers_unless_forced():
    frame = pd.DataFrame({"id": range(30), "word": ["a", "b"] * 15})
    assert interpret(frame, {}).kinds["id"] == "number"
    assert interpret(frame[["id"]], {}).kinds["id"] == "number"
    assert interpret(frame, {"id": "category"}).frame["id"][7] == "7"


def test_the_result_shares_nothing_with_the_frame():
    frame = pd.DataFrame({"a": [1.0, 2.0]})
    result = interpret(frame, {}).frame
    result.iloc[0, 0] = 9
    assert frame["a"][0] == 1


def test_an_infinity_is_named():
    with pytest.raises(CardcpError, match="'a' has 'inf' on row 2"):
        interpret(pd.DataFrame({"a": [1, np.inf]}), {})
