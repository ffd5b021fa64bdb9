"""The names and keys that the docs show. A line of `interface.txt` is a promise: remove none.

`python tests/api/test_interface.py` adds those that are new.
"""

import inspect
import re
import tomllib
from pathlib import Path

import yaml

import cardcp

ROOT = Path(__file__).resolve().parents[2]
PINNED = Path(__file__).with_name("interface.txt")
# The attributes that the docs show. Of the estimators and calibrators, that is all of them.
SHOWN = {
    "Batch": "x y id weight group",
    "Card": "predict prepare sample",
    "ClassScore": "formula",
    "DataModule": "read train_dataloader val_dataloader test_dataloader",
    "Denoiser": "setup velocity forward encode loss",
    "Method": "calibrate predict guaranteed threshold tune_score",
    "Model": "predict encode noise from_logits from_points from_gaussians from_draws tasks "
    "gives_distribution fit training_rows",
    "NumberScore": "__call__ region needs_distribution",
    "Predictor": "forward calibrate save export",
    "Prior": "forward",
    "Schedule": "cosine linear scales",
    "Score": "__call__ region",
}


def arguments(name, function):
    """A line for each argument, with its default, and its place if it can be passed by place."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"{place}: "
        if each.name != "self":
            yield f"{name}({where}{each.replace(annotation=each.empty)})"


def of_class(name, cls):
    if not issubclass(cls, Exception):
        yield from arguments(name, cls.__init__)
    members = SHOWN.get(name, "").split()
    if name.startswith(("CARD", "Conformal")):
        ours = [base for base in cls.__mro__ if base.__module__.startswith("cardcp")]
        members = {key for base in ours for key in vars(base) if not re.match("_|set_.*_req", key)}
    for key in filter(lambda key: hasattr(cls, key), members):
        yield f"{name}.{key}"
        if inspect.isroutine(member := getattr(cls, key)) and callable(member):
            yield from arguments(f"{name}.{key}", member)


def keys(config, prefix):
    for key, value in (config or {}).items():
        if key not in ("_target_", "defaults", "hydra"):
            name = f"{prefix}{key}"
            yield from keys(value, f"{name}.") if value and isinstance(value, dict) else [name]


def interface():
    for name in cardcp.__all__:
        yield name
        if inspect.isclass(value := getattr(cardcp, name)):
            yield from of_class(name, value)
        elif inspect.isfunction(value):
            yield from arguments(name, value)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield from (f"command {command}" for command in project["scripts"])
    for path in (ROOT / "conf").rglob("*.yaml"):
        group = path.parent.relative_to(ROOT / "conf").as_posix()
        if group != ".":
            yield f"choice {group}={path.stem}"
        if group != "experiment":
            prefix = "" if group == "." else f"{group.replace('/', '.')}."
            yield from (f"key {key}" for key in keys(yaml.safe_load(path.read_text()), prefix))


def documented(lines):
    """Leave out the keys that no code in the docs names, whole or by their last word."""
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    spans = re.findall(r"```.*?```|`[^`]+`", pages, re.S)
    words = {*re.findall(r"[\w.]+", " ".join(spans))}
    alone = {span.strip("`.") for span in spans}
    for line in lines:
        key = line.removeprefix("key ")
        by_last = key.rpartition(".")[2] in alone and not re.match(r"(data|logger\.\w+)\.", key)
        if key == line or key in words or by_last:
            yield line


def test_nothing_public_has_gone_or_changed():
    assert not set(PINNED.read_text().splitlines()) - set(interface())


def test_every_name_command_and_choice_is_pinned():
    names = {line for line in interface() if re.fullmatch(r"[\w.]+|(command|choice) .*", line)}
    assert not names - set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    known = PINNED.read_text().splitlines() if PINNED.exists() else []
    lines = sorted({*known, *documented(interface())})
    PINNED.write_text("".join(f"{line}\n" for line in lines))
