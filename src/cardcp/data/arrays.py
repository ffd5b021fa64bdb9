"""Another model's outputs, as arrays: checked, and read as the logits or numbers that they are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cardcp.conformal.limits import check_size
from cardcp.conformal.masks import SMALLEST_PROBABILITY, fill_masked, mask_floor
from cardcp.data.label_order import label_misfit
from cardcp.data.names import as_row, is_default, labels_of, listed, match, plain, text_of
from cardcp.errors import CardcpError, warn

LARGEST_LOGIT = 1e30  # single precision holds it at any temperature
REMEDY = "Pass classes=, or save classes in the .npz, with each column's label in order."


def named(values: Any) -> Any:
    """Return whatever has column labels as a pandas frame. Tensors stay put."""
    return values if isinstance(values, Tensor) else plain(values)


def by_name(
    name: str, values: Any, columns: Sequence[str] | None, aliases: Sequence[str] | None = None
) -> Any:
    """Return a frame's `columns` in that order, and an array as it is.

    Args:
        name: The argument's, for messages.
        values: What was passed. A Series is a row if its index holds the names.
        columns: The labels at calibration, or None if it had an array.
        aliases: Other names for the same columns, in the same order.
    """
    values = named(values)
    known = [each for each in (columns, aliases) if each and not is_default(each)]
    is_series = isinstance(values, pd.Series)
    if is_series and any(_is_row(values, each) for each in known):
        values = as_row(values)
    given = labels_of(values)
    if given and not is_default(given) and set(given) == set(aliases or ()) != set(columns or ()):
        columns = aliases
    places = match(name, given, columns)
    return values if places is None else values.iloc[:, places]


def as_matrix(
    name: str,
    values: Any,
    rows: int | None = None,
    width: int | None = None,
    *,
    masks: bool = False,
) -> Tensor:
    """Return finite numbers of shape (n, width). Shape (n,) is one column. Tensors stay put.

    With `masks`, -∞ is allowed too.
    """
    if isinstance(values, Tensor):
        matrix = values.detach()
    else:
        try:
            array = np.asarray(plain(values))
            if array.dtype.kind not in "biufO":
                raise TypeError(f"it holds values of type {array.dtype}")
            dtype = np.float32 if array.dtype in (np.float16, np.float32) else np.float64
            array = np.require(array, dtype, ["C", "W"])
            matrix = torch.from_numpy(array.copy() if min(array.strides or [0]) < 0 else array)
        except (TypeError, ValueError) as error:
            raise CardcpError(f"{name} must be an array of numbers, but {error}.") from error
    if matrix.dtype not in (torch.float32, torch.float64):
        matrix = matrix.float() if matrix.is_floating_point() else matrix.double()
    shape, matrix = tuple(matrix.shape), matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or not matrix.shape[1] or width not in (None, matrix.shape[1]):
        wanted = "(rows, columns)" if width is None else f"(rows, {width})"
        raise CardcpError(
            f"{name} has shape {shape}. Give it the shape {wanted}, even for one row."
        )
    _check_length(name, len(matrix), rows)
    if matrix.sum().isfinite():
        return matrix
    if (bad := ~(matrix < math.inf if masks else matrix.isfinite()).all(1)).any():
        raise CardcpError(
            f"{name} has NaN, masked or infinite values, first in row {int(bad.nonzero()[0])} "
            "(counting from 0). Remove those rows, or mend the model that gave them."
        )
    return matrix


def as_features(
    features: Any, rows: int, width: int, columns: Sequence[str] | None = None
) -> Tensor | None:
    """Return features for new rows, which must be given if and only if calibration had `width`."""
    if (features is None) == bool(width):
        was, remedy = ("had", "Pass features= here too") if width else ("had no", "Leave them out")
        raise CardcpError(f"Calibration {was} features. {remedy}, or calibrate again.")
    return (
        as_matrix("features", by_name("features", features, columns), rows, width)
        if width
        else None
    )


@dataclass(frozen=True)
class ClassOutputs:
    """How a classifier's outputs are laid out. It is fixed at calibration, and saved.

    Attributes:
        classes: The label of each column, as the user gave them.
        columns: How many the outputs have. One column is for the second of two classes.
        probabilities: Whether calibration was given probabilities, not logits.
        names: The columns' labels, if they came as a frame.
        floor: The logit of a masked class. Format 1 has none, and leaves masks as they are.
        unit_share: Of calibration's rows of logits, the share that lay wholly from 0 to 1.
    """

    classes: list[Any]
    columns: int
    probabilities: bool
    names: list[str] | None = None
    floor: float | None = None
    unit_share: float = 0.5

    @classmethod
    def fit(cls, values: Any, labels: Any, classes: Any = None) -> Self:
        """Tell the layout from calibration rows, and check that the labels fit it.

        An order that was guessed is refused if it does not fit. One that `classes` or a frame's
        column names declare is kept, with a warning.
        """
        values, declared = named(values), None if classes is None else as_labels(classes).tolist()
        outputs, names = as_matrix("logits", values, masks=True), labels_of(values)
        labels, columns = as_labels(labels, len(outputs)), outputs.shape[1]
        if not len(labels):
            raise CardcpError("There are no rows to calibrate on. Pass some labelled rows.")
        count, found = max(2, columns), np.unique(labels).tolist()
        if declared is None and names:
            declared = _classes_named(names, found)
        if declared is not None and not len(set(declared)) == len(declared) == count:
            raise CardcpError(
                f"classes must name {count} different classes, in the columns' order."
            )
        unit = _in_unit_range(outputs)
        probabilities = bool(unit.all() and (outputs > 0).any())
        share = (int(unit.sum()) + 1) / (len(unit) + 2)
        self = cls(
            declared or _guess_classes(found, count), columns, probabilities, names, None, share
        )
        logits = self.unfilled(values)
        self = replace(self, floor=mask_floor(_from_top(logits) if columns == 1 else logits))
        if misfit := self.misfit(logits, labels):
            if declared is None:
                raise CardcpError(f"{misfit} {REMEDY}")
            warn(f"{misfit} The order that you gave is used. Check classes=.")
        return self

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        """Undo `dataclasses.asdict`."""
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    def logits(self, values: Any) -> Tensor:
        """Return logits, shape (n, C), in single precision, with masked classes at the floor."""
        return self.filled(self.unfilled(values))

    def unfilled(self, values: Any) -> Tensor:
        """Return logits with their masks as they came. Nothing is ever softmaxed twice.

        How a row is read depends on that row and on calibration, never on the rows beside it.
        """
        outputs = as_matrix("logits", self._in_order(named(values)), width=self.columns, masks=True)
        unit = _in_unit_range(outputs)
        if self.probabilities and not unit.all():
            raise CardcpError(
                "Calibration had probabilities, but these values do not all lie from 0 to 1. "
                "Pass probabilities here too."
            )
        if self.columns == 1:
            first = 1 - outputs if self.probabilities else 0 * outputs.nan_to_num()
            outputs = torch.cat([first, outputs], 1)
        if self.probabilities:
            return _log(outputs)
        if (void := (top := outputs.amax(1)) < -LARGEST_LOGIT).any():
            raise CardcpError(
                f"Row {int(void.nonzero()[0])} of logits (counting from 0) rules out every class. "
                "Remove it, or allow it one."
            )
        check_size("logits", top, LARGEST_LOGIT)
        # The more classes, the more rounding there is in a sum, and the less chance in this test.
        tolerance = min(0.5, 0.001 * self.columns**2) if self.columns > 1 else -1
        stray = (outputs.amin(1) >= 0) & ((outputs.sum(1) - 1).abs() <= tolerance)
        if unit.all() and self.unit_share ** int((~stray).sum()) < 1e-4 and outputs.any():
            warn(
                "Calibration had logits, so these values are read as logits, but they all lie from "
                "0 to 1. If they are probabilities, nothing is guaranteed: pass logits here too."
            )
        return (
            _log(outputs).where(stray[:, None], outputs.float()) if stray.any() else outputs.float()
        )

    def filled(self, logits: Tensor) -> Tensor:
        """Put the masked classes of `unfilled` logits at the floor."""
        if self.floor is None:
            return logits
        if self.columns > 1 or self.probabilities:
            return fill_masked(logits, self.floor)
        gap = fill_masked(_from_top(logits), self.floor).amin(1, keepdim=True)
        return gap.copysign(logits).where(logits != 0, logits)  # a huge logit masks the first class

    def misfit(self, logits: Tensor, labels: Any) -> str | None:
        """Return why the labels do not fit these columns, if they do not."""
        found = label_misfit(logits, self.encode(labels, len(logits)), self.classes)
        return (
            f"{found} One column is the second class's." if found and self.columns == 1 else found
        )

    def encode(self, labels: Any, rows: int) -> Tensor:
        """Return each label's column, shape (n,)."""
        columns = {label: column for column, label in enumerate(self.classes)}
        try:
            return torch.tensor(
                [columns[label] for label in as_labels(labels, rows).tolist()]
            ).long()
        except KeyError as error:
            raise CardcpError(
                f"The label {error} is not among the model's classes, {listed(self.classes)}. "
                "Correct it, or pass the right classes."
            ) from None

    def _in_order(self, values: Any) -> Any:
        """Columns that are named after the classes are put in the classes' order."""
        given, names, classes = labels_of(values), self.names, _texts(self.classes)
        if len(given or ()) > self.columns:  # another model's, which its shape will show
            return values
        if names and not is_default(names) and names != classes and set(names) == set(classes):
            if given is None and not isinstance(values, pd.Series):
                warn(
                    f"Calibration's frame had the order {listed(names)}, but an array is read in "
                    f"that of the classes, {listed(classes)}. Pass a frame here too."
                )
            names = classes
        return by_name("logits", values, names, classes)


