"""Sweeps, ranks and requeues on a real SLURM."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "slurm/train.sbatch"
TINY = ["data=diabetes", "model.prior.epochs=10", "model.diffusion.epochs=3"]
LONG = ["data=diabetes", "model.prior.epochs=10", "model.diffusion.epochs=1500"]

TWO_RANKS = ["trainer=ddp_cpu"]
PATIENCE = 900  # seconds

pytestmark = pytest.mark.needs("sbatch", "srun")


@pytest.fixture(autouse=True)
def cluster(tmp_path, monkeypatch):
    configuration = Path(os.environ["CARDCP_TEST_SLURM"])
    if not configuration.exists():
        pytest.fail("There is no cluster. Run make slurm-start.")
    monkeypatch.setenv("SLURM_CONF", str(configuration))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(tmp_path)
    yield
    shell("scancel", "--name=cardcp")


def shell(*line):
    return subprocess.run(line, capture_output=True, text=True, check=True).stdout.strip()


@contextmanager
def submitted(*arguments):
    """Yield a running command, and the id of its array."""
    line = ["cardcp-train", "hydra/launcher=slurm", *arguments]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as command:
        try:
            said = command.stderr.readline()
            assert said.startswith("SLURM job"), said
            yield command, re.search(r"\d+", said)[0]
        finally:
            command.kill()


def ended(command):
    err = command.communicate(timeout=PATIENCE)[1]
    return command.returncode, err


def wait_until(condition):
    for _ in range(5 * PATIENCE):
        if condition():
            return
        time.sleep(0.2)
    pytest.fail("It never happened.")


def found(pattern):
    return sorted(Path().glob(pattern))


def field(job, name):
    return re.findall(rf"\b{name}=(\S+)", shell("scontrol", "show", "job", job))


def has_left(job):
    return not shell("squeue", "--noheader", f"--jobs={job}")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The metrics of the long job, when nothing stops it."""
    run = tmp_path_factory.mktemp("unbroken")
    shell(Path(sys.executable).with_name("cardcp-train"), *LONG, f"run={run}")
    return json.loads((run / "metrics.json").read_text())


def test_a_sweep_is_an_array_with_an_element_for_each_model():
    grid = ["model.prior.lr=0.01,1e12,0.02", "score=quantile,residual,aps"]
    with submitted(*TINY, *grid) as (command, array):
        code, err = ended(command)
    assert code == 1 and "4 done, 3 skipped, 2 failed" in err and "diverged" in err
    assert sorted(field(array, "JobState")) == ["COMPLETED", "COMPLETED", "FAILED"]
    assert len(found("runs/diabetes/*/model")) == 2
    assert len(found("runs/diabetes/*/calibration/*")) == 4
    assert "Failed: 2" in shell("cardcp-report")


def test_a_cancelled_element_fails_and_the_other_finishes():
    with submitted(*TINY, "seed=0,1") as (command, array):
        shell("scancel", f"{array}_0")
        code, err = ended(command)
    assert code == 1 and "1 done, 1 failed" in err and "cancelled" in err


def test_ctrl_c_cancels_the_array():
    with submitted(*LONG, "seed=0,1,2") as (command, array):
        wait_until(lambda: found("runs/diabetes/*/config.yaml"))
        command.send_signal(signal.SIGINT)
        assert ended(command)[0] == 130
    wait_until(lambda: has_left(array))
    assert set(field(array, "JobState")) == {"CANCELLED"}
    assert "Missing: 3" in shell("cardcp-report")


def test_the_launcher_requeues_a_job_near_its_time_limit(unbroken):
    with submitted(*LONG, "run=run") as (command, job):
        wait_until(lambda: found("run/checkpoints/diffusion/*.ckpt"))
        shell("scancel", "--signal=USR2", job)  # what SLURM sends
        code, err = ended(command)
    assert code == 0, err
    assert field(job, "Restarts") == ["1"]
    assert (
        "".join(log.read_text() for log in found("runs/.sweeps/*/slurm/*.err")).count("Prior") == 1
    )
    assert json.loads(Path("run/metrics.json").read_text()) == unbroken


