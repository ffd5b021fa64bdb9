"""Running the real commands, and judging metrics against their targets."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cardcp.models.base import Model
from cardcp.progress import silent
from cardcp.runs.folder import RunFolder
from cardcp.runs.registry import Registry
from cardcp.runs.resolution import load_data
from cardcp.runs.storage import load_model
from cardcp.training.hardware import Hardware

CPU = Hardware(accelerator="cpu")
ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Cost:
    """What a command took: seconds of CPU and by the clock, and its peak memory."""

    cpu_seconds: float
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        clock = f"{self.seconds:.0f} s by the clock"
        return f"{self.cpu_seconds:.0f} CPU-s, {clock}, {self.gigabytes:.2f} GB"


@dataclass(frozen=True)
class Finished:
    folder: Path
    cost: Cost

    @property
    def cpu_seconds(self) -> float:
        return self.cost.cpu_seconds

    @property
    def metrics(self) -> dict[str, Any]:
        return json.loads((self.folder / "metrics.json").read_text())

    def load(self) -> tuple[Model, Any]:
        run, registry = RunFolder(self.folder), Registry()
        model = load_model(run.model, registry)
        return model, load_data(run.read_config(), [], registry, silent, CPU)[1]


def command(name: str, *arguments: object) -> Cost:
    """Run one of the commands as a process of its own. A failure ends the benchmark."""
    line, start = [sys.executable, str(ROOT / f"{name}.py"), *map(str, arguments)], time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(line, stdout=output, stderr=output)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = status
        if status:
            output.seek(0)
            sys.exit(output.read())
    return Cost(usage.ru_utime + usage.ru_stime, time.monotonic() - start, usage.ru_maxrss / 2**20)


@contextmanager
def trained(*arguments: str) -> Iterator[Finished]:
    """Run `train.py` into a folder that lasts as long as the block."""
    with tempfile.TemporaryDirectory() as folder:
        yield Finished(Path(folder), command("train", f"run={folder}", *arguments))


def kept(folder: Path, *arguments: str) -> Finished:
    """Run `train.py` into a folder that stays, with its cost, so that a rerun only reads it."""
    record = folder.with_suffix(".json")
    if not record.exists():
        cost = command("train", f"run={folder}", "overwrite=true", *arguments)
        record.write_text(json.dumps(asdict(cost)))
    return Finished(folder, Cost(**json.loads(record.read_text())))


class Targets:
    """Prints each verdict. `finish` exits non-zero if any target was missed."""

    def __init__(self) -> None:
        self.missed = 0

    def check(
        self, name: str, value: float, low: float = -math.inf, high: float = math.inf
    ) -> None:
        value, low, high = float(value), float(low), float(high)
        met = low <= value <= high
        self.missed += not met
        bounds = [f"≥ {low:g}"] * (low > -math.inf) + [f"≤ {high:g}"] * (high < math.inf)
        print(f"{'met   ' if met else 'MISSED'} {name}: {value:.4g} (target {', '.join(bounds)})")

    def finish(self) -> None:
        sys.exit(1 if self.missed else 0)
