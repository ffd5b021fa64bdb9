"""The suite passes on a machine that has only what the README asks for."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def test_a_test_sees_only_python_make_and_git():
    assert {each.name for each in Path(os.environ["PATH"]).iterdir()} <= {
        *("python", "python3", "make", "git")
    }
    prefix = subprocess.check_output(["python", "-c", "import sys; print(sys.prefix)"], text=True)
    assert prefix.strip() == sys.prefix


@pytest.mark.needs("ls")
def test_a_declared_program_is_found():
    assert shutil.which("ls")
