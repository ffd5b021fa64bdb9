"""A wheel and a git URL install outside the checkout, and each trains, predicts and exports.

The only extra that they have is `onnx`.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).resolve().parents[2]
EXTRAS = re.compile(
    "lightgbm|catboost|optuna|sqlalchemy|crepes|mapie|openpyxl|wandb|tensorboard|_launcher|cardcp",
    re.IGNORECASE,
)


def shell(*line, cwd=None):
    done = subprocess.run(list(map(str, line)), cwd=cwd, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def borrow(source, folder):
    """Link all that is installed, except the optional extras and the checkout."""
    folder.mkdir()
    for path in (path for path in source.iterdir() if not EXTRAS.search(path.name)):
        if path.name == "hydra_plugins":
            borrow(path, folder / path.name)
        else:
            (folder / path.name).symlink_to(path)
    return folder


@pytest.mark.exports
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_installed_command_works(tmp_path, houses, way, monkeypatch):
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

    monkeypatch.delenv("PYTHONPATH", raising=False)
    shell(sys.executable, "-m", "venv", "--without-pip", environment)
    (packages,) = environment.glob("lib/*/site-packages")
    borrowed = borrow(Path(sysconfig.get_path("purelib")), tmp_path / "borrowed")
    (packages / "borrowed.pth").write_text(str(borrowed))
    python, options = (
        environment / "bin/python",
        ["--no-deps", "--no-index", "--no-build-isolation"],
    )
    shell(python, "-m", "pip", "install", "--ignore-installed", *options, package)
    shutil.rmtree(source)

    where = shell(python, "-c", "from cardcp.runs.registry import CONF; print(CONF)", cwd=tmp_path)
    assert Path(where) == (packages / "cardcp/conf").resolve()
    train = environment / "bin/cardcp-train"
    own = "-cd", ROOT / "examples/own", "score=scaled"
    assert "scaled.Scaled" in shell(train, *own, "--cfg", "job", cwd=tmp_path)
    commands, rows = environment / "bin", houses(200).drop(columns=["id", "town", "sold"])
    rows.to_csv(tmp_path / "houses.csv", index=False)
    data = "data=table", "data.path=houses.csv", "data.target=price"
    model = [
        "model.prior.epochs=2",
        "model.diffusion.epochs=1" if way == "wheel" else "model=prior",
    ]
    shell(train, *data, *model, "run=run", cwd=tmp_path)
    assert (tmp_path / "run/report.html").exists()
    shell(commands / "cardcp-predict", "run=run", "input=houses.csv", cwd=tmp_path)
    found = pd.read_csv(tmp_path / "predictions.csv")
    assert rows.price.between(found.lower, found.upper).mean() > 0.7
    assert "Outputs: mean, lower, upper" in shell(
        commands / "cardcp-export", "run=run", cwd=tmp_path
    )

    for logger in ("wandb", "tensorboard"):
        done = subprocess.run([train, f"logger={logger}"], cwd=tmp_path, capture_output=True)
        assert done.returncode == 1 and b"pip install" in done.stderr
        assert b"Traceback" not in done.stderr
