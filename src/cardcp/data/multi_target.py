"""The tables of several targets in Braun, Berta, Jordan and Bach (2025), under their protocol."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from cardcp.data.number_files import DAMAGE, REMEDY
from cardcp.data.published import Published
from cardcp.errors import CardcpError


@dataclass(kw_only=True, eq=False, repr=False)
class MultiTarget(Published):
    """An `.npz` file of X and Y. Its columns are x0, x1, …, y0, y1, …, and the number of the `row`.

    Attributes:
        normal_scores: Whether each column is mapped to a standard normal one, by the quantiles of
            its training rows.
    """

    normal_scores: bool = True

    def read(self) -> pd.DataFrame:
        from sklearn.preprocessing import QuantileTransformer  # slow to import

        values = super().read()
        rows = pd.DataFrame({"row": np.arange(len(values), dtype=float)})
        if self.normal_scores:
            train = values.iloc[self._parts(values.join(rows))[0]]
            scores = QuantileTransformer(
                n_quantiles=min(1000, len(train)), output_distribution="normal", random_state=0
            )
            values = scores.set_output(transform="pandas").fit(train).transform(values)
        return values.join(rows)

    def read_part(self, path: Path, member: str | None) -> pd.DataFrame:
        try:
            with np.load(path) as arrays:
                x, y = (pd.DataFrame(arrays[k], dtype=float).add_prefix(k.lower()) for k in "XY")
        except DAMAGE as error:
            raise CardcpError(f"{path} is no .npz file of X and Y: {error}. {REMEDY}") from error
        return x.join(y)

    def _locate(self) -> list[Path]:
        try:
            return super()._locate()
        except CardcpError as error:
            if self.url or self.path:
                raise
            raise CardcpError(
                f"{Path(self.file).name} is missing, and has no download. Take the table from "
                "Mulan's multi-target data sets, save the inputs and targets of its complete rows "
                "with numpy.savez as X and Y, and point data.path at that file."
            ) from error
