"""Fixtures that run a command in the test's own process, which saves six seconds of imports."""

import copy
import functools
import io
import itertools
import multiprocessing
import os
import pickle
import re
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hydra._internal import config_repository, defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra

from cardcp.cli import main, report

GET_MODE, INTERPOLATIONS = Hydra.get_mode, defaults_list._create_interpolation_map
OTHER_CONFIGS = r"searchpath| -(c[pn]|-config)"  # arguments that may bring in any file
# A run of CARD for tests that do not mind what it learns.
SMALLEST = ["model.prior.epochs=2", "model.prior.members=2", "model.prior.tiles=false"]
SMALLEST += ["model.diffusion.epochs=1", "model.diffusion.members=2", "n_samples=20"]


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


def own_configs():
    return configs_named(*sys.argv)


@functools.cache
def configs_named(*arguments):
    """Return the text of the configs under `-cd`, or None if other arguments may add some."""
    if re.search(OTHER_CONFIGS, " ".join(arguments)):
        return None
    folders = [Path(b) for a, b in itertools.pairwise(arguments) if a == "-cd"]
    paths = [(folder, path) for folder in folders for path in sorted(folder.rglob("*.yaml"))]
    return repr([(str(path.relative_to(folder)), path.read_bytes()) for folder, path in paths])


def get_mode(self, config_name, overrides):
    """Skip Hydra's first of two compositions, unless it could find a `hydra.mode`."""
    own = own_configs()
    may_have_one = (
        own is None or "hydra" in own or re.search(r"experiment|hydra\.mode", str(sys.argv))
    )
    return GET_MODE(self, config_name, overrides) if may_have_one else None


def interpolations(*arguments):
    """No defaults list of conf/ or of Hydra's own has an interpolation to look up."""
    own = own_configs()
    return INTERPOLATIONS(*arguments) if own is None or "${" in own else None


def remembered(method, argument):
    """Cache a step of Hydra's by one argument. Reading and merging conf/ takes it 0.1 s a call."""
    results = {}

    def cached(self, **keys):
        if (own := own_configs()) is None:
            return method(self, **keys)
        if (key := (own, repr(keys[argument]))) not in results:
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
    patch.setattr(defaults_list, "_create_interpolation_map", interpolations)
    # Hydra deep-copies its repository only to give it new sources, and each job's config twice.
    patch.setattr(config_repository, "copy", SimpleNamespace(deepcopy=copy.copy))
    quick_copy = SimpleNamespace(deepcopy=lambda config: pickle.loads(pickle.dumps(config)))
    patch.setattr("hydra.core.utils.copy", quick_copy)
    patch.setattr(yaml, "SafeLoader", yaml.CSafeLoader)
    patch.setattr(yaml, "SafeDumper", yaml.CSafeDumper)
    patch.setattr("cardcp.report.page._recent", {})
    if not plots:
        patch.setattr("cardcp.report.page._draw", lambda plots: [])


def exit_code(patch, command, arguments):
    patch.setattr(sys, "argv", [command, *map(str, arguments)])
    configs_named.cache_clear()  # a test may have edited them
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


def as_child(folder, environment, log, command, arguments):
    os.chdir(folder), os.environ.clear(), os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    sys.argv = [command, *map(str, arguments)]
    getattr(main, command)()


@pytest.fixture
def fork(tmp_path, tmp_path_factory):
    """Starts a command in another process, forked from the server that ranks are forked from.

    Returns its `multiprocessing.Process`, whose `log` is the file of all that it prints.
    """
    context, children = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["cardcp.runs.commands", "torch._dynamo"])

    def run(command, *arguments):
        log = tmp_path_factory.mktemp("child") / "log"
        given = tmp_path, dict(os.environ), log, command, arguments
        children.append(child := context.Process(target=as_child, args=given))
        child.start()
        child.log = log
        return child

    yield run
    for child in children:
        child.kill(), child.join()
