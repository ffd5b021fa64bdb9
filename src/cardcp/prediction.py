"""What a model returns, and the only input of calibration, metrics and plots.

Shapes: n rows, d targets, C classes, N draws. Numbers are float64, in the target's own units.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cardcp.rowwise import Rowwise

Task = Literal["regression", "classification", "multilabel", "forecast"]


class Distribution(Protocol):
    """p(y | x) for each of n rows."""

    @property
    def mean(self) -> Tensor:
        """Shape (n, d)."""

    @property
    def draws(self) -> Tensor:
        """Independent draws, shape (n, N, d)."""

    @property
    def histogram(self) -> tuple[Tensor, Tensor]:
        """For one target: cells' edges, shape (n, G + 1), and their densities, shape (n, G)."""

    def __getitem__(self, rows: Tensor | slice) -> Self:
        """Return the distributions of some rows."""

    def quantiles(self, levels: Tensor) -> Tensor:
        """Return each target's quantiles at q levels, shape (n, q, d)."""

    def cdf(self, y: Tensor) -> Tensor:
        """Return each target's P(Y ≤ y), in the shape of `y`, (n, d)."""

    def log_prob(self, y: Tensor) -> Tensor:
        """Return the log of the joint density at `y`, shape (n, d), as shape (n,)."""


@dataclass(frozen=True)
class Segments:
    """The name of each row's segment, as text, shape (n,)."""

    names: NDArray[np.str_]

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(np.concatenate([part.names for part in parts]))

    def __getitem__(self, rows: Tensor | slice) -> "Segments":
        return Segments(self.names[rows.cpu().numpy() if isinstance(rows, Tensor) else rows])

    def places(self, known: Sequence[str]) -> Tensor:
        """Return the index in `known` of each row's segment, or `len(known)` if it is not there."""
        names, own = np.unique(self.names, return_inverse=True)
        places = {name: place for place, name in enumerate(known)}
        return torch.tensor([places.get(name, len(known)) for name in names.tolist()]).long()[own]

    def members(self) -> dict[str, Tensor]:
        """Return the indices of each segment's rows."""
        names, counts = np.unique(self.names, return_counts=True)
        order = torch.from_numpy(self.names.argsort(stable=True))
        return dict(zip(names.tolist(), order.split(counts.tolist()), strict=False))


@dataclass(frozen=True, kw_only=True)
class RowContext:
    """What a method may need to know of each row, besides the model's output.

    Attributes:
        segments: Coverage is then guaranteed within each segment.
        weights: Density ratios of new rows to calibration rows, up to a constant, shape (n,).
        inputs: The encoded x, from which `Method.estimate_shift` gives weights, shape (n, p).
    """

    segments: Segments | None = None
    weights: Tensor | None = None
    inputs: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Prediction(RowContext, Rowwise):
    """A model's output for n rows. Each kind of target has a subclass.

    Every subclass has `keys`, shape (n,): the seed of each row's random numbers.

    Attributes:
        features: Φ(x), shape (n, any).
        dropped: The fields that calibration never reads, and that indexing sets to None.
    """

    features: Tensor | None = None
    dropped: ClassVar[tuple[str, ...]] = ()

    if TYPE_CHECKING:  # a real field here would come first in the subclasses' constructors

        @property
        def keys(self) -> Tensor: ...

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        kept: Any = replace(self, **dict.fromkeys(self.dropped))
        return Rowwise.__getitem__(kept, rows)


@dataclass(frozen=True)
class NumberPrediction(Prediction):
    """A prediction of one or several numbers.

    Attributes:
        mean: The point prediction, shape (n, d).
        error_scale: Each target's root mean square error on held-out training rows, shape (d,).
        distribution: None for a point predictor.
        prior_mean: f_φ(x), shape (n, d).
        bounds: The lower and upper quantiles of a model with no distribution, shape (n, 2, d).
    """

    mean: Tensor
    keys: Tensor
    error_scale: Tensor | None = None
    distribution: Distribution | None = None
    prior_mean: Tensor | None = None
    bounds: Tensor | None = None
    shared = ("error_scale",)


