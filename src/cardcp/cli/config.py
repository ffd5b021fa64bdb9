"""From Hydra's composed config to plain settings, and from its errors to ours."""

import difflib
import re
from pathlib import Path
from typing import cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf

from cardcp.cli.arguments import PATH_KEYS, key_of
from cardcp.errors import CardcpError, suggestion
from cardcp.runs.registry import CONF, Registry
from cardcp.runs.settings import PARTS, Settings, flatten
from cardcp.words import HARDWARE

GROUPS = (*PARTS, "trainer", "callbacks", "logger")
# These Trainer arguments and callbacks do not change the model. All others go into its run's name.
WATCHING = (
    *("logger", "log_every_n_steps", "default_root_dir", "profiler", "detect_anomaly"),
    *("enable_checkpointing", "enable_progress_bar", "enable_model_summary"),
)
WATCHERS = r"lightning\..*\.(ModelCheckpoint|\w+Monitor|\w*ProgressBar|\w*ModelSummary)"


def read_job(config: DictConfig) -> tuple[Settings, list[str]]:
    """Return the settings of the job now running, and the keys that its command line named."""
    overrides, settings = list(HydraConfig.get().overrides.task), _plain(config)
    choices, named = HydraConfig.get().runtime.choices, list(map(key_of, overrides))
    open_groups = ["prior", "trainer", "callbacks", "logger", "metrics", "model.prior.loss"]
    known = registry()
    for group in PARTS:
        kind, target = choices[group], settings[group].get("_target_")
        if target != known.target(group, kind):
            if group == "data" and group not in named:  # drop the default data set's keys
                unnamed = [key for key in known.defaults(group, kind) if f"data.{key}" not in named]
                settings[group] = {k: v for k, v in settings[group].items() if k not in unnamed}
                settings[group].setdefault("task", "auto")
            kind, open_groups = str(target), [*open_groups, group]
        settings[group] = {"kind": kind, **settings[group]}
        settings[group].pop("_target_", None)
    if any(override.startswith(("+", "~")) for override in overrides):
        _check_same_keys(_plain(config), overrides, open_groups)
    settings["training"] = _training(settings)
    for group in ("trainer", "logger"):
        own = {key: value for key, value in settings[group].items() if key != "_target_" or value}
        settings[group] = {"kind": choices.get(group), **own}

    flat = flatten(settings)
    for key in PATH_KEYS:
        if not isinstance(flat.get(key), str) and (key == "runs" or flat.get(key) is not None):
            raise CardcpError(f"{key} is {flat[key]!r}. Set it to a path.")
    if not isinstance(settings["overwrite"], bool):
        raise CardcpError(f"overwrite is {settings['overwrite']!r}. Set it to true or false.")
    return settings, named


def _training(settings: Settings) -> Settings:
    """Remove and return the keys of `trainer` and `callbacks` that change the trained model."""
    trainer, callbacks = settings["trainer"], settings["callbacks"]
    for name, keys in list(callbacks.items()):
        if keys is None:
            del callbacks[name]
        elif not isinstance(keys, dict) or "_target_" not in keys:
            raise CardcpError(f"callbacks.{name} names no class. Add +callbacks.{name}._target_=.")
    arguments = [k for k, v in trainer.items() if k not in (*HARDWARE, *WATCHING) and v is not None]
    changing = [k for k, v in callbacks.items() if not re.fullmatch(WATCHERS, str(v["_target_"]))]
    found = {
        "trainer": {key: trainer.pop(key) for key in arguments},
        "callbacks": {name: callbacks.pop(name) for name in changing},
    }
    return {part: keys for part, keys in found.items() if keys}


def registry() -> Registry:
    """Return the choices in the package's config folder, and in those that the user added."""
    sources = HydraConfig.get().runtime.config_sources
    return Registry(tuple(Path(each.path) for each in sources if each.schema == "file"))


def explain(error: Exception, arguments: list[str]) -> CardcpError:
    """Reword an error that Hydra raised while it composed the config."""
    text = str(error)
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        own = "If it is your own, add its config folder with -cd."
        return CardcpError(
            f"There is no {group} named {name}. {suggestion(name, error.options)} {own}"
        )
    if unknown := re.match(r"Could not override '([^']+)'", text):
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return _unknown_key(unknown[1], _keys_of_choices(arguments))
    if isinstance(error, OverrideParseException):
        return CardcpError(
            f"Cannot read the argument {error.override}. Write key=value, and put a value that "
            """has special characters in quotes: "key='value'"."""
        )
    if ambiguous := re.match(r"Ambiguous value for argument '(.+)'", text):
        return CardcpError(f"{ambiguous[1]} has several values. Add -m to sweep over them.")
    return CardcpError("\n".join(text.strip().splitlines()[:3]))


def _plain(config: DictConfig) -> Settings:
    return cast(Settings, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def _check_same_keys(settings: Settings, overrides: list[str], open_groups: list[str]) -> None:
    """Refuse a key that + added or ~ removed, unless it is in one of the `open_groups`."""
    known, actual = (
        {key for key in keys if not any(f"{key}.".startswith(f"{g}.") for g in open_groups)}
        for keys in (_keys_of_choices(overrides), flatten(settings))
    )
    for key in actual - known:
        raise _unknown_key(key, known)
    for key in sorted(known - actual):
        raise CardcpError(f"{key} is needed, and cannot be removed. Leave out the ~ argument.")


def _keys_of_choices(arguments: list[str]) -> set[str]:
    """Return the keys of the configs chosen in `arguments`. Of a swept group, take the first."""
    groups = (*GROUPS, "experiment")
    chosen = [a.partition(",")[0] for a in arguments if key_of(a) in groups and a[0] != "~"]
    chosen = [each for each in chosen if "[" not in each]
    try:
        config = hydra.compose("config", chosen)
    except hydra.errors.HydraException:
        config = hydra.compose("config")
    return set(flatten(cast(Settings, OmegaConf.to_container(config))))


def _unknown_key(key: str, known: set[str]) -> CardcpError:
    same_end = sorted(other for other in known if other.endswith(f".{key.split('.')[-1]}"))
    near = same_end or difflib.get_close_matches(key, [*known, *GROUPS], n=1)
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    if key.startswith(("trainer.", "callbacks.", "logger.", "metrics.")):
        hint += f"To add it, write +{key}. "
    return CardcpError(f"There is no key {key}. {hint}Add --cfg job to see all keys.")
