import csv
import io
from datetime import date

import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from cardcp.tables import Dialect, Levels, interpret, read_table, stream_table, writing

WORDS = ["red", "Zürich", "a, b", "c;d", 'say "hi"', "two\nlines", "<script>", "a|b", "None"]
# The first value of each column leaves no doubt about its kind and its conventions.
COLUMNS = {
    "number": (0.5, st.floats(allow_nan=False, allow_infinity=False)),
    "count": (7, st.integers(-(10**9), 10**9)),
    "word": ("blue", st.sampled_from(WORDS)),
    "truth": (True, st.booleans()),
    "day": (date(2024, 1, 13), st.dates(date(1950, 1, 1), date(2100, 1, 1))),
}


@st.composite
def tables(draw, columns=COLUMNS):
    others = draw(st.lists(st.sampled_from(list(columns)[1:]), min_size=1, unique=True))
    rows = draw(st.integers(1, 12))
    table = {}
    for name in draw(st.permutations(["number", *others])):
        first, cells = columns[name]
        cells = cells if name == "number" else st.none() | cells
        table[name] = [first, *draw(st.lists(cells, min_size=rows, max_size=rows))]
    return pd.DataFrame(table, dtype=object)


@st.composite
def saved(draw, table):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    mark, missing, thousands = pick(".", ","), pick("", "NA", "#N/A", "null"), pick("", ",")
    case, day = pick(str.upper, str.lower), pick("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y")
    marks = str.maketrans(".,", ".," if mark == "." else ",.")
    spell = {
        float: lambda value: repr(value).translate(marks),
        int: lambda value: format(value, thousands).translate(marks),
        bool: lambda value: case(str(value)),
        date: lambda value: value.strftime(day),
        str: str,
        type(None): lambda _: missing,
    }
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=pick(",", ";", "\t", "|"),
        lineterminator=pick("\n", "\r\n"),
        quoting=pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL),
    )
    writer.writerows(pick([], [["My table"], []]))
    writer.writerow(table.columns)
    writer.writerows([spell[type(value)](value) for value in row] for row in table.to_numpy())
    return text.getvalue().encode(pick("utf-8", "utf-8-sig", "utf-16", "cp1252"))


def assert_reads_as(path, table):
    reading = read_table(path, Dialect(), {})
    assert_frame_equal(reading.frame, interpret(table, {}).frame, check_exact=True)
    assert reading.frame["number"].tolist() == table["number"].tolist()
    [(chunk, _)] = stream_table(path, Dialect(), reading.kinds, [], Dialect())
    for name, values in reading.frame.select_dtypes("category").items():
        levels = Levels(list(values.cat.categories))
        found = [None if pd.isna(cell) else levels.find(cell) for cell in chunk[name]]
        chunk[name] = pd.Categorical(found, dtype=values.dtype)
    assert_frame_equal(chunk, reading.frame, check_exact=True)


@settings(max_examples=60)
@given(st.data(), tables())
def test_any_dialect_gives_the_table_back(tmp_path_factory, data, table):
    path = tmp_path_factory.mktemp("dialect") / "table.csv"
    path.write_bytes(data.draw(saved(table)))
    assert_reads_as(path, table)


@settings(max_examples=20)
@given(tables(), st.sampled_from(["csv", "tsv", "parquet"]))
def test_what_is_written_is_read_back(tmp_path_factory, table, ending):
    path = tmp_path_factory.mktemp("written") / f"table.{ending}"
    with writing(path) as write:
        write(table[:1])
        write(table[1:])
    assert_reads_as(path, table)


@settings(max_examples=10)
@given(tables(COLUMNS | {"number": (0.5, st.integers(-(10**6), 10**6).map(lambda n: n / 1000))}))
def test_a_workbook_gives_the_table_back(tmp_path_factory, table):
    path = tmp_path_factory.mktemp("workbook") / "table.xlsx"
    table.to_excel(path, index=False)
    assert_reads_as(path, table)
