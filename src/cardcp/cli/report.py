"""`cardcp-report`: the calibrations of all runs under a folder, in the terminal and as CSV."""

import os
import sys
from itertools import groupby
from pathlib import Path

from rich import box
from rich.table import Table

from cardcp import files
from cardcp.cli import terminal
from cardcp.errors import CardcpError, check_choice
from cardcp.report.formats import number, percent
from cardcp.report.sweep import Line, as_csv, gather
from cardcp.runs.survey import survey

HELP = """\
Gather the calibrations of many runs into one table: the mean over splits and
seeds, with coverage beside every size.

  cardcp-report runs=runs
  cardcp-report runs=runs/concrete output=concrete.csv

Keys:
  runs=runs                 the folder to search
  output=<runs>/report.csv  where to write the table"""


def report() -> None:
    terminal.tolerate_any_encoding()
    if {"-h", "--help"} & set(sys.argv):
        print(HELP)
        return
    try:
        paths = {}
        for key, _, value in (argument.partition("=") for argument in sys.argv[1:]):
            check_choice("A key", key, ["runs", "output"])
            if not value:
                raise CardcpError(f"{key} is empty. Write {key}=<path>.")
            paths[key] = Path(os.path.expanduser(value))  # noqa: PTH111  (it leaves ~nobody as is)
        show_table(paths.get("runs", Path("runs")), paths.get("output"))
    except (CardcpError, OSError) as error:
        terminal.complain("Error", error)
        sys.exit(1)


def show_table(runs: Path, output: Path | None = None) -> None:
    output = output or runs / "report.csv"
    if output.suffix.lower() != ".csv":
        raise CardcpError(f"output is {output}. Give it the ending .csv.")
    entries, problems = survey(runs)
    for problem in problems:
        terminal.complain("Warning", problem)
    lines = gather(entries)
    if not lines:
        raise CardcpError(f"There are no calibrated runs under {runs}. Set runs= to their parent.")

    console = terminal.console()
    for (data, model, alpha), some in groupby(lines, lambda l: (l.data, l.model, l.alpha)):  # noqa: E741
        console.print(f"\n{data}, model {model}, target {100 * (1 - alpha):g}%", style="bold")
        console.print(_table(list(some)))
    files.write_text(output, as_csv(lines))
    console.print(f"\nTable: {output}", soft_wrap=True)


def _table(lines: list[Line]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column()
    by_class = any(line.worst_class_coverage is not None for line in lines)
    worst = f"worst\n{'class' if by_class else 'decile'}"
    for title in ("size", "± sd", "coverage", "worst\nslab", worst, "runs", "fell\nback"):
        table.add_column(title, justify="right")
    for line in lines:
        group = line.worst_class_coverage if by_class else line.worst_decile_coverage
        table.add_row(
            line.calibration,
            "–" if line.size is None else number(line.size),
            "–" if line.size_sd is None else f"{line.size_sd:.2g}",
            *(
                "–" if v is None else percent(v)
                for v in (line.coverage, line.worst_slab_coverage, group)
            ),
            str(line.runs),
            str(line.fell_back or ""),
        )
    return table
