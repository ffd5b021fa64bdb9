"""A wheel and a git URL each install outside the checkout, and carry the configs."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def shell(*line, cwd=None):
    done = subprocess.run(list(map(str, line)), cwd=cwd, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_command_trains(tmp_path, tiny, way):
    source, environment = tmp_path / "source", tmp_path / "environment"
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":  # by way of the sdist
        shell(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        (package,) = source.glob("dist/*.whl")
    else:
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for line in (["init"], ["add", "."], [*who, "commit", "--no-gpg-sign", "-m", "Test"]):
            shell("git", *line, cwd=source)
        package = f"git+{source.as_uri()}"

    # The new environment borrows the dependencies, but not the link to the checkout.
    shell(sys.executable, "-m", "venv", "--without-pip", environment)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, options = (
        environment / "bin/python",
        ["--no-deps", "--no-index", "--no-build-isolation"],
    )
    shell(python, "-m", "pip", "install", "--ignore-installed", *options, package)
    shutil.rmtree(source)

    where = shell(python, "-c", "from cardcp.runs.registry import CONF; print(CONF)", cwd=tmp_path)
    assert Path(where) == (packages / "cardcp/conf").resolve()
    own = ["-cd", ROOT / "examples/own", "score=scaled"] * (way == "wheel")
    shell(environment / "bin/cardcp-train", *own, *tiny, "run=run", cwd=tmp_path)
    assert (tmp_path / "run/report.html").exists()
