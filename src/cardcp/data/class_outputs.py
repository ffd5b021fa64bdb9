"""A classifier's outputs: logits or probabilities, their masks, and the class of each column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cardcp.conformal.limits import check_size
from cardcp.conformal.masks import SMALLEST_PROBABILITY, fill_masked, mask_floor
from cardcp.data.arrays import as_labels, as_matrix, by_name, named
from cardcp.data.label_order import label_misfit
from cardcp.data.names import is_default, labels_of, listed
from cardcp.errors import CardcpError, warn
from cardcp.tables.spelling import find_each
from cardcp.tracing import may_have

LARGEST_LOGIT = 1e30  # single precision holds it at any temperature
REMEDY = "Pass classes=, or save classes in the .npz, with each column's label in order."


@dataclass(frozen=True)
class ClassOutputs:
    """How a classifier's outputs are laid out. It is fixed at calibration, and saved.

    Attributes:
        classes: The label of each column, as the user gave them.
        columns: The outputs' width. A single column scores the second of two classes.
        probabilities: Whether calibration was given probabilities, not logits.
        names: The columns' labels, if they came as a frame.
        floor: The logit that a masked class is given: see `conformal.masks`. None leaves masks.
        unit_share: The share of calibration rows whose values all lay from 0 to 1. It tells how
            unlikely such rows are later, when they may be probabilities passed by mistake.
    """

    classes: list[Any]
    columns: int
    probabilities: bool
    names: list[str] | None
    floor: float | None
    unit_share: float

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
        classes = declared or _guess_classes(found, count)
        self = cls(classes, columns, probabilities, names, None, share)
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
        return cls(**{each.name: stored[each.name] for each in fields(cls)})

    def logits(self, values: Any) -> Tensor:
        """Return logits, shape (n, C), in single precision, with masked classes at the floor."""
        return self.filled(self.unfilled(values))

    def unfilled(self, values: Any) -> Tensor:
        """Return logits, with masked classes as they came. Probabilities become their logs.

        How a row is read depends on that row and on calibration, never on the rest of the batch.
        """
        outputs = as_matrix("logits", self._in_order(named(values)), width=self.columns, masks=True)
        if self.refused(outputs).any():
            self._refuse(outputs)
        unit, sums_to_1 = _in_unit_range(outputs).all(), self._are_probabilities(outputs)
        is_odd = unit and self.unit_share ** int((~sums_to_1).sum()) < 1e-4 and outputs.any()
        if is_odd and not self.probabilities:
            warn(
                "Calibration had logits, so these values are read as logits, but they all lie from "
                "0 to 1. If they are probabilities, nothing is guaranteed: pass logits here too."
            )
        return self.converted(outputs)

    def refused(self, outputs: Tensor) -> Tensor:
        """Return a mask of the rows that are out of range. Outputs must be finite or -∞."""
        if self.probabilities:
            return ~_in_unit_range(outputs)
        return self._all_classes(outputs).amax(1).abs() > LARGEST_LOGIT

    def converted(self, outputs: Tensor) -> Tensor:
        """Return the logits of outputs that are not `refused`."""
        both = self._all_classes(outputs)
        if self.probabilities:
            return _log(both)
        sums_to_1 = self._are_probabilities(outputs)
        if not may_have(sums_to_1):
            return both.float()
        return _log(both).where(sums_to_1[:, None], both.float())

    def filled(self, logits: Tensor) -> Tensor:
        """Put the masked classes of `unfilled` logits at the floor."""
        if self.floor is None:
            return logits
        if self.columns > 1 or self.probabilities:
            return fill_masked(logits, self.floor)
        gap = fill_masked(_from_top(logits), self.floor).amin(1, keepdim=True)
        signed = -gap * logits.sign()  # a huge logit masks the first class
        return signed.where(logits != 0, logits)

    def misfit(self, logits: Tensor, labels: Any) -> str | None:
        """Return why the labels do not fit these columns, if they do not."""
        found = label_misfit(logits, self.encode(labels, len(logits)), self.classes)
        if found and self.columns == 1:
            return f"{found} One column is the second class's."
        return found

    def encode(self, labels: Any, rows: int) -> Tensor:
        """Return each label's column, shape (n,)."""
        columns = {label: column for column, label in enumerate(self.classes)}
        given = as_labels(labels, rows).tolist()
        if given and isinstance(given[0], str) and isinstance(self.classes[0], str):
            for label in set(given) - columns.keys():
                if len(places := find_each([label], self.classes)[0]) == 1:
                    columns[label] = places[0]
        try:
            return torch.tensor([columns[label] for label in given]).long()
        except KeyError as error:
            remedy = "Correct it, or pass the right classes."
            if error.args[0] in range(len(self.classes)):
                remedy += " If the labels are column numbers, pass np.array(classes)[labels]."
            raise CardcpError(
                f"The label {error} is not among the model's classes, {listed(self.classes)}. "
                + remedy
            ) from None

    def _all_classes(self, outputs: Tensor) -> Tensor:
        if self.columns > 1:
            return outputs
        first = 1 - outputs if self.probabilities else torch.zeros_like(outputs)
        return torch.cat([first, outputs], 1)

    def _are_probabilities(self, outputs: Tensor) -> Tensor:
        """Return a mask of the rows that are not negative and sum to about 1.

        The tolerance grows with the classes: they round more, and seldom sum to 1 by chance.
        """
        tolerance = min(0.5, 0.001 * self.columns**2) if self.columns > 1 else -1
        return (outputs.amin(1) >= 0) & ((outputs.sum(1) - 1).abs() <= tolerance)

    def _refuse(self, outputs: Tensor) -> None:
        if self.probabilities:
            raise CardcpError(
                "Calibration had probabilities, but these values do not all lie from 0 to 1. "
                "Pass probabilities here too."
            )
        if (void := (top := self._all_classes(outputs).amax(1)) < -LARGEST_LOGIT).any():
            raise CardcpError(
                f"Row {int(void.nonzero()[0])} of logits (counting from 0) rules out every class. "
                "Remove it, or allow it one."
            )
        check_size("logits", top, LARGEST_LOGIT)

    def _in_order(self, values: Any) -> Any:
        """Columns that are named after the classes are put in the classes' order."""
        given, names, classes = labels_of(values), self.names, _texts(self.classes)
        if len(given or ()) > self.columns:  # too wide, which `as_matrix` will report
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


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=SMALLEST_PROBABILITY).log().float()


