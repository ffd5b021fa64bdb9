"""Fixtures that run a command in the test's own process, which saves six seconds of imports."""

import io
import pickle
import re
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra

from cardcp.cli import main, report

GET_MODE = Hydra.get_mode
OWN_CONFIGS = r"searchpath| -(c[dpn]|-config)"  # arguments that bring in other files than conf/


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
    may_have_one = re.search(rf"experiment|hydra\.mode|{OWN_CONFIGS}", " ".join(sys.argv))
    return GET_MODE(self, config_name, overrides) if may_have_one else None


def remembered(method, argument):
    """Cache a step of Hydra's by one argument. Reading and merging conf/ takes it 0.1 s a call."""
    results = {}

    def cached(self, **keys):
        if re.search(OWN_CONFIGS, " ".join(sys.argv)):
            return method(self, **keys)
        if (key := repr(keys[argument])) not in results:
            results[key] = pickle.dumps(method(self, **keys))
        return pickle.loads(results[key])

    return cached


READ = remembered(ConfigRepository.load_config, "config_path")
MERGE = remembered(ConfigLoaderImpl._compose_config_from_defaults_list, "defaults")


def prepare(patch, folder, plots):
    patch.chdir(folder)
    patch.setattr(signal, "signal", lambda *_: None)
    patch.setenv("HYDRA_FULL_ERROR", "0")  # so that it is restored
    patch.setattr(Hydra, "get_mode", get_mode)
    patch.setattr(ConfigRepository, "load_config", READ)
    patch.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", MERGE)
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
