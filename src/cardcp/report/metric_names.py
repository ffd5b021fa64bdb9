"""What the keys of a `metrics.json` are called, in the tables of a run and of a sweep."""

from collections.abc import Callable, Iterable, Mapping
from operator import neg
from typing import Any, NamedTuple

from cardcp.words import OUR_METRICS


class Metric(NamedTuple):
    """How a metric is shown. A `share` is in percent, and the value of least `loss` is best."""

    label: str
    meaning: str = ""
    share: bool = False
    loss: Callable[[float], float] | None = float


def _from_95(share: float) -> float:
    return abs(share - 0.95)


METRICS = {
    "rmse": Metric("RMSE", "error of the mean; lower is better"),
    "wql": Metric("wQL", "error of the deciles; lower is better"),
    "accuracy": Metric("Accuracy", "higher is better", True, neg),
    "f1": Metric("F1", "overlap with the true labels; higher is better", False, neg),
    "hamming_loss": Metric("Hamming loss", "single labels wrong; lower is better", True),
    "crps": Metric("CRPS", "error of the distribution; lower is better"),
    "total_crps": Metric("CRPS of the total", "in each series' own scale; lower is better"),
    "independent_total_crps": Metric("The same, steps apart", "if the steps were independent"),
    "energy": Metric("Energy score", "error of the joint draws; lower is better"),
    "variogram": Metric("Variogram score", "error in their dependence; lower is better"),
    "nll": Metric("NLL", "surprise at the truth; lower is better"),
    "nll_card": Metric("nll_card", "the paper's NLL; lowest for too narrow draws"),
    "qice": Metric("QICE", "misplaced quantiles; lower is better", True),
    "picp": Metric("PICP", "truths in the central 95% range", True, _from_95),
    "sum_coverage": Metric("PICP of the sum", "sums in their central 95% range", True, _from_95),
    "ece": Metric("ECE", "gap of confidence to accuracy; lower is better", True),
    "auroc": Metric("AUROC", "confidence tells right from wrong; higher is better", False, neg),
}
CONFIDENCE = {
    "accuracy": Metric("Accuracy", share=True),
    "piw_correct": Metric("PIW, right", share=True),
    "piw_incorrect": Metric("PIW, wrong", share=True),
    "accuracy_by_piw": Metric("By PIW", share=True),
    "accuracy_rejected": Metric("If sure", share=True),
    "accuracy_not_rejected": Metric("If unsure", share=True),
    "n_not_rejected": Metric("Unsure rows"),
    "pavpu": Metric("PAvPU", share=True),
}
FINDS_ERRORS = {"auroc": "the top probability", "auroc_piw": "PIW", "auroc_t_test": "the t-test"}
COVERAGE = {
    "worst_slab_coverage": Metric("Coverage in the worst slab of the features", share=True),
    "worst_decile_coverage": Metric("In the worst decile of the prediction", share=True),
    "worst_class_coverage": Metric("In the worst class", share=True),
    "worst_label_coverage": Metric("Of the worst label, where it is true", share=True),
    "singleton_share": Metric("Sets with exactly one class", share=True),
    "pieces": Metric("Intervals in a region"),
    "side": Metric("Mean side of a cube with a region's volume"),
    "span": Metric("Mean size of the one interval or box around a region"),
    "infinite_share": Metric("Rows that keep every y", share=True),
}


def model_metrics(results: Iterable[Mapping[str, Any]]) -> dict[str, Metric]:
    """Return `METRICS`, and then any numbers that the results have under the user's own names."""
    own = (key for each in results for key in each if isinstance(each[key], int | float))
    return METRICS | {key: Metric(key, loss=None) for key in own if not OUR_METRICS.fullmatch(key)}
