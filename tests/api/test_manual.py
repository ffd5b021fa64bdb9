import re
from pathlib import Path

import pytest

import cardcp

ROOT = Path(__file__).resolve().parents[2]


def test_the_manuals_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/calibration.md").read_text(), re.S)[1],
        names,
    )
    quiet, noisy = names["bands"].predict_interval([0, 0], features=[[0.5], [2.5]])[:, 1]
    assert noisy > 5 * quiet


def test_the_example_for_tables_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/tables.md").read_text(), re.S)[1], names)
    assert names["y"][400:].between(*names["intervals"].T).mean() > 0.75


@pytest.mark.parametrize("name", cardcp.__all__)
def test_every_public_name_exists(name):
    assert getattr(cardcp, name)
