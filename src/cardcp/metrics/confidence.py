"""The CARD paper's measures of confidence in a single row, PIW and the t-test, and their tables.

PIW is the prediction interval's width. Shapes: n rows, N draws, C classes. `by_row` runs on any
chunks of a test set, and `summary` takes its columns, joined to those of `classification.by_row`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from scipy.special import stdtr
from torch import Tensor
from torch.nn.functional import one_hot

from cardcp.errors import CardcpError
from cardcp.metrics.classification import auroc, mean
from cardcp.prediction import ClassDraws, ClassPrediction
from cardcp.randomness import RowRandom

TAIL = 0.025
ONE_HOT = 1e-3  # a draw this near to 0 or 1 in every class counts as one-hot

Metrics = dict[str, float | None]


def own_draws(prediction: ClassPrediction) -> ClassDraws:
    if prediction.draw is None:
        raise CardcpError('This model makes no draws. Use model="card".')
    return prediction.draw()


def gaussian_draws(p: Tensor, keys: Tensor, count: int) -> ClassDraws:
    """Draw y_0 ~ N(p, s² I), with s² = Σ_k p_k (1 - p_k) / C, for probabilities p of shape (n, C).

    This Gaussian has the mean and the total variance of the one-hot label. A one-hot draw's PIW is
    0 or 1, whereas this one's shrinks smoothly as its class grows more probable.
    """
    scale = (p * (1 - p)).mean(1).sqrt()[:, None, None]
    noise = RowRandom(keys, "confidence").normal(count, p.shape[1])
    return ClassDraws(noise.mul_(scale).add_(p[:, None]))


def piw(draws: ClassDraws) -> Tensor:
    """Return the width of the central 95% of -(y_0 - 1)² over the draws, shape (n, C)."""
    place, values = TAIL * (draws.y0.shape[1] - 1), draws.closeness
    # A few draws at each end decide it, and finding them is far quicker than sorting.
    lower, upper = (values.topk(int(place) + 2, 1, largest).values for largest in (False, True))
    return (upper - lower)[:, -2].lerp((upper - lower)[:, -1], place % 1)


def t_test(draws: ClassDraws) -> Tensor:
    """Return the p-value, shape (n,), of a paired two-sided t-test of the two most voted classes.

    Identical draws give 0 if the two differ, and 1 if they do not.
    """
    probabilities, count = draws.probabilities, draws.y0.shape[1]
    top = (draws.votes + probabilities.mean(1) / 2).topk(2).indices  # probability breaks ties
    gaps = probabilities.gather(2, top[:, None].expand(-1, count, -1)).diff()[..., 0]
    t = (gaps.mean(1).abs() * math.sqrt(count) / gaps.std(1)).nan_to_num(0.0, math.inf)
    return torch.from_numpy(2 * stdtr(count - 1, -t.numpy()))


def measures(prediction: ClassPrediction) -> dict[str, Tensor]:
    """Return the measures that need no true class: `widths`, shape (n, C), and others, (n,).

    `narrowest` is the class of the least PIW, and `one_hot` says that all draws are one-hot.
    """
    if count := prediction.gaussian_draws:
        draws = gaussian_draws(prediction.probabilities, prediction.keys, count)
        is_one_hot = torch.zeros(len(prediction), dtype=torch.bool)
    else:
        draws = own_draws(prediction)
        nearest = one_hot(draws.y0.argmax(-1), draws.y0.shape[-1])
        is_one_hot = (draws.y0 - nearest).abs().amax((1, 2)) < ONE_HOT
    widths = piw(draws)
    return {
        "widths": widths,
        "label_piw": widths.gather(1, prediction.label[:, None])[:, 0],
        "narrowest": (widths - 1e-12 * draws.votes.double()).argmin(1),  # votes break ties
        "one_hot": is_one_hot,
        "p_value": t_test(draws),
    }


def by_row(prediction: ClassPrediction, y: Tensor, significance: float) -> dict[str, Tensor]:
    """Return columns of shape (n,). f_φ's are from Gaussian draws around its probabilities."""
    sources = {"": prediction}
    if prediction.prior_logits is not None:
        count = prediction.gaussian_draws or own_draws(prediction).y0.shape[1]
        logits = prediction.prior_logits
        sources["prior_"] = replace(prediction, logits=logits, vote=None, gaussian_draws=count)
    rows: dict[str, Tensor] = {}
    for prefix, source in sources.items():
        own = measures(source)
        own["piw"] = own.pop("widths").gather(1, y[:, None])[:, 0]
        own |= {"label": source.label, "rejected": own["p_value"] < significance}
        rows |= {prefix + name: column for name, column in own.items()}
    return rows


def summary(rows: Mapping[str, Tensor], classes: Sequence[object]) -> Metrics:
    """Return the paper's tables: for all rows, the best and the worst class, and each class.

    A measure that means nothing for these draws is None.
    """
    y, metrics = rows["y"], Metrics()
    shares = y.bincount(rows["correct"].double()) / y.bincount()
    best, worst = shares.nan_to_num(-1).argmax(), shares.nan_to_num(2).argmin()
    for source in ("", "prior_") if "prior_piw" in rows else ("",):
        own = {key.removeprefix(source): rows[key] for key in rows if key.startswith(source)}
        void, right = _meaningless(own), own["label"] == y
        groups = {"": y >= 0, "best_class_": y == best, "worst_class_": y == worst}
        lines = {among: _line(own, y, members) for among, members in groups.items()}
        lines[""]["auroc_piw"] = auroc(-own["label_piw"], right)
        lines[""]["auroc_t_test"] = auroc(-own["p_value"], right)
        for place in y.unique().tolist():
            line = {"accuracy": mean(right[y == place])} if source else _line(own, y, y == place)
            lines[f"class_{classes[place]}_"] = line
        for among, line in lines.items():
            metrics |= {source + among + k: None if k in void else v for k, v in line.items()}
    return metrics


def _meaningless(rows: Mapping[str, Tensor]) -> tuple[str, ...]:
    """Return the names of the measures that are degenerate in most rows."""
    if rows["one_hot"].double().mean() > 0.5:  # each PIW is then 0 or 1
        return "piw_correct", "piw_incorrect", "accuracy_by_piw", "auroc_piw"
    if (rows["narrowest"] != rows["label"]).double().mean() > 0.5:
        return ("accuracy_by_piw",)  # the narrowest is a class that no draw comes near
    return ()


def _line(rows: Mapping[str, Tensor], y: Tensor, among: Tensor) -> Metrics:
    """Return one line of the paper's tables, for some of the rows."""
    correct, by_width = (rows[name][among] == y[among] for name in ("label", "narrowest"))
    widths, rejected = rows["piw"][among], rows["rejected"][among]
    return {
        "accuracy": mean(correct),
        "piw_correct": mean(widths[correct]),
        "piw_incorrect": mean(widths[~correct]),
        "accuracy_by_piw": mean(by_width),
        "accuracy_rejected": mean(correct[rejected]),
        "accuracy_not_rejected": mean(correct[~rejected]),
        "n_not_rejected": int((~rejected).sum()),
        "pavpu": mean(correct == rejected),
    }
