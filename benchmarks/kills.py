"""Jobs broken at 20 random moments. Each time the rerun must give the metrics of an unbroken run.

    kill     `kill -9` of one process. Every other job trains on images.
    sigterm  SIGTERM on two ranks: in turn to the command, to all its processes, and to each rank.
    error0   An exception on the first of two ranks, in whichever function of ours it next calls.
    error1   Likewise on the second.

Name some of these as arguments, or none for all. Commands and their ranks are forked from this
process once it has made its imports, so that the moments fall in the stages. They save a checkpoint
after every epoch.
"""

import inspect
import json
import os
import random
import select
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import psutil
import torch._dynamo  # noqa: F401  (an optimiser would import it)
from PIL import Image

from benchmarks.harness import Targets
from cardcp.cli.main import train
from cardcp.runs import commands, processes
from cardcp.training import callbacks

BREAKS = 20
SECONDS_TO_END = 30
EXIT_CODES = {"kill": 137, "sigterm": 143, "error0": 1, "error1": 1}
SHORT = ["model.diffusion.epochs=25", "trainer=cpu", "trainer.threads=1", "data.test=0.4"]
TWO_RANKS = ["data=diabetes", "model.prior.epochs=15", "model.diffusion.epochs=10", "n_samples=50"]
TWO_RANKS += ["trainer=ddp_cpu", "trainer.threads=1"]
MARKS = {  # the first of these that is missing shows the stage
    "setting up": "config.yaml",
    "prior": "logs/diffusion.csv",
    "diffusion": "model",
    "calibration and evaluation": "metrics.json",
    "report": "report.html",
}


@dataclass(frozen=True)
class Ended:
    """`seconds` runs from the break until the last of the command's processes has gone."""

    code: int
    seconds: float
    output: str


def main(ways: list[str]) -> None:
    callbacks.SECONDS_BETWEEN_CHECKPOINTS = 0
    processes.CPU_START_METHOD = "fork"
    targets = Targets()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _draw_images(folder / "images")
        alone = [
            ["data=toy_8gaussians", "data.rows=1500", "model.prior.epochs=25", "score=density"],
            ["data=folder", f"data.path={folder}/images", "model.prior.epochs=8", "method=ncp"],
        ]
        for way in ways or EXIT_CODES:
            jobs = [[*keys, *SHORT] for keys in alone] if way == "kill" else [TWO_RANKS]
            _measure(way, jobs, folder, targets)
    targets.finish()


def _measure(way: str, jobs: list[list[str]], folder: Path, targets: Targets) -> None:
    moments, same, stages, ends = random.Random(way), 0, Counter[str](), list[Ended]()
    for done, keys in enumerate(jobs, 1):
        unbroken = Path(tempfile.mkdtemp(dir=folder))
        whole = _run(unbroken, keys)
        assert whole.code == 0, whole.output
        while len(ends) < BREAKS * done // len(jobs):
            run = Path(tempfile.mkdtemp(dir=folder))
            end = _run(run, keys, way, moments.uniform(0, whole.seconds), len(ends))
            if end.code == 0 and "Raising" not in end.output and (run / "report.html").exists():
                continue  # it finished first
            if not _is_right(way, end):
                print(f"Exit code {end.code} after {end.seconds:.0f} s:\n{end.output}")
            ends.append(end)
            stages[next((s for s, mark in MARKS.items() if not (run / mark).exists()), "end")] += 1
            same += _run(run, keys).code == 0 and _metrics(run) == _metrics(unbroken)
    print(f"{way}, in: {dict(stages)}")
    right = sum(_is_right(way, end) for end in ends)
    targets.check(f"{way}: exits with {EXIT_CODES[way]} and the cause", right, BREAKS)
    targets.check(f"{way}: most seconds to end", max(e.seconds for e in ends), high=SECONDS_TO_END)
    targets.check(f"{way}: reruns that finished with the same metrics", same, BREAKS)


def _is_right(way: str, end: Ended) -> bool:
    causes = {"kill": "", "sigterm": "Stopped"}
    cause = causes.get(way, f"Error: Rank {way[-1]} failed with InjectedError")
    return end.code == EXIT_CODES[way] and cause in end.output


def _run(run: Path, keys: list[str], way: str = "", after: float = 0, turn: int = 0) -> Ended:
    (reader, writer), moment = os.pipe(), time.monotonic() + after
    sys.stdout.flush()
    if not (child := os.fork()):
        os.setsid()
        for stream in (1, 2):
            os.dup2(writer, stream)
        sys.stdout = sys.stderr = os.fdopen(writer, "w", buffering=1)
        if way.startswith("error"):
            _raise_on(int(way[-1]), moment)
        sys.argv, code = ["train", f"run={run}", *keys], 1
        try:
            train()
            code = 0
        except SystemExit as stop:
            code = int(stop.args[0])
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(code)
    os.close(writer)
    time.sleep(after)
    if way == "kill":
        os.kill(child, signal.SIGKILL)
    elif way == "sigterm":
        _terminate(child, turn)

    output = b""  # every process of the command holds the pipe open
    while select.select([reader], [], [], 10 * SECONDS_TO_END)[0]:
        output += (more := os.read(reader, 2**16))
        if not more:
            break
    else:
        os.killpg(child, signal.SIGKILL)
    os.close(reader)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return Ended(code if code >= 0 else 128 - code, time.monotonic() - moment, output.decode())


def _terminate(child: int, turn: int) -> None:
    with suppress(psutil.Error):  # it has just finished
        command = psutil.Process(child)
        ranks = [each for each in command.children() if each.cmdline() == command.cmdline()]
        for process in ([command], [command, *ranks], ranks[:1], ranks[1:])[turn % 4] or [command]:
            process.terminate()


class InjectedError(Exception):
    """No code of ours expects it."""


def _raise_on(rank: int, moment: float) -> None:
    execute, source = commands.execute, str(Path(commands.__file__).parents[1])

    def on_call(frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        is_generator = code.co_flags & inspect.CO_GENERATOR  # a finaliser may be closing it
        if event == "call" and code.co_filename.startswith(source) and not is_generator:
            print(f"Raising in {code.co_qualname}", flush=True)
            raise InjectedError

    def armed(command: str, request: Any, hardware: Any) -> Any:
        if hardware.ranks.rank == rank:
            signal.signal(signal.SIGALRM, lambda *_: sys.setprofile(on_call))
            signal.setitimer(signal.ITIMER_REAL, max(1e-3, moment - time.monotonic()))
        try:
            return execute(command, request, hardware)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            sys.setprofile(None)

    commands.execute = armed


def _metrics(run: Path) -> dict[Path, Any]:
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
    main(sys.argv[1:])
