"""What became of each job of a sweep: `<runs>/.sweeps/<time>/jobs/<number>-<key>.json`.

Jobs run in any process on any machine, so these files are all that a command knows of them.
"""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Literal, Self

from cardcp import files
from cardcp.errors import CardcpError
from cardcp.report.sweep.results import data_label
from cardcp.runs import migration
from cardcp.runs.settings import SOURCE, Settings, digest, select

SWEEPS = ".sweeps"
LAUNCH_ONLY = ("trainer", "logger", "runs", "overwrite", "objective")  # left out of a job's key

State = Literal["waiting", "running", "stopped", "done", "skipped", "failed"]
ENDED: tuple[State, ...] = ("done", "skipped", "failed")


@dataclass(frozen=True)
class Record:
    """A job's last known state.

    Attributes:
        key: The same for all jobs that ask for the same result.
        job: The arguments that make this job.
        time: When it came into this `state`, in seconds since 1970.
        objective: What it returned to a tuner.
    """

    number: int
    key: str
    job: str
    data: str
    model: str
    split: str
    state: State = "waiting"
    reason: str = ""
    time: float = 0.0
    objective: float | None = None

    @classmethod
    def of(cls, command: str, settings: Settings, number: int, job: str) -> Self:
        data = settings["data"]
        model = "logits" if data["kind"] == "logits" else settings["model"]["kind"]
        key, split = _key(command, settings), str(data["split"])
        return cls(number, key, job, data_label(settings), model, split)

    @classmethod
    def read(cls, path: Path) -> Self:
        content = migration.sweep_record(files.check_version(path, files.read_json(path)))
        try:
            return cls(**{field.name: content[field.name] for field in fields(cls)})
        except KeyError as error:
            raise files.damaged(path, f"it has no {error}") from error

    def path(self, sweep: Path) -> Path:
        return sweep / "jobs" / f"{self.number}-{self.key}.json"

    def write(self, sweep: Path, state: State, reason: str = "") -> None:
        content = asdict(replace(self, state=state, reason=reason, time=time.time()))
        files.write_json(self.path(sweep), {"format_version": files.FORMAT_VERSION, **content})

    def reread(self, sweep: Path) -> Self:
        return self.read(self.path(sweep))


def clear_failures(runs: Path, key: str, own_sweep: Path | None) -> None:
    """Mark a job that has succeeded as done in the other sweeps in which it failed."""
    for path in runs.glob(f"{SWEEPS}/*/jobs/*-{key}.json"):
        with suppress(CardcpError, OSError):  # another's sweep must not fail this job
            record = Record.read(path)
            if record.state != "done" and not (own_sweep and own_sweep.samefile(path.parents[1])):
                record.write(path.parents[1], "done")


def latest_records(runs: Path) -> tuple[list[Record], list[str]]:
    """Return each job's last record, and a sentence for each file that cannot be read."""
    records, problems = [], []
    for path in runs.glob(f"{SWEEPS}/*/jobs/[!.]*.json"):
        try:
            records.append(Record.read(path))
        except CardcpError:
            problems.append(f"{path} is damaged, or is from a newer cardcp. Delete it, or upgrade.")
    # A rerun that was cut short says nothing new about a job that had ended.
    records.sort(key=lambda record: (record.state in ENDED, record.time))
    latest = {record.key: record for record in records}
    return sorted(latest.values(), key=lambda r: (r.data, r.model, r.number)), problems


def _key(command: str, settings: Settings) -> str:
    asked = select(settings, settings.keys() - LAUNCH_ONLY, SOURCE)
    return digest(asked | {"command": "train" if command == "calibrate" else command}, 12)
