r"""A sweep as LaTeX tables, to `\input` into a document that uses the package booktabs."""

import re
from collections.abc import Sequence
from dataclasses import replace

from cardcp.report.tables import Table

MOST_ROWS = 20  # of a table of words, which must fit on a page
PAGE_ROWS = 36  # of a table of numbers, which then continues on the next page
SPELLINGS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ they would be its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "f_φ": r"$f_\phi$",
    "φ": r"$\phi$",
    "α": r"$\alpha$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "∞": r"$\infty$",
    "†": r"$^\dagger$",
    "–": "--",
}
STYLES = {"bold": r"\textbf{%s}", "dim": r"\textit{%s}"}


def as_latex(tables: Sequence[Table], legend: Sequence[str]) -> str:
    head = "".join(f"% {comment}\n" for comment in [r"Needs \usepackage{booktabs}.", *legend])
    return "\n".join([head, *map(_pages, tables)])


def _pages(table: Table) -> str:
    """LaTeX holds only a few dozen waiting tables, so each full page is flushed."""
    if len(table.header) == len(table.words) or len(table.rows) <= PAGE_ROWS:
        return _table(table)
    rest = replace(table, title=f"{table.title}, continued", notes=())
    return "\\clearpage\n".join(
        _table(replace(rest if start else table, rows=table.rows[start : start + PAGE_ROWS]))
        for start in range(0, len(table.rows), PAGE_ROWS)
    )


def _table(table: Table) -> str:
    words, rows, notes = len(table.words), table.rows, list(table.notes)
    metrics = len(table.header) - words
    columns = "l" * words + "r" * metrics if metrics else r"p{.45\linewidth}" * words
    if not metrics and len(rows) > MOST_ROWS:
        rows, notes = rows[:MOST_ROWS], [*notes, f"The first {MOST_ROWS} are shown."]
    lines = [
        r"\begin{table}[!htbp]",
        r"\centering\small",
        rf"\caption{{{escape('. '.join([table.title, *notes]))}}}",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        _row(table.header),
        r"\midrule",
        *map(_row, rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _row(cells: Sequence[str]) -> str:
    return " & ".join(map(_cell, cells)) + r" \\"


def _cell(cell: str) -> str:
    text = r"\quad " * cell.startswith(" ") + re.sub(r"^-(?=\d)", "$-$", escape(cell))
    return STYLES.get(getattr(cell, "style", ""), "%s") % text


def escape(text: str) -> str:
    """Return LaTeX that prints `text` on one line, whatever it holds."""
    printable = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return re.sub("f_φ|.", lambda found: SPELLINGS.get(found[0], found[0]), printable)
