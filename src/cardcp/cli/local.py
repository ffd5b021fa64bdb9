"""`hydra/launcher=local`: a sweep's jobs in several processes, which share the cores and GPUs."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe

from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from cardcp.cli.signals import Stopped, stop_on
from cardcp.cli.status import SweepStatus, by_run, close
from cardcp.cli.task import Task, reason_for
from cardcp.errors import CardcpError, check_count

CORE_LIMITS = ("LOKY_MAX_CPU_COUNT", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
TABLE_JOBS_PER_GPU = 4  # a job on images gets a GPU to itself
SECONDS_TO_STOP = 20


class LocalLauncher:
    """Each worker is a pool of one process, since a loky pool breaks when any process dies.

    A worker ends when the command's pipe closes, so it does not outlive a killed command.
    """

    def __init__(self, n_jobs: int = -1, **unknown: object) -> None:
        for key in unknown:
            raise CardcpError(f"The local launcher has no key {key}. It has only n_jobs.")
        self.n_jobs = None if n_jobs == -1 else check_count("hydra.launcher.n_jobs", n_jobs)

    def run(self, tasks: Sequence[Task]) -> None:
        groups, status, workers = deque(by_run(tasks)), SweepStatus(tasks), self.workers(tasks)
        reader, writer = Pipe(duplex=False)
        new_pool = partial(ProcessPoolExecutor, 1, initializer=_start_worker, initargs=(reader,))

        def feed(env: dict[str, str]) -> None:
            pool = new_pool(env=env)
            for task in _taken_from(groups):
                error = pool.submit(_work, task).exception()
                if writer.closed:
                    break
                if died := isinstance(error, BrokenExecutor):
                    pool = new_pool(env=env)
                close(task, reason_for(error) if error and not died else "")
                status.announce([task])
            pool.shutdown()

        with reader, ThreadPoolExecutor(len(workers)) as threads, writer:
            list(threads.map(feed, workers))

    def workers(self, tasks: Sequence[Task]) -> list[dict[str, str]]:
        """Return the environment of each worker, which gives it its share of the machine."""
        on_cpu = all(task.settings["trainer"]["accelerator"] == "cpu" for task in tasks)
        cores, gpus = cpu_count(), [] if on_cpu else visible_gpus()
        count = cores // max(task.ranks or cores for task in tasks)
        gpus_per_job = max(1, *(task.ranks or len(gpus) for task in tasks))
        ends = range(gpus_per_job, len(gpus) + 1, gpus_per_job)
        shares = [",".join(gpus[end - gpus_per_job : end]) for end in ends]
        if shares:
            data = [task.settings["data"] for task in tasks]
            has_images = any("augment" in keys or keys.get("image") for keys in data)
            alone = gpus_per_job > 1 or has_images
            count = min(count, len(shares) * (1 if alone else TABLE_JOBS_PER_GPU))
        count = min(self.n_jobs or max(1, count), len(by_run(tasks)))
        env = {name: os.environ.get(name, str(max(1, cores // count))) for name in CORE_LIMITS}
        dealt = [{"CUDA_VISIBLE_DEVICES": share} for share in shares] or [{}]
        return [env | dealt[worker % len(dealt)] for worker in range(count)]


def visible_gpus() -> list[str]:
    """Return this process's GPUs, as CUDA_VISIBLE_DEVICES names them."""
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def _taken_from(groups: deque[list[Task]]) -> Iterator[Task]:
    """Yield the jobs of one group after another, from a queue that all workers share."""
    with suppress(IndexError):
        while True:
            yield from groups.popleft()


def _start_worker(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # the command takes Ctrl-C, and closes the pipe
    threading.Thread(target=_stop_when_closed, args=(pipe,), daemon=True).start()


def _stop_when_closed(pipe: Connection) -> None:
    pipe.poll(None)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_STOP)
    os._exit(1)


def _work(task: Task) -> None:
    stop_on(signal.SIGTERM)
    try:
        task.run(quiet=True)
    except Stopped as stopped:
        os._exit(int(stopped.args[0]))  # otherwise the pool would keep the process alive
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
