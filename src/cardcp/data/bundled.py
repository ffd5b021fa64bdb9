"""The small data sets that ship with scikit-learn, and so need no download."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from cardcp.data.number_files import read_numbers
from cardcp.data.tabular import DataModule
from cardcp.errors import check_choice


@dataclass(kw_only=True, eq=False, repr=False)
class Bundled(DataModule):
    """`digits` or `diabetes`, with the target as the last column."""

    source: str

    def read(self) -> pd.DataFrame:
        from sklearn import datasets  # slow to import, and needed by no other data set

        if check_choice("data.source", self.source, ["digits", "diabetes"]) == "digits":
            bunch, target = datasets.load_digits(), "digit"
        else:
            bunch, target = datasets.load_diabetes(scaled=False), "progression"
        columns = [*bunch.feature_names, target]
        if self.path is not None:
            return read_numbers(Path(self.path), columns)
        return pd.DataFrame(np.column_stack([bunch.data, bunch.target]), columns=columns)
