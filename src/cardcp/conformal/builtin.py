"""Building, describing and restoring a method with its score.

`new_method` builds every method, from settings with the commands' keys. `build_method` gets those
settings from the names, classes or objects of a Python call, and `restored` from a stored method.
"""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields
from typing import Any

from torch import Tensor

from cardcp.conformal.abstain import Abstain
from cardcp.conformal.band_methods import BAND_METHODS, for_bands
from cardcp.conformal.bands import BandScore
from cardcp.conformal.base import Method, own_keys
from cardcp.conformal.class_scores import APS, LAC, RAPS, SAPS
from cardcp.conformal.cv_plus import CVPlus
from cardcp.conformal.methods import Classwise, Naive, SplitCP
from cardcp.conformal.ncp import NCP
from cardcp.conformal.number_scores import Density, HighestDensity, Quantile, Residual
from cardcp.conformal.online import Online
from cardcp.conformal.risk import RiskControl, WorstLabel
from cardcp.conformal.scores import Score
from cardcp.errors import CardcpError, check_choice, warn

METHODS: dict[str, type[Method]] = {
    "cp": SplitCP,
    "ncp": NCP,
    "classwise": Classwise,
    "naive": Naive,
    "online": Online,
    "risk": RiskControl,
    "abstain": Abstain,
    "cv_plus": CVPlus,
}
SCORES: dict[str, type[Score]] = {
    "aps": APS,
    "raps": RAPS,
    "lac": LAC,
    "saps": SAPS,
    "residual": Residual,
    "quantile": Quantile,
    "density": Density,
    "worst_label": WorstLabel,
    "hdr": HighestDensity,
    "band": BandScore,
}
_DEFAULTS = {"alpha": 0.1, "empty": "never", "seed": 0}


def new_method(method: type[Method], score: type[Score], settings: Mapping[str, Any]) -> Method:
    """Return an uncalibrated method, given `seed` and the keys under `method` and `score`.

    `alpha` and `empty` may be beside those or under `score`.
    """
    keys = {g: {k: v for k, v in settings[g].items() if k != "kind"} for g in ("method", "score")}
    keys["score"] |= {key: settings[key] for key in ("alpha", "empty") if key in settings}
    if getattr(score, "task", None) == "forecast":
        method = for_bands(method)
    return method(score(**keys["score"]), settings["seed"], **keys["method"])


def build_method(
    method: str | Method | type[Method],
    score: str | Score | type[Score],
    *,
    alpha: float = 0.1,
    seed: int = 0,
    options: Mapping[str, Any] | None = None,
    automatic: str,
) -> Method:
    """Return an uncalibrated method. The objects given are not changed.

    Where an object and an argument both give a value, the one that is not the default holds. If
    they differ and neither is the default, that is refused.

    Args:
        method: A name, a subclass of `Method`, or an instance with or without its score.
        score: A name, `auto`, a subclass of `Score`, or an instance.
        options: Fields of the method or the score, such as `k` or `empty`. Nones are ignored.
        automatic: The score that `auto` names, unless the method holds one.
    """
    if isinstance(method, Method) and method.score is not None:
        if score not in ("auto", automatic, method.score):
            raise CardcpError("The method holds a score, and score names another. Give only one.")
        score = method.score
    score = automatic if score == "auto" else score
    kinds = _class("method", method, Method, METHODS), _class("score", score, Score, SCORES)
    options = {key: value for key, value in (options or {}).items() if value is not None}
    given = _DEFAULTS | options | {"alpha": alpha, "seed": seed}
    own = {"method": _values(kinds[0], method, given), "score": _values(kinds[1], score, given)}
    try:
        built = new_method(*kinds, own | {"seed": own["method"].pop("seed")})
    except TypeError as error:
        raise CardcpError(
            f"{kinds[0].__name__} with {kinds[1].__name__} cannot be made: {error}. Each must be a "
            "dataclass, with a value for each field."
        ) from error

    used = _keys(*kinds)
    if idle := [key for key in options if key not in used]:
        known = used | _keys(*METHODS.values(), *SCORES.values())
        for key in idle:
            check_choice("An option", key, sorted(known))
        names = f"method={name_of(built)} with score={name_of(built.score)}"
        warn(f"{names} does not use {', '.join(idle)}.")
    if isinstance(score, Score) and score.alpha != alpha:
        warn(
            f"alpha is {alpha} and the score's is {score.alpha}, so {built.score.alpha} is used, "
            "as it is not the default. Give both the same."
        )
    return built


def name_of(part: Method | Score) -> str:
    """Return the name under which a method or a score is stored. Nothing is imported by it."""
    ours, own = {**METHODS, **SCORES}, type(part).__name__
    names = (name for name, cls in ours.items() if type(part) in (cls, BAND_METHODS.get(cls)))
    return next(names, f"own_{own}" if own in ours else own)


def describe(method: Method) -> dict[str, Any]:
    """Return the settings that were asked for. Call it before `calibrate` tunes them."""
    return {
        "method": {"kind": name_of(method), **own_keys(method)},
        "score": {"kind": name_of(method.score), **asdict(method.score)},
        "alpha": method.score.alpha,
        "empty": method.score.empty,
    }


def restored(
    kind: type[Method], score: type[Score], fitted: Mapping[str, Any], tensors: dict[str, Tensor]
) -> Method:
    """Return the calibrated method whose `fitted()` and `tensors()` these are."""
    keys = dict(fitted["method"])
    learned = {f.name: keys.pop(f.name) for f in fields(kind) if not f.init and f.name in keys}
    method = new_method(kind, score, {**fitted, "method": keys})
    vars(method).update(learned, n_level=fitted["n_level"], fell_back=fitted["fell_back"])
    method.segments = fitted.get("segments", {})
    method.restore(tensors)
    return method


def _class(group: str, given: Any, base: type, named: Mapping[str, type]) -> type:
    if isinstance(given, str):
        return named[check_choice(group, given, named)]
    cls = given if isinstance(given, type) else type(given)
    if not issubclass(cls, base):
        raise CardcpError(
            f"{group} is {given!r}. Give one of {', '.join(named)}, or a subclass of "
            f"cardcp.{base.__name__} or an instance of one."
        )
    return cls


def _keys(*classes: type) -> set[str]:
    return {each.name for cls in classes for each in fields(cls) if each.init} - {"score"}


def _values(cls: type, source: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a class's arguments: from the `given` values, and from `source` if it is an object."""
    keys = {}
    for each in fields(cls):
        if not each.init or (name := each.name) == "score":
            continue
        values = [getattr(source, name)] if isinstance(source, cls) else []
        values += [given[name]] if name in given else []
        default = _DEFAULTS.get(name, each.default)
        chosen = [value for value in values if default is MISSING or value != default] or values
        if len(chosen) > 1 and chosen[0] != chosen[1]:
            raise CardcpError(
                f"{name} is {chosen[1]!r}, but this {cls.__name__} has {chosen[0]!r}. Give one."
            )
        if chosen:
            keys[name] = chosen[0]
    return keys
