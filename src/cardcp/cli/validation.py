"""Checks that need only the command line, made before torch takes seconds to import."""

import re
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
    if command == "export" and (keys := given.keys() & {"input", "quantiles", "above", "keep"}):
        raise CardcpError(f"{min(keys)}= is for cardcp-predict. Leave it out here.")
    if not isinstance(given.get("check", False), bool):
        raise CardcpError(f"check is {given['check']!r}. Set it to true or false.")
    if given.get("check") and command != "evaluate":
        raise CardcpError("check=true is for cardcp-evaluate. Leave it out here.")
    if "batch" in given and (command != "calibrate" or "input" not in given):
        raise CardcpError("batch= names the rows of cardcp-calibrate input=. Leave it out here.")
    if (name := given.get("name")) is not None:
        if command in ("evaluate", "predict", "export"):
            raise CardcpError("name= is for a new calibration. Choose one with calibration=.")
        if name == "latest" or not re.fullmatch(r"\w[\w .+-]{0,49}(?<![ .])", str(name)):
            raise CardcpError(
                f"name cannot be {name!r}. Use up to 50 letters, digits and dashes, but not latest."
            )
    if "input" in given and command != "train":
        _check_exists("input", given["input"])
    elif "data.path" in given:
        _check_exists("data.path", given["data.path"])
    if command in ("calibrate", "evaluate") and "run" in given and "data" not in named:
        RunFolder.of(settings).check_trained()


def _check_exists(key: str, path: str) -> None:
    if not Path(path).exists():
        raise CardcpError(f"{key} is {path}, which does not exist. Correct it.")
