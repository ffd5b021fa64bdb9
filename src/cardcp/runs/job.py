"""A command's request, and the job that it becomes: checked settings, data, and their folder."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from lightning.pytorch.loggers.logger import DummyLogger, Logger

from cardcp import tables
from cardcp.conformal.base import Method
from cardcp.conformal.builtin import new_method
from cardcp.data.base import Data
from cardcp.data.columns import names
from cardcp.data.context_columns import ContextColumns
from cardcp.data.new_rows import NewRows, unlabelled
from cardcp.data.rows import same_rows
from cardcp.data.splits import Numbers
from cardcp.data.tabular import DataModule, labelled
from cardcp.errors import CardcpError, UnsuitableError, check_choice
from cardcp.models.base import MakeTrainer
from cardcp.prediction import RowContext
from cardcp.progress import Progress
from cardcp.ranks import Ranks
from cardcp.runs import migration
from cardcp.runs.folder import RunFolder
from cardcp.runs.registry import Registry
from cardcp.runs.settings import CALIBRATION, CONTEXT, DIALECT, TRAINING, Settings, differences
from cardcp.training.hardware import Hardware
from cardcp.training.trainer import trainer_maker

CALIBRATION_ROWS, TEST_ROWS = 1, 2  # their places among the three parts
CHANGED_ROWS = "the data's rows have changed"

Explain = Callable[[Sequence[tuple[str, str]]], None]
"""Shows how a user's file was understood, as pairs of a subject and a few words."""


def keep_quiet(understood: Sequence[tuple[str, str]]) -> None:
    """An `Explain` that shows nothing."""


@dataclass(frozen=True)
class Request:
    """One job of a command. It can be pickled.

    Attributes:
        named: The keys and config groups that the user set.
        launch: An id that all the jobs of one command or sweep share.
        in_sweep: If so, an unused key may be meant for another job, and gives no warning.
    """

    settings: Settings
    named: list[str]
    launch: str
    in_sweep: bool
    registry: Registry
    progress: Progress
    explain: Explain = keep_quiet

    def __post_init__(self) -> None:
        object.__setattr__(self, "registry", self.registry.trusting(self.settings))


class Table(NamedTuple):
    """A run's own table: as it was read, its labelled rows, and each part's row numbers."""

    reading: tables.Reading
    frame: pd.DataFrame
    parts: list[Numbers]


