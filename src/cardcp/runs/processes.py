"""Running a job on its ranks, so that it ends in the same way on all of them.

Under torchrun or srun, this process is a rank. Two cases need child processes, which last for one
job. A command that nothing launched starts its own, since Lightning would run the whole command
line again in each. And a launched sweep starts one, since torchrun ends when any rank fails.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from torch import distributed
from torch.multiprocessing.spawn import ProcessExitedException, start_processes

from cardcp.errors import CardcpError
from cardcp.ranks import Ranks
from cardcp.runs import rendezvous
from cardcp.runs.rendezvous import World
from cardcp.training.hardware import Hardware, available_cores

T = TypeVar("T")
Work = Callable[[Hardware], T]

# A fork server imports torch and Lightning once for all ranks and jobs. CUDA needs `spawn`.
CPU_START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
POLL_SECONDS = 0.5
GRACE_SECONDS = 8  # for a rank to clean up after another has failed
RESUME = "Run the same command again to go on from the last checkpoint."


def on_ranks(hardware: Hardware, work: Work[T], in_sweep: bool) -> T:
    """Call `work` on every rank. Return the first rank's result, or raise the earliest error.

    Args:
        work: Is given its rank's hardware. It and its result must be picklable.
    """
    hardware = replace(hardware, cores=available_cores())
    world = rendezvous.launched_world(hardware)
    if world and not in_sweep:
        end = _as_rank(world, hardware, work, lambda end: print(f"Error: {end}", file=sys.stderr))
        # Let Gloo's threads free their last tensors. They need the GIL for that, and torch 2.6
        # holds it while it joins them.
        time.sleep(POLL_SECONDS)
        distributed.destroy_process_group()
        return end
    if not world and hardware.local_size == 1:
        return work(hardware)
    with TemporaryDirectory() as folder:
        if world:
            return _in_children([world], hardware, work, Path(folder))
        size, store = hardware.local_size, Path(folder, "store")
        worlds = [World(rank, size, rank, size, store) for rank in range(size)]
        return _in_children(worlds, hardware, work, Path(folder))


def _as_rank(world: World, hardware: Hardware, work: Work[T], tell: Callable[[Any], object]) -> T:
    """Do one rank's part. If it gets stuck, `tell` is given the job's error before it is killed."""
    hardware = rendezvous.join(world, hardware)
    own, agreed, unexpected = Future[Any](), Future[Any](), None
    watching = rendezvous.with_new_group(hardware.ranks, rendezvous.TIMEOUT), own, agreed, tell
    watcher = threading.Thread(target=_watch, args=watching, daemon=True)
    watcher.start()
    try:
        # A sweeper that draws at random gives each rank another job. All run the first's.
        own.set_result(hardware.ranks.first(lambda: work)(hardware))
    except (CardcpError, OSError, SystemExit) as error:
        own.set_result(error)
    except Exception as error:
        unexpected = error
        cause = f"{type(error).__name__}: {error}"
        own.set_result(CardcpError(f"Rank {world.rank} failed with {cause}"))
    watcher.join()  # a thread that is still inside Gloo when Python exits can abort the process
    if isinstance(end := agreed.result(), BaseException):
        if unexpected and end.args == own.result().args:  # later errors only follow from it
            traceback.print_exception(unexpected)
        raise end
    return end


def _watch(
    ranks: Ranks, own: Future[Any], agreed: Future[Any], tell: Callable[[Any], object]
) -> None:
    """Exchange `own` with the other ranks until all have a result or one has an error.

    This needs a thread, since no signal interrupts a rank that waits in a collective.
    """
    try:
        while not agreed.done():
            ends = ranks.all_gather([own.result()] if wait([own], POLL_SECONDS).done else [])
            if errors := [end for some in ends for end in some if isinstance(end, BaseException)]:
                agreed.set_result(errors[0])
            elif all(ends):
                agreed.set_result(ends[0][0])
    except Exception:
        time.sleep(POLL_SECONDS)  # so that the launcher sees the lost rank end first
        agreed.set_result(CardcpError(f"Another rank has died, or does not answer. {RESUME}"))
    if not wait([own], GRACE_SECONDS).done:
        tell(agreed.result())
        os._exit(1)


def _in_children(worlds: list[World], hardware: Hardware, work: Work[T], folder: Path) -> T:
    """Start a process for each of `worlds`. Each leaves its result or its error in `folder`."""
    method = CPU_START_METHOD if hardware.device.type == "cpu" else "spawn"
    arguments, index = (worlds, hardware, work, folder, dict(os.environ)), 0
    others = set(multiprocessing.active_children())
    try:
        with _ready_for_children():
            children = start_processes(_child, arguments, len(worlds), False, False, method)
        while not children.join(grace_period=GRACE_SECONDS + 1):
            pass
    except ProcessExitedException as first_to_fail:
        index = first_to_fail.error_index
    finally:
        _end(set(multiprocessing.active_children()) - others)  # also if Ctrl-C came as they started

    if (path := folder / str(index)).exists():
        if isinstance(end := pickle.loads(path.read_bytes()), BaseException):
            raise end
        return end
    if -(code := children.processes[index].exitcode) in (signal.SIGTERM, signal.SIGINT):
        signal.raise_signal(-code)
    cause = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    raise CardcpError(f"Rank {worlds[index].rank} {cause}, perhaps for lack of memory. {RESUME}")


def _child(
    index: int, worlds: list[World], hardware: Hardware, work: Work[T], folder: Path, env: Any
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    multiprocessing.set_start_method(None, force=True)  # or data loaders would inherit ours
    gc.freeze()  # or the collector would copy all that the fork server imported
    os.environ.clear()  # the fork server's is that of the first job
    os.environ.update(env)
    leave = partial(_exit_with, folder / str(index))
    try:
        leave(_as_rank(worlds[index], hardware, work, leave))
    except BaseException as error:
        leave(error)


def _exit_with(path: Path, end: object) -> None:
    """Exit at once, since closing an NCCL group would wait for the other ranks."""
    with suppress(OSError):
        path.write_bytes(pickle.dumps(end))
        sys.stdout.flush()
    os._exit(isinstance(end, BaseException))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _end(children: set[BaseProcess]) -> None:
    for child in children:
        child.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    for child in children:
        child.join(max(0, deadline - time.monotonic()))
        child.kill()


@contextmanager
def _ready_for_children() -> Iterator[None]:
    """Set what children inherit as they start."""
    multiprocessing.set_start_method(None, force=True)  # a child would not know joblib's
    if sys.platform == "win32":
        yield
        return
    multiprocessing.set_forkserver_preload(["cardcp.runs.commands", "torch._dynamo"])
    resource_tracker.ensure_running()  # or its start would unblock the signals
    # Ctrl-C must not break a child's imports, and SLURM's USR2 is meant for submitit.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR2])
    os.environ["PYTHONSAFEPATH"] = "1"  # or a lightning.py in the working folder would be imported
    try:
        yield
    finally:
        del os.environ["PYTHONSAFEPATH"]
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
