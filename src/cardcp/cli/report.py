"""`cardcp-report`: the tables of all runs under a folder, in the terminal and in files."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

from cardcp.cli import terminal
from cardcp.errors import CardcpError, check_choice
from cardcp.outputs import output_file
from cardcp.report.sweep.as_latex import as_latex
from cardcp.report.sweep.results import SweepResults, bare
from cardcp.report.templates import fill
from cardcp.runs.folder import RunFolder
from cardcp.runs.registry import CONF

WIDTH_OFF_TERMINAL = 200
TOYS = {path.stem for path in (CONF / "data").glob("toy_*.yaml")}
HELP = """\
Gather many runs into the papers' tables: the mean and sd over splits and seeds,
with coverage beside every size, and the jobs that failed or are missing.

  cardcp-report runs=runs
  cardcp-report runs=runs/concrete output=concrete.tex

Keys:
  runs=runs       the folder to search
  output=FILE     one file to write, ending in .html, .csv or .tex;
                  by default all three, as <runs>/report.*
  overwrite=true  also replace a file that this command did not write, or that was edited"""


def report() -> None:
    terminal.tolerate_any_encoding()
    if {"-h", "--help"} & set(sys.argv):
        print(HELP)
        return
    try:
        paths, overwrite = {}, False
        for key, _, value in (argument.partition("=") for argument in sys.argv[1:]):
            if check_choice("A key", key, ["runs", "output", "overwrite"]) == "overwrite":
                overwrite = check_choice(key, value.lower(), ["true", "false"]) == "true"
            elif not value:
                raise CardcpError(f"{key} is empty. Write {key}=<path>.")
            else:  # os.path leaves ~nobody as it is
                paths[key] = Path(os.path.expanduser(value))  # noqa: PTH111
        show_tables(paths.get("runs", Path("runs")), paths.get("output"), overwrite)
    except (CardcpError, OSError) as error:
        terminal.complain("Error", error)
        sys.exit(1)


def show_tables(runs: Path, output: Path | None = None, overwrite: bool = False) -> None:
    # These import pandas, which the other commands' --help need not wait for.
    from cardcp.report.sweep.as_csv import as_csv
    from cardcp.report.sweep.tables import legend, tables
    from cardcp.runs.sweep_results import sweep_results

    outputs, found = _outputs(runs, output), sweep_results(runs)
    for problem in found.problems:
        terminal.complain("Warning", problem)
    shown, notes = tables(found), legend(found)
    if not shown:
        remedy = "Set runs= to their parent."
        raise CardcpError(f"There are no runs with metrics under {runs}. {remedy}")

    console = terminal.console()
    console = console if console.is_terminal else terminal.console(width=WIDTH_OFF_TERMINAL)
    for table in shown:
        console.print()
        terminal.show_table(console, table)
    console.print("", *notes, sep="\n", style="dim")
    unfinished = sum(gap.state != "skipped" for gap in found.gaps)
    page = {"tables": shown, "legend": notes, "unfinished": unfinished, "problems": found.problems}
    texts = {
        ".html": fill("sweep/page.html", title="Results", **page),
        ".csv": as_csv(found),
        ".tex": as_latex(shown, notes),
    }
    contents = {path: texts[path.suffix.lower()].encode() for path in outputs}
    figure = _toys_figure(found) if output is None else None
    contents |= {runs / "toys.png": figure} if figure else {}
    with ExitStack() as stack:  # if one file is refused, none is replaced
        for path, content in contents.items():
            stack.enter_context(output_file(path, "cardcp-report", overwrite)).write_bytes(content)
    console.print(f"Tables: {' '.join(map(str, outputs))}", soft_wrap=True)
    if figure:
        console.print(f"Figure: {runs / 'toys.png'}", soft_wrap=True)


def _toys_figure(found: SweepResults) -> bytes | None:
    """Draw each model's first run on each toy, if there is any."""
    drawn = (e for e in reversed(found.evaluations) if e.metrics.get("qice") is not None)
    runs = {(e.model, bare(e.data)): e.run for e in drawn if e.run and bare(e.data) in TOYS}
    if not runs:
        return None
    from cardcp.report.sweep.toys import toys_png  # they import matplotlib and torch
    from cardcp.runs.storage import load_result

    return toys_png({key: load_result(runs[key], "") for key in sorted(runs)})


def _outputs(runs: Path, output: Path | None) -> list[Path]:
    if output is None:
        # A run's folder already has a report.html.
        page = "tables.html" if RunFolder(runs).started else "report.html"
        return [runs / page, runs / "report.csv", runs / "report.tex"]
    if output.suffix.lower() not in (".html", ".csv", ".tex"):
        raise CardcpError(f"output is {output}. Give it the ending .html, .csv or .tex.")
    if (run := RunFolder(output.resolve().parent)).started and output.resolve() == run.report:
        raise CardcpError(f"{output} is that run's own report. Give output= another name.")
    return [output]
