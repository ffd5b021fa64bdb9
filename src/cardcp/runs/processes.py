"""Running a job on its ranks.

Several ranks are child processes, which last for one job. The command's own process supervises
them and takes no part in their collectives, so it can always end them. Under torchrun or srun
each process supervises one rank, and the supervisors tell each other how their ranks are doing.
"""

import multiprocessing
import os
import pickle
import re
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]
from torch.multiprocessing.spawn import start_processes

from cardcp.errors import CardcpError
from cardcp.ranks import Ranks
from cardcp.runs import rendezvous
from cardcp.runs.rendezvous import World
from cardcp.training.hardware import Hardware, available_cores

T = TypeVar("T")

START_METHOD = "spawn"
TIMEOUT = timedelta(days=30)  # the first rank may wait for a lock, or check a million images
POLL_SECONDS = 0.5
GRACE_SECONDS = 5  # for ranks to end by themselves after an error, and again after SIGTERM
RESUME = "Run the same command again to go on from the last checkpoint."


def on_ranks(hardware: Hardware, jobs: int, work: Callable[[Hardware], T]) -> T:
    """Call `work` on every rank, and return the first's result.

    A signal or an error on any rank ends them all, and is raised again here.

    Args:
        hardware: Says how many ranks there are to be.
        jobs: How many share this machine's cores.
        work: Is given the rank's hardware. It and its result must be picklable.
    """
    world, cores = _world(hardware), max(1, available_cores() // jobs)
    if world:
        size, supervisors = world.size, rendezvous.join(world)
        cores = (int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) or cores) // world.sharing
    elif (size := _local_size(hardware)) > 1:
        supervisors, cores = Ranks(), cores // size
    else:
        return work(replace(hardware, cores=cores))

    received: list[int] = []
    try:
        with (
            rendezvous.stop_signals_handled_by(lambda number, _: received.append(number)),
            tempfile.TemporaryDirectory() as folder,
        ):
            # A sweeper that draws at random gives each supervisor another job.
            work, name = supervisors.first(lambda: (work, uuid.uuid4().hex))
            job = _Job(work, replace(hardware, cores=max(1, cores)), size, world, name, folder)
            return job.supervise(supervisors, received)
    except RuntimeError as error:
        if not _is_about_a_peer(error):
            raise
        raise CardcpError(f"Another process of this job has gone. {RESUME}") from error
    finally:
        for number in received:
            signal.raise_signal(number)


