"""A statistical test of whether a classifier's columns are in the order of the classes.

If column c is class c's, the margin z_c - z_d tends to be larger on rows of class c than on rows of
class d. That holds for a weak classifier, and whatever its temperature or its bias towards common
classes. So another order is learned on half the rows, and tested on the other half by the AUC of
such margins, both ways round. Accuracy would not do: a classifier trained with class weights can
be right on fewer rows than its inverse is.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from cardcp.data.names import listed

LEAST_AUC, DECISIVE_AUC = 0.6, 0.75
LEAST_Z = 3.5  # standard errors above an AUC of 1/2
LEAST_Z_IF_MOSTLY_WRONG = 2.5  # if the other order's accuracy is also higher by a half
MOST_CELLS = 2**22
MOST_CLASSES = 2000  # the commonest are checked

Places = NDArray[np.int64]


def label_misfit(logits: Tensor, y: Tensor, classes: Sequence[Any]) -> str | None:
    """Return a sentence on why another order of the columns is the right one, or None.

    The caller raises it or warns of it, with its own remedy.

    Args:
        logits: Shape (n, C).
        y: The column that each row's label is taken to be, shape (n,).
        classes: The label that each column is taken to have.
    """
    labels = y.cpu().numpy()
    rows, half = _sample(labels, len(classes))
    z = logits[rows].detach().float().log_softmax(1).clamp(min=-20).cpu().numpy()
    order = _best_order(z, labels[rows])
    moved = np.flatnonzero(order != np.arange(len(classes)))
    if not len(moved):
        return None
    folds = [(z[part], labels[rows][part]) for part in (half, ~half)]
    tests = [_aucs(*held, _best_order(*seen)) for held, seen in (folds, folds[::-1])]
    auc, weight = np.concatenate(tests, 1)
    if not len(auc) or (mean := np.average(auc, weights=weight)) < LEAST_AUC:
        return None
    # A half-trained network fits other orders too, so ask for more if the given order has skill.
    skill = np.mean([_auc(z[:, c], labels[rows] == c) for c in np.unique(labels[rows])]) - 0.5
    if mean < min(LEAST_AUC + 2 * max(skill, 0), DECISIVE_AUC):
        return None
    top = logits.argmax(1).cpu().numpy()
    gain = (top == order[labels]).mean() - (top == labels).mean()
    least = LEAST_Z_IF_MOSTLY_WRONG if gain > 0.5 and len(labels) >= 30 else LEAST_Z
    if (mean - 0.5) * np.sqrt(weight.sum() / 2) < least:  # a swap is counted from both sides
        return None
    return (
        f"The model's columns do not seem to be in the order {listed(classes)}: another order "
        f"fits the labels far better. {_explanation(order, moved, classes)}"
    )


def _sample(y: Places, count: int) -> tuple[Places, NDArray[np.bool_]]:
    """Return the indices of a sample of each class, sorted by class, and a mask of every second."""
    shuffled = np.random.default_rng(0).permutation(len(y))
    rows, sizes = shuffled[y[shuffled].argsort(kind="stable")], np.bincount(y, minlength=count)
    place = np.arange(len(y)) - np.repeat(sizes.cumsum() - sizes, sizes)
    seen = np.argsort(-sizes, kind="stable")[: min(MOST_CLASSES, max(1, np.count_nonzero(sizes)))]
    kept = (place < max(4, MOST_CELLS // (count * len(seen)))) & np.isin(y[rows], seen)
    return rows[kept], np.arange(kept.sum()) % 2 == 0


def _best_order(z: NDArray[Any], y: Places) -> Places:
    """Return each class's column under the assignment with the largest mean log-probabilities."""
    order = np.arange(z.shape[1])
    seen, starts, sizes = np.unique(y, return_index=True, return_counts=True)  # y is sorted
    if len(seen) > 1:
        means = np.add.reduceat(z, starts, dtype=np.float64) / sizes[:, None]
        means -= means.mean(0)
        means[np.arange(len(seen)), seen] += 1e-6  # a tie keeps the order given
        order[seen] = linear_sum_assignment(means, maximize=True)[1]
    return order


def _aucs(z: NDArray[Any], y: Places, order: Places) -> NDArray[np.float64]:
    """For each of m classes that `order` moves, return an AUC and 1 / its variance, shape (2, m).

    The AUC is of z_new - z_old, between the class's rows and those of the other moved classes.
    """
    moved = np.unique(y[order[y] != y])
    rows = np.isin(y, moved) | (len(moved) == 1)
    z, y, found = z[rows], y[rows], []
    for c in moved:
        if not (own := y == c).all():
            weight = 12 / (1 / own.sum() + 1 / (~own).sum())
            found.append((_auc(z[:, order[c]] - z[:, c], own), weight))
    return np.array(found).reshape(-1, 2).T


def _auc(values: NDArray[Any], positive: NDArray[np.bool_]) -> float:
    own, others = values[positive], np.sort(values[~positive])
    below = others.searchsorted(own, "left") + others.searchsorted(own, "right")
    return float(below.mean() / (2 * len(others)))


def _explanation(order: Places, moved: Places, classes: Sequence[Any]) -> str:
    def natural(place: int) -> list[Any]:
        parts = re.split(r"(\d+)", str(classes[place]).lower())
        return [int(part) if part.isdecimal() else part for part in parts]

    naturally = np.argsort(sorted(range(len(classes)), key=natural))
    if (order[moved] == naturally[moved]).mean() > 0.5:
        shown = listed([classes[place] for place in naturally.argsort()])
        return f"It seems to be their natural order, in which timm numbers classes: {shown}."
    if len(set(order)) == len(order):
        return f"It seems to be {listed([classes[place] for place in order.argsort()])}."
    return f"The label {classes[moved[0]]!r} seems to be column {order[moved[0]]}, counting from 0."
