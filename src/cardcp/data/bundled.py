"""The small data sets that ship with scikit-learn, and so need no download."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cardcp.data.base import DataModule
from cardcp.data.table import Table, read_numbers
from cardcp.errors import check_choice


@dataclass(kw_only=True, eq=False, repr=False)
class Bundled(DataModule):
    """`digits` or `diabetes`, with the target as the last column."""

    source: str

    def read(self) -> Table:
        from sklearn import datasets  # slow to import, and needed by no other data set

        if check_choice("data.source", self.source, ["digits", "diabetes"]) == "digits":
            bunch, target = datasets.load_digits(), "digit"
        else:
            bunch, target = datasets.load_diabetes(scaled=False), "progression"
        columns = [*bunch.feature_names, target]
        if self.path is not None:
            return read_numbers(Path(self.path), columns)
        return Table(columns, np.column_stack([bunch.data, bunch.target]))
