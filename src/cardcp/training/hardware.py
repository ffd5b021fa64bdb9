"""The keys under `trainer` that choose devices, threads and precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import joblib
import torch

from cardcp.data.loaders import Loading
from cardcp.errors import CardcpError, check_choice, check_count
from cardcp.ranks import Ranks
from cardcp.words import check_word

MOST_THREADS = 8
MOST_WORKERS = 16
LARGE_TABLE = 5_000_000  # numbers. The steps on a smaller one are too small to gain from threads


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A key left as None is chosen by the data and the device.

    Attributes:
        threads: Torch's threads in each process.
        workers: Processes that decode images, for each rank.
        cores: The CPU cores that this process may use. It and `ranks` are not config keys.
    """

    accelerator: str = "auto"
    devices: Any = 1
    num_nodes: int = 1
    precision: Any = None
    threads: int | None = None
    workers: int | None = None
    cores: int = 1
    ranks: Ranks = field(default_factory=Ranks)

    def __post_init__(self) -> None:
        check_word("trainer.accelerator", self.accelerator)
        if self.precision is not None:
            precisions = ["32-true", "32", "bf16-mixed", "16-mixed"]
            check_choice("trainer.precision", str(self.precision), precisions)
        if self.threads is not None:
            check_count("trainer.threads", self.threads)
        if self.workers is not None:
            check_count("trainer.workers", self.workers, least=0)
        if self.devices != "auto":
            check_count("trainer.devices", self.devices)
        check_count("trainer.num_nodes", self.num_nodes)
        if self.accelerator == "gpu" and not _has_gpu():
            raise CardcpError(
                "This trainer needs a GPU, but torch finds no CUDA device. Use trainer=cpu."
            )

    @property
    def device(self) -> torch.device:
        """This rank's device. The index wraps, since a scheduler may show a rank only one GPU."""
        if self.accelerator == "cpu" or not _has_gpu():
            return torch.device("cpu")
        return torch.device("cuda", self.ranks.local % torch.cuda.device_count())

    @property
    def local_size(self) -> int:
        """The number of ranks for a command that neither torchrun nor srun started."""
        if self.num_nodes > 1:
            raise CardcpError(
                f"trainer.num_nodes is {self.num_nodes}, but this is the only process. Start the "
                "command with srun or torchrun, or add hydra/launcher=slurm."
            )
        gpus = torch.cuda.device_count() if self.device.type == "cuda" else 0
        size = max(1, gpus) if self.devices == "auto" else self.devices
        if 0 < gpus < size:
            raise CardcpError(f"trainer.devices is {size}, but torch finds {gpus} GPUs. Lower it.")
        return size

    @property
    def loading(self) -> Loading:
        """The loaders' workers and pinning. On a CPU, workers would take the network's cores."""
        on_gpu = self.device.type == "cuda"
        usual = min(self.cores - 1, MOST_WORKERS) if on_gpu else 0
        return Loading(usual if self.workers is None else self.workers, pinned=on_gpu)

    def threads_for(self, numbers: float) -> int:
        """Return `threads`, or else a count for data of this size, at most OMP_NUM_THREADS."""
        limit = os.environ.get("OMP_NUM_THREADS", "")
        most = min(self.cores, MOST_THREADS, int(limit) if limit.isdecimal() else MOST_THREADS)
        return self.threads or (max(1, most) if numbers >= LARGE_TABLE else 1)

    def precision_for(self, images: bool) -> Any:
        """Only networks that read pixels gain enough from mixed precision to use it unasked."""
        if self.precision is not None or not images or self.device.type != "cuda":
            return self.precision or "32-true"
        return "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"


@cache
def _has_gpu() -> bool:
    """Cached, since the query takes a noticeable share of the time to predict one row."""
    return torch.cuda.is_available()


@cache
def available_cores() -> int:
    """Return how many cores a scheduler, a container or the local launcher leaves this process."""
    return joblib.cpu_count()


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def tf32_matmuls(device: torch.device) -> Iterator[None]:
    """Allow TF32 in a backbone. Distances, thresholds and samplers keep full precision."""
    if device.type != "cuda":
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
