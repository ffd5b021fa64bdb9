"""Excel and OpenDocument workbooks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path

import numpy as np
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from cardcp.errors import CardcpError, suggestion
from cardcp.tables.grid import open_grid
from cardcp.tables.layout import Row
from cardcp.tables.source import Request, Source


def open_workbook(path: Path, request: Request) -> Source:
    """Return the table on one sheet. A formula gives the value that was saved with it."""
    try:
        with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
            sheet = _choose(book, request)
    except CalamineError as error:
        raise CardcpError(
            f"it is not a workbook that can be read ({error}). If it is a zip file, unpack it. "
            "Otherwise save it again, without a password."
        ) from None

    def rows() -> Iterator[Row]:
        return starmap(Row, enumerate(sheet.iter_rows() if sheet.height else [], 1))

    dialect = replace(request.dialect, sheet=sheet.name, separator=None, encoding=None)
    facts = ["Workbook", f"sheet {sheet.name!r}"]
    flatten = partial(np.array, dtype=object)
    return open_grid(rows, flatten, replace(request, dialect=dialect), facts, "row")


def _choose(book: CalamineWorkbook, request: Request) -> CalamineSheet:
    names, given = book.sheet_names, request.dialect.sheet
    if given is None:
        return _only_table(book, request)
    if str(given) in names:
        return book.get_sheet_by_name(str(given))
    if isinstance(given, int) and given <= len(names):
        return book.get_sheet_by_index(given - 1)
    raise CardcpError(f"data.sheet cannot be {given!r}. {suggestion(str(given), names)}")


def _only_table(book: CalamineWorkbook, request: Request) -> CalamineSheet:
    visible = [one.name for one in book.sheets_metadata if one.visible == SheetVisibleEnum.Visible]
    sheets = [book.get_sheet_by_name(name) for name in visible or book.sheet_names]
    tables = [sheet for sheet in sheets if min(sheet.height, sheet.width) > 1]
    tables = tables or [sheet for sheet in sheets if sheet.height] or sheets[:1]
    tables = [sheet for sheet in tables if sheet.name == request.trained.sheet] or tables
    if len(tables) != 1:
        raise CardcpError(
            f"{len(tables)} sheets hold a table. Set data.sheet to one of: "
            f"{', '.join(sheet.name for sheet in tables)}."
        )
    return tables[0]
