"""Fixtures that run a command in the test's own process, which saves six seconds of imports."""

import io
import re
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest
import yaml
from hydra._internal.hydra import Hydra

from cardcp.cli import main, report

GET_MODE = Hydra.get_mode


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


def get_mode(self, config_name, overrides):
    """Skip Hydra's first of two compositions, unless it could find a `hydra.mode`."""
    may_have_one = re.search("experiment|hydra| -(c|-config)", " ".join(sys.argv))
    return GET_MODE(self, config_name, overrides) if may_have_one else None


def prepare(patch, folder, plots):
    patch.chdir(folder)
    patch.setattr(signal, "signal", lambda *_: None)
    patch.setenv("HYDRA_FULL_ERROR", "0")  # so that it is restored
    patch.setattr(Hydra, "get_mode", get_mode)
    patch.setattr(yaml, "SafeLoader", yaml.CSafeLoader)
    patch.setattr("cardcp.report.page._recent", {})
    if not plots:
        patch.setattr("cardcp.report.page._draw", lambda plots: [])


def exit_code(patch, command, arguments):
    patch.setattr(sys, "argv", [command, *map(str, arguments)])
    try:
        getattr(report if command == "report" else main, command)()
    except SystemExit as stop:
        return stop.code
    return 0


@pytest.fixture
def call(request, tmp_path, monkeypatch, capsys):
    """Runs a command in the test's folder. Reports have plots only under the marker `plots`."""
    prepare(monkeypatch, tmp_path, request.node.get_closest_marker("plots"))

    def run(command, *arguments):
        return Ran(exit_code(monkeypatch, command, arguments), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def call_in():
    """Runs a command in a given folder, for fixtures that several tests share."""

    def run(folder, command, *arguments, plots=False):
        out, err = io.StringIO(), io.StringIO()
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
            prepare(patch, folder, plots)
            return Ran(exit_code(patch, command, arguments), out.getvalue(), err.getvalue())

    return run