@dataclass(frozen=True)
class Job:
    """A request with its resolved settings, the keys that were `automatic`, its data and its run.

    With `input=`, the data is that file's rows, and the run's own is never read.
    """

    request: Request
    settings: Settings
    automatic: list[str]
    data: Data
    run: RunFolder
    hardware: Hardware

    def __post_init__(self) -> None:
        runs = [self.run, self.source] if self.source else [self.run]
        self.data.cache_folders = tuple(run.path / "cache" for run in runs)

    @property
    def ranks(self) -> Ranks:
        return self.hardware.ranks

    @property
    def registry(self) -> Registry:
        return self.request.registry

    @property
    def source(self) -> RunFolder | None:
        """The run of `model.prior.from`, whose f_φ this one reuses."""
        path = self.settings["model"].get("prior", {}).get("from")
        return None if path is None else RunFolder.at(path)

    def trainer_maker(
        self,
        loggers: Sequence[Logger] = (),
        resumable: bool = True,
        progress: Progress | None = None,
    ) -> MakeTrainer:
        arguments = partial(self._trainer_arguments, [*loggers] or [DummyLogger()])
        checkpoints = self.run.path / "checkpoints" if resumable else None
        progress = progress or self.request.progress
        return trainer_maker(self.hardware, arguments, checkpoints, progress)

    def write_config(self) -> None:
        launch, fingerprint = self.request.launch, self.data.fingerprint
        self.run.write_config(self.settings, self.automatic, launch, self.sources, fingerprint)

    def loggers(self) -> list[Logger]:
        """Build `logger` if it has a `_target_`, or else each entry under it that has one."""
        given = {key: value for key, value in self.settings["logger"].items() if key != "kind"}
        entries = [each for each in given.values() if isinstance(each, dict) and "_target_" in each]
        made = []
        for entry in [given] if given.get("_target_") else entries:
            new = self.registry.instantiate(entry | {"_partial_": True})
            if "save_dir" in signature(new).parameters and not entry.get("save_dir"):
                new = partial(new, save_dir=str(self.run.path / "logs"))
            try:
                made.append(new())
            except (TypeError, ImportError) as error:
                message = f"The logger {entry['_target_']} cannot be made: {error}"
                raise CardcpError(message) from error
        return made

    def calibrator(self) -> Method:
        """Build the method and its score, not yet calibrated."""
        own = {k: v for k, v in self.settings["method"].items() if k not in self.context_keys}
        asked = {key: self.settings[key] for key in (*CALIBRATION, "seed")} | {"method": own}
        kind, score = (self.registry.cls(g, self.settings[g]["kind"]) for g in ("method", "score"))
        method = new_method(kind, score, self.registry.instantiate(asked))
        method.grouped = self.settings["data"].get("group") is not None or self.data.brings_groups
        if self.context_keys and not method._takes_context:
            raise UnsuitableError(
                f"method.{next(iter(self.context_keys))} needs method=cp or ncp. Use one of them."
            )
        return method

    @property
    def context_keys(self) -> dict[str, str]:
        """`method.by`, `.weights` and `.shift`, where set, unless the method has such a field."""
        given = self.settings["method"]
        own = signature(self.registry.cls("method", given["kind"])).parameters
        return {k: str(given[k]) for k in CONTEXT if given.get(k) is not None and k not in own}

    @property
    def columns(self) -> ContextColumns:
        return ContextColumns(self.context_keys.get("by"), self.context_keys.get("weights"))

    @cached_property
    def shift(self) -> torch.Tensor | None:
        """The raw rows of `method.shift`."""
        if (path := self.context_keys.get("shift")) is None:
            return None
        if not self.data.preprocessing.features:
            raise UnsuitableError("method.shift compares the columns of tables. Leave it out.")
        if not Path(path).exists():
            raise CardcpError(f"method.shift is {path}, which does not exist. Correct it.")
        given, named = self.request.settings["data"], self.request.named
        dialect = {key: given[key] for key in DIALECT if f"data.{key}" in named}
        chunks = unlabelled(Path(path), self.data.preprocessing, dialect, [], self.request.progress)
        return torch.cat([chunk[0] for chunk in chunks])

    def context(self, part: int, columns: ContextColumns, known: Sequence[str] = ()) -> RowContext:
        """Read the segments and weights of the calibration or test rows from their table."""
        data, kinds = self.data, columns.kinds(self.data.preprocessing)
        if not kinds:
            return RowContext()
        if isinstance(data, NewRows):
            with warnings.catch_warnings(action="ignore"):  # the first reading gave them
                frame, parts = data.table(kinds), data.parts
        else:
            _, frame, parts = self.table
        for name in kinds:
            key = "method.by" if name == columns.by else "method.weights"
            check_choice(key, name, frame.columns)
        if not len(parts[part]):
            return RowContext()
        return columns.read(frame.iloc[parts[part]], data.preprocessing, known)

    @cached_property
    def table(self) -> Table:
        """The run's own table, read again for the columns that are no inputs."""
        if not isinstance(data := self.data, DataModule):
            raise UnsuitableError("method.by and method.weights name a table's columns.")
        with warnings.catch_warnings(action="ignore"):  # the first reading gave them
            frame = labelled((reading := data.reading()).frame, names(data.target))
            return Table(reading, frame, data._parts(frame))

    @cached_property
    def sources(self) -> dict[str, str]:
        """A hash of the source of each of the user's own parts that decide what is trained."""
        return self.registry.sources(self.settings, TRAINING)

    def other_settings(self, run: RunFolder) -> list[str]:
        """Say how a run's training settings differ from this job's."""
        return differences(run.read_config(), self.settings, self.automatic)

    def mismatches(self, run: RunFolder) -> list[str]:
        """Say how a run's training settings differ from this job's, or else that its rows do."""
        changed = migration.why_rows_differ(run.read_config(), CHANGED_ROWS)
        return self.other_settings(run) or ([] if self._has_rows_of(run) else [changed])

    def outdated(self, run: RunFolder) -> str | None:
        """Say why a started run must be trained again, if it must."""
        config = run.read_config()
        if config["launch"] == self.request.launch:  # another job of this sweep made it
            return None
        if not self._has_rows_of(run):  # another file is a mismatch, and no update of the run
            same_file = config["data"]["path"] == self.settings["data"]["path"]
            return migration.why_rows_differ(config, CHANGED_ROWS) if same_file else None
        before = config["sources"]
        if edited := [key for key, now in self.sources.items() if before.get(key, now) != now]:
            return f"the source of its {', '.join(edited)} has changed"
        return None if run.trained else migration.why_not_resume(config)

    def check_run_matches(self) -> None:
        if mismatches := self.mismatches(self.run):
            listed = "".join(f"\n  {mismatch}" for mismatch in mismatches[:6])
            raise CardcpError(
                f"{self.run.path} holds a run with other settings or data:{listed}\n"
                "Choose another folder with run=, or train again in this one with overwrite=true."
            )

    def _has_rows_of(self, run: RunFolder) -> bool:
        """With `input=` the run's own data is not read, so it cannot differ."""
        stored = run.read_config()["fingerprint"]
        return self.settings["input"] is not None or same_rows(stored, self.data.fingerprint)

    def _trainer_arguments(self, loggers: list[Logger]) -> dict[str, Any]:
        """Return the arguments of one stage's Trainer, with new instances of the callbacks."""
        settings, training = self.settings, self.settings["training"]
        own = {"kind", *(field.name for field in fields(Hardware))}
        given = {key: value for key, value in settings["trainer"].items() if key not in own}
        given |= training.get("trainer", {})
        named = [*(settings["callbacks"] | training.get("callbacks", {})).values()]
        given["callbacks"] = [*named, *(given.get("callbacks") or ())]
        if cls := given.pop("_target_", None):
            given["cls"] = {"_target_": cls, "_partial_": True}
        return {"logger": loggers} | self.registry.instantiate(given)
