import json
import math

import pytest

from cardcp import files


def test_a_failed_write_leaves_the_old_file_and_no_scraps(tmp_path):
    files.write_text(tmp_path / "a", "old")
    with pytest.raises(OSError), files.atomic(tmp_path / "a") as scratch:
        scratch.write_text("ne")
        raise OSError("disk full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_json_has_null_for_infinite_and_undefined(tmp_path):
    files.write_json(tmp_path / "a", {"size": math.inf, "more": [math.nan, 1.5]})
    assert json.loads((tmp_path / "a").read_text()) == {"size": None, "more": [None, 1.5]}


def test_a_failure_names_the_file_and_not_its_scratch_copy(tmp_path):
    with pytest.raises(OSError) as caught, files.atomic(tmp_path / "out.csv") as scratch:
        (scratch / "absent").write_text("")
    assert caught.value.filename == str(tmp_path / "out.csv")
