"""Jobs on two ranks, and commands that are killed or run out of disk."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import safetensors.torch
import torch

from cardcp.cli import main
from cardcp.runs import rendezvous

TRAIN = Path(__file__).resolve().parents[2] / "train.py"
PETS = ["data=folder", "data.path=pets", "model.prior.epochs=4", "model.diffusion.epochs=1"]
QUICK = ["data=diabetes", "model=prior", "model.prior.epochs=3", "model.prior.tiles=false"]
PROBED = [*QUICK, "trainer=ddp_cpu", "+callbacks.probe._target_=probes.Probe"]
FAULT = "+callbacks.probe.fault"
# `Probe` writes what its rank sees to <rank>.json, and then goes wrong as `fault` says.
PROBES = """
import json, os, pathlib, signal, time
import cardcp, lightning.pytorch as pl, psutil, torch

class Probe(pl.Callback):
    def __init__(self, fault="none"):
        self.fault = fault

    def on_train_start(self, trainer, module):
        rank, sockets = trainer.global_rank, psutil.Process().net_connections()
        seen = {
            "pid": os.getpid(),
            "size": trainer.world_size,
            "threads": torch.get_num_threads(),
            "listens": sorted({s.laddr.ip for s in sockets if s.status == "LISTEN"}),
            "finds_unused": getattr(trainer.strategy.model, "find_unused_parameters", None),
        }
        pathlib.Path(f"{rank}.tmp").write_text(json.dumps(seen))
        os.replace(f"{rank}.tmp", f"{rank}.json")
        if rank == 1 and self.fault in ("raises", "hangs"):
            raise KeyError("not ours")
        if rank == 1 and self.fault == "memory":
            bytearray(2**60)
        if rank == 1 and self.fault.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.fault))
        if self.fault == "diverges":
            for weights in module.parameters():
                weights.data.fill_(float("nan"))
        if self.fault == "hangs":  # as in a collective of NCCL, which no signal interrupts
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self.fault in ("hangs", "waits"):
            time.sleep(1000)

class Noting(cardcp.Denoiser):
    def setup(self, inputs, outputs):
        self.layer = torch.nn.Linear(outputs, outputs)

    def velocity(self, r_t, time, context):
        if self.training and torch.is_grad_enabled():
            print(time.flatten()[:8].tolist(), file=open(f"{os.environ['RANK']}.times", "a"))
        return self.layer(r_t)
"""


@pytest.fixture(autouse=True)
def probes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "probes", raising=False)
    Path("probes.py").write_text(PROBES)


def seen(key):
    return [json.loads(path.read_text())[key] for path in sorted(Path().glob("?.json"))]


def train_as_task(arguments, env, log, timeout):
    os.setsid()  # a task of srun has no terminal
    os.environ.update(env)
    sys.stdout = sys.stderr = Path(log).open("w", buffering=1)  # noqa: SIM115
    sys.argv, rendezvous.TIMEOUT = ["train", *arguments], timeout
    main.train()
    threads = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    Path(log).with_suffix(".threads").write_text(json.dumps(threads))


def srun(*arguments, tasks=(0, 1), timeout=rendezvous.TIMEOUT, **variables):
    """Train with the variables of `srun -n 2`, and return each task's exit code and output.

    The tasks are forked from a process that has made its imports.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = os.environ | {"MASTER_PORT": str(free.getsockname()[1])}
    step = {"JOB_ID": "1", "STEP_ID": "0", "STEP_NUM_TASKS": "2", "STEP_NUM_NODES": "1"}
    context, children = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["cardcp.runs.commands", "torch._dynamo"])
    for task in map(str, tasks):
        own = step | {"PROCID": task, "LOCALID": task} | variables
        given = arguments, env | {f"SLURM_{k}": v for k, v in own.items()}, f"{task}.log", timeout
        children.append(context.Process(target=train_as_task, args=given))
        children[-1].start()
    for child in children:
        child.join(300)
        child.kill()
    return [child.exitcode for child in children], [Path(f"{t}.log").read_text() for t in tasks]


