"""`kill -9` at 20 random moments. Each time the rerun must give the figures of an unbroken run.

Every other command trains on images. Commands are forked from this process once it has made its
imports, so that the moments fall in the stages. They save a checkpoint after every epoch.
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import cardcp.runs.commands  # noqa: F401
from benchmarks.harness import Targets
from cardcp.cli.main import train
from cardcp.training import callbacks

KILLS = 20
SHORT = ["model.diffusion.epochs=25", "trainer=cpu", "trainer.threads=1", "data.test=0.4"]
MARKS = {  # the first of these that is missing or unfinished shows the stage
    "setting up": "config.yaml",
    "prior": "logs/diffusion.csv",
    "diffusion": "model",
    "calibration and evaluation": "metrics.json",
    "report": "report.html",
}


def main() -> None:
    callbacks.SECONDS_BETWEEN_CHECKPOINTS = 0
    moments, same, stages = random.Random(0), 0, Counter[str]()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _draw_images(folder / "images")
        for keys in (
            ["data=toy_8gaussians", "data.rows=1500", "model.prior.epochs=25", "score=density"],
            ["data=folder", f"data.path={folder}/images", "model.prior.epochs=8", "method=ncp"],
        ):
            runs, start = Path(tempfile.mkdtemp(dir=folder)), time.monotonic()
            _run(runs / "unbroken", keys)
            seconds, killed = time.monotonic() - start, 0
            while killed < KILLS // 2:
                run = Path(tempfile.mkdtemp(dir=runs))
                if _run(run, keys, moments.uniform(0, seconds)) != -signal.SIGKILL:
                    continue  # it finished first
                stages[
                    next((s for s, mark in MARKS.items() if not (run / mark).exists()), "end")
                ] += 1
                same += _run(run, keys) == 0 and _figures(run) == _figures(runs / "unbroken")
                killed += 1
    print("Killed in:", dict(stages))
    targets = Targets()
    targets.check("reruns that finished with the same figures", same, KILLS)
    targets.finish()


def _run(run: Path, keys: list[str], kill_after: float | None = None) -> int:
    if not (child := os.fork()):
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        sys.argv, code = ["train", f"run={run}", *keys, *SHORT], 1
        try:
            train()
            code = 0
        finally:
            os._exit(code)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _figures(run: Path) -> dict[Path, Any]:
    found = {
        path.relative_to(run): json.loads(path.read_text()) for path in run.rglob("metrics.json")
    }
    assert len(found) == 2
    return found


def _draw_images(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for colour in range(3):
        (folder / str(colour)).mkdir(parents=True)
        for i in range(150):
            pixels = generator.integers(0, 240, (16, 16, 3), np.uint8)
            pixels[..., colour] += 10
            Image.fromarray(pixels).save(folder / str(colour) / f"{i}.png")


if __name__ == "__main__":
    main()
