"""Coverage and size of regions: overall, in groups of rows, and in the worst slab."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cardcp.conformal.abstain import Answers
from cardcp.conformal.level_sets import LevelSets
from cardcp.conformal.regions import Balls, Boxes, Intervals, LabelSets, Region
from cardcp.prediction import ClassPrediction, NumberPrediction, Prediction

SET_SIZES = {"0": 0, "1": 1, "2_3": 2, "4_10": 4, "11_100": 11, "101_up": 101}  # least sizes
DIRECTIONS = 200  # along which slabs are looked for
SLAB_EDGES = 20
THINNEST_SLAB = 0.2  # as a share of the rows
FEWEST_SLAB_ROWS = 100
PLOTTED_PIECES = 4
OUTLINED_ROWS, OUTLINE_POINTS = 3, 128  # of each chunk, for the plots
LISTED_CLASSES = 5  # stored for each set, likeliest first, and padded with -1

Rows = Mapping[str, NDArray[Any]]


class Group(NamedTuple):
    rows: int
    coverage: float


def by_row(prediction: Prediction, region: Region, y: Tensor) -> dict[str, Tensor]:
    """Return the columns that `summary` and the plots need, each with a leading axis n."""
    rows = {"y": y, "covered": region.covers(y), "size": region.size}
    if isinstance(prediction, ClassPrediction):
        assert isinstance(region, LabelSets)
        p = prediction.logits.softmax(1)
        outputs = p.topk(min(10, p.shape[1])).values
        kept = p.where(region.members, -1).topk(min(LISTED_CLASSES, p.shape[1]))
        rows["members"] = kept.indices.where(kept.values >= 0, -1).int()
        if isinstance(region, Answers):
            rows |= {"accepted": region.accepted, "confidence": region.confidence}
            rows["right"] = prediction.label == y
    else:
        assert isinstance(region, Boxes | Intervals | Balls | LevelSets)
        assert isinstance(prediction, NumberPrediction)
        outputs, hull = prediction.mean, region.hull
        rows |= {"lower": hull.lower, "upper": hull.upper}
        rows |= {} if region is hull else {"span": hull.size}
        if y.shape[1] > 1:
            log_size = (
                region.log_size if isinstance(region, Boxes | LevelSets) else rows["size"].log()
            )
            rows["side"] = (log_size / y.shape[1]).exp()
    if isinstance(region, LevelSets) and y.shape[1] == 2:
        rows["outline"] = torch.full((len(y), OUTLINE_POINTS, 2), torch.nan)
        for row in range(min(len(y), OUTLINED_ROWS)):
            curves = _thinned(region.outline(row))[:OUTLINE_POINTS]
            rows["outline"][row, : len(curves)] = curves
    if isinstance(region, Intervals):
        pieces = [region.pieces(row) for row in range(len(y))]
        rows["pieces"] = torch.tensor([len(each) for each in pieces])
        rows["ends"] = torch.stack([_first_pieces(each) for each in pieces])
    return rows | {"predicted": outputs[:, 0], "projections": projections(prediction, outputs)}


def projections(prediction: Prediction, outputs: Tensor) -> Tensor:
    """Project the features Φ(x), or else the `outputs`, on the slabs' fixed random directions."""
    features = (outputs if prediction.features is None else prediction.features).float()
    generator = torch.Generator().manual_seed(0)
    return features @ torch.randn(features.shape[1], DIRECTIONS, generator=generator)


def groups(rows: Rows, classes: Sequence[object] | None) -> dict[str, dict[str, Group]]:
    """Return coverage by `decile` of the prediction, by `size`, and for classes by `class`.

    For classes the prediction is the top probability. Numbers are grouped by fifths of size.
    """

    def coverage(group: NDArray[Any], names: Sequence[object]) -> dict[str, Group]:
        counts, hits = (np.bincount(group, w, len(names)) for w in (None, rows["covered"]))
        found = counts.nonzero()[0].tolist()
        return {str(names[i]): Group(int(counts[i]), float(hits[i] / counts[i])) for i in found}

    def parts(values: NDArray[Any], count: int) -> dict[str, Group]:
        edges = np.quantile(values, np.arange(1, count) / count, method="lower")
        return coverage(np.searchsorted(edges, values), range(1, count + 1))

    found = {"decile": parts(rows["predicted"], 10)}
    if not classes:  # sizes that differ by rounding alone are one group
        return found | {"size": parts(rows.get("side", rows["size"]).astype(np.float32), 5)}
    strata = np.digitize(rows["size"], list(SET_SIZES.values())) - 1
    found["size"] = coverage(strata, list(SET_SIZES))
    return found | {"class": coverage(rows["y"], classes)}


