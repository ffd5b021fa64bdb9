"""CARD as a scikit-learn regressor. Shapes: n rows, d targets, N draws."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from cardcp.conformal.regions import Balls, Intervals
from cardcp.errors import CardcpError
from cardcp.estimators.base import CardEstimator
from cardcp.estimators.given import takes_as_dataset
from cardcp.estimators.inputs import as_numbers
from cardcp.estimators.trainable import Array, joined
from cardcp.runs import events
from cardcp.targets.regression import distribution_of


class CARDRegressor(RegressorMixin, CardEstimator):  # type: ignore[misc]
    """A scikit-learn estimator of the whole distribution p(y | x), for one number or several.

    X is an array, a tensor, or a data frame with its words, dates and gaps as they are. It may also
    be a torch `Dataset`, `DataLoader` or `LightningDataModule` of (x, y), with no y. That is read a
    batch at a time. Of a datamodule, `calibrate` reads the `val_dataloader`, `covers` and
    `log_prob` the `test_dataloader`, and the other methods the `predict_dataloader` if it has one.

    Results have an axis of d targets if the y of `fit` had two axes. Intervals have it only if
    there are several targets.

    Args:
        random_state: The seed of training. A row's draws and its interval or set depend only on
            this seed and the row, and not on its batch.
        model: `card`, `prior`, `card_paper`, `ensemble`, `mc_dropout`, `pbp` or `gcds`, or a
            subclass of `Model`.
        prior: f_φ's learner: `auto` for networks, `lightgbm`, `catboost`, or any scikit-learn
            estimator.
        backbone: f_φ's network: a name, or any `nn.Module` or its class.
        denoiser: `auto`, `mixture`, `mlp` or `paper`, or a `Denoiser` or its class.
        schedule: `auto`, `cosine` or `linear`, or a `Schedule` or its class.
        trainer: Any arguments of Lightning's Trainer, for both stages, such as `callbacks`.
        prior_epochs: The epochs of f_φ. By default they follow the number of rows.
        diffusion_epochs: The epochs of the diffusion model, whose default also follows the data.
        categorical: Columns whose numbers are only labels. An array's are 0, 1, … or x0, x1, ….
        settings: Other keys of the commands, as in `{"model.prior.lr": 0.01}`: any under `model`,
            `prior`, `backbone`, `denoiser`, `schedule` or `sampler`, and `n_samples`,
            `data.discrete`, `data.bounds`, `data.scaling` and `data.validation`.
        device: `auto`, `cpu` or `gpu`.
        verbose: Whether to name each stage on standard error.
    """

    _task = "regression"

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train on all the rows. `y` has shape (n,) or (n, d).

        Args:
            sample_weight: How much each row counts. Only ratios matter, and 0 leaves a row out.
            groups: A label for each row. Validation and the folds keep each group whole.
        """
        if takes_as_dataset(X, y):
            return self._fit_torch(X, y, sample_weight, groups)
        return self._fit(X, y, as_numbers(y), None, sample_weight, groups)

    def predict(self, X: Any) -> Array:
        """Return the mean, shape (n,) or (n, d)."""
        return self._shaped(joined(each.mean for _, each in self._predictions(self._inputs(X))))

    def sample(self, X: Any, n_samples: int = 1000, random_state: Any = None) -> Array:
        """Return draws, shape (n, N) or (n, N, d). They are independent, also between equal rows.

        Without a `random_state` the model's own is used, so the same call gives the same draws.
        """
        return self._sample(X, n_samples, random_state)

    def predict_quantiles(self, X: Any, quantiles: Sequence[float]) -> Array:
        """Return the model's own quantiles, which are not calibrated: (n, q) or (n, q, d)."""
        levels = torch.from_numpy(np.array(quantiles, np.float64, ndmin=1))
        if levels.ndim > 1 or not len(levels) or not ((levels > 0) & (levels < 1)).all():
            raise CardcpError(f"quantiles is {quantiles}. Give numbers above 0 and below 1.")
        predictions = self._predictions(self._inputs(X))
        return self._shaped(joined(distribution_of(p).quantiles(levels) for _, p in predictions))

    def log_prob(self, X: Any, y: Any = None) -> Array:
        """Return the log of the joint density at each row's y, or a count's probability: (n,)."""
        predictions = self._predictions(self._inputs(X, y, "test"))
        return joined(distribution_of(p).log_prob(batch.y) for batch, p in predictions)

    def cdf(self, X: Any, y: Any) -> Array:
        """Return P(Y ≤ y) for one target, shape (n,). `y` is one number, or one for each row.

        Before `calibrate` it is the model's own. Afterwards it is calibrated as a conformal
        predictive system, within each segment if `by` was given.
        """
        events.check_cdf(predictor := self.predictor_, "cdf")
        one = self._fitted.schema.y([y], predictor.model.preprocessing) if np.isscalar(y) else None
        inputs = self._inputs(X, y, "test") if one is None else self._inputs(X)
        by = None
        if events.is_by_segment(predictor):
            inputs = inputs.whole()
            by = self._context(inputs, predictor).segments
        parts = []
        for batch, each in self._predictions(inputs):
            truth = batch.y if one is None else one.expand(len(each), 1)
            parts.append(events.cdf(predictor, replace(each, segments=by and by[batch.id]), truth))
        return joined(parts)

    def predict_interval(self, X: Any) -> Array:
        """Return the calibrated ends, shape (n, 2), or (n, d, 2) for a box that covers jointly."""
        boxes = (region.hull for _, region in self._regions(self._inputs(X)))
        ends = joined(torch.stack([box.lower, box.upper], -1) for box in boxes)
        return ends[:, 0] if ends.shape[1] == 1 else ends

    def predict_region(self, X: Any) -> list[Array]:
        """Return each row's disjoint intervals, shape (m, 2). Only `density` gives several."""
        if self.predictor_.target.outputs > 1:
            raise CardcpError(
                "A region of several targets is no list of intervals. Use covers, region_size or "
                "region_outline."
            )
        found: list[Any] = []
        for _, region in self._regions(self._inputs(X)):
            if isinstance(region, Intervals):
                found += map(region.pieces, range(len(region.edges)))
            else:
                found += list(torch.stack([region.lower, region.upper], -1))
        return [each.numpy() for each in found]

    def region_size(self, X: Any) -> Array:
        """Return the length or the volume of each calibrated region, shape (n,).

        Unless it is a box, a volume is a Monte Carlo estimate, the same in every call.
        """
        return joined(region.size for _, region in self._regions(self._inputs(X)))

    def region_outline(self, X: Any) -> list[list[Array]]:
        """Return the closed curves round each row's region of two targets, each of shape (m, 2)."""
        if (d := self.predictor_.target.outputs) != 2:
            raise CardcpError(f"An outline needs two targets, not {d}. Use predict_interval.")
        found = []
        for _, region in self._regions(self._inputs(X)):
            if isinstance(region, Balls):
                raise CardcpError(
                    "This model has no joint density, so its regions are balls around draws, and "
                    'have no outline. Use covers, or train model="card" anew.'
                )
            rows = range(len(region.hull.lower))
            found += [[curve.numpy() for curve in region.outline(row)] for row in rows]
        return found

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
