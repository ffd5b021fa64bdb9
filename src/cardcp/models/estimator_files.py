"""Storing fitted estimators: in their portable form if they have one, or else with skops.

Opening either runs no stored code. skops keeps attributes that are private to a library, so such a
file opens only under the release that made it.
"""

import io
import json
import re
import sys
import zipfile
from collections.abc import Iterator, Mapping
from importlib import import_module
from inspect import isclass, isfunction
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from cardcp.data.given import take
from cardcp.errors import CardcpError
from cardcp.models import boosting
from cardcp.models.portable import Portable, Step, binned_nodes, outputs, portable
from cardcp.networks.forest import check_nodes

PACKAGES = {"sklearn": "scikit-learn", "scipy": "scipy"} | {n: n for n in boosting.LIBRARIES}
# A file may hold classes from CLASSES, functions from FUNCTIONS, and the names in HARMLESS.
CLASSES = ("sklearn.", "scipy.interpolate.", *(f"{name}." for name in boosting.LIBRARIES))
FUNCTIONS = ("sklearn.metrics.", "sklearn.feature_selection.")
HARMLESS = (
    *("collections.OrderedDict", "collections.defaultdict", "builtins.bytes", "builtins.bytearray"),
    *("numpy.dtype", "numpy.mean", "functools.partial", "sklearn.utils.validation.check_array"),
    "scipy._lib.array_api_compat.numpy._aliases.asarray",
)

Fitted = list[list[Any]]
"""For each member, one estimator, or one for each target. Either all are `Portable` or none is."""


def storable(fitted: Fitted, x: Any, estimator: Any) -> tuple[Fitted, str | None]:
    """Return the estimators in the form to store, and the reason if they could not be loaded.

    Args:
        x: Rows on which a portable form must predict as its estimator does.
        estimator: The unfitted estimator. The stored file may use its classes and functions.
    """
    if portable(first := fitted[0][0], x):
        found = [[portable(each, x) for each in own] for own in fitted]
        if all(map(all, found)):
            return found, None
    try:
        outputs(loads(_skops().dumps(first), estimator), take(x, slice(10)))
    except Exception as error:  # the model may be wanted only in memory
        return fitted, str(error).split(", which could run code")[0].rstrip(".")
    return fitted, None


def packed(fitted: Fitted, form: Mapping[str, Any]) -> bytes:
    """Return a safetensors file with a JSON description, and the portable steps or a skops file."""
    about: dict[str, Any] = {"form": form}
    arrays: dict[str, Any] = {}
    if fitted and isinstance(fitted[0][0], Portable):
        about["inputs"] = fitted[0][0].inputs
        about["steps"] = [[[name for name, _ in e.steps] for e in own] for own in fitted]
        for k, j in np.ndindex(len(fitted), len(fitted[0])):
            for i, (_, own) in enumerate(fitted[k][j].steps):
                arrays |= {f"{k}.{j}.{i}/{n}": np.ascontiguousarray(a) for n, a in own.items()}
    else:
        about["versions"] = _versions(fitted)
        arrays["skops"] = np.frombuffer(_skops().dumps(fitted), np.uint8)
    arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    return safetensors.numpy.save(arrays)


def unpacked(content: bytes, estimator: Any) -> tuple[Fitted, dict[str, Any]]:
    """Return the arguments that `packed` was given."""
    arrays = safetensors.numpy.load(content)
    about = json.loads(arrays.pop("about").tobytes())
    if "skops" in arrays:
        check_versions(about["versions"])
        return loads(arrays["skops"].tobytes(), estimator), about["form"]

    def opened(prefix: str, names: list[str]) -> Portable:
        steps: list[Step] = [(name, {}) for name in names]
        for key in (key for key in arrays if key.startswith(prefix)):
            step, name = key.removeprefix(prefix).split("/")
            steps[int(step)][1][name] = arrays[key]
        _ = (found := Portable(steps, about["inputs"])).functions  # which checks the arrays
        return found

    members = enumerate(about["steps"])
    fitted = [[opened(f"{k}.{j}.", names) for j, names in enumerate(own)] for k, own in members]
    return fitted, about["form"]


def loads(content: bytes, estimator: Any) -> Any:
    """Open a skops file. Trust known libraries' types, and those of the user's `estimator`."""
    skops = _skops()
    given = skops.get_untrusted_types(data=skops.dumps(estimator))
    found = skops.get_untrusted_types(data=content)
    for package in boosting.LIBRARIES:
        if any(name.startswith(f"{package}.") for name in found):
            boosting.library(package)
    own = {name.rpartition(".")[0] for name in given} - sys.stdlib_module_names
    if strange := [name for name in found if name not in given and not _is_known(name, own)]:
        raise CardcpError(
            f"This model's f_φ holds {', '.join(strange)}, which could run code. If it is your "
            "own, give the estimator to load as prior_class=, or to a command as prior._target_=."
        )
    for node in _nodes(content):  # LightGBM would end the process on reading a damaged model
        if isinstance(text := node.get("content"), str) and text.startswith('"tree\\nversion='):
            boosting.check_lightgbm(json.loads(text))
    with boosting.limited_threads():
        fitted = skops.loads(content, trusted=found)
    for part, inputs in _parts(fitted, sys.maxsize, set()):
        _check_indices(part, inputs)
    return fitted


