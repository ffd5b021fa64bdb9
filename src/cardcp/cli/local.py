"""`hydra/launcher=local`: a sweep's jobs in several processes, which share this machine's cores."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe

from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from cardcp.cli.signals import Stopped, stop_on
from cardcp.cli.tally import VANISHED, Tally, by_run, current
from cardcp.cli.task import Task, reason_for
from cardcp.errors import CardcpError, check_count
from cardcp.runs.sweep_records import ENDED

THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
SECONDS_TO_STOP = 20


class LocalLauncher:
    def __init__(self, n_jobs: int = -1, **unknown: object) -> None:
        for key in unknown:
            raise CardcpError(f"The local launcher has no key {key}. It has only n_jobs.")
        self.n_jobs = None if n_jobs == -1 else check_count("hydra.launcher.n_jobs", n_jobs)

    def run(self, tasks: Sequence[Task]) -> None:
        groups, cores, tally = deque(by_run(tasks)), cpu_count(), Tally(tasks)
        fitting = max(1, cores // max(task.ranks or cores for task in tasks))
        count = min(self.n_jobs or fitting, len(groups))
        with ExitStack() as stack:
            idle = [Worker(_taken_from(groups), count, cores) for _ in range(count)]
            for worker in idle:
                stack.callback(worker.join)
            for worker in idle:  # all are told to stop before any is waited for
                stack.callback(worker.dismiss)
            busy: dict[Future[None], tuple[Worker, Task]] = {}
            while busy := busy | _next_jobs(idle):
                idle = []
                for future in wait(busy, return_when=FIRST_COMPLETED).done:
                    worker, task = busy.pop(future)
                    _settle(task, future.exception())
                    tally.announce([task])
                    idle.append(worker)


@dataclass(eq=False)
class Worker:
    """A process that does jobs in turn. It is a pool of its own, so that its death costs one job.

    The process ends when its pipe closes, and so does not outlive a command that is killed.
    """

    tasks: Iterator[Task]
    workers: int
    cores: int

    def __post_init__(self) -> None:
        self.reader, self.writer = Pipe(duplex=False)
        self.pool = self._new_pool()

    def submit(self, task: Task) -> Future[None]:
        task = replace(task, workers=self.workers)
        try:
            return self.pool.submit(_work, task)
        except BrokenExecutor:
            self.pool = self._new_pool()
            return self.pool.submit(_work, task)

    def dismiss(self) -> None:
        self.writer.close()

    def join(self) -> None:
        self.pool.shutdown()
        self.reader.close()

    def _new_pool(self) -> ProcessPoolExecutor:
        share = str(max(1, self.cores // self.workers))
        limits = {name: os.environ.get(name, share) for name in THREAD_LIMITS}
        return ProcessPoolExecutor(1, initializer=_enlist, initargs=(self.reader,), env=limits)


def _taken_from(groups: deque[list[Task]]) -> Iterator[Task]:
    while groups:
        yield from groups.popleft()


def _next_jobs(idle: list[Worker]) -> dict[Future[None], tuple[Worker, Task]]:
    return {w.submit(task): (w, task) for w in idle if (task := next(w.tasks, None)) is not None}


def _settle(task: Task, error: BaseException | None) -> None:
    """Record a job whose process could not."""
    if (state := current(task).state) not in ENDED:
        died = error is None or isinstance(error, BrokenExecutor | Stopped)
        task.note("failed", reason_for(error) if error and not died else VANISHED[state])


def _enlist(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # the command takes Ctrl-C, and dismisses us
    threading.Thread(target=_end_with, args=(pipe,), daemon=True).start()


def _end_with(pipe: Connection) -> None:
    pipe.poll(None)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_STOP)
    os._exit(1)


def _work(task: Task) -> None:
    stop_on(signal.SIGTERM)
    try:
        task.run(quiet=True)
    except Stopped as stopped:
        os._exit(int(stopped.args[0]))  # the pool would keep the process
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
