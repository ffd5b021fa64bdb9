"""A user's `Dataset`, `DataLoader` or `LightningDataModule` as the data, read lazily."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from cardcp.batch import Batch, layout_of
from cardcp.data.base import Data, Part
from cardcp.data.cache import Mapped
from cardcp.data.datamodules import has_loader, hooks_of, set_up, stages_of
from cardcp.data.images.base import Collection
from cardcp.data.images.collections import is_images, pixel_scale, tensor_pixels
from cardcp.data.items import as_columns, loader_of
from cardcp.data.loaders import VALIDATION_ROWS, Epochs
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.rows import Hashed, Rows, fingerprint
from cardcp.data.sources import Indexed, Source, Stream, Wanted, source_of
from cardcp.data.splits import Shares
from cardcp.data.survey import Survey, survey
from cardcp.data.tabular import MOST_INPUTS, checked_weights
from cardcp.data.targets import find_target
from cardcp.data.trained_on import TrainedOn
from cardcp.errors import CardcpError, check_number, warn
from cardcp.folds import Folds
from cardcp.randomness import RowRandom
from cardcp.targets import Target

PARTS: tuple[Part, ...] = ("train", "calibration", "test", "validation")
LOADERS = {"train": "train", "calibration": "val", "test": "test"}  # a datamodule's, by part


@dataclass(kw_only=True, eq=False, repr=False)
class TorchData(Data):
    """Only each row's hash and target stay in memory. A part with no loader is split off training.

    x reaches the networks in one of three forms: as `columns`, flattened and standardised like a
    table's; as `pixels`, like any images; or `raw`, as it is, for a backbone of the user's own.

    Each distinct id of the training loader is assigned to a part. Those that train are renumbered
    from 0, in sorted order. Models see that number as `Batch.id`, and it indexes the folds.

    Attributes:
        given: The user's object.
        backbone: What will read x: `auto`, a model for `tables` only, or the user's `own` network.
    """

    given: Any
    backbone: str = "auto"
    augment = ()  # the user's data does its own
    comes_trained = False

    @property
    def trainer(self) -> Any:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        """Pass it to the user's datamodule, whose hooks may ask it for the rank or the stage."""
        self._trainer = trainer
        if trainer is not None and isinstance(self.given, LightningDataModule):
            self.given.trainer = trainer

    @cached_property
    def form(self) -> str:
        found, target = self._surveys["train"], self._target
        x, fixed = found.first, found.shapes is not None
        images = fixed and isinstance(x, Tensor) and is_images(x)
        if self.stored_preprocessing:
            return "columns"
        if self.backbone == "own" and (target.continuous or not images):
            flat = fixed and isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point()
            return "columns" if flat else "raw"
        if not fixed:
            raise CardcpError(
                "Each x must be a tensor of one shape, or a dict of them, with a row for each row "
                "of y. For any other x, give a backbone of your own that reads it."
            )
        return "pixels" if images and self.backbone != "tables" else "columns"

    @property
    def example(self) -> tuple[Any, int]:
        """The x of one batch, and its number of rows."""
        return self._surveys["train"].first, self._surveys["train"].batch_size

    @property
    def collection(self) -> Collection:
        """The images' shape and classes, by which a backbone is chosen."""
        rows, shape, target = self._rows("train"), [*self.example[0].shape[1:3]], self._target
        names = [*(target.classes or target.names)]
        return Collection(rows, names, shape, np.arange(len(rows.y)), new_head=target.continuous)

    @property
    def fixed_batch_size(self) -> int | None:
        chosen_here = isinstance(self._sources["train"], Indexed) and not self._has_loaders
        return None if chosen_here else self._surveys["train"].batch_size

    def setup(self, stage: str = "fit") -> None:
        found, source = self._surveys["train"], self._sources["train"]
        self.is_endless, self.task = not found.ended, self._target.task
        self.brings_groups = found.grouped
        self._distinct_ids = self._hashed_if_endless(found.ids).unique()
        self._part_of_id = torch.zeros(len(self._distinct_ids), dtype=torch.long)
        test = 0 if "test" in self._sources else self.test or 0
        calibration = 0 if "calibration" in self._sources else self.calibration or 0
        shares = Shares(test, calibration, self.split, self.learns)
        order = np.random.default_rng(self.split).permutation(len(self._distinct_ids))
        noun = "rows" if len(order) == len(found.y) else "groups or distinct rows"
        for number, places in enumerate(shares.at_random(order, noun)):
            self._part_of_id[places] = number
        if getattr(source, "known_by", None) == "nothing":
            self._check_unsplit("is both shuffled and augmented", "an id, in a cardcp.Batch")
            warn(
                "This stream is both shuffled and augmented, so no row can be held out from f_φ, "
                "and its probabilities may be too sure. Give each row an id, in a cardcp.Batch."
            )
        self._divide()
        self.preprocessing = self.stored_preprocessing or self._fitted(found)
        self._check_overlap()
        parts = self.train_rows, self.calibration_rows, self.test_rows
        keys = torch.cat([rows.keys().sort().values for rows in parts])  # a stream's order may vary
        weights = None if self.weights is None else f"{self.weights.square().sum():.6g}"
        layout = [len(rows.y) for rows in parts], len(self.groups), weights, self._target.classes
        self.fingerprint = fingerprint(Rows(Hashed(keys), torch.zeros(len(keys))), layout)

    def set_aside(self, share: float) -> None:
        check_number("data.validation", share, below=1)
        training = (self._part_of_id == 0).nonzero()[:, 0]
        aside = Folds.single(self.groups, share, self.split).held_out[0]
        self._part_of_id[training[aside]] = PARTS.index("validation")
        self._divide()
        self.validation_rows = self._rows_of("validation")

    def teardown(self, stage: str = "fit") -> None:
        for each in stages_of(self.given) if isinstance(self.given, LightningDataModule) else ():
            self.given.teardown(each)

    def fold_dataloaders(
        self, folds: Folds, batch_size: int, seed: int
    ) -> tuple[Epochs, Iterable[Batch]]:
        source, trains, held = self._sources["train"], ~folds.held_out.all(0), folds.held_out.any(0)
        size = None if self.fixed_batch_size else max(2, batch_size // self.job_ranks.size)
        train = source.epochs(self._wanted("train", trains), size, seed)
        train.convert = self._encoded
        read: Callable[[Wanted], Iterator[Batch]]
        if isinstance(source, Stream):  # validate on its start, to avoid a pass over all of it
            most = 6 * source.steps if source.steps else math.inf  # a quarter of all the steps
            read = partial(source.first, math.ceil(min(most, VALIDATION_ROWS / self.example[1])))
        else:  # validate on a random sample, since the dataset may be sorted
            read = source.rank_batches
            share = VALIDATION_ROWS / self.training_size / held.double().mean()
            held &= RowRandom(torch.arange(len(held)), "validation").uniform(1)[:, 0] < share
        return train, _Restartable(lambda: map(self._encoded, read(self._wanted("train", held))))

    def ordered_dataloader(self, part: Part = "train") -> Iterable[Batch]:
        return _Restartable(lambda: (b._replace(x=self._inputs(b.x)) for b in self._read(part)))

    def predict_dataloader(self, part: Part = "test", batch_size: int = 1024) -> Iterable[Batch]:
        if self.form != "columns":
            return _Restartable(partial(self._read, part))
        return _Restartable(lambda: (b._replace(x=self._columns(b.x)) for b in self._read(part)))

    def _all_rows(self, part: Part) -> Batch:
        rows = self.feature_cache.whole(self.ordered_dataloader(part))
        rows = rows._replace(x=rows.x / 255) if self.form == "pixels" else rows
        return rows._replace(x=Mapped(lambda row: rows.take(row).x, torch.arange(len(rows.y))))

    @property
    def _has_loaders(self) -> bool:
        return isinstance(self.given, LightningDataModule | DataLoader)

    @cached_property
    def _sources(self) -> dict[str, Source]:
        given, ranks = self.given, self.job_ranks
        if not isinstance(given, LightningDataModule):
            new = partial(loader_of, given, shuffle=True)
            return {"train": source_of(new, None, ranks, "train")}
        set_up(given, ranks)
        hooks = hooks_of(given, self.job_device)
        return {
            part: source_of(getattr(given, f"{name}_dataloader"), hooks, ranks, part)
            for part, name in LOADERS.items()
            if part == "train" or (has_loader(given, name) and getattr(self, part) != 0)
        }

    @cached_property
    def _surveys(self) -> dict[str, Survey]:
        steps = max(0, self.trainer.max_steps if self.trainer else 0) or None
        with self.progress("Reading", None) as advance:
            return {
                part: survey(source, part, steps if part == "train" else None, advance)
                for part, source in self._sources.items()
            }

    @cached_property
    def _target(self) -> Target:
        """Floats in y are numbers, and integers are classes, or with a flat x perhaps counts."""
        found = self._surveys["train"]
        if len(shapes := {each.y.shape[1:].numel() for each in self._surveys.values()}) > 1:
            raise CardcpError(f"The loaders' y differ in width: {shapes}. Give them one shape.")
        y = torch.cat([each.y.reshape(len(each.y), -1).double() for each in self._surveys.values()])
        task, flat = self.task, isinstance(found.first, Tensor) and found.first.ndim <= 2
        if task == "auto" and y.shape[1] == 1 and (found.y.is_floating_point() or not flat):
            task = "regression" if found.y.is_floating_point() else "classification"
        names = ["y"] if y.shape[1] == 1 else [f"y{j}" for j in range(y.shape[1])]
        return find_target(pd.DataFrame(y.numpy(), columns=names), task)

    def _y(self, y: Tensor) -> Tensor:
        """Return numbers of shape (n, d), or each class's place, shape (n,)."""
        y, target = y.reshape(len(y), -1).double(), self._target
        if not target.classes:
            return y if target.continuous else target.shaped(y).double()
        classes = y.new_tensor(target.classes)
        places = torch.searchsorted(classes, y[:, 0].contiguous()).clamp(max=len(classes) - 1)
        if (new := classes[places] != y[:, 0]).any():
            raise CardcpError(
                f"The class {y[new][0, 0]:g} first came after training had begun. Shuffle the "
                "stream, so that every class comes early."
            )
        return places

    def _rows(self, loader: str) -> Rows:
        found = self._surveys[loader]
        return Rows(Hashed(found.keys), self._y(found.y))

    def _rows_of(self, part: Part) -> Rows:
        if part != "train" and part in self._sources:
            return self._rows(part)
        return self._rows("train").take(self._wanted(part)(self._surveys["train"].ids))

    def _divide(self) -> None:
        found, source = self._surveys["train"], self._sources["train"]
        if isinstance(source, Stream) and not source.can_take:
            self._check_unsplit("has batches that cannot be cut by row", "a dict of tensors as x")
        self.train_rows, self.calibration_rows, self.test_rows = map(self._rows_of, PARTS[:3])
        trains = self._part_of_id == 0
        self._training_index = (trains.cumsum(0) - 1).clamp(min=0)
        self.groups = torch.arange(int(trains.sum()))
        if found.weights is not None:
            weights = found.weights[self._wanted("train")(found.ids)].double()
            self.weights = torch.from_numpy(checked_weights("A batch's weight", weights.numpy()))

    def _check_overlap(self) -> None:
        """Refuse a val_dataloader of training rows, and warn of test rows that were used before."""
        if "calibration" in self._sources and self.learns:
            TrainedOn.of(self.train_rows).for_calibration(self.calibration_rows)
        for part in ("train", "calibration") if "test" in self._sources else ():
            if count := TrainedOn.of(self.part_rows(part)).known_rows(self.test_rows):
                warn(
                    f"About {count:,} rows of test_dataloader are in {LOADERS[part]}_dataloader "
                    "too, which flatters the results. Give it other rows."
                )

    def _check_unsplit(self, fault: str, remedy: str) -> None:
        if self._part_of_id.any():
            raise CardcpError(
                f"This stream {fault}, so it cannot be split. Give each row {remedy}, or write a "
                "LightningDataModule with a val_dataloader and a test_dataloader."
            )

    def _hashed_if_endless(self, ids: Tensor) -> Tensor:
        """Hash an endless stream's ids, so that later ones fall evenly among those surveyed."""
        return RowRandom(ids, "ids").uniform(1)[:, 0] if self.is_endless else ids

    def _place_of(self, ids: Tensor) -> Tensor:
        """Return the place of each id among the training loader's distinct ids."""
        places = torch.searchsorted(self._distinct_ids, self._hashed_if_endless(ids))
        return places.clamp(max=len(self._distinct_ids) - 1)

    def _wanted(self, part: Part, among: Tensor | None = None) -> Wanted:
        """Return a filter for one part's ids in the training loader. `among` masks training ids."""
        chosen = self._part_of_id == PARTS.index(part)
        chosen = chosen if among is None else chosen & among[self._training_index]
        return lambda ids: chosen[self._place_of(ids)]

    def _read(self, part: Part) -> Iterator[Batch]:
        if part != "train" and part in self._sources:
            batches = self._sources[part].rank_batches(partial(torch.ones_like, dtype=torch.bool))
            return (Batch(batch.x, self._y(batch.y)) for batch in batches)
        return map(self._numbered, self._sources["train"].rank_batches(self._wanted(part)))

    def _numbered(self, batch: Batch) -> Batch:
        """Replace the ids in a batch of the training loader by the rows' indices in the folds."""
        ids, weight = self._training_index[self._place_of(batch.id)], batch.weight
        if weight is not None and self.weights is not None:
            weight = (weight / self.weights.mean()).float()
        return Batch(batch.x, self._y(batch.y), ids, weight, ids)

    def _encoded(self, batch: Batch) -> Batch:
        batch = self._numbered(batch)
        return batch._replace(x=self._inputs(batch.x), y=self.preprocessing.target.encode(batch.y))

    def _inputs(self, x: Any) -> Any:
        if self.form == "columns":
            return self.preprocessing.encode_x(self._columns(x))
        if self.form == "pixels":
            return tensor_pixels(x, self.preprocessing.source["tensor_scale"], self._view)
        return x

    def _columns(self, x: Any) -> Tensor:
        return as_columns(x, len(self.preprocessing.features)).double()

    def _fitted(self, found: Survey) -> Preprocessing:
        """Fit the targets' encoding to all the training rows, and that of x to a sample of them."""
        target, robust = self._target, self.scaling == "robust"
        names = ["y"] if target.classes else [*target.names]
        known = Preprocessing.fit(pd.DataFrame(), self.train_rows.y, names, target, robust)
        if self.form == "raw":
            return replace(known, tensors={"inputs": layout_of(found.first)})
        for part, other in self._surveys.items():
            if other.shapes != found.shapes:
                raise CardcpError(
                    f"x has shape {found.shapes} in train_dataloader, and {other.shapes} in "
                    f"{LOADERS[part]}_dataloader. Give them one shape."
                )
        sample = found.sample[self._wanted("train")(found.ids[found.sampled])].double()
        if self.form == "pixels":
            shape = [*found.first.shape[1:]]
            scale = pixel_scale(sample.view(-1, *shape) if len(sample) else found.first)
            crop = "whole" if target.continuous else "published"
            source = {"ranges": {"8-bit": [0, 255]}, "crop_mode": crop, "tensor_scale": scale}
            return replace(known, image=shape[:2], source=source | {"pretrained_head": False})
        if sample.shape[1] > MOST_INPUTS:
            raise CardcpError(
                f"Each x has {sample.shape[1]:,} numbers, and the default backbone reads at most "
                f"{MOST_INPUTS:,}. Give a backbone of your own."
            )
        return known.with_numbers(sample, robust, whole=len(sample) == self.training_size)


@dataclass(frozen=True)
class _Restartable:
    """An iterable that starts anew each time."""

    start: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.start()
