"""Writing a table chunk by chunk, whole or not at all."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cardcp.errors import CardcpError
from cardcp.outputs import output_file

Append = Callable[[pd.DataFrame], None]

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_BREAKS = re.compile(r'[,;"\t\r\n]')
_NUMBER = re.compile(r"[-+](\d+([.,]\d+)*[.,]?|[.,]\d+)([eE][-+]?\d+)?%?")


@contextmanager
def writing(path: Path, overwrite: bool = False) -> Iterator[Append]:
    """Yield a function that appends rows to `path`, which appears only if the block succeeds.

    Call it at least once. The first frame fixes the columns and their types.
    """
    ending = path.suffix.lower()
    if ending not in (*_SEPARATORS, ".parquet"):
        raise CardcpError(f"{path} cannot be written. End its name in .csv, .tsv or .parquet.")
    with output_file(path, "cardcp-predict", overwrite) as scratch:
        writer = _text(scratch, _SEPARATORS[ending]) if ending in _SEPARATORS else _parquet(scratch)
        with writer as append:
            yield append


@contextmanager
def _text(path: Path, separator: str) -> Iterator[Append]:
    def append(frame: pd.DataFrame) -> None:
        header = [] if stream.tell() else [[_escaped(str(name)) for name in frame.columns]]
        rows = zip(*(_as_text(series) for _, series in frame.items()), strict=True)
        stream.writelines((separator.join(row) or '""') + "\n" for row in chain(header, rows))

    with path.open("w", encoding="utf-8", newline="") as stream:
        yield append


@contextmanager
def _parquet(path: Path) -> Iterator[Append]:
    writer = None

    def append(frame: pd.DataFrame) -> None:
        nonlocal writer
        table = pa.table([pa.array(series) for _, series in frame.items()], names=[*frame.columns])
        writer = writer or stack.enter_context(pq.ParquetWriter(path, table.schema))
        writer.write_table(table.cast(writer.schema))

    with ExitStack() as stack:
        yield append


def _as_text(series: "pd.Series[Any]") -> list[str]:
    spell = repr if series.dtype.kind in "fiu" else lambda value: _escaped(str(value))
    cells = zip(series.tolist(), series.isna().tolist(), strict=True)
    return ["" if is_missing else spell(value) for value, is_missing in cells]


def _escaped(text: str) -> str:
    """Return a cell that a spreadsheet neither splits nor runs as a formula.

    Python's csv module, and so pandas, would leave a semicolon or a lone carriage return unquoted.
    A spreadsheet may start a new cell there, and run it.
    """
    if text.startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if _BREAKS.search(text) else text
