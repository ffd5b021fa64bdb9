"""Running the real commands, and judging figures against their targets."""

import json
import math
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cardcp.data.tabular import DataModule
from cardcp.models.base import Model
from cardcp.runs.catalogue import Catalogue
from cardcp.runs.folder import RunFolder
from cardcp.runs.storage import load_model

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Finished:
    folder: Path
    cpu_seconds: float

    @property
    def metrics(self) -> dict[str, Any]:
        return json.loads((self.folder / "metrics.json").read_text())

    def load(self) -> tuple[Model, DataModule]:
        run = RunFolder(self.folder)
        data = Catalogue().build(run.read_config(), "data")
        data.setup()
        return load_model(run.model, Catalogue()), data


@contextmanager
def trained(*arguments: str) -> Iterator[Finished]:
    """Run `train.py` as a process of its own, into a folder that lasts as long as the block."""
    with tempfile.TemporaryDirectory() as folder:
        before = _children_cpu()
        command = [sys.executable, str(ROOT / "train.py"), f"run={folder}", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        yield Finished(Path(folder), _children_cpu() - before)


class Targets:
    """Prints each verdict. `finish` exits non-zero if any target was missed."""

    def __init__(self) -> None:
        self.missed = 0

    def check(
        self, name: str, value: float, low: float = -math.inf, high: float = math.inf
    ) -> None:
        met = low <= value <= high
        self.missed += not met
        bounds = [f"≥ {low:g}"] * (low > -math.inf) + [f"≤ {high:g}"] * (high < math.inf)
        print(f"{'met   ' if met else 'MISSED'} {name}: {value:.4g} (target {', '.join(bounds)})")

    def finish(self) -> None:
        sys.exit(1 if self.missed else 0)


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
