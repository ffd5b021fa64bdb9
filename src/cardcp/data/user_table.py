"""`data=table`: a user's own CSV, TSV, Excel or Parquet file."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

from cardcp import tables
from cardcp.data.columns import FEWEST_ROWS, Category, names
from cardcp.data.tabular import DataModule
from cardcp.errors import CardcpError, suggestion


@dataclass(kw_only=True, eq=False, repr=False)
class UserTable(DataModule):
    """A table in a file. `image` is for `ImageTable`, and the other keys are `tables.Dialect`'s."""

    image: str | None = None
    separator: Any = None
    decimal: Any = None
    encoding: Any = None
    header: Any = None
    sheet: Any = None
    dayfirst: Any = None
    missing: Any = None

    def read(self) -> pd.DataFrame:
        return self.reading().frame

    def reading(self) -> tables.Reading:
        if self.path is None:
            raise CardcpError("data=table needs a file. Set data.path, and data.target.")
        keys = [each.name for each in fields(tables.Dialect) if each.name != "zones"]
        dialect = tables.Dialect(**{key: getattr(self, key) for key in keys})
        stored, targets, kinds = self.stored_preprocessing, names(self.target), self.kinds
        as_category = stored and stored.targets[0].kind == "category"
        target = targets[0] if len(targets) == 1 and not as_category else None
        if target and self.task == "classification":
            kinds.setdefault(target, "class")
        path, zone = Path(self.path), self._fixed_zone
        reading = tables.read_table(
            path, dialect, kinds, named=self._needed, target=target, zone=zone
        )
        if not len(reading.frame):
            raise CardcpError(f"{self.path} has no rows. Name a file that has some.")
        if self.target is None:
            raise CardcpError(
                f"Set data.target to the column to predict. {suggestion('', reading.kinds)}"
            )
        return reading

    def describe(self, reading: tables.Reading) -> None:
        task, targets = self.preprocessing.target, names(self.target)
        other = "multilabel" if len(targets) > 1 else "classification"
        other = other if task.continuous else "regression"
        roles = dict.fromkeys(names(self.ignore), "ignored; ") | dict.fromkeys(targets, "target; ")
        roles |= dict.fromkeys(names(self.group), "splits by group; ")
        roles |= dict.fromkeys(names(self.time), "splits by time; ")
        roles |= dict.fromkeys(names(self.weight), "weighs the training rows; ")
        notes = reading.notes | {
            each.name: f"{reading.notes[each.name]}; levels of under {FEWEST_ROWS} rows are pooled"
            for each in self.preprocessing.features
            if isinstance(each, Category) and each.pooled
        }
        counts = [len(rows.y) for rows in (self.train_rows, self.calibration_rows, self.test_rows)]
        self.understood = [
            (Path(str(self.path)).name, reading.summary),
            *((name, roles.get(name, "") + note) for name, note in notes.items()),
            ("Task", f"{task}; data.task={other} changes that"),
            ("Rows", "{:,} train, {:,} calibrate, {:,} test".format(*counts)),
        ]
