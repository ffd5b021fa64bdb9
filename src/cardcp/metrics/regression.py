"""Metrics for regression. Draws have shape (n, N, d) and targets (n, d).

`by_row` needs only its own rows, so it can run on any chunks of a test set. `summary` takes its
columns, joined. With several targets the likelihoods and the `JOINT` metrics are joint, and the
rest are averages.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from cardcp.prediction import Distribution, NumberPrediction
from cardcp.randomness import RowRandom

BINS = 10
CENTRAL = 0.95
LEVELS = (*(i / BINS for i in range(1, BINS)), (1 - CENTRAL) / 2, (1 + CENTRAL) / 2)
JOINT = ("energy", "variogram", "sum_coverage")
MOST_PAIRS = 1000  # of targets, in the variogram score
PLOTTED_DRAWS = 8


def crps(draws: Tensor, y: Tensor) -> Tensor:
    """Return E|Y - y| - E|Y - Y'| / 2, without bias, by one sort. Shape (n, d)."""
    count = draws.shape[1]
    weights = (2 * torch.arange(count).to(draws) - count + 1) / (count * (count - 1))
    return (draws - y[:, None]).abs().mean(1) - (weights[:, None] * draws.sort(1).values).sum(1)


def energy(draws: Tensor, y: Tensor) -> Tensor:
    """Return E‖Y - y‖ - E‖Y - Y'‖ / 2, without bias, from N pairs of draws. Shape (n,)."""
    apart = (draws - draws.roll(1, 1)).norm(dim=2)
    return ((draws - y[:, None]).norm(dim=2) - apart / 2).mean(1)


def variogram(draws: Tensor, y: Tensor) -> Tensor:
    """Return (E√|Y_i - Y_j| - √|y_i - y_j|)², without bias, averaged over pairs i < j. Shape (n,).

    Of very many pairs, it takes the same random ones every time.
    """
    pairs = torch.triu_indices(y.shape[1], y.shape[1], 1)
    order = torch.randperm(pairs.shape[1], generator=torch.Generator().manual_seed(0))
    i, j = pairs[:, order[:MOST_PAIRS]]
    scores = []
    for own, truth in zip(draws.mT.contiguous(), (y[:, i] - y[:, j]).abs().sqrt(), strict=True):
        variance, mean = torch.var_mean((own[i] - own[j]).abs_().sqrt_(), 1)
        scores.append(((mean - truth).square() - variance / draws.shape[1]).mean())
    return torch.stack(scores)


def gaussian_crps(mean: Tensor, sd: Tensor, y: Tensor) -> Tensor:
    """Return the CRPS of N(mean, sd²) in closed form. Shape (n, d)."""
    z = (y - mean) / sd
    density = (-z * z / 2).exp() / math.sqrt(2 * math.pi)
    return sd * (z * (2 * torch.special.ndtr(z) - 1) + 2 * density - math.pi**-0.5)


def nll_card(draws: Tensor, y: Tensor) -> Tensor:
    """Return the paper's NLL: of Gaussian kernels on the draws, as wide as the draws. Shape (n,).

    That doubles the variance, so it is lowest for draws that are too narrow.
    """
    sd = draws.std(1, keepdim=True).clamp(min=1e-100)
    return math.log(draws.shape[1]) - (-_gaussian_nll(draws, sd, y[:, None])).logsumexp(1)


