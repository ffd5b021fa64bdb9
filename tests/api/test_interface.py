"""The public interface. A line of `interface.txt` is a promise: add lines, and remove none.

`python tests/api/test_interface.py` adds those that are new.
"""

import dataclasses
import inspect
import tomllib
from pathlib import Path

import yaml

import cardcp
from cardcp.runs.registry import CONF
from cardcp.runs.settings import flatten

PINNED = Path(__file__).with_name("interface.txt")
# Of these classes, only some attributes are public. Of the others, all with no underscore.
ONLY = {
    "DataModule": "read order encoded train_dataloader val_dataloader test_dataloader",
    "Card": "predict prepare sample trajectory",
    "Classification": "outputs",
    "Denoiser": "setup velocity forward encode loss prepare",
    "DiffusionModule": "stage",
    "MLPDenoiser": "forward",
    "MixtureDenoiser": "forward",
    "Prior": "fit out_of_fold forward",
    "PriorModule": "forward",
    "Regression": "outputs",
    "Model": "automatic fit predict encode noise from_logits from_points from_gaussians "
    "from_draws tasks gives_distribution scaling",
}


def arguments(name, function):
    """A line for each argument, with its default, and its place if it can be passed by place."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"{place}: "
        if each.name != "self":
            yield f"{name}({where}{each.replace(annotation=each.empty)})"


def of_class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("cardcp")]
    if not issubclass(cls, Exception):
        yield from arguments(name, cls.__init__)
    members = {key for base in ours for key in vars(base) if key[0] != "_" or key == "__call__"}
    members -= (
        {field.name for field in dataclasses.fields(cls)}
        if dataclasses.is_dataclass(cls)
        else set()
    )
    for key in ONLY.get(name, "").split() or members:
        if key.startswith("set_") and key.endswith("_request"):  # scikit-learn's own
            continue
        if hasattr(cls, key):
            yield f"{name}.{key}"
            if inspect.isroutine(member := getattr(cls, key)) and callable(member):
                yield from arguments(f"{name}.{key}", member)


def interface():
    for name in cardcp.__all__:
        yield name
        if inspect.isclass(value := getattr(cardcp, name)):
            yield from of_class(name, value)
        elif inspect.isfunction(value):
            yield from arguments(name, value)
    project = tomllib.loads((CONF.parent / "pyproject.toml").read_text())["project"]
    yield from (f"command {command}" for command in project["scripts"])
    for path in CONF.rglob("*.yaml"):
        group, content = path.parent.relative_to(CONF).as_posix(), yaml.safe_load(path.read_text())
        keys = [
            k for k in flatten(content or {}) if k.split(".")[0] not in ("_target_", "defaults")
        ]
        if group == ".":
            yield from (f"key {key}" for key in keys if not key.startswith("hydra."))
        else:
            yield f"choice {group}={path.stem}"
            yield from (
                f"choice {group}={path.stem} has {k}" for k in keys if group != "experiment"
            )


def test_nothing_public_has_gone_or_changed():
    assert not set(PINNED.read_text().splitlines()) - set(interface())


def test_nothing_has_become_public_unnoticed():
    assert not set(interface()) - set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    known = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*known, *interface()})))
