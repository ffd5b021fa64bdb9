"""From what Python programs pass, to the rows that a model reads."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array
from torch import Tensor

from cardcp import tables
from cardcp.data.images import scan
from cardcp.data.images.collections import Images
from cardcp.data.new_rows import images_at
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.tabular import DataModule
from cardcp.errors import CardcpError
from cardcp.progress import silent


@dataclass(kw_only=True, eq=False, repr=False)
class Frame(DataModule):
    """A table that is in memory already."""

    frame: pd.DataFrame

    def read(self) -> pd.DataFrame:
        return self.frame


def plain(values: Any) -> Any:
    """Return a tensor as an array, and another library's data frame as one of pandas."""
    if isinstance(values, Tensor):
        return values.detach().cpu().numpy()
    return values.to_pandas() if hasattr(values, "to_pandas") else values


def as_frame(x: Any, estimator: Any) -> tuple[pd.DataFrame, bool]:
    """Return the rows, and whether their columns came with names. If not, they are x0, x1, …."""
    x = plain(x)
    if isinstance(x, pd.DataFrame):
        if any(isinstance(name, str) for name in x.columns):
            return x.rename(columns=str).reset_index(drop=True), True
        frame = x.reset_index(drop=True)
    elif _has_words(x):
        words = np.array(x, object)
        if words.ndim != 2:
            raise CardcpError(f"X has shape {words.shape}. Reshape your data to (rows, columns).")
        frame = pd.DataFrame(words).infer_objects()
    else:
        numbers = check_array(
            x, dtype=np.float64, ensure_all_finite="allow-nan", estimator=estimator
        )
        frame = pd.DataFrame(numbers)
    return frame.set_axis([f"x{j}" for j in range(frame.shape[1])], axis=1), False


def parsed(frame: pd.DataFrame, preprocessing: Preprocessing) -> Tensor:
    """Return raw rows, read as the training data was. No other column can cause an error."""
    kinds = preprocessing.kinds
    if frame.columns.is_unique and kinds.keys() <= set(frame):
        frame = frame[list(kinds)]
    others: dict[str, Any] = {
        str(name): "identifier" for name in frame.columns if name not in kinds
    }
    reading = tables.interpret(frame, others | kinds, tables.Dialect(**preprocessing.source))
    return preprocessing.parse(reading.frame)


def as_images(x: Any) -> Images:
    """Take a folder, whose images come in the order of their paths, or a list of files."""
    if isinstance(x, str | os.PathLike):
        return images_at(Path(x).expanduser(), silent)
    if not isinstance(x, Sequence) or not all(isinstance(each, str | os.PathLike) for each in x):
        raise CardcpError("This model reads images. Pass a folder, or a list of their files.")
    paths = [Path(each).expanduser().absolute() for each in x]
    folder = Path(os.path.commonpath([path.parent for path in paths]))
    return scan.checked(folder, [str(path.relative_to(folder)) for path in paths], silent)


def _has_words(x: Any) -> bool:
    if not isinstance(x, np.ndarray | list | tuple):
        return False
    array = np.asarray(x)
    return array.dtype.kind == "U" or (
        array.dtype.kind == "O" and any(isinstance(cell, str) for cell in array.flat)
    )
