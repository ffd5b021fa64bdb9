import json
import math
import shutil
from pathlib import Path

import pytest

from cardcp import files


def test_a_failed_write_leaves_the_old_file_and_no_scraps(tmp_path):
    files.write_text(tmp_path / "a", "old")
    with pytest.raises(OSError), files.atomic(tmp_path / "a") as scratch:
        scratch.write_text("ne")
        raise OSError("disk full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_a_folder_is_replaced_whole(tmp_path):
    for name in ("old", "new"):
        with files.atomic(tmp_path / "folder") as scratch:
            files.write_text(scratch / name, name)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["folder", "new"]


def test_json_has_null_for_infinite_and_undefined(tmp_path):
    files.write_json(tmp_path / "a", {"size": math.inf, "more": [math.nan, 1.5]})
    assert json.loads((tmp_path / "a").read_text()) == {"size": None, "more": [None, 1.5]}


def test_a_failure_names_the_file_and_not_its_scratch_copy(tmp_path):
    with pytest.raises(OSError) as caught, files.atomic(tmp_path / "out.csv") as scratch:
        (scratch / "absent").write_text("")
    assert caught.value.filename == str(tmp_path / "out.csv")


@pytest.mark.parametrize("arrived", [False, True])
def test_a_kill_while_a_folder_is_replaced_loses_nothing(tmp_path, monkeypatch, arrived):
    run, killed, rename = tmp_path / "run", tmp_path / "killed", Path.replace
    files.write_text(run / "state/text", "old")

    def copying(scratch, path):
        if arrived:
            rename(scratch, path)
        shutil.copytree(run, killed)  # as a kill at this moment would leave it
        if not arrived:
            rename(scratch, path)

    with monkeypatch.context() as patch, files.atomic(run / "state") as scratch:
        scratch.mkdir()
        (scratch / "text").write_text("new")
        patch.setattr(Path, "replace", copying)
    (found,) = files.folders_in(killed)
    assert (found.name, (found / "text").read_text()) == ("state", "new" if arrived else "old")
    files.remove_scraps(killed)
    assert sorted(path.name for path in killed.rglob("*")) == ["state", "text"]
    assert (killed / "state/text").read_text() == ("new" if arrived else "old")
