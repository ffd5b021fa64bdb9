"""Sweeps under each launcher: failures, skips, jobs that vanish, and signals."""

import json
import signal
import sys
import time
from pathlib import Path
from signal import signal as set_handler

import pandas as pd
import pytest
import yaml

from cardcp.cli import local, slurm

QUICK = ["data=diabetes", "model=prior", "model.prior.epochs=3", "model.prior.tiles=false"]
FAULTY = [*QUICK, "+callbacks.own._target_=faults.Fault"]
FAULT = "+callbacks.own.fault"
FAULTS = """
import contextlib, os, pathlib, signal, time
import lightning.pytorch as pl

class Fault(pl.Callback):
    def __init__(self, fault="none"):
        self.fault = fault

    def on_fit_start(self, trainer, module):
        pathlib.Path(f"{self.fault}.gpus").write_text(os.getenv("CUDA_VISIBLE_DEVICES", ""))
        if self.fault == "raises" and not os.path.exists("mended"):
            raise KeyError("not ours")
        if self.fault == "once" and not os.path.exists("mended"):
            pathlib.Path("mended").touch()
            raise KeyError("not ours")
        if self.fault == "memory":
            bytearray(2**60)
        if self.fault == "dies":
            signal.raise_signal(signal.SIGKILL)
        if self.fault == "fails_to_stop":
            try:
                signal.raise_signal(signal.SIGINT)
            finally:
                raise RuntimeError("half set up")
        if self.fault == "swallows":
            with contextlib.suppress(SystemExit):
                signal.raise_signal(signal.SIGINT)
        while self.fault in ("hangs", "swallows"):
            time.sleep(0.1)
"""


@pytest.fixture(autouse=True)
def faults(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "faults", raising=False)
    (tmp_path / "faults.py").write_text(FAULTS)


def states(tmp_path):
    paths = sorted(max((tmp_path / "runs/.sweeps").iterdir()).glob("jobs/[!.]*.json"))
    return [json.loads(path.read_text())["state"] for path in paths]


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("It never happened.")


def test_any_exception_fails_one_job_and_is_listed_at_the_end(call, tmp_path):
    ran = call("train", "-m", *FAULTY, f"{FAULT}=raises,none", "score=residual,aps")
    assert ran.code == 1 and states(tmp_path) == ["failed", "skipped", "done", "skipped"]
    assert "Traceback" in ran.err
    assert ran.err.splitlines()[-6:] == [
        "Skipped: score=aps is for classification, and this is regression. Use score=auto.",
        f"  {FAULT}=raises score=aps",
        f"  {FAULT}=none score=aps",
        "Failed: KeyError: 'not ours'",
        f"  {FAULT}=raises score=residual",
        "Jobs: 1 done, 2 skipped, 1 failed. The same command does only what is missing.",
    ]
    record = json.loads(next(tmp_path.glob("runs/.sweeps/*/jobs/0-*.json")).read_text())
    assert record["format_version"] == 3


def test_a_skip_is_no_failure_unless_it_is_all_there_is(call):
    assert "1 done, 1 skipped" in call("train", "-m", *QUICK, "score=residual,aps").ok().err
    call("train", "-m", *QUICK, "score=lac,aps").refused("Every job was skipped", "score=lac")
    call("train", *QUICK, "score=aps").refused("Error: score=aps is for classification")


def test_a_later_success_clears_a_failure_in_a_sweep_or_alone(call, tmp_path):
    keys = *FAULTY, f"{FAULT}=raises"
    assert call("train", "-m", *keys, "seed=0,1,2", "trainer=cpu").code == 1
    Path("mended").touch()
    call("train", "-m", *keys, "seed=0").ok()
    call("train", *keys, "seed=1").ok()
    report = call("report").ok().out
    assert "Failed: 1" in report and "seed=2" in report and "KeyError" in report


def test_a_success_on_other_hardware_hides_no_failure_of_the_same_sweep(call, tmp_path):
    assert call("train", "-m", *FAULTY, f"{FAULT}=once", "trainer=auto,cpu").code == 1
    assert states(tmp_path) == ["failed", "done"]


def test_splits_past_a_sets_count_are_skipped_with_one_reason(call):
    ran = call("train", "-m", *QUICK[1:], "data=yacht", "data.split=range(20,26)")
    assert ran.err.count("out of range") == 1 and "and 1 more" in ran.err


