"""Better class probabilities, from the labels of reference rows near Φ(x).

The new logit of class c is Σ_j w_j · t_j(x, c). The terms t_j are the model's own log-probability,
a bias for each class, the share of c among the nearest reference rows at several k, and the
distance to the mean of c's reference rows. The few weights w are fitted for likelihood, on terms
computed out of fold. Everything learned is a dictionary of tensors.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cardcp.conformal.limits import check_size
from cardcp.conformal.neighbourhoods import Reference, grid_of
from cardcp.prediction import ClassPrediction

FEWEST_REFERENCE_ROWS, MOST_REFERENCE_ROWS = 100, 8000
NEIGHBOURS = (3, 12, 48)
DIMENSIONS = 128  # principal components of Φ that are kept
FOLDS = 8
MOST_FITTED_CELLS = 2**20  # rows times classes, on which the weights are fitted
CELLS = 2**18  # handled at once
LOWEST = -30.0  # log-probabilities are clipped here

State = dict[str, Tensor]


def fit(prediction: ClassPrediction, y: Tensor, temperature: float) -> tuple[State, Tensor, Tensor]:
    """Learn from reference rows, given in random order.

    Returns:
        The state, the indices of the rows that fitted the weights, and their out-of-fold logits.
        The state is empty unless the gain over temperature scaling is more than chance.
    """
    log_p, phi = _inputs(prediction, temperature)
    basis = _principal_axes(phi[:2000])
    points = _projected(phi, basis)
    order = torch.arange(len(y), device=y.device)
    rows = order[: max(500, MOST_FITTED_CELLS // log_p.shape[1])]
    folds: list[Tensor] = []
    for held in rows.split(math.ceil(len(y) / FOLDS)):
        rest = ~torch.isin(order, held)
        state = _summary(log_p[rest], points[rest], y[rest])
        folds += _terms(state, log_p[held], points[held])
    terms = torch.cat(folds, 1)
    weights = _weights(terms, y[rows])
    logits = torch.tensordot(weights, terms, 1)
    gains = (logits.log_softmax(1) - log_p[rows]).gather(1, y[rows, None])
    if not gains.sum() > max(gains.std().item() * math.sqrt(len(rows)), len(weights)):
        return {}, order, prediction.logits / temperature
    return basis | _summary(log_p, points, y) | {"weights": weights}, rows, logits


def recalibrated(state: State, prediction: ClassPrediction, temperature: float) -> Iterator[Tensor]:
    """Yield the new logits, a slice of rows at a time."""
    state = {key: value.to(prediction.logits.device) for key, value in state.items()}
    size = max(1, 4 * CELLS // prediction.logits.shape[1])
    for start in range(0, max(1, len(prediction)), size):
        log_p, phi = _inputs(prediction[start : start + size], temperature)
        for terms in _terms(state, log_p, _projected(phi, state)):
            logits = torch.zeros_like(terms[0])
            for weight, term in zip(state["weights"], terms, strict=True):
                logits += weight * term  # a matrix product would round by the size of the batch
            yield logits


def _inputs(prediction: ClassPrediction, temperature: float) -> tuple[Tensor, Tensor]:
    """Return log p, and Φ: the direction of the centred logits, beside any features."""
    log_p = (prediction.logits.float() / temperature).log_softmax(1).clamp_(min=LOWEST)
    phi = normalize(log_p - log_p.mean(1, keepdim=True))
    if prediction.features is not None:
        check_size("A feature", prediction.features, 1e30)
        phi = torch.cat([phi, prediction.features.float()], 1)
    return log_p, phi


def _principal_axes(phi: Tensor) -> State:
    """Fit a PCA of Φ. Columns are standardised first, so features may have any units."""
    spread, centre = torch.std_mean(phi.double(), 0)
    spread = spread.where(spread > 1e-6 * centre.abs(), math.inf)
    scaled = (phi - centre) / spread
    if phi.shape[1] <= len(phi):
        axes = torch.linalg.eigh(scaled.T @ scaled)[1][:, -DIMENSIONS:]
    else:
        axes = normalize(scaled.T @ torch.linalg.eigh(scaled @ scaled.T)[1][:, -DIMENSIONS:], dim=0)
    return {"centre": centre, "axes": axes / spread[:, None]}


def _projected(phi: Tensor, basis: State) -> Tensor:
    return normalize((phi - basis["centre"]) @ basis["axes"]).float()


def _summary(log_p: Tensor, points: Tensor, y: Tensor) -> State:
    """Return the classes' biases, the neighbours, and a linear discriminant with shrinkage."""
    classes, p = log_p.shape[1], log_p.exp()
    counts, odds = y.bincount(minlength=classes), torch.ones_like(p[0])
    for _ in range(30):  # until each class is expected as often as it occurs
        odds = (counts + 2) / (p.T @ (1 / (p @ odds)) + 2 / odds)
    sums = points.new_zeros(classes, points.shape[1]).index_add_(0, y, points).double()
    means = sums / (counts[:, None] + 0.5)
    within = (points - means[y]).T.cov().reshape(points.shape[1], -1)
    ridge = within.diag().mean() + 1e-6
    slopes = torch.linalg.solve(within + ridge * torch.eye(len(within)).to(within), means.T)
    return {
        "bias": odds.log(),
        "points": points,
        "grid": grid_of(points),
        "labels": y,
        "slopes": slopes,
        "intercepts": -(means.T * slopes).sum(0) / 2,
    }