def results(run):
    """Return every figure and threshold, but not the order in which they were made."""
    found = {
        path.relative_to(run): {
            k: v for k, v in json.loads(path.read_text()).items() if not k.endswith("sequence")
        }
        for path in run.rglob("metrics.json")
    }
    for path in run.rglob("calibrator.safetensors"):
        found[path.relative_to(run)] = {
            k: v.tolist() for k, v in safetensors.torch.load_file(path).items()
        }
    return found


def assert_same(ours, theirs):
    """Two processes may round a matrix product differently in its last bit."""
    assert ours.keys() == theirs.keys()
    for path, metrics in ours.items():
        assert metrics.keys() == theirs[path].keys()
        for key, value in metrics.items():
            if isinstance(value, float | list):
                np.testing.assert_allclose(theirs[path][key], value, 1e-6, 1e-6, err_msg=key)
            else:
                assert theirs[path][key] == value, key


def as_one_process(call, run, *keys):
    """Calibrate and evaluate a copy of the run's model again, alone and with no cache."""
    copy = shutil.copytree(
        run,
        run.with_name("copy"),
        ignore=shutil.ignore_patterns("calibration", "cache", "metrics.json"),
    )
    call("calibrate", "-m", "run=copy", "trainer=cpu", "trainer.threads=1", *keys).ok()
    return results(copy)


def test_a_table_on_two_ranks(call, tiny, tmp_path, houses):
    houses(505).to_csv("houses.csv", index=False)
    keys = ["data=table", "data.path=houses.csv", "data.target=price", "data.test=0.2", *tiny[1:]]
    call("train", *keys, "trainer=ddp_cpu", "run=run").ok()
    metrics = results(tmp_path / "run")
    assert metrics[Path("metrics.json")]["n_test"] == 101
    assert_same(metrics, as_one_process(call, tmp_path / "run"))

    # Ranks average their gradients, so f_φ is that of one process, but for rounding and weights.
    call("train", *keys, "trainer=cpu", "run=alone").ok()
    alone = results(tmp_path / "alone")[Path("metrics.json")]
    assert metrics[Path("metrics.json")]["prior_rmse"] == pytest.approx(
        alone["prior_rmse"], rel=0.05
    )

    houses(8293, seed=1).to_csv("new.csv", index=False)  # two pieces, of which one has 101 rows
    call("calibrate", "run=run", "sampler.steps=1", "overwrite=true").ok()
    shutil.rmtree(tmp_path / "run/calibration/cp-quantile-0.1")
    for trainer in ("cpu", "ddp_cpu"):
        call(
            "predict",
            "run=run",
            "input=new.csv",
            "keep=id",
            f"trainer={trainer}",
            f"output={trainer}.csv",
        ).ok()
    assert (tmp_path / "cpu.csv").read_text() == (tmp_path / "ddp_cpu.csv").read_text()
    assert pd.read_csv("ddp_cpu.csv").id.tolist() == pd.read_csv("new.csv").id.tolist()


def test_images_on_two_ranks(call, draw_images, tmp_path):
    draw_images(tmp_path / "pets", count=125)
    call("train", *PETS, "data.test=0.701", "trainer=ddp_cpu", "trainer.threads=1", "run=run").ok()
    call(
        "calibrate", "-m", "run=run", "method=ncp", "method.k=9", "alpha=0.2,0.3", "trainer=ddp_cpu"
    ).ok()
    metrics = results(tmp_path / "run")
    assert metrics[Path("metrics.json")]["n_test"] == 263  # two pieces of features
    assert metrics[Path("metrics.json")]["accuracy"] > 0.9
    as_one_process(call, tmp_path / "run", "method=ncp", "method.k=9", "alpha=0.2,0.3")
    call("calibrate", "run=copy", "trainer=cpu", "trainer.threads=1").ok()
    assert_same(metrics, results(tmp_path / "copy"))
    assert len(metrics) == 7


def test_ranks_draw_different_noise(call, tiny):
    call("train", *tiny, "denoiser._target_=probes.Noting", "n_samples=2", "trainer=ddp_cpu").ok()
    first, second = (Path(f"{rank}.times").read_text().splitlines() for rank in (0, 1))
    assert first and not set(first) & set(second)