def _in_unit_range(outputs: Tensor) -> Tensor:
    return (outputs.amin(1) >= 0) & (outputs.amax(1) <= 1 + 1e-6)


def _from_top(logits: Tensor) -> Tensor:
    return logits - logits.amax(1, keepdim=True)


def _is_row(series: "pd.Series[Any]", names: Sequence[str]) -> bool:
    """Numbers in an index count rows, so only other labels make a Series one row."""
    return series.index.dtype.kind not in "iu" and set(names) <= set(map(text_of, series.index))


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=SMALLEST_PROBABILITY).log().float()


def as_labels(labels: Any, rows: int | None = None) -> NDArray[Any]:
    """Return text or numbers of shape (n,), none of them missing."""
    array = np.asarray(plain(labels))
    array = array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array
    if array.ndim != 1:
        raise CardcpError(f"labels has shape {array.shape}. Give one label for each row.")
    _check_length("labels", len(array), rows)
    if array.dtype.kind == "O":
        if len({isinstance(label, str) for label in array}) > 1:
            raise CardcpError("labels mixes text with missing values or numbers. Use one kind.")
        array = np.array(array.tolist())
    if array.dtype.kind not in "biufSU" or (
        array.dtype.kind == "f" and not np.isfinite(array).all()
    ):
        raise CardcpError(
            "labels has missing values, or is neither text nor numbers. Mend those rows."
        )
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array


