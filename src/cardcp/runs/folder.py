"""A run folder: its name, its lock, its config, and the places of everything in it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Self

import yaml
from filelock import FileLock, Timeout

from cardcp import files
from cardcp.errors import CardcpError
from cardcp.progress import Progress
from cardcp.runs.settings import (
    ABSENT,
    CALIBRATION,
    SAMPLING,
    SOURCE,
    TRAINING,
    Settings,
    differences,
    digest,
    select,
)

LOCK = ".cardcp.lock"
# All that cardcp writes, in the order in which it is safe to add. Removal goes the other way.
ENTRIES = (
    "config.yaml",
    "logs",
    "checkpoints",
    "cache",
    "trained_on.safetensors",
    "model",
    "rows.safetensors",
    "metrics.json",
    "evaluation",
    "calibration",
    "report.html",
)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Return the folder named by `run`, or else the one that resolved settings derive."""
        if settings["run"] is not None:
            return cls(Path(settings["run"]))
        data, model = (
            re.sub(r"[^\w-]", "_", settings[group]["kind"]) for group in ("data", "model")
        )
        code = digest(select(settings, TRAINING, SOURCE), 8)
        name = f"{model}-split{settings['data']['split']}-seed{settings['seed']}-{code}"
        return cls(Path(settings["runs"], data, name))

    @classmethod
    def at(cls, path: object) -> Self:
        return cls(Path(str(path)))

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def started(self) -> bool:
        return (self.path / "config.yaml").is_file()

    @property
    def trained(self) -> bool:
        return self.model.is_dir()

    def read_config(self) -> Settings:
        path = self.path / "config.yaml"
        try:
            config = yaml.safe_load(path.read_text(encoding="utf-8-sig"))
        except (yaml.YAMLError, UnicodeError) as error:
            raise self._bad_config("it is not YAML") from error
        if isinstance(config, dict) and "format_version" in config:
            config = ABSENT | files.check_version(path, config)
        for key in (
            "format_version",
            *TRAINING,
            *SAMPLING,
            *CALIBRATION,
            "automatic",
            "fingerprint",
        ):
            if not isinstance(config, dict) or key not in config:
                raise self._bad_config(f"it has no {key}")
        return config

    def write_config(
        self, settings: Settings, automatic: list[str], launch: str, fingerprint: str
    ) -> None:
        kept = (*TRAINING, *SAMPLING, *CALIBRATION, "trainer", "callbacks", "logger")
        packages = ("cardcp", "torch", "lightning", "numpy", "scikit-learn")
        config = {
            "format_version": files.FORMAT_VERSION,
            **{key: settings[key] for key in kept},
            "automatic": automatic,
            "launch": launch,
            "versions": {name: version(name) for name in packages},
            "fingerprint": fingerprint,  # last, so that a cut-off file is noticed
        }
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        files.write_text(self.path / "config.yaml", text)

    def mismatches(self, settings: Settings, fingerprint: str | None) -> list[str]:
        """Say how the run in this folder differs from one with these settings and data."""
        config = self.read_config()
        other_rows = (
            ["the data's rows have changed"]
            if fingerprint not in (None, config["fingerprint"])
            else []
        )
        return differences(config, settings) or other_rows

    def check_trained(self) -> None:
        if self.trained and not self.started:
            raise CardcpError(
                f"{self.path} holds a model but no run's config.yaml, as when Python saved it. "
                "Only cardcp-predict and cardcp.load open such a folder."
            )
        if not self.started:
            raise CardcpError(
                f"There is no run in {self.path}. Train it first, or name a trained run's folder."
            )
        if not self.trained:
            raise CardcpError(f"{self.path} has not finished training. Train it again to resume.")

    def check_usable(self) -> None:
        """Refuse a folder that holds someone's files but no run."""
        if self.path.exists() and not self.path.is_dir():
            raise CardcpError(f"{self.path} is a file. Set run= to a folder.")
        entries = {entry.name for entry in self.path.glob("*")} - {".DS_Store"}
        if entries and LOCK not in entries and not self.started:
            raise CardcpError(
                f"{self.path} holds files, but no run. Set run= to a new or empty folder."
            )

    @contextmanager
    def lock(self, progress: Progress) -> Iterator[None]:
        """Be the only command at work in this folder, waiting for any other to finish."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            with progress("Waiting for another command", None):
                lock.acquire()
        try:
            files.remove_scraps(self.path)
            yield
        finally:
            lock.release()

    def clear(self, but: str | None = None) -> None:
        """Remove the run, and leave any other files."""
        for name in reversed(ENTRIES):
            if name != but:
                files.remove(self.path / name)

    def replace_with(self, other: "RunFolder") -> None:
        """Take over the run that was trained in `other`."""
        self.clear(but="logs")  # the ids of wandb's runs stay
        for curves in self.path.glob("logs/*.csv"):
            curves.unlink()
        (self.path / "logs").mkdir(exist_ok=True)
        for path in [*other.path.glob("logs/*.csv"), *(other.path / name for name in ENTRIES)]:
            if path.exists() and path.name != "logs":
                path.rename(self.path / path.relative_to(other.path))
        files.remove(other.path)

    def _bad_config(self, reason: str) -> CardcpError:
        return CardcpError(
            f"{self.path / 'config.yaml'} is damaged, or is not a run's config: {reason}. "
            "Restore it from a copy, or set run= to another folder."
        )
