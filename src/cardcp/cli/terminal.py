"""The commands' output. Results go to standard output, and all else to standard error."""

import io
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING

from rich import box, progress
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from cardcp.errors import CardcpWarning
from cardcp.progress import Advance
from cardcp.report.tables import Table, elided

if TYPE_CHECKING:
    from cardcp.runs.predicting import Written
    from cardcp.runs.stages import Outcome

MOST_COLUMNS = 30
CONTROLS = dict.fromkeys([*range(32), *range(127, 160)], " ")  # to blank control codes

console = partial(Console, markup=False, highlight=False, emoji=False)


def say(line: str) -> None:
    """Print a line of a result, which may quote a user's text."""
    console().print(line.translate(CONTROLS), soft_wrap=True)


@contextmanager
def bar(label: str, total: int | None, transient: bool = False) -> Iterator[Advance]:
    """A `Progress`. Off a terminal it prints one line, when the stage ends."""
    columns = (
        progress.TextColumn("{task.description:<13}"),
        progress.BarColumn(30),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
    )
    out = console(stderr=True)
    hidden = transient and not out.is_terminal
    with progress.Progress(
        *columns, console=out, refresh_per_second=4, transient=transient, disable=hidden
    ) as shown:
        task = shown.add_task(label, total=total)
        yield partial(shown.advance, task)
        shown.update(task, total=total or 1, completed=total or 1)  # it may have stopped early


def explain(understood: Sequence[tuple[str, str]]) -> None:
    """Show how a user's file was read. Of many columns, the plain numbers are only counted."""
    plain = [pair for pair in understood if pair[1] == "number"]
    if len(understood) > MOST_COLUMNS and plain:
        rest = [pair for pair in understood if pair[1] != "number"]
        understood = [rest[0], (f"{len(plain):,} columns", "number"), *rest[1:]]
    out = console(stderr=True)
    width = min(24, max((len(subject) for subject, _ in understood), default=0))
    for subject, words in understood:
        out.print(f"{subject:<{width}}  {words}".translate(CONTROLS), soft_wrap=True)
    if understood:
        out.print()


def show(outcome: "Outcome", briefly: bool) -> None:
    """Print a job's results, or only one line if `briefly`."""
    from cardcp.report import coverage_words, summary, targets, verdict  # too slow for --help

    out, run_results = console(), outcome.run_results
    if briefly:
        names = ", ".join(result.name for result in run_results.calibrations)
        out.print(f"{run_results.title}: {names or 'done'}", soft_wrap=True)
        return
    out.print()
    reused = " (already trained)" if outcome.reused_model else ""
    out.print(run_results.title + reused, style="bold")
    sentences = []
    for result in run_results.calibrations:
        sentences += coverage_words.sentences(run_results, result)
        sentences += verdict.problems(run_results, result)
    if outcome.updated:  # the model's own metrics are of its test rows, not of these
        sentences.append("It has now been updated with these rows.")
    else:
        show_table(out, summary.comparison(run_results))
        sentences = summary.remarks(run_results) + (sentences or [coverage_words.NOT_CALIBRATED])
    for result in run_results.calibrations:
        for table in targets.target_report(run_results).tables(result):
            out.print()
            show_table(out, table)
    out.print()
    for sentence in sentences:
        out.print(sentence.translate(CONTROLS), soft_wrap=not out.is_terminal)
    out.print(f"Report: {outcome.report}", soft_wrap=True)
    if outcome.calibration:
        keys = f"run={outcome.report.parent}", f"calibration={outcome.calibration}"
        out.print(f"Predict with: cardcp-predict {shlex.join(keys)} input=FILE", soft_wrap=True)
    out.print()


def show_table(out: Console, table: Table) -> None:
    """Print a table. A cell may hold rich's markup or control codes, and is shown as plain text."""

    def text(cell: str) -> Text:
        return Text(cell.translate(CONTROLS), getattr(cell, "style", ""))

    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i, title in enumerate(table.header):
        drawn.add_column(
            text(title), justify="left" if i in table.words else "right", overflow="fold"
        )
    for row in table.rows:
        drawn.add_row(*map(text, row))
    if table.title:
        out.print(text(table.title), style="bold")
    if table.rows:
        out.print(drawn, *table.notes)


def show_written(written: "Written") -> None:
    say(f"Wrote {written.rows:,} rows to {written.path}: {elided(written.columns, 8)}")
    if written.calibration is not None:
        say(f"Calibration: {written.calibration}")
    if written.promise is not None:
        say(f"The answers are the rows that are accepted. {written.promise}")
    if written.coverage is not None:
        what = "The set holds" if "set" in written.columns else "From lower to upper lies"
        if written.enclosing:
            what = "From lower to upper is the span of a region, which holds"
        share = f"{100 * written.coverage:g}% of"
        held = f"the truth for {share}"
        if written.by_share:
            held = f"{share} the true labels, on average over"
        say(f"{what} {held} rows like the calibration rows.")


def tolerate_any_encoding() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # not every terminal can show φ


def complain(kind: str, message: object) -> None:
    if isinstance(message, OSError):
        where = f": {message.filename}" if message.filename else ""
        reason = message.strerror or message
        message = f"{reason}{where}. Check the path, its permissions and the free space."
    console(stderr=True).print(f"{kind}: {message}", soft_wrap=True, style="bold")


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each distinct warning once, as a sentence with no file and line."""
    once = cache(partial(complain, "Warning"))
    with warnings.catch_warnings():
        warnings.simplefilter("always", CardcpWarning)
        warnings.showwarning = lambda message, *_, **__: once(str(message))
        yield