@dataclass(frozen=True)
class Scales(Rowwise):
    """Each target's centre, scale and bounds, and whether it is a whole number, in each window.

    The fields have shape (n, d). The methods take values of shape (n, …, H d), ordered by step.
    """

    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    whole: Tensor

    def tiled(self, field: Tensor, values: Tensor) -> Tensor:
        """Return a field in a shape that broadcasts to the values'."""
        field = field.tile(values.shape[-1] // field.shape[-1])
        return field.view(*field.shape[:-1], *[1] * (values.ndim - field.ndim), -1)

    def by_step(self, values: Tensor) -> Tensor:
        """Return shape (n, …, H, d)."""
        return values.unflatten(-1, (-1, self.scale.shape[-1]))

    def decoded(self, scaled: Tensor) -> Tensor:
        return self.tiled(self.centre, scaled) + self.tiled(self.scale, scaled) * scaled

    def bounded(self, values: Tensor, cell: float = 0.0) -> Tensor:
        """Clamp values to the bounds, which for whole numbers are widened by `cell`."""
        ends = self.low - cell * self.whole, self.high + cell * self.whole
        return values.clamp(*(self.tiled(end, values) for end in ends))

    def possible(self, values: Tensor) -> Tensor:
        """Round the targets that are whole numbers, and clamp. Adding 0 turns -0 into 0."""
        return self.bounded(values.round().where(self.tiled(self.whole, values), values)) + 0.0


@dataclass(frozen=True, kw_only=True)
class PathPrediction(NumberPrediction):
    """A forecast of H steps of d targets from each of n windows. Its outputs are those H d values.

    Attributes:
        paths: The draws before any are rounded, shape (n, N, H d).
        prior_sd: The sd of f_φ's own forecast, taken as a Gaussian.
        naive: The seasonal naive forecast, with `naive_sd`.
        series: A hash of each window's series, shape (n,).
        origins: The time index of each window's first forecast step. `periods` has its time.
        scores: The scores of the true y, which calibration keeps in place of the draws.
    """

    scales: Scales
    paths: Tensor | None = None
    prior_sd: Tensor | None = None
    naive: Tensor | None = None
    naive_sd: Tensor | None = None
    series: Tensor | None = None
    origins: Tensor | None = None
    periods: Tensor | None = None
    scores: Tensor | None = None

    @property
    def draws(self) -> Tensor:
        assert self.distribution is not None
        return self.distribution.draws

    @property
    def horizons(self) -> Tensor:
        """Group the windows by series and by blocks of H origins. A group's horizons overlap."""
        if self.series is None or self.origins is None:
            return torch.arange(len(self))
        return self.series + self.origins // self.scales.by_step(self.mean).shape[1]

    def without_gaps(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the draws, (n, N, H, d), and y, (n, H, d). Where y is NaN, both get the mean."""
        draws = self.draws.where(~y.isnan()[:, None], self.mean[:, None])
        return self.scales.by_step(draws), self.scales.by_step(y.where(~y.isnan(), self.mean))


@dataclass(frozen=True)
class ClassDraws:
    """Draws y_0 of the one-hot label, shape (n, N, C), and the τ that makes them probabilities."""

    y0: Tensor
    temperature: float = 1.0

    @property
    def closeness(self) -> Tensor:
        """-(y_0 - 1)², shape (n, N, C)."""
        return -(self.y0 - 1).square()

    @property
    def probabilities(self) -> Tensor:
        """softmax(-(y_0 - 1)² / τ), shape (n, N, C)."""
        return (self.closeness / self.temperature).softmax(-1)

    @property
    def logits(self) -> Tensor:
        """The log of the draws' mean probabilities, up to a constant, shape (n, C)."""
        return (self.closeness / self.temperature).log_softmax(-1).logsumexp(1)

    @property
    def votes(self) -> Tensor:
        """How many draws lie closest to each class, shape (n, C)."""
        winners = self.closeness.argmax(-1)
        counts = winners.new_zeros(len(winners), self.y0.shape[-1])
        return counts.scatter_add(1, winners, winners.new_ones(winners.shape))


@dataclass(frozen=True)
class ClassPrediction(Prediction):
    """A prediction of a class.

    Attributes:
        logits: Shape (n, C).
        vote: The predicted class, shape (n,), if it is not simply the largest logit.
        draw: Makes the draws, which few callers need. None if the model has none.
        prior_logits: f_φ's logits, shape (n, C).
        gaussian_draws: If the draws are one-hot by design, how many Gaussian ones replace them in
            the measures of confidence. Otherwise 0.
    """

    logits: Tensor
    keys: Tensor
    vote: Tensor | None = None
    draw: Callable[[], ClassDraws] | None = None
    prior_logits: Tensor | None = None
    gaussian_draws: int = 0
    dropped = ("vote", "draw", "prior_logits")

    @property
    def probabilities(self) -> Tensor:
        """Shape (n, C)."""
        return self.logits.double().softmax(1)

    @property
    def label(self) -> Tensor:
        """The predicted class, shape (n,)."""
        return self.logits.argmax(1) if self.vote is None else self.vote


@dataclass(frozen=True)
class LabelPrediction(Prediction):
    """A prediction of any number of L labels.

    Attributes:
        logits: Each label's log odds, shape (n, L).
        label: The likeliest whole set, as a mask of shape (n, L).
        distribution: The `SetMixture` of whole sets, if it is known without counting draws.
        draw: Makes masks of shape (n, N, L). None if the model has none.
    """

    logits: Tensor
    keys: Tensor
    label: Tensor
    distribution: Any = None
    draw: Callable[[], Tensor] | None = None
    dropped = ("draw",)

    @property
    def probabilities(self) -> Tensor:
        """Shape (n, L). The last bit of torch's sigmoid would depend on the row's batch."""
        return 1 / (1 + (-self.logits.double()).exp())


def joined(parts: Sequence[Prediction]) -> Prediction:
    """Concatenate what calibration reads of the parts' rows."""
    return Prediction.joined([part[:] for part in parts])
