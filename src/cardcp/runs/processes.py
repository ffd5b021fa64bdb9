"""Getting a job its ranks: by joining those that torchrun or srun started, or by starting some.

Ranks that we start last for one job, so a sweep may vary their number, and a job that fails
leaves nothing behind for the next. They end when the first rank does, however it ends.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from torch import distributed

from cardcp.errors import CardcpError
from cardcp.ranks import Ranks
from cardcp.training.hardware import Hardware, available_cores

PATIENCE = timedelta(days=30)  # the first rank may wait for a lock, or check a million images
SERVE = "from cardcp.runs.processes import serve; serve()"


@contextmanager
def on_ranks(
    hardware: Hardware, jobs: int, work: Callable[..., Any], *arguments: Any
) -> Iterator[Hardware]:
    """Yield the hardware with this process's ranks and cores.

    Args:
        hardware: Says how many ranks there are to be.
        jobs: How many share this machine.
        work: What a rank that is started here runs, given its hardware and the `arguments`.
    """
    cores = max(1, available_cores() // jobs)
    if given := _given_ranks(hardware):
        rank, size, local, beside = given
        cores = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) // beside or max(1, cores // beside)
        yield replace(hardware, ranks=_joined(rank, size, local, hardware.accelerator), cores=cores)
    elif (size := _size_wanted(hardware)) == 1:
        yield replace(hardware, cores=cores)
    else:
        with _started(replace(hardware, cores=max(1, cores // size)), size, work, arguments) as own:
            yield own


def serve() -> None:
    """Be a rank that `on_ranks` started. A failure goes to the first rank, which reports it."""
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    sys.path[:] = pickle.load(sys.stdin.buffer)
    hardware, rank, size, meeting, work, arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    answers.write(b".")
    try:
        work(replace(hardware, ranks=_meet(rank, size, rank, hardware, meeting)), *arguments)
    except Exception as error:
        pickle.dump(error, answers)
    os._exit(0)


def _given_ranks(hardware: Hardware) -> tuple[int, int, int, int] | None:
    """Return the rank, their number, the local rank, and how many share this one's cores."""
    env, wants_several = os.environ, (hardware.devices, hardware.num_nodes) != (1, 1)
    if int(env.get("WORLD_SIZE", 1)) > 1 and "RANK" in env:
        beside = int(env.get("LOCAL_WORLD_SIZE", 1))
        given = int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)), beside
    elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and wants_several:
        given = (
            int(env["SLURM_PROCID"]),
            int(env["SLURM_STEP_NUM_TASKS"]),
            int(env["SLURM_LOCALID"]),
            1,
        )
    else:
        return None
    if (
        wants_several
        and hardware.devices != "auto"
        and given[1] != hardware.devices * hardware.num_nodes
    ):
        raise CardcpError(
            f"{given[1]} processes were started, but trainer.devices × trainer.num_nodes is "
            f"{hardware.devices} × {hardware.num_nodes}. Make them agree."
        )
    return given


def _size_wanted(hardware: Hardware) -> int:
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


@cache
def _joined(rank: int, size: int, local: int, accelerator: str) -> Ranks:
    """Ranks from outside meet once, for all the jobs of their command."""
    meeting = "env://"
    if "RANK" not in os.environ:
        slurm, one_node = SLURMEnvironment(), os.environ.get("SLURM_STEP_NUM_NODES") == "1"
        meeting = f"tcp://{'127.0.0.1' if one_node else slurm.main_address}:{slurm.main_port}"
    if rank:
        warnings.simplefilter("ignore")
    return _meet(rank, size, local, Hardware(accelerator=accelerator), meeting)


def _meet(rank: int, size: int, local: int, hardware: Hardware, meeting: str) -> Ranks:
    """Gloo carries objects. NCCL carries gradients, where each rank has a GPU of its own."""
    if sys.platform == "linux" and (meeting.startswith("file:") or "127.0.0.1" in meeting):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", meeting, PATIENCE, size, rank)
    ranks = Ranks(rank, size, local)
    device = replace(hardware, ranks=ranks).device
    if device.type != "cuda":
        return ranks
    torch.cuda.set_device(device)
    own = socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
    apart = len(set(ranks.each(lambda: own))) == size
    return replace(ranks, gradients=distributed.new_group(backend="nccl")) if apart else ranks


@contextmanager
def _started(
    hardware: Hardware, size: int, work: Callable[..., Any], arguments: tuple[Any, ...]
) -> Iterator[Hardware]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        meeting = f"file://{folder}/ranks"
        others = [stack.enter_context(_process()) for _ in range(1, size)]
        for rank, (_, orders, _) in enumerate(others, 1):
            with suppress(BrokenPipeError):
                orders.write(pickle.dumps(sys.path))
                orders.write(pickle.dumps((hardware, rank, size, meeting, work, arguments)))
                orders.flush()
        if not all(answers.read(1) for _, _, answers in others):
            raise CardcpError("A rank failed to start. Its own error is above.")
        ranks = _meet(0, size, 0, hardware, meeting)
        stack.callback(distributed.destroy_process_group)
        try:
            yield replace(hardware, ranks=ranks)
        except RuntimeError as error:  # as when another rank hangs up
            raise _cause([(process, answers) for process, _, answers in others]) or error from None


@contextmanager
def _process() -> Iterator[tuple[Any, Any, Any]]:
    """In a session of its own, so that Ctrl-C reaches only the first rank."""
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", SERVE], start_new_session=True, **pipes
    ) as process:
        try:
            yield process, process.stdin, process.stdout
        finally:
            process.kill()


def _cause(others: list[tuple[Any, Any]]) -> Exception | None:
    """Return what ended the first of the other ranks that has ended."""
    for rank, (process, answers) in enumerate(others, 1):
        with suppress(subprocess.TimeoutExpired):
            if (code := process.wait(1)) < 0:
                return CardcpError(
                    f"Rank {rank} was ended by {signal.Signals(-code).name}, perhaps for lack of "
                    "memory. Run the same command again to go on from the last checkpoint."
                )
            if answer := answers.read():
                return pickle.loads(answer)
    return None
