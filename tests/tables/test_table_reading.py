import gzip
import re
from dataclasses import asdict
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from cardcp.errors import CardcpError
from cardcp.tables import Dialect, formats, read_table

CLEAN = "city,price,rooms\nZürich,1250.5,3\nBern,,4\nZürich,-0.25,2\n"


@pytest.fixture
def read(tmp_path):
    def read(content, kinds=None, **keys):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, Dialect(**keys), kinds or {})

    return read


def column(*cells, name="a"):
    return f"{name};b\n" + "".join(f"{cell};x\n" for cell in cells)


def values(series):
    return [None if pd.isna(value) else value for value in series]


def test_a_clean_file_is_described(read):
    reading = read(CLEAN)
    assert values(reading.frame["price"]) == [1250.5, None, -0.25]
    assert reading.kinds == {"city": "category", "price": "number", "rooms": "number"}
    assert list(reading.notes.values()) == ["category, 2 levels", "number, 1 missing", "number"]
    assert reading.summary == "CSV, commas, UTF-8, header on line 1"
    assert Dialect(**asdict(reading.dialect)) == Dialect("comma", "point", "utf-8", 1, zones={})


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]),
        *(CLEAN.replace("\n", end) for end in ["\r\n", "\r", "\r\r\n", ",\n", "\n,,\n"]),
        *(CLEAN.replace(",", mark) for mark in ["\t", "|", " ; ", ", "]),
        *(CLEAN.replace(",,", f",{word},") for word in ["NA", "#N/A", "-", "None", "?", " "]),
        *(title + CLEAN for title in ["sep=,\n", "Flats, 2024\n\n", "Flats,,\n", "By:,Ann\n"]),
        *(CLEAN + end for end in ["Total,1250.25,9\n", "\nAs of May,,\n", "Source: A, B\n"]),
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",,", ",NA,").replace(",", "   "),
        CLEAN.replace("ü", "u\u0308"),
        CLEAN.replace("1250.5", ' "$1,250.50" '),
        CLEAN.rstrip(),
    ],
    ids=lambda content: ascii(content)[:40],
)
def test_saving_again_changes_nothing(read, content):
    assert_frame_equal(read(content).frame, read(CLEAN).frame, check_exact=True)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234,5", "1.234"], [1234.5, 1234]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1 234,5 €", "−2 €"], [1234.5, -2]),
        (["1'234.5", "12,34,567.5"], [1234.5, 1234567.5]),
        (["(1.5)", "2.5-", "-$3", "$-4", "+5"], [-1.5, -2.5, -3, -4, 5]),
        (["7.1%", "100 %"], [0.071, 1]),
        (["1E-3", ".5", "5."], [0.001, 0.5, 5]),
        (["13/01/2024", "01/02/2024"], [datetime(2024, 1, 13), datetime(2024, 2, 1)]),
        (["1/13/24 12:05 AM", "1/2/99"], [datetime(2024, 1, 13, 0, 5), datetime(1999, 1, 2)]),
        (["01.02.2024", "NA"], [datetime(2024, 2, 1), None]),
        (["5-Jan-24", "March 3rd, 2024"], [datetime(2024, 1, 5), datetime(2024, 3, 3)]),
        (["2024-01-01T00:30:00+02:00"], [datetime(2024, 1, 1, 0, 30)]),
        (["TRUE", "False", "WAHR", "None"], ["true", "false", "true", None]),
        (["007", "012", "007"], ["007", "012", "007"]),
        (["DE", "NA", "US"], ["DE", "NA", "US"]),
        (["brick", "NA", "None"], ["brick", None, "None"]),
        (["2", "4.0", "more", "more"], ["2", "4", "more", "more"]),
        (['"two\r\nlines"', '"a;""b"""'], ["two\nlines", 'a;"b"']),
    ],
)
def test_cells_are_understood(read, cells, expected):
    assert values(read(column(*cells)).frame["a"]) == expected


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("year", range(1990, 2020), "number"),
        ("paid", range(30), "number"),
        ("", range(30), "identifier"),
        ("PassengerId", range(30), "identifier"),
        ("store_id", [1, 2, 3] * 10, "category"),
        ("name", [f"Person {n}" for n in range(30)], "identifier"),
        ("a", [""] * 30, "identifier"),
    ],
)
def test_identifiers_are_told_from_features(read, name, cells, kind):
    assert next(iter(read(column(*cells, name=name)).kinds.values())) == kind