def test_local_workers_survive_a_killed_job_and_give_the_metrics_of_one_process(
    call, tmp_path, monkeypatch
):
    monkeypatch.setattr(local, "visible_gpus", lambda: ["98"])  # no machine has it
    launcher = "hydra/launcher=local", "hydra.launcher.n_jobs=1"
    ran = call("train", *FAULTY, *launcher, f"{FAULT}=dies,none")
    assert ran.code == 1 and states(tmp_path) == ["failed", "done"]
    assert "It vanished" in ran.err and f"done: {FAULT}=none" in ran.err
    assert Path("none.gpus").read_text() == "98"
    call("train", *QUICK, "trainer=cpu", "run=alone").ok()
    (swept,) = tmp_path.glob("runs/diabetes/*/metrics.json")
    assert swept.read_text() == Path("alone/metrics.json").read_text()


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
def test_local_workers_are_dealt_over_the_gpus_and_share_the_cores(
    call, monkeypatch, keys, gpus, dealt
):
    workers = []
    monkeypatch.setattr(local, "cpu_count", lambda: 10)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr(local.LocalLauncher, "run", lambda s, jobs: workers.extend(s.workers(jobs)))
    call("train", "hydra/launcher=local", "seed=range(12)", *keys)
    assert [env.get("CUDA_VISIBLE_DEVICES", "all") for env in workers] == dealt.split()
    assert {env["OMP_NUM_THREADS"] for env in workers} == {str(10 // len(workers))}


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


def test_hydras_own_launcher_reports_failures_too(process, tmp_path):
    ran = process("train", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "alpha=2")
    assert ran.code == 1 and states(tmp_path) == ["failed"]
    assert "Failed: alpha is 2" in ran.err


@pytest.mark.parametrize(
    ("number", "trainer"), [(signal.SIGINT, "ddp_cpu"), (signal.SIGKILL, "cpu")]
)
def test_no_worker_or_rank_outlives_its_command(start, call, tmp_path, number, trainer):
    asked = ["hydra/launcher=local", "hydra.launcher.n_jobs=1", f"trainer={trainer}"]
    with start("train", *FAULTY, *asked, f"{FAULT}=hangs,none", cwd=tmp_path) as child:
        try:
            wait_until((tmp_path / "hangs.gpus").exists)
        finally:
            child.send_signal(number)
        err = child.communicate(timeout=300)[1]  # until the worker has closed the pipe too
    assert states(tmp_path) == ["stopped", "waiting"]
    assert "Missing: 2" in call("report").out
    if number == signal.SIGINT:
        assert child.returncode == 130 and "Stopped" in err and "Traceback" not in err


@pytest.mark.parametrize("fault", ["fails_to_stop", "swallows"])
def test_ctrl_c_stops_a_sweep_whatever_a_library_makes_of_it(call, tmp_path, monkeypatch, fault):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    monkeypatch.setattr(signal, "signal", set_handler)
    try:
        ran = call("train", "-m", *FAULTY, f"{FAULT}={fault},none")
    finally:
        for number, handler in handlers.items():
            set_handler(number, handler)
    assert ran.code == 130 and "Traceback" not in ran.err
    assert states(tmp_path) == ["stopped", "waiting"]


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


def test_a_lack_of_memory_is_told_plainly(call):
    call("train", *FAULTY, f"{FAULT}=memory").refused("not enough memory")


def test_splits_and_seeds_reach_every_job_and_any_key_that_refers_to_them(call, monkeypatch):
    def trained(runs, *keys):
        call("train", *QUICK, "data.calibration=0", "hydra/launcher=local", runs, *keys).ok()
        paths = sorted(Path(runs.partition("=")[2]).glob("*/*/config.yaml"))
        return pd.json_normalize([yaml.safe_load(path.read_text()) for path in paths])

    monkeypatch.setattr(local.LocalLauncher, "run", lambda _, tasks: [t.run() for t in tasks])
    found = trained("runs=a", "seed=5,6", "data.split=1")
    assert found[["seed", "data.split"]].to_numpy().tolist() == [[5, 1], [6, 1]]
    found = trained("runs=b", "data.split=1,2", "model.prior.epochs=${data.split}")
    assert found["model.prior.epochs"].tolist() == [1, 2]
