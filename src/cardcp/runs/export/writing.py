"""`export`: make the graph, run it beside Python, and only then write the file."""

import json
import os
import traceback
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cardcp.conformal.builtin import name_of
from cardcp.errors import CardcpError, UnsuitableError
from cardcp.outputs import partial_file
from cardcp.runs.export.served import Feed, Served
from cardcp.version import __version__

PRODUCER = "cardcp"
NEEDED = ("onnx", "onnxscript", "onnxruntime")
LIBRARIES = ("cardcp.", "torch", "onnx", "builtins", "contextlib", "sympy")  # not the user's code
OLDEST_TORCH = "2.14"  # as in the extra
TOLERANCE = 1e-3  # of an interval's length, or of a probability
NOVELTY_TOLERANCE = 0.03  # of its p-value, since rounding may swap neighbouring ranks
MOST_DIFFERING = 0.01  # of the values, or one, since rounding may move a row across a threshold


def export(served: Served, path: str | os.PathLike[str], overwrite: bool) -> None:
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        raise CardcpError(
            f"Exporting needs {', '.join(missing)}. Install cardcp with its extra onnx, or run: "
            f"pip install {' '.join(NEEDED)}"
        )
    if torch.__version__ < OLDEST_TORCH:
        raise CardcpError(
            f"Exporting needs torch {OLDEST_TORCH} or later, and this is {torch.__version__}. "
            "Upgrade it, or save the model and export it where torch is newer."
        )
    path = Path(path).expanduser().resolve()
    _check_replaceable(path, overwrite)
    feed = served.examples(np.random.default_rng(0))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # unusual rows would warn
        expected = {k: v.numpy() for k, v in served.shaped(served.expected(feed)).items()}
    while True:
        content, found = _exported(served, feed, [*expected])
        if not (differing := _differing(found, expected)):
            break
        if not served.refine():
            raise CardcpError(
                f"The exported graph's {differing} differs from Python's, so no file was written. "
                "If a part is your own, make it deterministic. Otherwise upgrade torch and "
                "onnxruntime, or serve the model from Python."
            )
    _check_replaceable(path, overwrite)
    with partial_file(path) as scratch:
        scratch.write_bytes(content)


def _exported(served: Served, feed: Feed, outputs: list[str]) -> tuple[bytes, Feed]:
    """Return the file's content, and its outputs for the rows."""
    import onnx
    import onnxruntime

    from cardcp.runs.export import graph

    names = graph.input_names(served, outputs)
    metadata, options = _metadata(served, names), onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        model = graph.traced(served, feed, names, outputs)
        model.producer_name, model.producer_version = PRODUCER, __version__
        onnx.helper.set_model_props(model, metadata)
        content = model.SerializeToString()
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        parts = [  # one row, and then the others
            session.run(outputs, {names[name]: values[rows] for name, values in feed.items()})
            for rows in (slice(1), slice(1, None))
        ]
    except Exception as error:  # a user's own module may raise anything
        raise UnsuitableError(_explained(error)) from error
    return content, dict(zip(outputs, map(np.concatenate, zip(*parts, strict=True)), strict=True))


def _metadata(served: Served, names: Mapping[str, str]) -> dict[str, str]:
    """Return the file's metadata. Strings stay as they are, and other values become JSON."""
    kinds = {names[each.name]: each.kind for each in served.inputs}
    own: dict[str, Any] = {"columns": [*names], "inputs": kinds}
    own |= served.about | {"alpha": served.method.score.alpha, "version": __version__}
    own |= {"method": name_of(served.method), "score": name_of(served.method.score)}
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in own.items()
        if value != {}
    }


def _differing(found: Feed, expected: Feed) -> str | None:
    """Return the name of an output in which the file and Python disagree, if there is one."""
    for name, wanted in expected.items():
        allowed: Any = NOVELTY_TOLERANCE if name == "novelty" else TOLERANCE
        if (band := name.removesuffix("lower").removesuffix("upper")) != name or name == "mean":
            band = band.removeprefix("mean")
            lengths = expected[f"{band}upper"] - expected[f"{band}lower"]
            usable = np.isfinite(lengths) & (lengths > 0)
            usual = np.median(lengths[usable]) if usable.any() else np.abs(expected["mean"]).mean()
            allowed = TOLERANCE * np.where(usable, lengths, usual)
        with np.errstate(invalid="ignore"):
            own = found[name]
            agree = (own == wanted) | (np.abs(own - wanted.astype(float)) <= allowed)
        agree = agree.all(1) if name in ("set", "probabilities") else agree
        if (~agree).sum() > max(1, MOST_DIFFERING * agree.size):
            return name
    return None


def _explained(error: BaseException) -> str:
    """Return a message that names the user's class in which tracing failed, and the root cause."""
    part = "This model"
    while True:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            own = type(frame.f_locals.get("self"))
            if not own.__module__.startswith(LIBRARIES):
                part = f"The part {own.__name__}"
        if error.__cause__ is None:
            break
        error = error.__cause__
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200].rstrip(". ")
    return (
        f"{part} cannot be exported to ONNX: {reason}. A backbone or a score of your own must use "
        "torch's operations alone, with no branch on a tensor's values, and x.shape[0] in place of "
        "len(x). Or use backbone=auto and score=auto."
    )


def _check_replaceable(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise CardcpError(f"{path} is a folder. Name a file to write, such as model.onnx.")
    if not (parent := next(each for each in path.parents if each.exists())).is_dir():
        raise CardcpError(f"{parent} is a file, so it cannot hold {path.name}. Name another place.")
    if path.exists() and not overwrite:
        with path.open("rb") as file:
            start = file.read(10)  # the IR's version, and then the producer's name
        if start and start[2:] != b"\x12\x06" + PRODUCER.encode():
            raise CardcpError(
                f"{path} exists, and is no export of cardcp's. Name another file, or replace it "
                "with overwrite=true."
            )
