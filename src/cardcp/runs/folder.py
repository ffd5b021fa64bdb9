"""A run folder: its name, its lock, its config, and the places of everything in it."""

import copy
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import Timeout

from cardcp import files
from cardcp.errors import CardcpError
from cardcp.progress import Progress
from cardcp.runs import migration
from cardcp.runs.settings import CALIBRATION, SAMPLING, SOURCE, TRAINING, Settings, digest, select

MARK = ".cardcp.lock"  # shows that a command has worked in the folder, even if it left no run
CONFIG = "config.yaml"
SETTINGS = (*TRAINING, *SAMPLING, *CALIBRATION)
REQUIRED = ("format_version", *SETTINGS, "automatic", "fingerprint", "launch", "sources")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Return the folder named by `run`, or else the one that resolved settings derive."""
        if settings["run"] is not None:
            return cls.at(settings["run"])
        data, model = (re.sub(r"[^\w-]", "_", settings[g]["kind"]) for g in ("data", "model"))
        code = digest(select(settings, TRAINING, SOURCE), 8)
        name = f"{model}-split{settings['data']['split']}-seed{settings['seed']}-{code}"
        return cls.at(Path(settings["runs"], data, name))

    @classmethod
    def at(cls, path: object) -> Self:
        """Resolve any `..`: while `x` does not exist, `x/../a` would hide the run in `a`."""
        given = Path(str(path))
        return cls(given.resolve() if ".." in given.parts else given)

    @property
    def whole(self) -> Self:
        """The folder to read: this one, or the new run's while its files are being moved in."""
        return type(self)(files.standing(self.path))

    @property
    def model(self) -> Path:
        return self.whole.path / "model"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def started(self) -> bool:
        return (self.whole.path / CONFIG).is_file()

    @property
    def trained(self) -> bool:
        return (self.model / "model.json").is_file()

    def read_config(self) -> Settings:
        path = self.whole.path / CONFIG
        try:
            config = copy.deepcopy(_parsed(path.read_text(encoding="utf-8-sig")))
        except (yaml.YAMLError, UnicodeError) as error:
            raise self._bad_config("it is not YAML") from error
        if isinstance(config, dict) and "format_version" in config:
            config = migration.config(files.check_version(path, config))
        for key in REQUIRED:
            if not isinstance(config, dict) or key not in config:
                raise self._bad_config(f"it has no {key}")
        return config

    def write_config(
        self,
        settings: Settings,
        automatic: list[str],
        launch: str,
        sources: dict[str, str],
        fingerprint: str,
    ) -> None:
        kept = (*SETTINGS, "trainer", "callbacks", "logger")
        packages = ("cardcp", "torch", "lightning", "numpy", "scikit-learn")
        config = {
            "format_version": files.FORMAT_VERSION,
            **{key: settings[key] for key in kept},
            "automatic": automatic,
            "launch": launch,
            "versions": {name: version(name) for name in packages},
            "sources": sources,
            "fingerprint": fingerprint,  # last, so that a cut-off file is noticed
        }
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        files.write_text(self.path / CONFIG, text)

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
        if self.started:
            return
        entries = {entry.name for entry in self.path.glob("*")} - {".DS_Store"}
        if entries and MARK not in entries:
            raise CardcpError(
                f"{self.path} holds files, but no run. Set run= to a new or empty folder."
            )
        for pattern in (*files.LAYOUT[CONFIG], "model/weights.safetensors"):
            for path in self.path.glob(pattern):
                if not self.started:  # another command may have begun meanwhile
                    files.check_free(path)

    @contextmanager
    def lock(self, progress: Progress) -> Iterator[None]:
        """Hold the folder's lock, after waiting for any other command that has it."""
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / MARK).open("a").close()
        # A command that was suspended until another took over must stop when it wakes.
        lock = files.lease(self.path / files.LEASE, lambda _: signal.raise_signal(signal.SIGTERM))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            with progress("Waiting for another command", None):
                files.wait_for(lock)
        try:
            files.remove_scraps(self.path)
            yield
        finally:
            lock.release()

    def clear(self) -> None:
        """Remove the run, and leave any other files."""
        for path in self.path.glob(f"logs/wandb-*-{files.HEX * 6}.json"):
            path.unlink()
        files.remove_written(self.path / CONFIG)

    def namesakes(self) -> list[Path]:
        """Return the configs of the runs whose derived names differ from this only in the hash."""
        return sorted(self.path.parent.glob(f"{self.path.name[:-8]}*/{CONFIG}"))

    def keep_copy(self) -> Path:
        """Copy the run, without the user's files, to a new folder `earlier/<number>` in it."""
        places = (self.path / "earlier" / str(number) for number in count(1))
        with files.atomic(place := next(each for each in places if not each.exists())) as scratch:
            for file in files.written(self.path / CONFIG):
                files.duplicate(file, scratch / file.relative_to(self.path))
        return place

    def _bad_config(self, reason: str) -> CardcpError:
        return CardcpError(
            f"{self.path / CONFIG} is damaged, or is not a run's config: {reason}. "
            "Restore it from a copy, or set run= to another folder."
        )


@lru_cache(maxsize=8)
def _parsed(text: str) -> Any:
    """A command reads its run's config many times, and parsing YAML is slow."""
    return yaml.safe_load(text)
