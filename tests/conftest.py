import functools
import gc
import http.server
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings
from lightning.fabric.utilities import registry
from PIL import Image

from cardcp.runs.export.writing import OLDEST_TORCH

pytest_plugins = ["calling"]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the tests themselves run in parallel

REQUIRED_PROGRAMS = ("make", "git")  # with Python, all that the README asks for
BARE_PATH = pytest.StashKey[str]()


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """No test sees the user's data or cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CARDCP_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("OMP_NUM_THREADS", "1")  # of the processes that tests start
        patch.delenv("FORCE_COLOR", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_trainers():
    """Every new Trainer would read each installed package's entry points again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "entry_points", functools.cache(registry.entry_points))
        yield


@pytest.fixture
def server(tmp_path):
    """A loopback web server: the folder that it serves, and its address."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def copyfile(self, source, output):
            output.write(source.read(20 if self.path.endswith("?cut") else -1))

    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


@pytest.fixture(scope="session")
def draw_images():
    """Writes `<folder>/<class>/<i>.png`: noise, in which each class has its own bright colour."""

    def draw(folder, classes=("cat", "dog", "owl"), count=30, side=16, seed=0):
        random = np.random.default_rng(seed)
        for place, name in enumerate(classes):
            (folder / name).mkdir(parents=True)
            for i in range(count):
                pixels = random.integers(0, 160, (side, side, 3), np.uint8)
                pixels[..., place % 3] += 90
                Image.fromarray(pixels).save(folder / name / f"{i}.png")
        return folder

    return draw


@pytest.fixture(scope="session")
def houses():
    """Makes a table with an identifier, gaps, categories, a date and a skewed price."""

    def make(n=300, seed=0):
        random = np.random.default_rng(seed)
        area, kind = random.lognormal(4.5, 0.4, n).round(1), random.integers(0, 3, n)
        return pd.DataFrame(
            {
                "id": [f"H{seed}{i:05}" for i in range(n)],
                "area": area,
                "age": np.where(random.random(n) < 0.1, np.nan, random.integers(0, 90, n)),
                "kind": np.array(["flat", "terrace", "villa"])[kind],
                "town": [f"town {i}" for i in random.integers(0, 40, n)],
                "garden": random.random(n) < 0.5,
                "sold": pd.Timestamp("2020-01-01")
                + pd.to_timedelta(random.integers(0, 900, n), "D"),
                "price": (area * 1000 * (1 + kind) * random.lognormal(0, 0.15, n)).round(),
            }
        )

    return make


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*programs): sees the whole PATH, or is skipped")
    folder = Path(tempfile.mkdtemp())
    config.add_cleanup(functools.partial(shutil.rmtree, folder))
    for program in filter(None, map(shutil.which, REQUIRED_PROGRAMS)):
        (folder / Path(program).name).symlink_to(program)
    for name in ("python", "python3"):  # a link would lose the virtual environment
        (folder / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
        (folder / name).chmod(0o755)
    config.stash[BARE_PATH] = str(folder)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hide every optional program from a test and its fixtures, unless it is marked `needs`."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("needs"):
            patch.setenv("PATH", item.config.stash[BARE_PATH])
        return (yield)


def pytest_collection_finish():
    gc.freeze()  # the imports made a million objects, which every full collection would scan


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("exports") and torch.__version__ < OLDEST_TORCH:
            item.add_marker(pytest.mark.skip(reason=f"needs torch {OLDEST_TORCH}"))
        for program in (each for mark in item.iter_markers("needs") for each in mark.args):
            if not shutil.which(program):
                item.add_marker(pytest.mark.skip(reason=f"needs {program}"))
