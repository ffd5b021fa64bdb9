"""What a person sees. Results go to standard output, and all else to standard error."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from rich import box, progress
from rich.console import Console
from rich.table import Table

from cardcp.errors import CardcpWarning
from cardcp.progress import Advance

if TYPE_CHECKING:
    from cardcp.runs.stages import Outcome

console = partial(Console, markup=False, highlight=False, emoji=False)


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


def show(outcome: "Outcome") -> None:
    from cardcp.report import summary  # not needed for --help or for an early error

    out, findings = console(), outcome.findings
    out.print()
    reused = " (already trained)" if outcome.reused_model else ""
    out.print(findings.title + reused, style="bold")
    comparison = summary.comparison(findings)
    if comparison.rows:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        table.add_column()
        for title in comparison.header[1:-1]:
            table.add_column(title, justify="right")
        table.add_column(style="dim")
        for row in comparison.rows:
            table.add_row(*row)
        out.print(table)
    sentences = [summary.coverage_sentence(findings, result) for result in findings.calibrations]
    out.print()
    for sentence in summary.remarks(findings) + (sentences or [summary.NOT_CALIBRATED]):
        out.print(sentence, soft_wrap=not out.is_terminal)
    out.print(f"Report: {outcome.report}\n", soft_wrap=True)


def show_briefly(outcome: "Outcome") -> None:
    """One line for a job of an experiment, whose table comes at the end."""
    names = ", ".join(result.name for result in outcome.findings.calibrations)
    console().print(f"{outcome.findings.title}: {names or 'not calibrated'}", soft_wrap=True)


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
    """Show our own warnings as a sentence each, with no file and line."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", CardcpWarning)
        warnings.showwarning = lambda message, *_, **__: complain("Warning", message)
        yield