@dataclass(frozen=True)
class _Job:
    """Each rank leaves its result or its error in `folder`."""

    work: Callable[[Hardware], Any]
    hardware: Hardware
    size: int
    world: World | None
    name: str
    folder: str

    def supervise(self, supervisors: Ranks, received: list[int]) -> Any:
        """Return the first rank's result. A signal that stopped anyone is added to `received`."""

        def state() -> str:
            connection.wait([child.sentinel for child in own if child.is_alive()], POLL_SECONDS)
            codes = [child.exitcode for child in own]
            failed, running = any(codes), None in codes
            return "stop" if received else "fail" if failed else "run" if running else "done"

        def ends() -> list[Any]:
            return [*map(self._end, range(len(own)), own), *map(signal.Signals, received)]

        with _children(self._be_rank, 1 if self.world else self.size) as own:
            while (states := set(supervisors.each(state))) in ({"run"}, {"run", "done"}):
                pass
            _wait_for(own, 0 if "stop" in states else GRACE_SECONDS)
            results = [end for some in supervisors.each(ends) for end in some]
        if signals := [end for end in results if isinstance(end, signal.Signals)]:
            received += signals
            raise CardcpError(f"A rank was stopped by {signals[0].name}. {RESUME}")
        if errors := [end for end in results if isinstance(end, Exception)]:
            raise min(errors, key=_is_about_a_peer)
        return results[0]

    def _end(self, index: int, child: BaseProcess) -> Any:
        """Return a rank's result, its error, or the signal that asked it to stop."""
        code, rank = child.exitcode, self.world.rank if self.world else index
        if code is None:
            return None
        if (number := code - 128 if code > 0 else -code) in (signal.SIGTERM, signal.SIGINT):
            return signal.Signals(number)
        if code < 0:
            cause = f"was ended by {signal.Signals(number).name}, perhaps for lack of memory"
        elif (path := Path(self.folder, str(index))).exists():
            return pickle.loads(path.read_bytes())
        else:
            cause = f"exited with {code}"
        return CardcpError(f"Rank {rank} {cause}. {RESUME}")

    def _be_rank(self, index: int) -> None:
        rank, local = (self.world.rank, self.world.local) if self.world else (index, index)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        multiprocessing.set_start_method(None, force=True)  # or data loaders would spawn too
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(local))
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # or Lightning overrules trainer.threads
        path, code = Path(self.folder, str(index)), 1
        try:
            path.write_bytes(pickle.dumps(self.work(self._connect(rank, local))))
            code = 0
        except SystemExit as stop:
            code = stop.code if isinstance(stop.code, int) and stop.code else 1
        except (CardcpError, OSError) as error:
            path.write_bytes(pickle.dumps(error))
        except Exception as error:
            if not _is_about_a_peer(error):
                traceback.print_exception(error)
            cause = f"Rank {rank} failed with {type(error).__name__}: {error}"
            path.write_bytes(pickle.dumps(CardcpError(cause)))
        finally:
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(code)  # closing an NCCL group is a collective, and would wait for the others

    def _connect(self, rank: int, local: int) -> Hardware:
        """Gloo carries objects. NCCL carries gradients, where each rank has a GPU of its own."""
        store: Store
        if self.world:
            store = TCPStore(self.world.host, self.world.port)
        else:
            rendezvous.use_loopback()
            store = FileStore(f"{self.folder}/store", self.size)
        store = PrefixStore(self.name, store)
        distributed.init_process_group("gloo", None, TIMEOUT, self.size, rank, store)
        hardware = replace(self.hardware, ranks=(ranks := Ranks(rank, self.size, local)))
        if (device := hardware.device).type == "cuda":
            torch.cuda.set_device(device)
            own = socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
            if len(set(ranks.each(lambda: own))) == self.size:
                ranks = replace(ranks, gradients=distributed.new_group(backend="nccl"))
        return replace(hardware, ranks=ranks)


def _world(hardware: Hardware) -> World | None:
    """The tasks of an srun are independent jobs, unless the trainer asks for several ranks."""
    several = (hardware.devices, hardware.num_nodes) != (1, 1)
    world = rendezvous.torchrun_world() or (rendezvous.srun_world() if several else None)
    if world and several and hardware.devices not in ("auto", world.size / hardware.num_nodes):
        raise CardcpError(
            f"{world.size} processes were started, but trainer.devices × trainer.num_nodes is "
            f"{hardware.devices} × {hardware.num_nodes}. Make them agree."
        )
    return world


def _local_size(hardware: Hardware) -> int:
    if hardware.num_nodes > 1:
        raise CardcpError(
            f"trainer.num_nodes is {hardware.num_nodes}, but this is the only process. Start the "
            "command with srun or torchrun, or add hydra/launcher=slurm."
        )
    gpus = torch.cuda.device_count() if hardware.device.type == "cuda" else 0
    size = max(1, gpus) if hardware.devices == "auto" else hardware.devices
    if 0 < gpus < size:
        raise CardcpError(f"trainer.devices is {size}, but torch finds {gpus} GPUs. Lower it.")
    return size


@contextmanager
def _children(target: Callable[[int], None], count: int) -> Iterator[list[BaseProcess]]:
    multiprocessing.set_start_method(None, force=True)  # a child would not know joblib's
    with _blocking_signals():
        children = start_processes(target, (), count, False, False, START_METHOD).processes
    try:
        yield children
    finally:
        for end in (BaseProcess.terminate, BaseProcess.kill):
            for child in children:
                end(child)
            _wait_for(children, GRACE_SECONDS)


@contextmanager
def _blocking_signals() -> Iterator[None]:
    """A child inherits the block: Ctrl-C waits for its imports, and submitit's USR2 is not its."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # or its start would lift the block
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR2])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _wait_for(children: list[BaseProcess], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for child in children:
        child.join(max(0, deadline - time.monotonic()))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _is_about_a_peer(error: Exception) -> bool:
    """Such an error is most often only the echo of another rank's."""
    return bool(re.search(r"\b(gloo|nccl)\b|closed by peer", str(error), re.IGNORECASE))
