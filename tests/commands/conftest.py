import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from hydra._internal.hydra import Hydra

from cardcp.cli import main, report

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Ran:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self

    def refused(self, *phrases):
        """It failed in a few lines, with no traceback, and said these things."""
        assert self.code == 1, self.out
        assert "Traceback" not in self.err and "executing job" not in self.err
        assert len(self.err.splitlines()) <= 8, self.err
        for phrase in phrases:
            assert phrase in self.err, self.err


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


@pytest.fixture
def quick_hydra(monkeypatch):
    """Parse YAML in C, and skip Hydra's first composition where it could find no `hydra.mode`."""
    get_mode = Hydra.get_mode

    def mode(self, config_name, overrides):
        may_have_one = re.search("experiment|hydra| -(c|-config)", " ".join(sys.argv))
        return get_mode(self, config_name, overrides) if may_have_one else None

    monkeypatch.setattr(Hydra, "get_mode", mode)
    monkeypatch.setattr(yaml, "SafeLoader", yaml.CSafeLoader)


@pytest.fixture
def call(request, quick_hydra, tmp_path, monkeypatch, capsys):
    """Runs a command's entry point in this process, which saves five seconds of imports.

    Its reports have all their text, but plots only under the marker `plots`.
    """
    monkeypatch.setattr("cardcp.report.page._recent", {})
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("cardcp.report.page._draw", lambda plots: [])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")  # so that it is restored

    def run(command, *arguments):
        monkeypatch.setattr(sys, "argv", [command, *map(str, arguments)])
        try:
            getattr(report if command == "report" else main, command)()
        except SystemExit as stop:
            return Ran(stop.code, *capsys.readouterr())
        return Ran(0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def trained(start, tiny, tmp_path_factory):
    """A run that a real process trained. Tests work on a copy."""
    folder = tmp_path_factory.mktemp("trained")
    child = start("train", *tiny, "run=run", cwd=folder)
    err = child.communicate(timeout=300)[1]
    assert child.returncode == 0, err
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


@pytest.fixture
def faulty_data(tmp_path, monkeypatch):
    """Makes `data=faulty` from the source of a class `Faulty`, and returns its arguments."""

    def make(module, source):
        (tmp_path / "mine/data").mkdir(parents=True)
        (tmp_path / "mine/data/faulty.yaml").write_text(
            f"{{_target_: {module}.Faulty, source: diabetes, target: progression, fault: none}}"
        )
        (tmp_path / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        return ["-cd", str(tmp_path / "mine"), "data=faulty"]

    return make
