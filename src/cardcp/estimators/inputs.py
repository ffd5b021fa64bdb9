"""From what Python programs pass, to the rows that a model reads."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.utils import check_array, column_or_1d
from torch import Tensor

from cardcp import tables
from cardcp.conformal.limits import check_size
from cardcp.data.images import scan
from cardcp.data.images.collections import Images
from cardcp.data.names import as_row, find, is_default, labels_of, listed, match, plain
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.splits import FEWEST_TRAINING_ROWS
from cardcp.errors import CardcpError
from cardcp.progress import silent
from cardcp.runs import migration
from cardcp.tables.source import column_names


@dataclass(frozen=True)
class Schema:
    """The form of the X and y of `fit`, against which every later X and y is matched.

    Attributes:
        columns: X's names, with any that are no inputs. An array's are x0, x1, ….
        named: Whether X had names of text, which scikit-learn calls feature names.
        flat: Whether y had the shape (n,).
        x_labels: X's column labels, whatever their type, as text. None for an array.
        y_labels: The same for y.
    """

    columns: list[str]
    named: bool
    flat: bool
    x_labels: list[str] | None
    y_labels: list[str] | None

    @classmethod
    def fit(cls, x: Any, y: Any, estimator: Any) -> tuple[Self, pd.DataFrame]:
        """Return the schema, and X as a frame with the model's names for its columns."""
        frame, labels = _as_frame(x, estimator)
        named, y = _has_text_labels(frame), plain(y)
        numbered = [f"x{j}" for j in range(frame.shape[1])]
        columns = labels if labels and (named or not is_default(labels)) else numbered
        y_labels = labels_of(y.to_frame() if isinstance(y, pd.Series) else y)
        schema = cls(columns, named, np.asarray(y).ndim == 1, labels, y_labels)
        return schema, frame.set_axis(column_names(columns), axis=1)

    @classmethod
    def restored(cls, stored: Mapping[str, Any] | None, preprocessing: Preprocessing) -> Self:
        """Undo `dataclasses.asdict`. For a command's run, which stores none, pass None."""
        targets = [target.name.removesuffix(" (target)") for target in preprocessing.targets]
        if stored is None:
            columns = [*preprocessing.kinds]
            return cls(columns, True, preprocessing.outputs == 1, columns, targets)
        stored = migration.estimator(stored, targets)
        return cls(**{each.name: stored[each.name] for each in fields(cls)})

    def categorical(self, declared: Sequence[str] | None) -> list[str]:
        """Return the model's names for columns that are given by label, or else by position."""
        names, chosen = column_names(self.columns), []
        numbers = [str(place) for place in range(len(names))]
        for label in declared or ():
            places = find(label, self.columns) or find(label, names)
            if not places and not self.named:
                places = find(label.removeprefix("x"), numbers)
            if not places and not find(label, self.y_labels or ["y"]):
                raise CardcpError(
                    f"categorical names {label!r}, but X has no such column. "
                    f"Choose from {listed(self.columns)}."
                )
            chosen += [names[place] for place in places]
        return chosen

    def targets(self, values: NDArray[Any]) -> pd.DataFrame:
        """Return y, of shape (n,) or (n, d), under names that no input has."""
        frame = pd.DataFrame(values.reshape(len(values), -1))
        names = ["y"] if frame.shape[1] == 1 else [f"y{j}" for j in frame]
        if (own := self.y_labels) and not is_default(own) and all(map(str.strip, own)):
            names = column_names([" ".join(label.split()) for label in own])
        taken = set(column_names(self.columns))
        for place in range(len(names)):
            while names[place] in taken:
                names[place] += " (target)"
            taken.add(names[place])
        return frame.set_axis(names, axis=1)

    def x(self, x: Any, preprocessing: Preprocessing, estimator: Any) -> Tensor:
        """Return raw rows, read as the training data was. Other columns of X are ignored."""
        frame, labels = _as_frame(as_row(x) if isinstance(x, pd.Series) else x, estimator)
        if not len(frame):
            raise CardcpError("X has no rows. Pass at least one.")
        names, kinds = column_names(self.columns), preprocessing.kinds
        used = [place for place, name in enumerate(names) if name in kinds]
        places = None
        if self.x_labels and labels != self.x_labels:
            wanted = [self.x_labels[place] for place in used]
            places = match("X", labels, wanted, strict=self.named and _has_text_labels(frame))
            places = list(range(len(used))) if labels == wanted else places
        if places is None and frame.shape[1] != len(names):
            raise CardcpError(
                f"X has {frame.shape[1]} features, but {type(estimator).__name__} is expecting "
                f"{len(names)} features as input. Pass the columns that fit had."
            )
        frame = frame.iloc[:, places or used].set_axis([names[place] for place in used], axis=1)
        reading = tables.interpret(frame, kinds, tables.Dialect(**preprocessing.source))
        return preprocessing.parse(reading.frame)

    def column(self, key: str, label: Any) -> str | None:
        """Return the model's name for a column, which may also be one that `fit` did not have."""
        if label is None:
            return None
        if not isinstance(label, str | int):
            raise CardcpError(
                f"{key} must name a column of X, since new rows need it too. Add it to a data "
                "frame: a column that fit did not have is no input."
            )
        return str(label) if self.x_labels or isinstance(label, str) else f"x{label}"

    def select(self, x: Any, names: Sequence[str], estimator: Any) -> pd.DataFrame:
        """Return some columns of X, whether they are inputs or not."""
        frame, labels = _as_frame(as_row(x) if isinstance(x, pd.Series) else x, estimator)
        by_place, found = not labels or is_default(labels) or not self.x_labels, {}
        for name in names:
            places = find(name, labels or []) or find(name, self.columns if by_place else [])
            if not places:
                raise CardcpError(
                    f"The calibration needs the column {name!r}, which X lacks. Its columns are "
                    f"{listed(labels or self.columns)}."
                )
            found[name] = frame.iloc[:, places[0]]
        return pd.DataFrame(found)

    def y(self, y: Any, preprocessing: Preprocessing) -> Tensor:
        """Return the targets of new rows: shape (n, d), or each label's place, shape (n,)."""
        y, width = plain(y), len(preprocessing.targets)
        if isinstance(y, pd.Series) and width > 1:
            y = as_row(y)
        if places := match("y", labels_of(y), self.y_labels):
            y = y.iloc[:, places[0]] if width == 1 else y.iloc[:, places]
        if preprocessing.classes:
            return preprocessing.target.read(pd.DataFrame({"y": as_labels(y)}))
        values = as_numbers(y)
        if values.size != len(values) * width:
            raise CardcpError(f"y has shape {values.shape}. Give it {width} column(s).")
        numbers = pd.DataFrame(values.reshape(len(values), -1)).add_prefix("y")
        return preprocessing.target.read(numbers)