@pytest.mark.parametrize(
    ("content", "message", "keys", "expected"),
    [
        (column("1,234"), "'1,234' on line 2.*data.decimal", {"decimal": "comma"}, 1.234),
        (column("1.234"), "'1.234' on line 2.*data.decimal", {"decimal": "comma"}, 1234),
        (column("01/02/2024"), "line 2.*data.dayfirst", {"dayfirst": True}, datetime(2024, 2, 1)),
        (column("oops", *range(50)), "'oops' on line 2.*data.missing", {"missing": ["oops"]}, None),
        (column("inf", 1.5), "'inf' on line 2.*data.missing", {"missing": ["inf"]}, None),
        ("2020,2021,2022\n5,1,8\n", "data.header", {"header": True}, 5),
    ],
)
def test_the_key_that_a_refusal_names_settles_it(read, content, message, keys, expected):
    with pytest.raises(CardcpError, match=message):
        read(content)
    assert values(read(content, **keys).frame.iloc[:, 0])[0] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "nothing in it"),
        (bytes(range(256)), "not a table"),
        ('{"a": 1}', "JSON"),
        (b"PAR1 and no more", "cut off or damaged"),
        (b"PK\x03\x04 and no more", "not a workbook"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut off or damaged"),
        (CLEAN.encode() + b"Gen\xe8ve,1,2\n", "line 5 is not utf-8"),
        (CLEAN + "Bern,1", "line 5 has 2 cells"),
        (CLEAN + "Bern,1,5,2\n", "line 5 has 4 cells"),
        (CLEAN + '"Bern,1,2\nChur,1,2\n', "line 5 has a quotation mark"),
        (column("1.5", "2,5"), "'1.5' on line 2, but .* '2,5' on line 3"),
        (column("13/01/2024", "01/13/2024"), "one order"),
        (column("2024-02-30", "2024-01-01"), "'2024-02-30' on line 2, which is not a date"),
        (column(*(f"{n} kg" for n in range(30))), "with a unit"),
        (column("$5", "€6"), "one currency"),
        (column("5 USD", "6 EUR"), "one currency"),
        (column("US$5", "A$6"), "one currency"),
        (column("5 USD", "R$6"), "one currency"),
        ("country,2020\nDE,1.5\nFR,2.5\n", "names or values"),
        ("," * 20_000 + "a\n", "limit is 20,000"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_files_are_refused(read, content, message):
    with pytest.raises(CardcpError, match=f"table.csv.*{message}"):
        read(content)


def test_paths_that_are_no_table_are_refused(tmp_path, read, monkeypatch):
    for path, message in (tmp_path, "a folder"), (tmp_path / "absent.csv", "no such file"):
        with pytest.raises(CardcpError, match=message):
            read_table(path, Dialect(), {})
    monkeypatch.setattr(formats, "MAX_BYTES", 10)
    with pytest.raises(CardcpError, match="the limit is"):
        read(CLEAN)


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        ("1,2.5\n3,4.5\n", ["x0", "x1"], 2),
        ("a,b\na,c\nd,b\n", ["x0", "x1"], 3),
        ("0,1,2\n5,1.5,8\n", ["0", "1", "2"], 1),
        ("a,a,,a.1\n1,2,3,4\n", ["a", "a.2", "x2", "a.1"], 1),
        ("price\n1,5\n2,5\n", ["price"], 2),
        ("home town\nNew York\nLos Angeles\n", ["home town"], 2),
        ("when\n2024-01-01 10:00\n2024-01-02 11:00\n", ["when"], 2),
        ('"a" "b"\n"1" 5 6\n"2" 7 9\n', ["x0", "a", "b"], 2),
        (",a\n0,1.5\n1,2.5\n", ["x0", "a"], 2),
        ("# one\n# two, three\na,b\n1,2\n", ["a", "b"], 1),
        ("a,b\n", ["a", "b"], 0),
        ("tags,y\n" + "a|b|c|d,0.5\n" * 30, ["tags", "y"], 30),
        ("list\ty\n" + "1,2,3,4,5\t1\n" * 30, ["list", "y"], 30),
        ("name,a\nAnn Lee,1\nBo Chan,2\nCy Fox,\n", ["name", "a"], 3),
    ],
)
def test_the_header_is_found(read, content, names, rows):
    frame = read(content).frame
    assert (list(frame.columns), len(frame)) == (names, rows)


