"""Finding the other processes that torchrun or srun started with this command."""

import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from torch import distributed

from cardcp.errors import CardcpError
from cardcp.ranks import Ranks

TIMEOUT = timedelta(minutes=10)  # for a process that never starts, or a node that goes silent


@dataclass(frozen=True)
class World:
    """This process's place among them.

    Attributes:
        sharing: How many of them share the cores that this one sees.
        host, port: Where the first listens.
    """

    rank: int
    size: int
    local: int
    sharing: int
    host: str
    port: int
    one_node: bool


def torchrun_world() -> World | None:
    env = os.environ
    if (size := int(env.get("WORLD_SIZE", 1))) == 1 or "RANK" not in env:
        return None
    local, sharing = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
    host, port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
    one_node = sharing == size or host in ("127.0.0.1", "localhost")
    return World(int(env["RANK"]), size, local, sharing, host, port, one_node)


def srun_world() -> World | None:
    env = os.environ
    if (size := int(env.get("SLURM_STEP_NUM_TASKS", 1))) == 1 or _in_interactive_shell():
        return None
    host, one_node = "127.0.0.1", env.get("SLURM_STEP_NUM_NODES") == "1"
    if not one_node:
        from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

        first = SLURMEnvironment.resolve_root_node_address(env["SLURM_STEP_NODELIST"])
        host = env.get("MASTER_ADDR", first)
    step = int(env["SLURM_JOB_ID"]) + 997 * int(env["SLURM_STEP_ID"])  # steps may share a node
    port = int(env.get("MASTER_PORT", 15000 + step % 15000))
    return World(int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), 1, host, port, one_node)


@cache
def join(world: World) -> Ranks:
    """Connect them over Gloo, once for all the jobs of their command."""
    if world.one_node:
        use_loopback()
    elif "GLOO_SOCKET_IFNAME" not in os.environ and _host_name_is_loopback():
        raise CardcpError(
            f"Other nodes cannot reach this one by its name, {socket.gethostname()}. "
            "Set GLOO_SOCKET_IFNAME to the network interface that links them, such as eth0."
        )
    address = f"tcp://{world.host}:{world.port}"
    try:
        with stop_signals_handled_by(signal.SIG_DFL):  # no Python handler would run in the wait
            distributed.init_process_group("gloo", address, TIMEOUT, world.size, world.rank)
    except RuntimeError as error:
        raise CardcpError(
            f"The {world.size} processes could not connect at {address}: {error} Check that each "
            "runs this command, or choose another address with MASTER_ADDR and MASTER_PORT."
        ) from error
    return Ranks(world.rank, world.size, world.local)


def use_loopback() -> None:
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


@contextmanager
def stop_signals_handled_by(handler: Callable[..., Any] | int) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, former in before.items():
            signal.signal(number, former)


def _in_interactive_shell() -> bool:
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