def _versions(fitted: Any) -> dict[str, str]:
    """Return the present version of each library whose private attributes these hold."""
    modules = {type(part).__module__ for part, _ in _parts(fitted, 0, set())}
    packages = sorted({name.partition(".")[0] for name in modules if name.startswith(CLASSES)})
    return {package: sys.modules[package].__version__ for package in packages}


def recorded_versions(content: bytes) -> dict[str, str]:
    """Return the version that scikit-learn itself wrote into its estimators, if any."""
    dicts = (node["content"] for node in _nodes(content) if isinstance(node.get("content"), dict))
    found = next((each["_sklearn_version"] for each in dicts if "_sklearn_version" in each), None)
    return {"sklearn": json.loads(found["content"])} if found else {}


def check_versions(stored: Mapping[str, str]) -> None:
    """Refuse unless each library is at the same release. A later patch will do."""
    for package in PACKAGES.keys() & stored.keys():
        now, then = boosting.library(package).__version__, stored[package]
        if now.split(".")[:2] != then.split(".")[:2]:
            name = PACKAGES[package]
            raise CardcpError(
                f"This model's f_φ needs {name} {then}, which saved it, and this is {now}. "
                f"Run pip install {name}=={then}, or train it again."
            )


def _nodes(content: bytes) -> list[dict[str, Any]]:
    """Return every mapping in the JSON that describes a skops file."""
    nodes: list[dict[str, Any]] = []

    def kept(node: dict[str, Any]) -> dict[str, Any]:
        nodes.append(node)
        return node

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        json.loads(archive.read("schema.json"), object_hook=kept)
    return nodes


def _is_known(name: str, own: set[str]) -> bool:
    """Whether a library, or one of the user's `own` modules, defines it. Nothing is imported."""
    module, _, attribute = name.rpartition(".")
    found = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    if getattr(found, "__module__", None) != module or re.search(r"\._?test", module):
        return name in HARMLESS
    if isclass(found):
        return name.startswith(CLASSES) or module in own or name in HARMLESS
    return (isfunction(found) and name.startswith(FUNCTIONS)) or name in HARMLESS


def _parts(value: Any, inputs: int, seen: set[int]) -> Iterator[tuple[Any, int]]:
    """Yield every object within `value`, with the width of X that its estimator checks for."""
    if id(value) in seen or isinstance(value, str | bytes | int | float) or isclass(value):
        return
    seen.add(id(value))
    own = getattr(value, "__dict__", {})
    yield value, (inputs := own.get("n_features_in_", inputs))
    inner = [*own.values()]
    if isinstance(value, np.ndarray):
        inner += [*value.flat] if value.dtype == object else []
    elif isinstance(value, dict | list | tuple | set):
        inner += value.values() if isinstance(value, dict) else value
    for each in inner:
        yield from _parts(each, inputs, seen)


def _check_indices(part: Any, inputs: int) -> None:
    """Compiled code follows a tree's indices unchecked, so a wrong one would be a segfault."""
    match type(part).__module__.partition(".")[0], type(part).__name__:
        case "sklearn", "Tree":
            if part.node_count != part.capacity:
                raise ValueError("a tree has the wrong number of nodes")
            children = np.stack([part.children_left, part.children_right], 1)
            children[children < -1] = len(children)  # only -1 marks a leaf
            check_nodes(torch.tensor(children), torch.tensor(part.feature.copy()), inputs)
        case "sklearn", "TreePredictor":
            nodes = binned_nodes(part)
            check_nodes(torch.tensor(nodes["children"]), torch.tensor(nodes["columns"]), inputs)
            sets = part.nodes["bitset_idx"][part.nodes["is_categorical"] > 0]
            if (sets >= len(part.raw_left_cat_bitsets)).any():
                raise ValueError("a tree's node has categories that do not exist")
        case "sklearn", "KDTree" | "BallTree":
            rows, order, spans, _ = map(np.asarray, part.get_arrays())
            places = np.r_[order, spans["idx_start"], spans["idx_end"] - 1]
            if len(order) != len(rows) or ((places < 0) | (places >= len(rows))).any():
                raise ValueError("a tree's node has rows that do not exist")
        case "xgboost", "Booster":
            boosting.check_xgboost(part.save_raw("json"))


def _skops() -> Any:
    for experimental in ("impute._iterative", "model_selection._search_successive_halving"):
        import_module(f"sklearn.{experimental}")
    return import_module("skops.io")  # slow, since it imports the rest of scikit-learn
