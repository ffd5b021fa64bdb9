"""The choices of each config group, read without Hydra, for the commands and for Python alike.

A choice's `kind` is the name of its config file, or a `_target_` that the user gave in its place.
Such a name is imported only if the present command gave it, and never because a run stored it.
"""

import copy
import os
import pkgutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from inspect import signature
from pathlib import Path
from typing import Any, Self

import yaml

from cardcp.errors import CardcpError, check_choice
from cardcp.runs.settings import PARTS, Settings, flatten, updated
from cardcp.runs.sources import source_digest

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package. An editable install finds it in the checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


@dataclass(frozen=True)
class Registry:
    """Finds `<group>/<kind>.yaml` in the first of its folders that has it.

    Attributes:
        supplied: By group, the class or the object to use for a kind that no folder has.
        trusted: The `_target_`s that may be imported.
    """

    folders: tuple[Path, ...] = (CONF,)
    supplied: Mapping[str, Any] = field(default_factory=dict)
    trusted: frozenset[str] = frozenset()

    def trusting(self, settings: Settings) -> Self:
        """Trust the `_target_`s in a command's own settings. Those of a run are never passed."""
        kinds = {settings[group]["kind"] for group in PARTS}
        return replace(self, trusted=frozenset({*kinds, *_targets(settings)}))

    def has(self, group: str, kind: str) -> bool:
        return self.has_file(group, kind) or group in self.supplied or kind in self.trusted

    def has_file(self, group: str, kind: str) -> bool:
        return self._path(group, kind) is not None

    def defaults(self, group: str, kind: str) -> Settings:
        """Return the values in a choice's file, if it has one."""
        if not self.has_file(group, kind):
            return {}
        return {key: value for key, value in self._read(group, kind).items() if key != "_target_"}

    def target(self, group: str, kind: str) -> str | None:
        return self._read(group, kind).get("_target_") if self.has_file(group, kind) else None

    def cls(self, group: str, kind: str) -> Any:
        """Return the class that a choice's values are passed to."""
        if path := self._path(group, kind):
            return self._imported(str(self.target(group, kind)), str(path))
        if group in self.supplied:
            return self.supplied[group]
        if kind in self.trusted:
            return self._imported(kind, group)
        how = f"add {group}._target_={kind}" if "." in kind else "add its config folder with -cd"
        raise CardcpError(
            f"There is no {group} named {kind}, and no name in a file is imported. If it is your "
            f"own, {how}, or in Python pass its class to load as {group}_class=."
        )

    def compose(self, kinds: Mapping[str, str]) -> Settings:
        """Return the settings of a command that has these choices and no other argument."""
        settings: Settings = copy.deepcopy(_parsed(CONF / "config.yaml", 0)) | {"training": {}}
        usual = {group: kind for each in settings["defaults"][1:] for group, kind in each.items()}
        for group in PARTS:
            kind = kinds.get(group, usual[group])
            if group not in self.supplied:
                choices = sorted(path.stem for path in CONF.glob(f"{group}/*.yaml"))
                check_choice(group, kind, choices)
            settings[group].pop("_target_", None)
            # As with `model._target_`, a user's model may take the keys of the default one.
            like = usual[group] if group == "model" and group in self.supplied else kind
            own = self.defaults(group, like) | {"kind": kind}
            settings = updated(settings, flatten({group: own}))
        return settings

    def keys(self, group: str, given: Settings) -> Settings:
        """Return a choice's own keys: its file's, or else the `given` ones that its class takes."""
        if self.has_file(group, kind := given["kind"]):
            return {"kind": kind} | self.defaults(group, kind)
        if kind not in self.trusted and group not in self.supplied:  # a run stored these keys
            return given
        cls = self.cls(group, kind)
        cls = type(cls) if is_object(cls) else cls
        own = signature(cls).parameters
        names = {"kind", *own, *signature(getattr(cls, "build", cls)).parameters}
        takes_any = any(each.kind == each.VAR_KEYWORD for each in own.values())
        return {
            key: value
            for key, value in given.items()
            if value is not None and (key in names or (takes_any and not isinstance(value, dict)))
        }

    def build(self, settings: Settings, group: str, *args: Any, **extra: Any) -> Any:
        """Make the part that a group's settings describe. A supplied object is copied."""
        keys = dict(settings[group])
        if is_object(cls := self.cls(group, keys.pop("kind"))):
            return copied(cls)
        return cls(*args, **self.instantiate(keys), **extra)

    def instantiate(self, config: Any) -> Any:
        """Replace each mapping that has a `_target_`, at any depth, by the object it describes."""
        if not (targets := set(_targets(config))):
            return config
        for name in sorted(targets):
            if name not in self.trusted:
                raise CardcpError(
                    f"This run was made with {name}, and no name in a file is imported. Give its "
                    "_target_ and keys again, as in the first command."
                )
            self._imported(name, "The command")
        from hydra.errors import InstantiationException  # only now, since `load` needs no Hydra
        from hydra.utils import instantiate

        try:
            return instantiate(config, _convert_="all")
        except InstantiationException as error:
            raise CardcpError(f"{' '.join(str(error).split())}. Correct its keys.") from error

    def sources(self, settings: Settings, groups: Iterable[str]) -> dict[str, str]:
        """Hash the source code of the user's own parts in these groups, if they may be imported."""
        named: dict[str, str] = {}
        for group in groups:
            named |= {name: name for name in _targets(settings[group]) if name in self.trusted}
            if group in PARTS:
                kind = settings[group]["kind"]
                if target := self.target(group, kind) or (kind in self.trusted and kind):
                    named[group] = target
        return {
            key: source_digest(target, getattr(self._imported(target, key), "__module__", ""))
            for key, target in named.items()
            if target.partition(".")[0] != "cardcp" and ("." in target or ":" in target)
        }

    def _imported(self, target: str, source: str) -> Any:
        # A user's own classes may lie beside their configs, or in the working directory.
        own = [*(str(folder) for folder in self.folders if folder != CONF)]
        own += [str(Path.cwd())] * (target in self.trusted)
        sys.path += [folder for folder in own if folder not in sys.path]
        try:
            return pkgutil.resolve_name(target)
        except (ImportError, AttributeError, ValueError) as error:
            raise CardcpError(
                f"{source} has the _target_ {target}, which cannot be imported ({error}). "
                "Correct it, or put its file in the config folder or on PYTHONPATH."
            ) from error

    def _path(self, group: str, kind: str) -> Path | None:
        """A stored kind is only ever a name in the group's folder, never a path that leaves it."""
        name, places = f"{kind}.yaml", (folder / group for folder in self.folders)
        return next((p / name for p in places if p.is_dir() and name in os.listdir(p)), None)  # noqa: PTH208

    def _read(self, group: str, kind: str) -> Settings:
        """Return a file's content, on top of those of its group that its `defaults` list."""
        if (path := self._path(group, kind)) is None:
            raise CardcpError(f"There is no {group} named {kind}. Correct the config's defaults.")
        own, merged = dict(_parsed(path, path.stat().st_mtime_ns)), dict[str, Any]()
        names = own.pop("defaults", [])
        for name in names if "_self_" in names else [*names, "_self_"]:
            merged = updated(merged, flatten(own if name == "_self_" else self._read(group, name)))
        return copy.deepcopy(merged)


def is_object(part: Any) -> bool:
    """Whether a part is an instance, and not a class or a function that makes one."""
    return not hasattr(part, "__qualname__")


def copied(part: Any) -> Any:
    """Copy a user's object. A module may be on a GPU, but models are built on the CPU."""
    new = copy.deepcopy(part)
    return new.cpu() if hasattr(new, "cpu") else new


def _targets(config: Any) -> Iterator[str]:
    if isinstance(config, dict):
        yield from [str(config["_target_"])] if config.get("_target_") else []
        config = [*config.values()]
    for value in config if isinstance(config, list) else ():
        yield from _targets(value)


@cache
def _parsed(path: Path, mtime: int) -> Settings:
    return yaml.safe_load(path.read_text(encoding="utf-8-sig")) or {}
