"""The base class of image data sets, which splits them for training, calibration and test."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cardcp.data.base import Data
from cardcp.data.images.imagenet import from_imagenet
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.rows import Rows, fingerprint
from cardcp.data.splits import FEWEST_TRAINING_ROWS, Numbers, Shares
from cardcp.data.target_columns import TargetColumn
from cardcp.errors import CardcpError, UnsuitableError, check_choice, warn

MOST_CALIBRATION = 5000  # images that calibrate by default, or 25 a class if that is more


@dataclass(frozen=True)
class Collection:
    """Every image of a data set, and the numbers of the rows in each of its own parts.

    Attributes:
        classes: The names of the classes, or of the labels if y is a 0/1 matrix.
        shape: The images' channels, and the usual length of their shorter side.
        test: None if the data set has no standard test part.
        validation: A part besides `train` and `test`, if there is one. Its images calibrate.
        head_order: The classes in the order that the user gave, which is that of a trained head.
        new_head: Whether the backbone needs a new head, even if its own has the right size.
    """

    rows: Rows
    classes: list[str]
    shape: list[int]
    train: Numbers
    test: Numbers | None = None
    validation: Numbers | None = None
    head_order: list[str] | None = None
    new_head: bool = False


@dataclass(kw_only=True, eq=False, repr=False)
class ImageData(Data):
    """A datamodule of images. If `test` or `calibration` is None, `setup` chooses that share.

    Attributes:
        augment: Any of `move`, which shifts small images and crops large ones, and `flip`.
    """

    augment: Sequence[str] = ("move", "flip")
    comes_trained = False  # whether the backbone's head has learned these classes already

    @abstractmethod
    def collect(self) -> Collection:
        """Find all the images, with their labels and the data set's own parts."""

    @cached_property
    def collection(self) -> Collection:
        self.augment = ImageData.augment if self.augment is None else self.augment
        if not isinstance(self.augment, list | tuple):
            raise CardcpError(
                f"data.augment is {self.augment!r}. Set it to a list, such as [move]."
            )
        for name in self.augment:
            check_choice("Each of data.augment", name, ["move", "flip"])
        return self.collect()

    def setup(self, stage: str = "fit") -> None:
        if self.task == "regression":
            raise UnsuitableError(
                "Images are classified. Leave out data.task, or for numbers list the images in a "
                "table, and use data=table with data.image."
            )
        found = self.collection
        if (one_class := found.rows.y.ndim == 1) and self.task not in ("auto", "classification"):
            raise UnsuitableError("Each of these images has one class. Leave out data.task.")
        self.divide(found.rows, self._split_images(found))
        self.fingerprint = fingerprint(found.rows, names=[found.classes, len(found.train)])
        source = {
            "ranges": (self.train_rows if len(self.train_rows.y) else found.rows).x.ranges(),
            "crop_mode": "published",
            "head_order": found.head_order,
            "pretrained_head": self.comes_trained,
        }
        if one_class:
            known = Preprocessing([], [TargetColumn("label")], [*found.classes])
        else:
            known = Preprocessing([], [*map(TargetColumn, found.classes)], kind=self.task)
        self.preprocessing = replace(known, image=found.shape, source=source)
        self.task = self.preprocessing.task
        if self.learns and len(self.train_rows.y) < FEWEST_TRAINING_ROWS:
            raise CardcpError(
                f"There are {len(self.train_rows.y)} training images, and this model needs "
                f"{FEWEST_TRAINING_ROWS} or more. Add some. A backbone whose head already fits the "
                "classes needs none with model=prior."
            )

    def _split_images(self, found: Collection) -> list[Numbers]:
        """Return the training, calibration and test rows, keeping the data set's own parts."""
        if found.test is None:
            return self._split_at_random(found.train, len(found.classes))
        train, test = self._shuffled(found.train), self._shuffled(found.test)
        if found.validation is None and (
            self.comes_trained or not self.learns or from_imagenet(found.classes)
        ):
            # A pretrained model may have seen the training part, so the test part calibrates too.
            return [train, *self._split_at_random(found.test, 0, learns=False)[1:]]
        if self.test is not None:
            warn("These images have a test part of their own, so data.test is not used.")
        if found.validation is None:
            self.test = 0
            train, calibration, _ = self._split_at_random(found.train, len(found.classes))
        else:
            if self.calibration:
                warn("These images' validation part calibrates, so data.calibration is not used.")
            self.calibration = 0 if self.calibration == 0 else None
            calibration = found.validation[: self.calibration]
        self.test = None
        return [train, calibration, test]

    def _split_at_random(self, rows: Numbers, classes: int, learns: bool = True) -> list[Numbers]:
        """Return random training, calibration and test rows. Choose any share that is None."""
        learns = learns and self.learns
        if self.test is None:
            self.test = 0.1 if learns else 0.5
        if self.calibration is None:
            most = max(MOST_CALIBRATION, 25 * classes) / max(1, len(rows) * (1 - self.test))
            self.calibration = min(0.2, float(f"{most:.3g}")) if learns else 1
        shares = Shares(self.test, self.calibration, self.split, learns)
        return shares.at_random(self._shuffled(rows), "images")

    def _shuffled(self, rows: Numbers) -> Numbers:
        return np.random.default_rng(self.split).permutation(rows)
