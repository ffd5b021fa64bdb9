"""The command line before Hydra reads it, so that paths and column names are taken as typed."""

import os
import re
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from cardcp.errors import CardcpError
from cardcp.runs.folder import RunFolder

PATH_KEYS = (
    *("run", "runs", "input", "output", "data.root", "data.path"),
    *("backbone.weights", "model.prior.from", "method.shift"),
)
LIST_KEYS = (
    *("keep", "data.target", "data.numeric", "data.categorical", "data.dates", "data.ignore"),
    *("data.missing", "data.classes"),
)
TEXT_KEYS = (
    *(*PATH_KEYS, *LIST_KEYS, "calibration", "name", "batch", "method.by", "method.weights"),
    *("data.url", "data.group", "data.time", "data.separator", "data.decimal", "data.sheet"),
    *("data.image", "data.weight"),
)
RUN_KEYS = ("run", "hydra.run.dir")
QUOTED = r"""^(['"])(.*)\1$"""
HYDRA_OPTIONS = r"--(cfg|package|info|config-(path|name|dir)|experimental-rerun)="


def prepare_arguments(arguments: list[str]) -> list[str]:
    """Quote users' text, and choose the data and model of the run that `run=` names."""
    sweeping = "-m" in arguments or "--multirun" in arguments
    prepared = [_quote_if_text(argument, sweeping) for argument in arguments]
    # argparse needs the overrides to be adjacent, so the added ones go beside the run's.
    at = next((i for i, argument in enumerate(arguments) if key_of(argument) in RUN_KEYS), 0)
    return [*prepared[:at], *_choices_of_run(arguments), *prepared[at:]]


def as_override(argument: str) -> str:
    """Turn a wandb sweep agent's `--key=value` into `key=value`, and its None into null."""
    if not re.match(r"--[^=]+=", argument) or re.match(HYDRA_OPTIONS, argument):
        return argument
    return re.sub(r"^([^=]+)=None$", r"\1=null", argument.removeprefix("--"))


def key_of(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+~")


def _quote_if_text(argument: str, sweeping: bool) -> str:
    """Quote a value in which Hydra would reject accents, read 2024_01 as a number, or expand ${…}.

    Values that are already quoted are left alone, as are a sweep's commas. In a list of columns,
    each is quoted.
    """
    prefix, equals, value = argument.partition("=")
    key = key_of(argument)
    if (
        not equals
        or key not in TEXT_KEYS
        or value == "null"
        or (key == "data.sheet" and value.isdecimal())
        or re.match(QUOTED, value)
    ):
        return argument
    if not value:
        raise CardcpError(f"{key} is empty. Give it a value, or leave it out.")
    if key in LIST_KEYS and re.search(r"(^|,)\[.*\](,|$)", value):
        if re.search(r"""['"]|\],|,\[""", value):
            return argument
        items = [each.strip() for each in value[1:-1].split(",") if each.strip()]
        return f"{prefix}=[{_quoted(items)}]"
    values = value.split(",") if sweeping and value != "," else [value]
    if key in PATH_KEYS:
        values = [os.path.expanduser(each) for each in values]  # noqa: PTH111  (Path would tidy it)
    return f"{prefix}={_quoted(values)}"


def _quoted(values: list[str]) -> str:
    escaped = [re.sub(r"(\\*)\$\{", r"\1\1\\${", each) for each in values]
    return ",".join(QuotedString(each, Quote.single).with_quotes() for each in escaped)


def _choices_of_run(arguments: list[str]) -> list[str]:
    """Return the run's `data=` and `model=`, without which Hydra would refuse their keys."""
    named = {key_of(argument): argument.partition("=")[2] for argument in arguments}
    path = re.sub(QUOTED, r"\2", named.get("run") or named.get("hydra.run.dir", ""))
    run = RunFolder(Path(os.path.expanduser(path)))  # noqa: PTH111
    if not path or not run.started:
        return []
    config = run.read_config()
    if named.get("data") == "logits" or config["model"]["kind"] == "logits":
        named["model"] = ""  # data=logits chooses the model itself
    kinds = {group: config[group]["kind"] for group in ("data", "model") if group not in named}
    # A kind with a dot is the path of a user's class, which has no config to choose.
    return [f"{group}={kind}" for group, kind in kinds.items() if "." not in kind]
