import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from calling import Ran

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def tiny():
    return ["data=diabetes", "model.prior.epochs=10", "model.diffusion.epochs=3"]


@pytest.fixture(scope="session")
def start():
    """Starts a command as a real process."""

    def start(command, *arguments, cwd):
        line = [sys.executable, str(ROOT / f"{command}.py"), *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(line, cwd=cwd, encoding="utf-8", **pipes)

    return start


@pytest.fixture
def process(start, tmp_path):
    """Runs a command as a real process, in the test's own folder."""

    def run(command, *arguments):
        child = start(command, *arguments, cwd=tmp_path)
        out, err = child.communicate(timeout=300)
        return Ran(child.returncode, out, err)

    return run


@pytest.fixture(scope="session")
def trained(call_in, tiny, tmp_path_factory):
    """A run that was trained once. Tests work on a copy."""
    folder = tmp_path_factory.mktemp("trained")
    call_in(folder, "train", *tiny, "run=run", plots=True).ok()
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "run"))


@pytest.fixture(scope="session")
def contents():
    def read(folder):
        paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    return read


@pytest.fixture(scope="session")
def torchrun():
    """The start of a command line that trains on two ranks, which meet on loopback."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ranks = ["--nnodes=1", "--nproc-per-node=2"]
    return [sys.executable, "-m", "torch.distributed.run", *meeting, *ranks, ROOT / "train.py"]