def test_a_users_strategy_and_threads_hold_and_only_loopback_listens(call, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    strategy = "+trainer.strategy=ddp_find_unused_parameters_true"
    call("train", *PROBED, strategy, "trainer.threads=3").ok()
    assert seen("size") == [2, 2] and seen("finds_unused") == [True, True]
    assert seen("threads") == [3, 3] and seen("listens") == 2 * [["127.0.0.1"]]


@pytest.mark.parametrize(("limit", "threads"), [("2", 2), ("", 4)])
def test_images_use_every_core_unless_omp_num_threads_says_otherwise(
    call, draw_images, monkeypatch, limit, threads
):
    draw_images(Path("pets"), count=10)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    monkeypatch.setattr("cardcp.runs.processes.available_cores", lambda: 4)
    keys = "model=prior", "model.prior.epochs=1", "data.calibration=0", "trainer=cpu"
    call("train", *PETS[:2], *keys, PROBED[-1]).ok()
    assert seen("threads") == [threads]


@pytest.mark.parametrize(
    ("fault", "code", "cause"),
    [
        ("SIGINT", 130, "Stopped"),
        ("SIGKILL", 1, "Error: Rank 1 was ended by SIGKILL"),
        ("hangs", 1, "Error: Rank 1 failed with KeyError: 'not ours'"),
    ],
)
def test_a_fault_on_one_rank_ends_both(call, fault, code, cause):
    ran = call("train", *PROBED, f"{FAULT}={fault}")
    assert ran.code == code and ran.err.startswith(cause), ran.err
    assert not any(map(psutil.pid_exists, seen("pid")))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_ranks_end_with_their_command_and_the_rerun_finishes(start, call, tiny, tmp_path, number):
    keys = [*tiny[:2], "model.diffusion.epochs=20", "run=run"]
    Path("lightning.py").write_text("raise KeyError('a file of the user')")
    child = start("train", *keys, "trainer=ddp_cpu", cwd=tmp_path)
    while child.poll() is None and not Path("run/checkpoints/prior/last.ckpt").exists():
        time.sleep(0.01)
    child.send_signal(number)
    err = child.communicate(timeout=300)[1]  # the ranks hold the same pipe, so this waits for them
    if number == signal.SIGTERM:
        assert child.returncode == 143 and "Stopped" in err and "Traceback" not in err, err
    Path("lightning.py").unlink()
    (scrap := Path("run/checkpoints/.0123456789ab.tmp")).write_text("half a checkpoint")
    err = call("train", *keys).ok().err
    assert "Prior" not in err and "Diffusion" in err and not scrap.exists()


def test_ctrl_c_while_the_ranks_start(start, tmp_path):
    child = start("train", *PROBED, f"{FAULT}=waits", cwd=tmp_path)
    try:
        while child.poll() is None and len(psutil.Process(child.pid).children()) < 2:
            time.sleep(0.01)
        child.send_signal(signal.SIGINT)
        err = child.communicate(timeout=300)[1]
    finally:
        child.kill()
    assert child.returncode == 130 and "Stopped" in err and "Traceback" not in err, err


def test_under_torchrun_a_sweep_outlives_failed_jobs(torchrun):
    line = [*torchrun, "-m", *PROBED, f"{FAULT}=raises,memory,SIGKILL,diverges,none"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=400)
    assert done.returncode and done.stdout.count("Report:") == 1, done.stderr
    assert "in on_train_start" in done.stderr and "1 done, 4 failed" in done.stderr
    assert len(list(Path("runs/.sweeps").iterdir())) == 1
    for cause in (
        "Rank 1 failed with KeyError: 'not ours'",
        "There is not enough memory",
        "Another rank has died",
        "Training diverged",
    ):
        assert f"Failed: {cause}" in done.stderr


def test_the_tasks_of_srun_are_the_ranks_and_only_the_first_speaks():
    codes, (first, second) = srun(*PROBED)
    assert codes == [0, 0] and first.count("Report:") == 1 and not second, first + second
    assert seen("listens") == 2 * [["127.0.0.1"]]
    for task in "01":  # Gloo's threads can abort the exit. DDP may hold the default group's two
        assert json.loads(Path(f"{task}.threads").read_text()).count("pt_gloo_runloop") <= 2


def test_under_srun_the_first_task_names_another_ranks_error():
    codes, (first, second) = srun(*PROBED, f"{FAULT}=raises")
    assert codes[0] == 1 and "Traceback" not in first and "in on_train_start" in second
    assert first.splitlines()[-1] == "Error: Rank 1 failed with KeyError: 'not ours'"


def test_under_srun_sigterm_to_one_task_stops_both():
    codes, logs = srun(*PROBED, f"{FAULT}=SIGTERM")
    assert codes == [143, 143] and all("Stopped" in log and "Traceback" not in log for log in logs)


def test_a_task_that_never_starts():
    codes, (log,) = srun(*PROBED, tasks=[0], timeout=timedelta(seconds=1))
    assert codes == [1] and "could not connect" in log and "MASTER_PORT" in log, log


def test_a_node_whose_name_is_loopback_is_refused(call, monkeypatch):
    step = {"NUM_TASKS": "4", "NUM_NODES": "2", "NODELIST": "gpu[07-08]", "ID": "0"}
    task = {"JOB_ID": "12", "PROCID": "2", "LOCALID": "0", "TASK_PID": os.getpid()}
    for name, value in ({f"STEP_{k}": v for k, v in step.items()} | task).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr("socket.gethostbyname", lambda _: "127.0.1.1")
    monkeypatch.setattr(rendezvous, "join", pytest.fail)
    call("train", "trainer=ddp_cpu", "trainer.num_nodes=2").refused("Set GLOO_SOCKET_IFNAME")
    call("train", "trainer=ddp_cpu").refused("4 processes were started", "2 × 1")


@pytest.fixture
def nodes():
    """Two network namespaces, which a veth pair links to each other and to nothing else."""

    def ip(line, check=True):
        return subprocess.run(["ip", *line.split()], check=check, capture_output=True).returncode

    names = [f"cardcp-{os.getpid()}-{node}" for node in (0, 1)]
    try:
        link = f"-n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}"
        if any(ip(line, check=False) for line in (*(f"netns add {n}" for n in names), link)):
            pytest.skip("needs the rights to make network namespaces")
        for node, name in enumerate(names, 1):
            for line in (
                f"addr add 10.0.0.{node}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                ip(f"-n {name} {line}")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}", check=False)


@pytest.mark.needs("ip")
def test_one_job_on_two_nodes(nodes, call, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=10.0.0.1",
    ]
    keys = [*tiny, PROBED[-1], "trainer=cpu", "trainer.num_nodes=2", "run=run"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    children = [
        subprocess.Popen(
            ["ip", "netns", "exec", name, *torchrun, f"--node-rank={node}", TRAIN, *keys], **pipes
        )
        for node, name in enumerate(nodes)
    ]
    try:
        logs = [child.communicate(timeout=400)[0] for child in children]
    finally:
        for child in children:
            child.terminate()
    assert [child.returncode for child in children] == [0, 0], logs
    assert [log.count("Report:") for log in logs] == [1, 0]
    assert seen("listens") == [["10.0.0.1"], ["10.0.0.2"]]
    assert_same(results(tmp_path / "run"), as_one_process(call, tmp_path / "run"))


def test_a_full_disk_leaves_the_last_checkpoint(call, tiny, run, tmp_path, monkeypatch):
    write, written = Path.write_bytes, []

    def fill_up(path, content):
        written.append(path)
        if len(written) < 4:
            return write(path, content)
        write(path, content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("cardcp.training.callbacks.SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(Path, "write_bytes", fill_up)
        call("train", *tiny, "run=full").refused("No space left on device", "free space")
    (checkpoint,) = (tmp_path / "full/checkpoints/prior").iterdir()
    assert torch.load(checkpoint, weights_only=True)["epoch"] == 2
    call("train", *tiny, "run=full").ok()
    assert results(tmp_path / "full") == results(run)