def _texts(classes: Sequence[Any]) -> list[str]:
    return [str(int(c) if isinstance(c, float) and c.is_integer() else c) for c in classes]


def _classes_named(names: list[str], found: list[Any]) -> list[Any] | None:
    """Return the classes that a frame's columns are named after, if they are."""
    known = dict(zip(_texts(found), found, strict=True))
    names = [name if name in known else name.strip() for name in names]
    if len(names) == 1 or is_default(names) or not known.keys() <= set(names):
        return None
    if isinstance(found[0], str):
        return names
    if not all(name in known or name.removeprefix("-").isdecimal() for name in names):
        return None
    classes = [known[name] if name in known else int(name) for name in names]
    return sorted(classes) if set(classes) == set(range(len(names))) else classes


def _guess_classes(found: list[Any], count: int) -> list[Any]:
    """Labels are column numbers if they can be, and else are taken in sorted order."""
    if all(isinstance(label, str) and label.removeprefix("-").isdecimal() for label in found):
        found = sorted(found, key=int)
    if len(found) != count and not set(found) <= set(range(count)):
        raise CardcpError(
            f"The model has {count} classes, but the labels are neither column numbers from 0 to "
            f"{count - 1} nor {count} different names: they are {listed(found)}. {REMEDY}"
        )
    return found if len(found) == count else list(range(count))


def _check_length(name: str, length: int, rows: int | None) -> None:
    if rows not in (None, length):
        raise CardcpError(
            f"{name} has {length:,} rows, but the model's outputs have {rows:,}. Give one for each."
        )
