"""A trained model with its calibration: what is saved and loaded. Tensors in, tensors out."""

import copy
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from cardcp import files
from cardcp.batch import Batch, has_rows, parts_of
from cardcp.conformal.base import Labelled, Method
from cardcp.conformal.builtin import build_method, describe
from cardcp.conformal.cv_plus import NEEDS_FOLDS, CVPlus
from cardcp.conformal.methods import Naive, SplitCP
from cardcp.conformal.number_scores import Quantile
from cardcp.conformal.online import Online
from cardcp.conformal.predictive import pit_values
from cardcp.conformal.support import is_possible
from cardcp.data.context_columns import ContextColumns
from cardcp.data.given import GivenRows
from cardcp.data.images.collections import Images
from cardcp.data.items import as_columns, batches_of, is_torch_data
from cardcp.data.loaders import ALONE, InOrder
from cardcp.diffusion.joint import Joint
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import CardcpError, warn
from cardcp.models.base import Model
from cardcp.models.card import SAMPLER
from cardcp.outputs import saved_folder
from cardcp.prediction import Prediction, RowContext, joined
from cardcp.progress import Advance, Progress, silent
from cardcp.randomness import derive_seed
from cardcp.ranks import Ranks
from cardcp.runs import by_hand, storage
from cardcp.runs.answers import as_tensors
from cardcp.runs.calibrators import save_calibrator
from cardcp.runs.novelty import Novelty, calibrated_novelty
from cardcp.runs.settings import SAMPLING
from cardcp.runs.watch import Watch
from cardcp.targets import Target

LARGEST_BATCH = 1024  # rows, where they are cut from rows in memory
MOST_DRAWN = 2**20  # rows × draws × outputs, in one batch
NO_CONTEXT = RowContext()
PREDICTOR = "predictor.json"  # marks a folder that `Predictor.save` wrote