def as_table(inputs: pd.DataFrame, targets: pd.DataFrame, weights: Any, groups: Any) -> Any:
    """Return the arguments of `fit` as the datamodule of a table, such as a command reads."""
    from cardcp.data.tabular import Frame, checked_weights  # only training needs Lightning

    check_lengths(n := len(inputs), len(targets))
    if n < FEWEST_TRAINING_ROWS:
        raise CardcpError(f"X has {n} sample(s), and {FEWEST_TRAINING_ROWS} are needed. Add rows.")
    frame = pd.concat([inputs, targets], axis=1)
    data = Frame(frame=frame, target=list(targets))
    unused = "_" * max(map(len, frame.columns))  # makes a name that no column has
    if weights is not None:
        data.weight, weights = f"{unused}weight", per_row("sample_weight", weights, n)
        if weights.dtype.kind not in "biuf":
            raise CardcpError("sample_weight must hold numbers. Give one for each row.")
        frame[data.weight] = checked_weights("sample_weight", weights.to_numpy(np.float64))
    if groups is not None:
        data.group = f"{unused}group"
        frame[data.group] = per_row("groups", groups, n).factorize()[0]
    return data


def as_numbers(y: Any) -> NDArray[np.float64]:
    """Return a regression's y as a new array, shape (n,) or (n, d)."""
    checked = check_array(_given(y), dtype=np.float64, ensure_2d=False, input_name="y")
    values = np.array(checked, order="C")
    check_size("y", torch.from_numpy(values))
    return values


def as_labels(y: Any) -> NDArray[Any]:
    """Return a classification's y, shape (n,)."""
    labels: NDArray[Any] = column_or_1d(_given(y), warn=True)
    if pd.isna(labels).any() or (labels.dtype.kind == "f" and np.isinf(labels).any()):
        raise CardcpError("Input y contains NaN or infinity. Remove the rows that lack a label.")
    return np.array(labels.tolist()) if labels.dtype.kind == "O" else labels


def per_row(key: str, values: Any, rows: int) -> pd.Series:
    """Return an argument that has a value for each row of X, by position."""
    array = np.asarray(plain(values))
    if array.shape != (rows,):
        raise CardcpError(
            f"{key} has shape {array.shape}. Give one value for each of {rows:,} rows."
        )
    if missing := pd.isna(array).sum():
        raise CardcpError(f"{key} is missing in {missing:,} row(s). Fill in or remove them.")
    return pd.Series(array).infer_objects()


def check_lengths(x: int, y: int) -> None:
    if x != y:
        raise CardcpError(f"X has {x:,} rows, but y has {y:,}. Give one target for each row.")


def as_images(x: Any) -> Images:
    """Take a folder, whose images come in the order of their paths, or a list of files."""
    if isinstance(x, str | os.PathLike):
        return scan.images_at(Path(x).expanduser(), silent)
    if not (isinstance(x, Sequence) and x and all(isinstance(p, str | os.PathLike) for p in x)):
        raise CardcpError("This model reads images. Pass a folder, or a list of their files.")
    paths = [Path(each).expanduser().absolute() for each in x]
    folder = Path(os.path.commonpath([path.parent for path in paths]))
    return scan.checked(folder, [str(path.relative_to(folder)) for path in paths], silent)


def _given(y: Any) -> Any:
    if y is None:
        raise CardcpError("This estimator requires y to be passed, but the target y is None.")
    return plain(y)


def _as_frame(x: Any, estimator: Any) -> tuple[pd.DataFrame, list[str] | None]:
    """Return the rows, and the labels that their columns came with."""
    x = plain(x)
    if isinstance(x, pd.DataFrame):
        return x.reset_index(drop=True), labels_of(x)
    if _has_words(x):
        words = np.array(x, object)
        if words.ndim != 2:
            raise CardcpError(f"X has shape {words.shape}. Reshape your data to (rows, columns).")
        return pd.DataFrame(words).infer_objects(), None
    dtypes = [np.float64, np.int64, np.uint64]  # a float would merge long codes
    numbers = check_array(x, dtype=dtypes, ensure_all_finite="allow-nan", estimator=estimator)
    return pd.DataFrame(numbers), None


def _has_text_labels(frame: pd.DataFrame) -> bool:
    return any(isinstance(label, str) for label in frame.columns)


def _has_words(x: Any) -> bool:
    if not isinstance(x, np.ndarray | list | tuple):
        return False
    array = np.asarray(x)
    return array.dtype.kind == "U" or (
        array.dtype.kind == "O" and any(isinstance(cell, str) for cell in array.flat)
    )