def _texts(classes: Sequence[Any]) -> list[str]:
    return [str(int(c) if isinstance(c, float) and c.is_integer() else c) for c in classes]


def _classes_named(names: list[str], found: list[Any]) -> list[Any] | None:
    """Return the classes that a frame's columns are named after, if they are."""
    known = dict(zip(_texts(found), found, strict=True))
    places = zip(known, find_each([*known], names), strict=True)
    spelled = {each[0]: text for text, each in places if len(each) == 1}
    names = [spelled.get(place, name.strip()) for place, name in enumerate(names)]
    if len(names) == 1 or is_default(names) or not known.keys() <= set(names):
        return None
    if isinstance(found[0], str):
        return names
    if not all(name in known or name.removeprefix("-").isdecimal() for name in names):
        return None
    classes = [known[name] if name in known else int(name) for name in names]
    return sorted(classes) if set(classes) == set(range(len(names))) else classes


def _guess_classes(found: list[Any], count: int) -> list[Any]:
    """Return the sorted labels if there is one for each column, and else the column numbers."""
    if all(isinstance(label, str) and label.removeprefix("-").isdecimal() for label in found):
        found = sorted(found, key=int)
    if len(found) != count and not set(found) <= set(range(count)):
        raise CardcpError(
            f"The model has {count} classes, but the labels are neither column numbers from 0 to "
            f"{count - 1} nor {count} different names: they are {listed(found)}. {REMEDY}"
        )
    return found if len(found) == count else list(range(count))