def test_kinds_can_be_forced(read):
    kinds = {"a": "category", "b": "number", "c": "date", "d": "identifier"}
    reading = read("a,b,c,d\n1,007,20240105,inf\n1.0,true,20240106,01/02/2024\n", kinds)
    assert values(reading.frame.iloc[0]) == ["1", 7, datetime(2024, 1, 5), "inf"]
    assert values(reading.frame.iloc[1]) == ["1", 1, datetime(2024, 1, 6), "01/02/2024"]
    with pytest.raises(CardcpError, match="did you mean 'price'"):
        read(CLEAN, {"Prise": "number"})


def test_a_long_column_is_read_as_a_short_one(read):
    numbers = ["-999,0", "1.234", *(f"{n},25" for n in range(9000))]
    frame = read(column(*numbers), missing=[-999]).frame
    np.testing.assert_array_equal(frame["a"], [np.nan, 1234, *np.arange(9000) + 0.25])
    with pytest.raises(CardcpError, match="'oops' on line 9004"):
        read(column(*numbers, "oops"))


def test_codes_in_a_long_column_keep_their_zeros(read):
    codes = ["3.1", "3.10"] * 200 + [f"V{n}" for n in range(30)]
    assert values(read(column(*codes)).frame["a"]) == codes


@pytest.mark.parametrize("word", ["ÅÄÖ", "µg/m³", "€ off", "–", "°C", "“q”", "É", "½"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("above", [0, 3000])
def test_one_word_beyond_ascii_is_read_wherever_it_is(read, word, encoding, above):
    content = ("a,b\n" + "1,x\n" * above + f"2,{word}\n").encode(encoding)
    assert read(content).frame["b"].iloc[-1] == word


@pytest.mark.parametrize(
    "content",
    [
        'at,"price, EUR"\n2024-01-01 10:30,4.1\n',
        "at;price, EUR\n2024-01-01 10:30;4,1\n",
        '"at" "price, EUR"\n"2024-01-01 10:30" 4.1\n',
    ],
)
def test_one_row_is_enough_to_find_the_separator(read, content):
    assert read(content).frame["price, EUR"].tolist() == [4.1]


def test_a_workbook_has_sheets_titles_and_numbers_as_text(tmp_path, read):
    book, path = openpyxl.Workbook(), tmp_path / "table.xlsx"
    rows = [["city", "price", "rooms"], ["Zürich", 1250.5, "3"], ["Bern", None, 4]]
    for row in [[], ["Flats"], [], *rows, ["Zürich", "-0,25", 2]]:
        book.active.append([None, *row])
    book.save(path)
    reading = read_table(path, Dialect(), {})
    assert_frame_equal(reading.frame, read(CLEAN).frame)
    assert reading.summary == "Workbook, sheet 'Sheet', header on row 4"
    book.copy_worksheet(book.active).title = "Other"
    book.save(path)
    with pytest.raises(CardcpError, match=re.escape("data.sheet to one of: Sheet, Other")):
        read_table(path, Dialect(), {})
    assert read_table(path, Dialect(sheet=2), {}).dialect.sheet == "Other"


@pytest.mark.parametrize(
    "key", ["separator", "decimal", "encoding", "header", "sheet", "dayfirst", "missing"]
)
def test_a_wrong_key_is_named(key):
    with pytest.raises(CardcpError, match=f"data.{key}"):
        Dialect(**{key: {"not": "plain"}})


def test_a_title_or_a_word_is_not_taken_for_a_named_column(read):
    assert_frame_equal(read("price,,\n" + CLEAN, {"price": "number"}).frame, read(CLEAN).frame)
    with pytest.raises(CardcpError, match="did you mean 'net price'"):
        read("a,b,net price\n1,2,3\n", {"price": "number"})
