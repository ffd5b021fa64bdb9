"""Sweeps under each launcher: failures, skips, jobs that vanish, and signals."""

import json
import os
import signal
import time
from contextlib import suppress

import pytest

from cardcp.cli import local, signals, slurm
from cardcp.runs import commands
from cardcp.runs.sweep_records import Record
from cardcp.runs.sweep_results import sweep_results

QUICK = ["data=diabetes", "model=prior", "model.prior.epochs=3"]
FAULTY = """
import os, pathlib, signal, time
from dataclasses import dataclass
from cardcp.data.bundled import Bundled

@dataclass(kw_only=True, eq=False, repr=False)
class Faulty(Bundled):
    fault: str = "none"

    def read(self):
        pathlib.Path(f"{self.fault}.threads").write_text(os.getenv("OMP_NUM_THREADS", ""))
        pathlib.Path(f"{self.fault}.gpus").write_text(os.getenv("CUDA_VISIBLE_DEVICES", ""))
        if self.fault == "raises":
            raise KeyError("not ours")
        if self.fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        while self.fault == "waits" and not os.path.exists("none.threads"):
            time.sleep(0.1)  # so that the job falls to the worker that died
        while self.fault == "hangs":
            time.sleep(0.1)
        return super().read()
"""


@pytest.fixture
def faulty(faulty_data):
    """Arguments for a data set whose key `data.fault` makes its job go wrong."""
    return [*faulty_data("faulty", FAULTY), *QUICK[1:]]


@pytest.fixture
def requests(monkeypatch):
    """Collects what jobs ask for, in place of doing it."""
    asked = []
    monkeypatch.setattr(commands, "execute", lambda _, request, __: asked.append(request))
    return asked


def states(tmp_path):
    paths = sorted(max((tmp_path / "runs/.sweeps").iterdir()).glob("jobs/[!.]*.json"))
    return [json.loads(path.read_text())["state"] for path in paths]


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("It never happened.")


def test_any_exception_fails_one_job_and_is_listed_at_the_end(call, faulty, tmp_path):
    ran = call("train", "-m", *faulty, "data.fault=raises,none", "score=residual,aps")
    assert ran.code == 1 and states(tmp_path) == ["failed", "failed", "done", "skipped"]
    assert "Traceback" in ran.err
    assert ran.err.splitlines()[-6:] == [
        "Skipped: score=aps is for classification, and this is regression. Use score=auto.",
        "  data.fault=none score=aps",
        "Failed: KeyError: 'not ours'",
        "  data.fault=raises score=residual",
        "  data.fault=raises score=aps",
        "Jobs: 1 done, 1 skipped, 2 failed. The same command does only what is missing.",
    ]
    record = json.loads(next(tmp_path.glob("runs/.sweeps/*/jobs/0-*.json")).read_text())
    assert record["format_version"] == 3


def test_a_skip_is_no_failure_unless_it_is_all_there_is(call):
    assert "1 done, 1 skipped" in call("train", "-m", *QUICK, "score=residual,aps").ok().err
    call("train", "-m", *QUICK, "score=lac,aps").refused("Every job was skipped", "score=lac")
    call("train", *QUICK, "score=aps").refused("Error: score=aps is for classification")


@pytest.mark.parametrize("again", [["-m"], []])
def test_a_later_success_clears_a_failure(call, tmp_path, requests, monkeypatch, again):
    with monkeypatch.context() as patch:
        patch.setattr(commands, "execute", lambda *_: 1 / 0)
        assert call("train", "-m", *QUICK, "seed=0,1", "trainer=cpu").code == 1
    assert [gap.state for gap in sweep_results(tmp_path / "runs").gaps] == ["failed", "failed"]
    call("train", *again, *QUICK, "seed=0").ok()
    (gap,) = sweep_results(tmp_path / "runs").gaps
    assert "seed=1" in gap.job and "ZeroDivisionError" in gap.reason


def test_a_success_on_other_hardware_hides_no_failure_of_the_same_sweep(call, monkeypatch):
    def execute(command, request, hardware):
        if request.settings["trainer"]["kind"] == "auto":
            raise RuntimeError("no device")

    monkeypatch.setattr(commands, "execute", execute)
    assert call("train", "-m", *QUICK, "trainer=auto,cpu").code == 1


def test_splits_past_a_sets_count_are_skipped_with_one_reason(call):
    ran = call("train", "-m", *QUICK[1:], "data=yacht", "data.split=range(20,28)")
    assert ran.err.count("out of range") == 1 and "and 3 more" in ran.err


