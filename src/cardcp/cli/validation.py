"""The mistakes that show in a command line alone, told before torch takes seconds to import."""

from pathlib import Path

from cardcp.errors import CardcpError, check_number
from cardcp.runs.folder import RunFolder
from cardcp.runs.settings import Settings, flatten
from cardcp.words import WORDS, check_word


def check_arguments(command: str, settings: Settings, named: list[str]) -> None:
    given = {k: v for k, v in flatten(settings).items() if k in named and v is not None}
    for key in sorted(given.keys() & WORDS.keys()):
        check_word(key, given[key])
    check_number("alpha", settings["alpha"], below=1)
    if command == "predict" and settings["input"] is None:
        raise CardcpError("Name the rows to predict for with input=.")
    if "input" in given and command != "train":
        _check_exists("input", given["input"])
    elif "data.path" in given:
        _check_exists("data.path", given["data.path"])
    if command in ("calibrate", "evaluate") and "run" in given and "data" not in named:
        RunFolder.of(settings).check_trained()


def _check_exists(key: str, path: str) -> None:
    if not Path(path).exists():
        raise CardcpError(f"{key} is {path}, which does not exist. Correct it.")
