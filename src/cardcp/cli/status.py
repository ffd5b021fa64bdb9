"""Reads the records of a sweep's jobs, and prints which are done, skipped or failed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from cardcp.cli import terminal
from cardcp.cli.task import Task
from cardcp.report.sweep.results import by_cause
from cardcp.runs.sweep_records import ENDED, Record

VANISHED = {
    "waiting": "It never started: it was cancelled, or its process died first.",
    "running": "It vanished: it was killed, perhaps for lack of memory or time.",
    "stopped": "It was stopped or cancelled before its end.",
}
MOST_NAMED = 5  # jobs that were skipped for one reason


class SweepStatus:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks, self.announced = tasks, set[int]()
        arguments = [set(task.record.job.split(" ")) for task in tasks]
        self.common = set.intersection(*arguments) if len(tasks) > 1 else set()

    def name(self, record: Record) -> str:
        """Return the arguments that tell a job from the others."""
        words = record.job.split(" ")
        return " ".join(word for word in words if word not in self.common) or record.job

    def announce(self, tasks: Iterable[Task]) -> None:
        """Print a line for each of these jobs that has ended since it was last looked at."""
        for task in tasks:
            if task.record.number not in self.announced and (r := current(task)).state in ENDED:
                self.announced.add(r.number)
                count = f"[{len(self.announced)}/{len(self.tasks)}]"
                line = f"{count} {r.state}: {self.name(r)}"
                terminal.console(stderr=True).print(line, soft_wrap=True)

    def list_undone(self, records: Sequence[Record]) -> None:
        undone = by_cause((r.state, r.reason, self.name(r)) for r in records if r.state != "done")
        for state, reason, some in sorted(undone, key=lambda group: group[0] == "failed"):
            shown = some if state == "failed" else some[:MOST_NAMED]
            more = [f"and {len(some) - len(shown)} more"] if len(shown) < len(some) else []
            terminal.complain(state.capitalize(), "\n  ".join([reason, *shown, *more]))
        if undone:
            counts = Counter(record.state for record in records)
            said = ", ".join(f"{counts[state]} {state}" for state in ENDED if counts[state])
            again = " The same command does only what is missing." if counts["failed"] else ""
            terminal.complain("Jobs", f"{said}.{again}")


def current(task: Task) -> Record:
    assert task.sweep is not None
    return task.record.reread(task.sweep)


def close(task: Task, reason: str = "") -> Record:
    """Return a job's last record, after marking it as failed if it has not ended."""
    last = current(task)
    return last if last.state in ENDED else task.note("failed", reason or VANISHED[last.state])


def by_run(tasks: Iterable[Task]) -> list[list[Task]]:
    """Group the jobs that share a model. In parallel, they would only wait for its lock."""
    groups = defaultdict(list)
    for task in tasks:
        groups[task.run_key].append(task)
    return list(groups.values())