def _terms(state: State, log_p: Tensor, points: Tensor) -> Iterator[Tensor]:
    """Yield the terms, shape (terms, rows, C), a slice of rows at a time. The first is log p."""
    labels, classes = state["labels"], log_p.shape[1]
    reference = Reference(state["points"], labels, state["grid"])
    size = max(1, min(CELLS // classes, 8 * CELLS // len(labels)))
    for own, some in zip(log_p.split(size), points.split(size), strict=True):
        ((_, found),) = reference.candidates(some)
        nearest = labels[found.squared.topk(min(NEIGHBOURS[-1], len(labels)), largest=False)[1]]
        unbiased = (own + state["bias"]).log_softmax(1)
        linear = (some.double() @ state["slopes"] + state["intercepts"]).log_softmax(1).float()
        terms = [own, state["bias"].expand_as(own), linear, (1 - linear).log()]
        terms += [(1 - unbiased).log(), unbiased * unbiased.amax(1, keepdim=True).exp()]
        for k in NEIGHBOURS:
            near = nearest[:, :k]
            votes = torch.zeros_like(own).scatter_add_(1, near, torch.ones_like(near).float())
            terms.append(votes.log1p_())
        yield torch.stack(terms)


def _weights(terms: Tensor, y: Tensor) -> Tensor:
    """Return the weights of greatest likelihood, by Newton's method, shrunk towards 1, 0, 0, …"""
    start = torch.eye(len(terms)).to(terms)[0]
    own = terms[:, torch.arange(len(y)), y].sum(1)

    def loss(weights: Tensor) -> Tensor:
        total = torch.tensordot(weights, terms, 1).logsumexp(1).sum() - own @ weights
        return total + (weights - start).square().sum()

    weights, lowest = start, loss(start)
    for _ in range(25):
        weighted = terms * torch.tensordot(weights, terms, 1).softmax(1)
        means = weighted.sum(2)
        curvature = (weighted.flatten(1) @ terms.flatten(1).T - means @ means.T).double()
        slope = (means.sum(1) - own + 2 * (weights - start)).double()
        step = torch.linalg.solve(curvature + 2 * torch.eye(len(terms)).to(slope), slope).float()
        trials = (weights - step / 2**halvings for halvings in range(12))
        better = next((each for each in trials if loss(each) < lowest - 0.02), None)
        if better is None:
            break
        weights, lowest = better, loss(better)
    return weights