def test_local_workers_survive_a_killed_job_and_give_the_metrics_of_one_process(
    call, faulty, tmp_path, monkeypatch
):
    monkeypatch.setattr(local, "cpu_count", lambda: 2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    ran = call("train", *faulty, "hydra/launcher=local", "data.fault=dies,waits,none")
    assert ran.code == 1 and states(tmp_path) == ["failed", "done", "done"]
    assert "It vanished" in ran.err and "done: data.fault=none" in ran.err
    assert (tmp_path / "none.threads").read_text() == "1"
    call("train", *faulty, "run=alone").ok()
    swept = [path.read_text() for path in tmp_path.glob("runs/faulty/*/metrics.json")]
    assert swept == 2 * [(tmp_path / "alone/metrics.json").read_text()]


@pytest.mark.parametrize(
    ("keys", "gpus", "dealt"),
    [
        (["data=diabetes"], 2, "4 5 4 5 4 5 4 5"),
        (["data=cifar10"], 3, "4 5 6"),
        (["data=cifar10", "hydra.launcher.n_jobs=3"], 2, "4 5 4"),
        (["data=cifar10", "trainer=ddp", "trainer.devices=2"], 5, "4,5 6,7"),
        (["data=cifar10", "trainer=ddp"], 2, "4,5"),
        (["data=cifar10", "trainer=cpu"], 2, 10 * "all "),
        (["data=diabetes"], 0, 10 * "all "),
    ],
)
def test_local_workers_are_dealt_over_the_gpus(call, monkeypatch, keys, gpus, dealt):
    workers = []
    monkeypatch.setattr(local, "cpu_count", lambda: 10)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr(local.LocalLauncher, "run", lambda s, jobs: workers.extend(s.workers(jobs)))
    call("train", "hydra/launcher=local", "seed=range(12)", *keys)
    assert [env.get("CUDA_VISIBLE_DEVICES", "all") for env in workers] == dealt.split()


def test_a_local_worker_gets_its_gpus_and_can_start_ranks(call, faulty, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "visible_gpus", lambda: ["98", "99"])  # no machine has these
    call("train", *faulty, "hydra/launcher=local", "trainer.devices=2").ok()
    assert (tmp_path / "none.gpus").read_text() == "98,99"


def test_hydra_run_dir_names_the_run(call, tmp_path):
    call("train", *QUICK, "hydra.run.dir=out/${seed}").ok()
    call("calibrate", "hydra.run.dir=out/0", "alpha=0.2").ok()
    assert len(list(tmp_path.glob("out/0/calibration/*"))) == 2 and not (tmp_path / "runs").exists()


def test_the_jobs_of_one_model_stay_together(call, monkeypatch):
    planned = []
    monkeypatch.setattr(local.LocalLauncher, "run", lambda _, tasks: planned.extend(tasks))
    ran = call("train", *QUICK, "hydra/launcher=local", "method=cp,ncp", "data.split=0,1")
    assert [[task.record.number for task in g] for g in local.by_run(planned)] == [[0, 2], [1, 3]]
    assert ran.code == 1 and "It never started" in ran.err


def test_hydras_own_launcher_reports_failures_too(process, faulty, tmp_path):
    asked = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "data.fault=raises"]
    ran = process("train", "-m", *faulty, *asked)
    assert ran.code == 1 and states(tmp_path) == ["failed"]
    assert "Failed: KeyError: 'not ours'" in ran.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_command(start, faulty, tmp_path, number):
    asked = ["hydra/launcher=local", "hydra.launcher.n_jobs=1", "data.fault=hangs,none"]
    with start("train", *faulty, *asked, cwd=tmp_path) as child:
        try:
            wait_until((tmp_path / "hangs.threads").exists)
        finally:
            child.send_signal(number)
        err = child.communicate(timeout=300)[1]  # until the worker has closed the pipe too
    assert states(tmp_path) == ["stopped", "waiting"]
    assert [gap.state for gap in sweep_results(tmp_path / "runs").gaps] == ["missing", "missing"]
    if number == signal.SIGINT:
        assert child.returncode == 130 and "Stopped" in err and "Traceback" not in err


def test_a_signal_stops_the_sweep_even_if_the_clean_up_fails(call, tmp_path, monkeypatch):
    def execute(command, request, hardware):
        try:
            signals._stop(signal.SIGINT, None)
        finally:
            raise RuntimeError("half set up")

    monkeypatch.setattr(commands, "execute", execute)
    ran = call("train", "-m", *QUICK, "seed=0,1")
    assert ran.code == 130 and "Traceback" not in ran.err
    assert states(tmp_path) == ["stopped", "waiting"]


