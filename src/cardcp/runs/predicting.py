"""`predict`: a file of inputs in, and a file with a row for each out, a chunk at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from cardcp import tables
from cardcp.conformal.abstain import Abstain, Answers
from cardcp.conformal.number_scores import Density, HighestDensity
from cardcp.conformal.risk import RiskControl
from cardcp.data.columns import names
from cardcp.data.new_rows import FROM_PYTHON, Chunk, HeldRows
from cardcp.data.rows import Rows
from cardcp.errors import CardcpError, check_number, warn
from cardcp.prediction import RowContext, Segments
from cardcp.report.abstaining import promise
from cardcp.runs import events
from cardcp.runs.job import Request
from cardcp.runs.novelty import Novel
from cardcp.runs.opening import open_predictor
from cardcp.runs.predictor import Predictor
from cardcp.runs.preparation import locate, new_rows_class
from cardcp.runs.settings import CALIBRATION, DIALECT, SAMPLING
from cardcp.runs.watch import Watch
from cardcp.training.hardware import Hardware


@dataclass(frozen=True)
class Written:
    """What `predict` has to show. The coverage is None where nothing is guaranteed."""

    path: Path
    rows: int
    columns: list[str]
    coverage: float | None
    by_share: bool = False  # whether the coverage is the mean share of a row's true labels
    enclosing: bool = False  # whether `lower` and `upper` are only the box around a region
    calibration: str | None = None
    promise: str | None = None  # a sentence that states the guarantee of method=abstain


def predict(request: Request, hardware: Hardware) -> Written | None:
    settings, ranks = request.settings, hardware.ranks
    check_no_new_calibration(request, "Predicting")
    source, output = Path(settings["input"]), Path(settings["output"] or "predictions.csv")
    if _same_file(output, source):
        raise CardcpError(
            f"{output} is the input, which is never overwritten. Set output= to another file."
        )
    run = locate(request, hardware)
    trained_on = run.read_config()["data"]["path"] if run.started else None
    if trained_on and not settings["overwrite"] and _same_file(output, Path(trained_on)):
        raise CardcpError(f"{output} is this run's training data. Set output= to another file.")
    predictor = open_predictor(run.path, settings["calibration"], request.registry)
    predictor.place(hardware.device)
    method, preprocessing = predictor.method, predictor.model.preprocessing
    levels = _levels(_listed(settings["quantiles"]), predictor)
    above = _thresholds(settings["above"], predictor)
    if method is None:
        warn(f"{run.path} has no calibration, so nothing is guaranteed. Use cardcp-calibrate.")
    if preprocessing.tensors:
        raise CardcpError(FROM_PYTHON)
    if not preprocessing.image:
        torch.set_num_threads(hardware.threads_for(0))

    dialect = {key: settings["data"][key] for key in DIALECT}
    keep, more = names(settings["keep"]), predictor.columns.kinds(preprocessing)
    read = new_rows_class(preprocessing).unlabelled
    chunks = read(source, preprocessing, dialect, keep, request.progress, more)
    watch = Watch(novelty) if (novelty := predictor.novelty) else None
    coverage = 1 - method.score.alpha if method and method.guaranteed else None
    enclosing = method is not None and isinstance(method.score, Density | HighestDensity)
    name = predictor.calibration.get("name")
    written = Written(output, 0, [], coverage, isinstance(method, RiskControl), enclosing, name)
    if isinstance(method, Abstain):
        written = replace(written, promise=promise({"alpha": method.score.alpha, **vars(method)}))

    def frames() -> Iterator[pd.DataFrame]:
        nonlocal written
        with request.progress("Prediction", None):
            work = partial(_frame, predictor, levels, above, hardware)
            for frame, novel in ranks.map(work, chunks):
                if watch:
                    watch.add(novel)
                written = replace(written, rows=written.rows + len(frame), columns=[*frame.columns])
                yield frame

    ranks.write(partial(tables.writing, output, settings["overwrite"]), frames())
    if watch and not ranks.rank:
        watch.finish()
    return None if ranks.rank else written


def check_no_new_calibration(request: Request, doing: str) -> None:
    named = [key for key in request.named if not key.endswith("._target_")]
    if fixed := [key for key in named if key.split(".")[0] in (*CALIBRATION, *SAMPLING)]:
        raise CardcpError(
            f"{doing} uses a stored calibration, and {fixed[0]} cannot change it. Make another "
            "with cardcp-calibrate, and choose it with calibration=."
        )


def _same_file(*paths: Path) -> bool:
    """Resolved, since `x/../a` does not exist while `x` does not, and writing to it gives `a`."""
    one, other = (path.resolve() for path in paths)
    return one.exists() and other.exists() and one.samefile(other)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _levels(levels: list[Any], predictor: Predictor) -> list[float]:
    if levels and (predictor.model.preprocessing.classes or not predictor.model.gives_distribution):
        raise CardcpError("This model has no quantiles to give. Leave out quantiles=.")
    return [check_number("Each of quantiles", level, below=1) for level in levels]


def _thresholds(above: Any, predictor: Predictor) -> dict[str, float]:
    """Return each threshold under the name of its column."""
    if listed := _listed(above):
        events.check_cdf(predictor, "above=")
    if not all(type(t) in (int, float) and math.isfinite(t) for t in listed):
        raise CardcpError(f"above is {above}. Give a number, or a list such as [0,100].")
    return {f"p_above_{str(t).removesuffix('.0')}": float(t) for t in listed}


def _frame(
    predictor: Predictor,
    levels: list[float],
    above: dict[str, float],
    hardware: Hardware,
    chunk: Chunk,
) -> tuple[pd.DataFrame, Any]:
    """Return the chunk's output, and its `Novel` if the calibration measures novelty."""
    (x, kept, read), parts, novels, novelty = chunk, [], [], predictor.novelty
    # A file with no rows still gets its header, from one row that is then dropped.
    rows, context = (x, predictor.context(read)) if len(x) else _dummy_row(predictor, x)
    data = HeldRows(given=Rows(rows, torch.zeros(len(rows))), known=predictor.model.preprocessing)
    data.job_device, data.batch_loading = hardware.device, hardware.loading
    batches = predictor.model.batches(data, "test", predictor.batch_size(len(rows)))
    for batch, prediction, region in predictor.regions(batches, context):
        columns = predictor.target.table(prediction, region, levels)
        for name, t in above.items():
            below = events.cdf(predictor, prediction, torch.full_like(prediction.mean, t))
            columns[name] = 1 - below.numpy()
        if isinstance(region, Answers):
            columns["accepted"] = region.accepted.numpy()
        if novelty:
            novels.append(novel := novelty(batch.x, prediction.features))
            columns["novelty"] = novel.p_value.numpy()
            columns["novelty_column"] = pd.array(novelty.names(novel.column), "string")
        parts.append(pd.DataFrame(columns))
    frame = pd.concat(parts, ignore_index=True)[: len(kept)]
    kept = kept.rename(columns={name: f"input_{name}" for name in frame})
    found = [torch.cat(each)[: len(x)] for each in zip(*novels, strict=True)]
    return pd.concat([kept, frame], axis=1), Novel(*found) if found else None


def _dummy_row(predictor: Predictor, x: torch.Tensor) -> tuple[torch.Tensor, RowContext]:
    segments = [*predictor.method.segments][:1] if predictor.method else []
    return x.new_zeros(1, x.shape[1]), RowContext(
        segments=Segments(np.array(segments)) if segments else None,
        weights=x.new_zeros(1) if predictor.columns.weights else None,
    )
