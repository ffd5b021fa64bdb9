"""Training a job's model once more, on another split of its table. That model is not saved."""

from dataclasses import dataclass, fields, replace
from typing import Any

import pandas as pd

from cardcp import tables
from cardcp.data.splits import Numbers
from cardcp.data.tabular import DataModule, Frame
from cardcp.runs.fitting import untrained
from cardcp.runs.job import Job
from cardcp.runs.predictor import Predictor


@dataclass(kw_only=True, eq=False, repr=False)
class _Resplit(Frame):
    """A table that has been read, with given parts."""

    understood_as: tables.Reading
    parts: list[Numbers]

    def reading(self) -> tables.Reading:
        return self.understood_as

    def _parts(self, frame: pd.DataFrame) -> list[Numbers]:
        return self.parts


def retrained(
    job: Job, data: DataModule, parts: list[Numbers], label: str
) -> tuple[Predictor, DataModule]:
    """Return a new model, with its own preprocessing, and the table split into these `parts`."""
    keys, reading = {f.name: getattr(data, f.name) for f in fields(DataModule)}, job.table.reading
    rest = _Resplit(**keys, frame=reading.frame, understood_as=reading, parts=parts)
    rest._gives = data._gives
    rest.setup()
    rest.preprocessing = replace(rest.preprocessing, discrete=data.preprocessing.discrete)

    def progress(name: str, total: int | None) -> Any:
        return job.request.progress(label, total)

    rest.job_ranks, rest.job_device, rest.progress = data.job_ranks, data.job_device, progress
    predictor = untrained(job.settings, rest, job.registry)
    predictor.model.fit(rest, job.trainer_maker(resumable=False, progress=progress))
    return predictor.place(data.job_device), rest