def test_the_sbatch_script_requeues_itself(unbroken):
    job = shell("sbatch", "--parsable", "--output=log", SCRIPT, *LONG, "run=run")
    wait_until(lambda: found("run/checkpoints/diffusion/*.ckpt") or has_left(job))
    shell("scancel", "--batch", "--signal=USR1", job)
    wait_until(lambda: has_left(job))
    log = Path("log").read_text()
    assert (field(job, "JobState"), field(job, "Restarts")) == (["COMPLETED"], ["1"]), log
    assert log.count("Prior") == 1 and "Stopped" in log
    assert json.loads(Path("run/metrics.json").read_text()) == unbroken


def test_the_launcher_requeues_two_ranks():
    with submitted(*LONG, "model.diffusion.epochs=300", *TWO_RANKS, "run=run") as (command, job):
        wait_until(lambda: found("run/checkpoints/prior/*.ckpt"))
        shell("scancel", "--signal=USR2", job)
        code, err = ended(command)
    assert code == 0 and field(job, "Restarts") == ["1"], err


def test_two_tasks_by_the_launcher():
    with submitted(*TINY, *TWO_RANKS, "score=quantile,residual", "run=run") as (command, job):
        code, err = ended(command)
    assert code == 0, err
    assert (field(job, "NumTasks"), field(job, "JobState")) == (["2"], ["COMPLETED"])
    first, second = (log.read_text() for log in found("runs/.sweeps/*/slurm/*_log.out"))
    assert first.count("The 90% intervals") == 2 and "test rows" not in second


@pytest.mark.parametrize("tasks", ["--ntasks-per-node=2", "--ntasks=2"])
def test_two_tasks_by_sbatch_and_srun(tasks):
    job = shell("sbatch", "--parsable", "--output=log", tasks, SCRIPT, *TINY, *TWO_RANKS)
    wait_until(lambda: has_left(job))
    log = Path("log").read_text()
    assert field(job, "JobState") == ["COMPLETED"], log
    assert log.count("The 90% intervals") == 1


def srun(*line, **keys):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(["srun", "--job-name=cardcp", *line], text=True, **pipes | keys)


def test_srun_n():
    with srun("-n", "2", "cardcp-train", *TINY, *TWO_RANKS) as step:
        log = step.communicate(timeout=PATIENCE)[0]
    assert step.returncode == 0 and log.count("The 90% intervals") == 1, log


def test_srun_n_that_disagrees_with_the_trainer():
    with srun("-n", "2", "cardcp-train", *TINY, *TWO_RANKS, "trainer.devices=3") as step:
        log = step.communicate(timeout=PATIENCE)[0]
    assert step.returncode == 1 and log.count("2 processes were started") == 1, log


def test_sigterm_to_one_task_of_srun_n_stops_both():
    line = f"echo $$ >$SLURM_PROCID.pid; exec cardcp-train {' '.join([*LONG, *TWO_RANKS])} run=run"
    with srun("-n", "2", "sh", "-c", line) as step:
        wait_until(lambda: found("run/checkpoints/prior/*.ckpt") or step.poll() is not None)
        os.kill(int(Path("1.pid").read_text()), signal.SIGTERM)
        log = step.communicate(timeout=PATIENCE)[0]
    assert step.returncode == 143 and log.count("Stopped") == 2 and "Traceback" not in log, log


@pytest.mark.parametrize("launch", ["", "srun --overlap -n 2"])
def test_a_command_typed_in_an_interactive_shell(launch):
    """Alone it starts its own ranks, and under a further srun it joins that one's."""
    typed = f"{launch} cardcp-train {' '.join([*TINY, *TWO_RANKS])} >log 2>&1; exit"
    ours, theirs = pty.openpty()
    script = f'[ "$SLURM_PROCID" = 0 ] || exit 0; {typed}'
    with srun("-n", "2", "--pty", "bash", "-c", script, stdin=theirs, stdout=theirs) as step:
        step.communicate(timeout=PATIENCE)
    for end in (ours, theirs):
        os.close(end)
    log = Path("log").read_text()
    assert step.returncode == 0 and log.count("The 90% intervals") == 1, log
