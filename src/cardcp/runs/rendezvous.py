"""Finding the other ranks of a job, and joining their process group.

Lightning would join only when a Trainer starts, but ranks must agree before that, and predicting
needs no Trainer. Its `SLURMEnvironment` also refuses `srun -n`. So the group is started here, and
Lightning's strategies use it.
"""

import os
import socket
import sys
import weakref
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from cardcp.errors import CardcpError
from cardcp.ranks import Ranks
from cardcp.training.hardware import LARGE_TABLE, Hardware

LOOPBACK = "127.0.0.1"
TIMEOUT = timedelta(minutes=10)  # for a rank that never starts, goes silent, or misses a collective
# `Ranks` waits for as long as the others live: the first may be downloading, or waiting for a lock.
NO_TIMEOUT = timedelta(days=365)


@dataclass(frozen=True)
class World:
    """This process's place among the ranks.

    Attributes:
        sharing: How many ranks share the cores that this process sees.
        address: Where they meet: a file, or a host and a port. Loopback means one machine.
    """

    rank: int
    size: int
    local: int
    sharing: int
    address: Path | tuple[str, int]


def launched_world(hardware: Hardware) -> World | None:
    """Return the ranks that torchrun or srun started, if either did.

    The tasks of an srun are independent jobs, unless the trainer asks for several ranks.
    """
    env, several = os.environ, (hardware.devices, hardware.num_nodes) != (1, 1)
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        size, sharing = int(env["WORLD_SIZE"]), int(env.get("LOCAL_WORLD_SIZE", 1))
        if size == 1 and hardware.local_size > 1:
            return None
        host = LOOPBACK if sharing == size else env["MASTER_ADDR"].replace("localhost", LOOPBACK)
        rank, local, port = int(env["RANK"]), int(env.get("LOCAL_RANK", 0)), int(env["MASTER_PORT"])
    elif several and (size := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1 and not _in_shell():
        step = int(env["SLURM_JOB_ID"]) + 997 * int(env["SLURM_STEP_ID"])  # steps may share a node
        host, port = _first_node(), int(env.get("MASTER_PORT", 15000 + step % 15000))
        rank, local, sharing = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), 1
    else:
        return None
    if several and hardware.devices not in ("auto", size / hardware.num_nodes):
        raise CardcpError(
            f"{size} processes were started, but trainer.devices × trainer.num_nodes is "
            f"{hardware.devices} × {hardware.num_nodes}. Make them agree."
        )
    if host != LOOPBACK and "GLOO_SOCKET_IFNAME" not in env and _host_name_is_loopback():
        raise CardcpError(
            f"Other nodes cannot reach this one by its name, {socket.gethostname()}. "
            "Set GLOO_SOCKET_IFNAME to the network interface that links them, such as eth0."
        )
    if rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # else torchrun serves it
        _serve_store(host, port)
    return World(rank, size, local, sharing, (host, port))


def join(world: World, hardware: Hardware) -> Hardware:
    """Start the default process group, and return this rank's share of the hardware.

    The group sends GPU tensors over NCCL, unless ranks share a GPU, and all else over Gloo.
    """
    cores = int(os.environ.get("SLURM_CPUS_PER_TASK", hardware.cores)) // world.sharing
    ranks = Ranks(world.rank, world.size, world.local)
    hardware = replace(hardware, ranks=ranks, cores=max(1, min(cores, hardware.cores)))
    os.environ.update(RANK=str(world.rank), LOCAL_RANK=str(world.local))
    # Lightning would overrule trainer.threads if this were not set.
    os.environ.setdefault("OMP_NUM_THREADS", str(hardware.threads_for(LARGE_TABLE)))
    if sys.platform == "linux" and (isinstance(world.address, Path) or LOOPBACK in world.address):
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    try:
        store, backend = _store_of_next_job(world), "gloo"
        if (device := hardware.device).type == "cuda":
            torch.cuda.set_device(device)
            gpu = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
            store.set(f"gpu{world.rank}", gpu)
            if len({store.get(f"gpu{rank}") for rank in range(world.size)}) == world.size:
                backend = "cpu:gloo,cuda:nccl"
        distributed.init_process_group(backend, None, TIMEOUT, world.size, world.rank, store)
    except distributed.DistError as error:
        raise _not_connected(world.address, error) from error
    return replace(hardware, ranks=with_new_group(ranks, NO_TIMEOUT))


def with_new_group(ranks: Ranks, timeout: timedelta) -> Ranks:
    """Return these ranks with a Gloo group of their own, which only torch keeps alive.

    `destroy_process_group` then joins its threads. A Gloo thread that frees a tensor while Python
    exits would abort the process.
    """
    group = distributed.new_group(backend="gloo", timeout=timeout)
    return replace(ranks, group=weakref.ref(group))


def _store_of_next_job(world: World) -> Store:
    """The jobs of a sweep share one store, so each gets a prefix."""
    where = world.address
    store = FileStore(str(where)) if isinstance(where, Path) else TCPStore(*where, timeout=TIMEOUT)
    store.set_timeout(TIMEOUT)
    return PrefixStore(f"job{store.add(f'jobs_of_rank{world.rank}', 1)}", store)


@cache
def _serve_store(host: str, port: int) -> Store:
    """Torch would listen on every interface, even for ranks that are all on this machine."""
    try:
        listener = socket.create_server((host, port)).detach() if host == LOOPBACK else None
        # Torch 2.6's libuv server cannot take over a socket.
        own: dict[str, Any] = {"master_listen_fd": listener, "use_libuv": listener is None}
        return TCPStore(host, port, is_master=True, timeout=TIMEOUT, **own)
    except (OSError, distributed.DistError) as error:
        raise _not_connected((host, port), error) from error


def _not_connected(address: Path | tuple[str, int], error: Exception) -> CardcpError:
    where = address if isinstance(address, Path) else f"{address[0]}:{address[1]}"
    return CardcpError(
        f"The processes could not connect at {where}: {error}. Check that each runs this "
        "command, or choose another address with MASTER_ADDR and MASTER_PORT."
    )


def _first_node() -> str:
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        return LOOPBACK
    from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

    first = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
    return os.environ.get("MASTER_ADDR", first)


def _in_shell() -> bool:
    """`srun --pty bash` sets the variables of all its tasks, but only one runs what is typed.

    The tasks of an srun inside that shell inherit its variables, but not its terminal.
    """
    try:
        Path("/dev/tty").open().close()
    except OSError:
        return False
    return os.environ.get("SLURM_TASK_PID") != str(os.getpid())


def _host_name_is_loopback() -> bool:
    """Gloo listens on the address of the host's name, or on loopback if it has none."""
    try:
        return socket.gethostbyname(socket.gethostname()).startswith("127.")
    except socket.gaierror:
        return True
