"""`predict`: a file of inputs in, and a file with a row for each out, a piece at a time."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from cardcp import tables
from cardcp.conformal.risk import RiskControl
from cardcp.data.new_rows import Piece, unlabelled
from cardcp.data.tabular import names
from cardcp.errors import CardcpError, check_number, warn
from cardcp.ranks import Ranks
from cardcp.runs.job import Request
from cardcp.runs.pipeline import Pipeline
from cardcp.runs.preparation import locate
from cardcp.runs.settings import CALIBRATION, DIALECT, SAMPLING
from cardcp.training.fitter import Fitter
from cardcp.training.hardware import Hardware


@dataclass(frozen=True)
class Written:
    """What `predict` has to show. The coverage is None where nothing is guaranteed."""

    path: Path
    rows: int
    columns: list[str]
    coverage: float | None
    by_share: bool = False  # whether the coverage is of each row's true labels


def predict(request: Request, hardware: Hardware) -> Written | None:
    settings, ranks = request.settings, hardware.ranks
    source, output = _files(request)
    run = locate(request, hardware)
    trained_on = run.read_config()["data"]["path"] if run.started else None
    if trained_on and output.exists() and Path(trained_on).exists() and output.samefile(trained_on):
        raise CardcpError(f"{output} is this run's training data. Set output= to another file.")
    pipeline = Pipeline.open(run.path, settings["calibration"], request.catalogue)
    method, levels = pipeline.method, _levels(settings["quantiles"], pipeline)
    if method is None:
        warn(f"{run.path} has no calibration, so nothing is guaranteed. Use cardcp-calibrate.")
    if not pipeline.model.preprocessing.image:
        torch.set_num_threads(hardware.threads_for(0))

    dialect = {key: settings["data"][key] for key in DIALECT}
    preprocessing, keep = pipeline.model.preprocessing, names(settings["keep"])
    pieces = _warning_once(unlabelled(source, preprocessing, dialect, keep, request.progress))
    alone = Fitter(replace(hardware, ranks=Ranks(local=ranks.local)))
    written = Written(
        output, 0, [], 1 - method.score.alpha if method and method.guaranteed else None
    )

    written = replace(written, by_share=isinstance(method, RiskControl))

    def frames() -> Iterator[pd.DataFrame]:
        nonlocal written
        with request.progress("Prediction", None):
            for frame in ranks.map(partial(_frame, pipeline, levels, alone), pieces):
                written = replace(written, rows=written.rows + len(frame), columns=[*frame.columns])
                yield frame

    ranks.write(partial(tables.writing, output), frames())
    return None if ranks.rank else written


def _warning_once(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Drop a warning that an earlier chunk gave, whatever its count of rows."""
    said = set()
    while True:
        with warnings.catch_warnings(record=True) as caught:
            piece = next(pieces, None)
        for each in caught:
            if (text := re.sub(r"^[\d,]+ of [\d,]+ rows \S+", "", str(each.message))) not in said:
                said.add(text)
                warnings.warn(each.message, stacklevel=1)
        if piece is None:
            return
        yield piece


def _files(request: Request) -> tuple[Path, Path]:
    settings = request.settings
    named = [key for key in request.named if not key.endswith("._target_")]
    if fixed := [key for key in named if key.split(".")[0] in (*CALIBRATION, *SAMPLING)]:
        raise CardcpError(
            f"Predicting uses a stored calibration, and {fixed[0]} cannot change it. Make another "
            "with cardcp-calibrate, and choose it with calibration=."
        )
    source, output = Path(settings["input"]), Path(settings["output"] or "predictions.csv")
    if output.exists() and (output.is_dir() or output.samefile(source)):
        what = "a folder" if output.is_dir() else "the input, which is never overwritten"
        raise CardcpError(f"{output} is {what}. Set output= to another file.")
    return source, output


def _levels(quantiles: Any, pipeline: Pipeline) -> list[float]:
    levels = quantiles if isinstance(quantiles, list) else [] if quantiles is None else [quantiles]
    if levels and (pipeline.model.preprocessing.classes or not pipeline.model.gives_distribution):
        raise CardcpError("This model has no quantiles to give. Leave out quantiles=.")
    return [check_number("Each of quantiles", level, below=1) for level in levels]


def _frame(pipeline: Pipeline, levels: list[float], fitter: Fitter, piece: Piece) -> pd.DataFrame:
    (x, kept), parts = piece, []
    # A file with no rows still gets its header, from one row that is then dropped.
    for _, prediction in pipeline.predictions(x if len(x) else x.new_zeros(1, x.shape[1]), fitter):
        region = pipeline.region(prediction)
        parts.append(pd.DataFrame(pipeline.target.table(prediction, region, levels)))
    frame = pd.concat(parts, ignore_index=True)[: len(x)]
    kept = kept.rename(columns={name: f"input_{name}" for name in frame})
    return pd.concat([kept, frame], axis=1)