def among_draws(draws: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Return the decile of its draws that y is in, their central 95%, and whether that holds y."""
    return _placement(draws.quantile(draws.new_tensor(LEVELS), dim=1).movedim(0, 1), y)


def bin_counts(bins: Tensor) -> Tensor:
    """Return the number of rows in each decile, shape (BINS, d), from `bins`, shape (n, d)."""
    return torch.nn.functional.one_hot(bins, BINS).double().sum(0).T


def qice(counts: Tensor) -> Tensor:
    """Return the mean distance from a tenth of each decile's share, from `bin_counts`."""
    return (counts / counts.sum(0) - 1 / BINS).abs().mean()


def by_row(prediction: NumberPrediction, y: Tensor) -> dict[str, Tensor]:
    """Return the columns that `summary` and the plots need, each with a leading axis n."""
    rows = {"y": y, "mean": prediction.mean}
    mean, sd = prediction.prior_mean, prediction.error_scale
    if mean is not None:
        rows["prior_mean"] = mean
    if mean is not None and sd is not None:  # f_φ with constant Gaussian noise, for CARD to beat
        levels = torch.tensor(LEVELS, dtype=torch.float64)
        quantiles = mean[:, None] + sd * torch.special.ndtri(levels)[:, None]
        scores = {"crps": gaussian_crps(mean, sd, y), "nll": _gaussian_nll(mean, sd, y)}
        prior = _placement(quantiles, y) | scores
        rows |= {f"prior_{name}": column for name, column in prior.items()}
    if prediction.distribution is not None:
        draws = prediction.distribution.draws
        rows |= among_draws(draws, y) | {
            "draw": draws[torch.arange(len(y)), torch.arange(len(y)) % draws.shape[1]],
            "crps": crps(draws, y),
            "nll": -prediction.distribution.log_prob(y),
            "nll_card": nll_card(draws, y),
        }
        if y.shape[1] > 1:
            sums = among_draws(draws.sum(2, keepdim=True), y.sum(1, keepdim=True))
            rows |= {
                "energy": energy(draws, y),
                "variogram": variogram(draws, y),
                "sum_coverage": sums["inside"][:, 0],
                "draws": draws[:, :PLOTTED_DRAWS].float(),
            }
    return rows


def of_whole_numbers(distribution: Distribution, y: Tensor, keys: Tensor) -> dict[str, Tensor]:
    """Return the columns of `by_row` for a target with ties, which are broken at random."""
    draws, share = distribution.draws, RowRandom(keys, "ties").uniform(1)
    level = ((draws < y[:, None]) + share[:, None] * (draws == y[:, None])).double().mean(1)
    central = distribution.quantiles(torch.tensor(LEVELS[-2:], dtype=torch.float64))
    return _placement(central, y) | {
        "bin": (BINS * level).long().clamp(max=BINS - 1),
        "crps": crps(draws, y),
        "nll": -distribution.log_prob(y),
    }


def summary(rows: Mapping[str, Tensor]) -> dict[str, float | None]:
    """Return the metrics of `metrics.json`, with None for those that the model cannot have."""

    def mean(name: str) -> float | None:
        return rows[name].double().mean().item() if name in rows else None

    def rmse(name: str) -> float | None:
        return (rows[name] - rows["y"]).square().mean().sqrt().item() if name in rows else None

    metrics: dict[str, float | None] = {}
    for prefix in ("", "prior_"):
        bins = rows.get(f"{prefix}bin")
        metrics |= {
            f"{prefix}rmse": rmse(f"{prefix}mean"),
            f"{prefix}crps": mean(f"{prefix}crps"),
            f"{prefix}nll": mean(f"{prefix}nll"),
            f"{prefix}qice": None if bins is None else qice(bin_counts(bins)).item(),
            f"{prefix}picp": mean(f"{prefix}inside"),
        }
    metrics |= {name: mean(name) for name in JOINT if name in rows}
    return metrics | {"nll_card": mean("nll_card"), "n_test": len(rows["y"])}


def of_constant(seen: Tensor, y: Tensor) -> dict[str, float]:
    """Return the RMSE on `y` of always predicting the mean of `seen`."""
    return {"constant_rmse": (y - seen.mean(0)).square().mean().sqrt().item()}


def _placement(quantiles: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Return y's decile, and whether the last two `quantiles`, the central 95%, enclose it."""
    lower, upper = quantiles[:, -2], quantiles[:, -1]
    return {
        "bin": (y[:, None] > quantiles[:, :-2]).sum(1),
        "inside": (lower <= y) & (y <= upper),
        "lower": lower,
        "upper": upper,
    }


def _gaussian_nll(mean: Tensor, sd: Tensor, y: Tensor) -> Tensor:
    return (((y - mean) / sd).square() / 2 + (sd * math.sqrt(2 * math.pi)).log()).sum(-1)