def worst_slab(projections: NDArray[Any], covered: NDArray[Any]) -> float | None:
    """Return coverage in the worst slab a ≤ v · Φ(x) < b (Cauchois, Gupta and Duchi 2021).

    A third of the rows choose the slab and the others measure it, so that the search does not
    find mere bad luck. None if there are too few rows.
    """
    if len(covered) < FEWEST_SLAB_ROWS:
        return None
    choosing = np.arange(len(covered)) % 3 == 0
    order = projections[choosing].argsort(0)
    cuts = np.linspace(0, len(order), SLAB_EDGES + 1).round().astype(int)
    hits = np.pad(covered[choosing][order].cumsum(0), ((1, 0), (0, 0)))[cuts]
    first, last = np.triu_indices(SLAB_EDGES + 1, round(THINNEST_SLAB * SLAB_EDGES))
    shares = (hits[last] - hits[first]) / (cuts[last] - cuts[first])[:, None]
    slab, direction = np.unravel_index(shares.argmin(), shares.shape)
    values = np.sort(projections[choosing, direction])[cuts[first[slab]] : cuts[last[slab]]]
    along = projections[~choosing, direction]
    inside = (values[0] <= along) & (along <= values[-1])
    return float(covered[~choosing][inside].mean()) if inside.any() else None


def summary(rows: Rows, alpha: float, classes: Sequence[object] | None) -> dict[str, Any]:
    """Return the metrics of a calibration's `metrics.json`."""
    size, found = rows["size"], groups(rows, classes)
    extent = rows.get("side", size)  # `side` is volume^(1/d), which does not overflow
    metrics = {
        "coverage": float(rows["covered"].mean()),
        "size": float(size.mean()),
        "infinite_share": float((size == len(classes) if classes else np.isinf(extent)).mean()),
        "worst_slab_coverage": worst_slab(rows["projections"], rows["covered"]),
    }
    if classes:
        gaps = [abs(group.coverage - (1 - alpha)) for group in found["class"].values()]
        metrics["singleton_share"] = float((size == 1).mean())
        metrics["class_coverage_gap"] = float(np.mean(gaps))
    if "accepted" in rows:
        wrong = ~rows["right"][rows["accepted"]]
        metrics["answered"] = len(wrong) / len(size)
        metrics["answered_error"] = float(wrong.mean()) if len(wrong) else None
    metrics |= {key: float(rows[key].mean()) for key in ("span", "pieces", "side") if key in rows}
    for by, each in found.items():
        metrics[f"worst_{by}_coverage"] = min(group.coverage for group in each.values())
    for by, each in found.items():
        metrics |= {f"coverage_{by}_{name}": group.coverage for name, group in each.items()}
    return metrics


def _thinned(curves: list[Tensor]) -> Tensor:
    """Return about `OUTLINE_POINTS` of the curves' points, with NaN before each curve."""
    step, gap = 1 + sum(map(len, curves)) * 5 // (4 * OUTLINE_POINTS), torch.full((1, 2), torch.nan)
    return torch.cat([gap, *(torch.cat([curve[::step], curve[:1], gap]) for curve in curves)])


def _first_pieces(pieces: Tensor) -> Tensor:
    """Return exactly `PLOTTED_PIECES` intervals, by repeating the last or merging the rest."""
    ends = pieces[torch.arange(PLOTTED_PIECES).clamp(max=len(pieces) - 1)]
    ends[-1, 1] = pieces[-1, 1]
    return ends
