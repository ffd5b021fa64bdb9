"""Each training stage's curves, in a CSV file that survives a kill and a resumption."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from cardcp.files import write_text
from cardcp.words import STAGES

COLUMNS = ("step", "epoch", "loss", "validation_loss")


class CurvesLogger(Logger):
    """Writes `<folder>/<stage>.csv`, with a row for each logged epoch.

    Lightning's `CSVLogger` deletes its file on resuming, and does not write atomically.
    """

    name, version = "", ""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.pending = folder, dict[str, Any]()

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Log nothing, since the run's `config.yaml` holds the hyperparameters."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Write a row once the training loss arrives. It replaces rows of this or a later step."""
        self.pending |= metrics
        if (stage := next((each for each in STAGES if f"{each}/loss" in metrics), None)) is None:
            return
        row = {key.removeprefix(f"{stage}/"): value for key, value in self.pending.items()}
        row |= {"step": (step or 0) + 1, "epoch": int(self.pending[f"{stage}/epoch"])}
        path, text, self.pending = self.folder / f"{stage}.csv", io.StringIO(), {}
        rows = [*(each for each in read_curves(path) if int(each["step"]) < row["step"]), row]
        columns = dict.fromkeys([*COLUMNS, *rows[0], *row, *(key for each in rows for key in each)])
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(path, text.getvalue())


def read_curves(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return list(csv.DictReader(lines))
