"""Whether a trained head's outputs are in the order in which its classes are taken to be."""

import json
import re
import shlex
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom

from cardcp.data.images.base import ImageData
from cardcp.errors import CardcpError, warn
from cardcp.models.embedding import KEY, Embedder
from cardcp.training.fitter import Fitter

MOST_ROWS, MOST_MATCHED, MOST_SHOWN = 8192, 2000, 100  # rows, classes and classes
SIGNIFICANCE = 1e-4

Numbers = NDArray[np.int64]


def check_head_order(embedder: Embedder, data: ImageData, fitter: Fitter) -> None:
    """Refuse a frozen head that fits far better in another order. Warn, if the order was given."""
    backbone, classes = embedder.backbone, data.collection.classes
    if backbone.head != "own" or backbone.mode != "frozen":
        return
    images, y = data.train_rows if data.learns else data.calibration_rows
    guesses = embedder(images, fitter)[:MOST_ROWS][:, KEY : KEY + len(classes)].argmax(1)
    outputs, labels = backbone.columns.cpu()[guesses].numpy(), y[:MOST_ROWS].numpy()
    right = guesses.numpy() == labels
    if (order := _better_order(outputs, labels, right, classes)) is None:
        return
    names = [classes[i] for i in order]
    cause = ", which timm uses" if names == sorted(classes, key=_natural_key) else ""
    message = (
        f"The head in {backbone.weights} seems to have its classes in another order: it is right "
        f"for {right.mean():.0%} of {len(right):,} images, but for "
        f"{(order[outputs] == labels).mean():.0%} in the order below{cause}. Give the order that "
        f"it trained in:\n  {_override(names)}"
    )
    if data.collection.head_order is None:
        raise CardcpError(message)
    warn(message)


def _better_order(
    outputs: Numbers, labels: Numbers, right: NDArray[np.bool_], classes: Sequence[str]
) -> Numbers | None:
    """Return each output's class, if a sign test prefers that to the guesses that are `right`."""

    def is_better(guesses: Numbers) -> bool:
        wins, losses = ((guesses == labels) & ~right).sum(), ((guesses != labels) & right).sum()
        return bool(binom.sf(wins - 1, wins + losses, 0.5) < SIGNIFICANCE)

    def matched(rows: slice) -> Numbers:
        confusion = np.zeros((len(classes),) * 2)
        np.add.at(confusion, (outputs[rows], labels[rows]), 1)
        return linear_sum_assignment(confusion, maximize=True)[1]

    natural = np.array(sorted(range(len(classes)), key=lambda i: _natural_key(classes[i])))
    guesses = natural[outputs]
    if len(classes) > MOST_MATCHED:
        return natural if is_better(guesses) else None
    # Each half is judged by the other's matching, since a matching flatters its own rows.
    crossed = np.empty_like(labels)
    for own, other in ((0, 1), (1, 0)):
        crossed[own::2] = matched(slice(other, None, 2))[outputs[own::2]]
    if is_better(guesses) and (guesses == labels).sum() >= 0.95 * (crossed == labels).sum():
        return natural
    return matched(slice(None)) if is_better(crossed) else None


def _natural_key(name: str) -> list[int | str]:
    """Sort kind_2 before kind_10, ignoring case."""
    return [int(s) if i % 2 else s for i, s in enumerate(re.split(r"(\d+)", name.lower()))]


def _override(names: Sequence[str]) -> str:
    """Quote for Hydra, which would read 007 as 7, and then for the shell."""
    plain = re.compile(r"(?!(null|true|false|nan|inf)$)[a-z]\w*", re.ASCII | re.IGNORECASE)
    words = [n if plain.fullmatch(n) else json.dumps(n, ensure_ascii=False) for n in names]
    rest = ",…" * (len(words) > MOST_SHOWN)
    return shlex.quote(f"data.classes=[{','.join(words[:MOST_SHOWN])}{rest}]")