def test_a_signal_that_is_swallowed_comes_again(call, monkeypatch):
    def execute(*_):
        with suppress(signals.Stopped):
            signals._stop(signal.SIGINT, None)
        wait_until(lambda: sent)

    sent = []
    monkeypatch.setattr(signals, "SECONDS_TO_REPEAT", 0)
    monkeypatch.setattr(os, "kill", lambda *arguments: sent.append(arguments))
    monkeypatch.setattr(commands, "execute", execute)
    assert call("train", *QUICK).code == 130 and sent[0] == (os.getpid(), signal.SIGTERM)


def test_other_ranks_record_nothing(call, requests, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    ran = call("train", "-m", *QUICK, "seed=0,1").ok()
    assert len(requests) == 2 and not ran.out + ran.err and not list(tmp_path.iterdir())


def test_slurm_is_asked_for_a_task_for_each_gpu(call, tmp_path, monkeypatch):
    """Stand-ins for SLURM's commands take the array, and then know nothing of it."""
    (tmp_path / "bin").mkdir()
    for name, line in (("sbatch", "echo Submitted batch job 7"), ("srun", ""), ("squeue", "")):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(slurm, "LAST_LOOKS", 0)
    asked = ["hydra/launcher=slurm_gpus", "trainer.devices=4", "trainer.num_nodes=2"]
    ran = call("train", *QUICK, *asked, "seed=0,1", "method=cp,ncp", "hydra.launcher.partition=a")
    assert ran.code == 1 and "SLURM job 7" in ran.err and states(tmp_path) == ["failed"] * 4
    script = next(tmp_path.glob("runs/.sweeps/*/slurm/*.sh")).read_text().splitlines()
    options = "nodes=2 ntasks-per-node=4 gpus-per-node=4 array=0-1%2 partition=a requeue time=240"
    assert {f"#SBATCH --{option}" for option in options.split()} < set(script)
    assert "--cpus-per-task=8 --kill-on-bad-exit" in script[-1]

    call("train", asked[0], "trainer=ddp").refused("Set trainer.devices")
    call("train", *asked, "+hydra.launcher.colour=red").refused("not submitted", "colour")
    (tmp_path / "bin/sbatch").write_text("#!/bin/sh\necho invalid partition >&2; exit 1\n")
    assert "not submitted: invalid partition" in call("train", *asked).err
    (tmp_path / "bin/sbatch").unlink()
    call("train", *asked).refused("no sbatch", "hydra/launcher=local")


def test_a_bad_number_of_workers(call):
    call("train", "hydra/launcher=local", "hydra.launcher.n_jobs=0").refused("n_jobs is 0")


def test_a_lack_of_memory_is_told_plainly(call, tiny, monkeypatch):
    monkeypatch.setattr("cardcp.runs.commands.execute", lambda *_: bytearray(2**60))
    call("train", *tiny).refused("not enough memory")


def test_splits_and_seeds_reach_every_job_and_any_key_that_refers_to_them(call, monkeypatch):
    jobs = []
    monkeypatch.setattr("cardcp.cli.task.Task._execute", lambda task, _: jobs.append(task.settings))
    monkeypatch.setattr("cardcp.cli.local.LocalLauncher.run", lambda _, ts: [t.run() for t in ts])
    for reference in ([], ["n_samples=${seed}"]):
        call("train", "hydra/launcher=local", "seed=5,6", "data.split=0,1", *reference).ok()
    assert [(job["seed"], job["data"]["split"]) for job in jobs] == [
        (5, 0),
        (5, 1),
        (6, 0),
        (6, 1),
    ] * 2
    assert [job["n_samples"] for job in jobs[4:]] == [5, 5, 6, 6]


def test_a_jobs_key_ignores_settings_that_are_not_used(call, monkeypatch):
    tasks = []
    monkeypatch.setattr("cardcp.cli.task.Task._execute", lambda task, _: tasks.append(task))
    call("train", *QUICK).ok()

    def key(**newer):
        return Record.of("train", tasks[0].settings | newer, 0, "").key

    assert key() == key(a=None, b={}, c={"kind": "auto", "d": None})
    assert len({key(), key(a=0), key(c={"kind": "mlp"}), key(c={"kind": "auto", "d": 1})}) == 4