class Predictor(nn.Module):
    """`Predictor(card).calibrate(x, y)(x)` gives the means and the calibrated ends, or the sets.

    x is what the model's backbone reads. For a model of a table it is the raw rows, shape (n, p).

    Attributes:
        description: Plain values from which storage builds the model and its sampling again.
        method: The calibrator, if there is one. `calibration` holds its settings.
        folds: For CV+, the model of each fold.
        ranks: The processes that share the batches of a loader. All must make the same calls.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        if not isinstance(model, Model):
            raise CardcpError(f"{type(model).__name__} is no model. Pass a cardcp.Card.")
        self.model, self.folds = model, nn.ModuleList()
        self.sampling = Sampling(SAMPLER, n_samples := model.target.n_samples)
        self.description: dict[str, Any] = {"sampler": {**by_hand.SAMPLER}, "n_samples": n_samples}
        self.method: Method | None = None
        self.calibration: dict[str, Any] = {}
        self.ranks: Ranks = ALONE
        self.progress: Progress = silent

    @property
    def target(self) -> Target:
        return self.model.target

    @property
    def device(self) -> torch.device:
        return next(self.model.buffers(), torch.empty(0)).device

    @property
    def columns(self) -> ContextColumns:
        return ContextColumns(**self.calibration.get("columns", {}))

    @property
    def novelty(self) -> Novelty | None:
        tensors = self.method.novelty if self.method else None
        return Novelty.restored(tensors, self.model.preprocessing) if tensors else None

    def forward(self, x: Any) -> dict[str, Tensor]:
        """Return tensors on the CPU, with a row for each of x's.

        Returns:
            For numbers `mean`, and once calibrated `lower` and `upper`, each (n, d). For classes
            `probabilities`, (n, C), and `label`, (n,), and once calibrated `set`, bool (n, C).
            A calibration also gives `novelty`, (n,), and that of `abstain` gives `accepted`, (n,).
            A forecast has a column for each step and target, and the further ends `path_lower`,
            `sum_lower` and so on.
        """
        found = [as_tensors(*each) for _, *each in self.watched(self.regions(self.loader(x)))]
        return {name: torch.cat([each[name] for each in found]) for name in found[0]}

    def calibrate(
        self,
        x: Any,
        y: Any = None,
        alpha: float = 0.1,
        method: Any = "cp",
        score: Any = "auto",
        **options: Any,
    ) -> Self:
        """Calibrate on rows that the model has never seen, in place of any earlier calibration.

        Args:
            x: Tensors with their `y`; or a `Dataset`, a `DataLoader` or a `LightningDataModule`,
                whose `val_dataloader` is read.
            method: A name, a class or an object, as is `score`.
            options: `empty`, and the keys of the method and the score, such as `k`.
        """
        if y is None and not is_torch_data(x):
            raise CardcpError("Calibration needs targets. Pass x and y, or a loader of (x, y).")
        new = self.with_method(method, score, alpha, options)
        y = None if y is None else torch.as_tensor(y)
        batches = batches_of(x, "val", self.device) if y is None else self.loader(x, y)
        new.fit_method(batch._replace(y=self._checked(batch.y)) for batch in batches)
        self.method, self.calibration, self.folds = new.method, new.calibration, new.folds
        return self

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its calibration to a new folder, or over an earlier save."""
        with saved_folder(Path(folder).expanduser().resolve(), PREDICTOR) as scratch:
            files.write_json(scratch / PREDICTOR, {"format_version": files.FORMAT_VERSION})
            self.write(scratch)

    def export(self, path: str | os.PathLike[str], x: Any = None, overwrite: bool = False) -> None:
        """Write one ONNX file that gives what `forward` gives, and needs only ONNX Runtime.

        Args:
            x: A few rows, if a backbone of your own reads them. The file takes rows of their shape.
            overwrite: Whether to replace a file that is no earlier export.
        """
        from cardcp.runs.export import models, writing

        writing.export(models.served(self, x), path, overwrite)

    def write(self, folder: Path) -> None:
        """Write `model/` and `calibration/`, as a run has them."""
        own = {} if "model" in self.description else by_hand.described(self.model)
        storage.save_model(folder / "model", self.model, self.description | own)
        if self.method:
            asked = self.calibration
            name = f"{asked['method']['kind']}-{asked['score']['kind']}-{asked['alpha']}"
            self.write_calibration(folder / "calibration" / name)

    def write_calibration(self, folder: Path) -> None:
        assert self.method
        save_calibrator(folder, self.method, self.calibration)
        for k, model in enumerate(self.folds):
            storage.save_model(folder / f"fold{k}", model, self.description)  # type: ignore[arg-type]

    # Variants, which share the model

    def replaced(self, **attributes: Any) -> Self:
        new = copy.copy(self)
        new._modules = dict(self._modules)
        for name, value in attributes.items():
            setattr(new, name, value)
        return new

    def with_method(
        self,
        method: Any,
        score: Any,
        alpha: float,
        options: Mapping[str, Any],
        columns: ContextColumns | None = None,
    ) -> Self:
        """Return a predictor with a new, uncalibrated method."""
        if method == "cv_plus":
            raise CardcpError(NEEDS_FOLDS)
        has_distribution, seed = self.model.gives_distribution, self.model.seed
        auto = self.target.default_score(has_distribution and not isinstance(method, CVPlus))
        built = build_method(method, score, alpha=alpha, seed=seed, options=options, automatic=auto)
        built.check_fits(self.target.task, has_distribution)
        described = describe(built) | {key: self.description[key] for key in SAMPLING}
        described |= {"columns": vars(columns or ContextColumns())}
        return self.replaced(method=built, calibration=described, folds=nn.ModuleList())

    def for_regions(self) -> Self:
        """Return a copy that skips the mean, if the regions do not need it."""
        plain = type(self.method) is SplitCP and type(self.method.score) is Quantile
        return self.replaced(sampling=replace(self.sampling, wants_mean=not plain))

    def place(self, device: torch.device | None = None) -> Self:
        """Make the models ready to predict, on this device or else where they are.

        A table's model runs in double precision, so that no row's result depends on its batch.
        """
        for model in (self.model, *self.folds):
            assert isinstance(model, Model)
            if model.training or model._placed is None or device not in (None, model._placed):
                model.to(device, torch.float64 if model.preprocessing.features else None).eval()
                model._placed = next(model.buffers(), torch.empty(0)).device
        return self

    # From batches to regions

    def batch_size(self, rows: int) -> int:
        """Choose a batch size that ignores the number of ranks, so that results do too."""
        most = min(LARGEST_BATCH, MOST_DRAWN // (self.sampling.n_samples * self.target.outputs))
        least = 256 if self.model.preprocessing.features else 64
        return max(1, min(most, max(least, math.ceil(rows / 64))))

    def loader(self, x: Any, y: Tensor | None = None) -> Iterable[Batch]:
        """Cut rows in memory into batches. An x that cannot be indexed by row is one batch."""
        if is_torch_data(x):
            return batches_of(x, "predict", self.device)
        if (features := self.model.preprocessing.features) and not isinstance(x, GivenRows):
            x = as_columns(x, len(features))
        if isinstance(x, Images) and (ranges := self.model.preprocessing.source["ranges"]):
            x.check(ranges)
        first = parts_of(x)[0]
        n = len(first) if hasattr(first, "__len__") else 0
        if not (has_rows(x, n) or isinstance(x, Images)) or isinstance(x, list):
            return [Batch(x, y)]
        if not n or (y is not None and len(y) != n):
            raise CardcpError(f"x has {n:,} rows. Give it at least one, and y as many.")
        return InOrder(Batch(x, y, torch.arange(n)), self.batch_size(n), self.ranks)

    def predictions(
        self, batches: Iterable[Batch], label: str = "Prediction"
    ) -> Iterator[tuple[Batch, Any]]:
        """Yield each of this rank's batches with its `Prediction`."""
        self.place()
        total = len(batches.rows.id) if isinstance(batches, InOrder) else None
        with self.progress(label, total) as advance:
            for batch in batches:
                counter = _Counter(advance, self.ranks.size)
                prediction = self.model.predict(batch.x, replace(self.sampling, advance=counter))
                if batch.y is not None and len(batch.y) != len(prediction):
                    raise CardcpError(
                        f"A batch has {len(prediction):,} rows of x and {len(batch.y):,} of y. "
                        "Give one target for each row."
                    )
                counter(len(prediction) - counter.done)
                yield batch, prediction

    def regions(
        self, batches: Iterable[Batch], context: RowContext = NO_CONTEXT, label: str = "Prediction"
    ) -> Iterator[tuple[Batch, Any, Any]]:
        """Like `predictions`, with the calibrated sets or intervals, or None if there are none."""
        for batch, prediction in self.predictions(batches, label):
            own = {key: each[batch.id] for key, each in vars(context).items() if each is not None}
            prediction = replace(prediction, **own) if own else prediction
            yield batch, prediction, self.method and self._region(self.method, batch.x, prediction)

    def answers(self, x: Any, context: RowContext = NO_CONTEXT) -> dict[str, Tensor]:
        """Like `forward`, for one batch and with no warning. This is what `export` traces."""
        prediction = self.model.predict(x, self.sampling)
        prediction = replace(prediction, segments=context.segments, weights=context.weights)
        region, novelty = self.method and self._region(self.method, x, prediction), self.novelty
        return as_tensors(prediction, region, novelty(x, prediction.features) if novelty else None)

    def watched(self, results: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
        """Append a `Novel` or None to each batch's result. At the end, warn of many novel rows."""
        watch = Watch(novelty) if (novelty := self.novelty) else None
        for batch, prediction, *rest in results:
            novel = watch.add(watch.novelty(batch.x, prediction.features)) if watch else None
            yield batch, prediction, *rest, novel
        if watch:
            watch.finish()

    def joined(self, batches: Iterable[Batch], label: str) -> Labelled:
        """Return one prediction of all the ranks' rows, for calibration, and their y."""
        return self._joined(batches, label, None)[:2]

    def _joined(
        self, batches: Iterable[Batch], label: str, novelty: Novelty | None
    ) -> tuple[Prediction, Tensor, Tensor]:
        """Like `joined`, and also return the rows' surprises under `novelty`, if it is given."""

        def own(batch: Batch, prediction: Prediction) -> tuple[Prediction, Tensor, Tensor]:
            scores = novelty.surprises(batch.x)[0] if novelty else torch.empty(0)
            kept = self.method.score.reduced(prediction, batch.y) if self.method else prediction[:]
            return _with_denoiser(kept, None), batch.y, scores

        if not (parts := [*self.ranks.gathered(starmap(own, self.predictions(batches, label)))]):
            raise CardcpError("The data gave no rows. Give it some.")
        predictions, ys, scores = zip(*parts, strict=True)
        denoiser = getattr(self.model, "denoiser", None)
        return _with_denoiser(joined(predictions), denoiser), torch.cat(ys), torch.cat(scores)

    # Calibration

    def fit_method(
        self,
        batches: Iterable[Batch],
        context: RowContext = NO_CONTEXT,
        table: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> None:
        """Fit `method` to rows that the model has never seen.

        Args:
            table: The raw x of those rows, if they are a table in memory.
            shift: The raw x of rows from the shifted distribution that is to be covered.
        """
        method, known = self.method, self.model.preprocessing
        assert method
        own = Novelty.of_training(extent, known) if (extent := self.model.extent) else None
        prediction, y, scores = self._joined(batches, "Calibration", own if table is None else None)
        prediction = replace(prediction, **vars(context))

        def calibrated() -> Method:
            inputs = None
            if table is not None and shift is not None:
                method.estimate_shift(inputs := known.encode_x(table), known.encode_x(shift))
            method.calibrate(replace(prediction, inputs=inputs), y)
            rows = table if shift is None else shift
            if novelty := calibrated_novelty(own, scores, rows, known, prediction.features):
                warns = context.weights is None
                method.novelty = replace(novelty, warns=warns, grouped=method.grouped).tensors()
            return method

        self.method = self.ranks.first(calibrated)
        unweighted = shift is None and context.weights is None
        exchangeable = unweighted and not isinstance(method, Naive | Online)
        self.finish_calibration([(prediction, y)], exchangeable)

    def finish_calibration(self, parts: Sequence[Labelled], exchangeable: bool) -> None:
        """Clip regions to y's support, and calibrate `cdf` if new rows are exchangeable."""
        if self.method and self.target.task == "regression":
            seed, one = derive_seed(self.model.seed, "pit"), self.target.outputs == 1
            self.method.pit = pit_values(parts, seed) if exchangeable and one else {}
            self.calibration = self.calibration | {"restricted": True}
            self._restrict_only_if_possible(torch.cat([y for _, y in parts]))

    def update(self, batches: Iterable[Batch], name: str | None = None) -> None:
        """Update an online `method` in place. It adapts to drift, so novelty warnings stop."""
        assert self.method
        prediction, y = self.joined(batches, "Update")
        self.method.update(prediction, y, name)
        if novelty := self.novelty:
            self.method.novelty = replace(novelty, warns=False).tensors()
        self._restrict_only_if_possible(y)

    def context(self, frame: Any) -> RowContext:
        """Read the segments and weights of a frame's rows, if the calibration has any."""
        segments = [*self.method.segments] if self.method else []
        return self.columns.read(frame, self.model.preprocessing, segments)

    def _region(self, method: Method, x: Any, prediction: Any) -> Any:
        known = self.model.preprocessing
        # Centre the score on the distribution's mean, without the correction for a skewed target.
        if self.calibration.get("plain_mean") and getattr(prediction, "distribution", None):
            prediction = replace(prediction, mean=prediction.distribution.mean)
        if isinstance(method, CVPlus):
            region = method.predict_folds([fold.predict(x, self.sampling) for fold in self.folds])  # type: ignore[operator]
        elif method.shift_state:
            region = method.predict(replace(prediction, inputs=known.encode_x(x)))
        else:
            region = method.predict(prediction)
        return known.target.restricted(region, self.calibration.get("restricted", False))

    def _checked(self, y: Tensor) -> Tensor:
        """Return a user's targets as numbers, shape (n, d), or as classes, shape (n,)."""
        target, y = self.target, y.detach().cpu()
        if target.classes:
            fits = bool(((y := target.shaped(y)) >= 0).all() and (y < target.outputs).all())
            need = f"a class number from 0 to below {target.outputs}"
        else:
            y = y.reshape(len(y), -1).double()
            fits = y.shape[1] == target.outputs and bool(y.isfinite().all())
            need = f"{target.outputs} finite number(s)"
        if not fits:
            raise CardcpError(f"y does not fit the model. Give each row {need}.")
        return y

    def _restrict_only_if_possible(self, y: Tensor) -> None:
        known = self.model.preprocessing
        if self.calibration.get("restricted") and not is_possible(y, known.units):
            self.calibration["restricted"] = False
            if known.discrete:
                warn(
                    "Unlike the training targets, some of these are not whole or lie beyond a "
                    "bound, so intervals are not rounded. If that is usual, train with "
                    "data.discrete=false."
                )


@dataclass
class _Counter:
    """Advances the progress bar within a batch, assuming that all ranks are equally far."""

    advance: Advance
    ranks: int
    done: int = 0

    def __call__(self, rows: int) -> None:
        self.done += rows
        self.advance(rows * self.ranks)


def _with_denoiser(prediction: Any, denoiser: Any) -> Prediction:
    """Set a joint distribution's denoiser. It is None while a prediction is sent between ranks."""
    own: Any = getattr(prediction, "distribution", None)
    if not isinstance(joint := getattr(own, "base", None), Joint):
        return prediction
    sampling = Sampling(joint.sampling.sampler, joint.sampling.n_samples)
    joint = replace(joint, denoiser=denoiser, sampling=sampling)
    return replace(prediction, distribution=replace(own, base=joint))
