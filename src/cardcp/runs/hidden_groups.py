"""Finding undeclared groups, such as patients, that have both training rows and held-out rows.

Coverage may then be lower for new groups. Hiding the id would not measure that, since a model also
recognises a patient by the other inputs. So a second model is trained without some of the groups.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.stats import mannwhitneyu, rankdata

from cardcp import files
from cardcp.conformal.methods import SplitCP
from cardcp.conformal.threshold import rows_needed
from cardcp.data.columns import names
from cardcp.data.rows import Rows
from cardcp.data.splits import Numbers
from cardcp.data.tabular import DataModule
from cardcp.data.trained_on import recurrence
from cardcp.data.user_table import UserTable
from cardcp.errors import CardcpError
from cardcp.runs.job import Job
from cardcp.runs.retraining import retrained

NAMED_AS_GROUP = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid|guid)|id[ _.-].*)|.*[a-z]I[Dd]"
    r"|(?i:(patient|subject|participant|person|customer|client|user)[ _.-]?(id|no|nr|number|name)?)"
)
FEWEST_GROUPS = 15  # of a column that is named as a group
FEWEST_VALUES = 60  # of any other: ordinary categories, such as weeks or states, have fewer
LEAST_OVERLAP = 0.05  # the share of held-out rows whose group also has training rows
HELD_OUT = 4  # one in this many groups is new to the second model
LEAST_GAP = 0.03  # below 1 - alpha, for coverage to count as too low
METRICS = ("group_column", "new_groups_", "distinct_rows_")


def hidden_groups(job: Job) -> dict[str, Any]:
    """Return metrics of the coverage of new groups: a column's values, and duplicated rows."""
    data = job.data
    is_users = isinstance(data, UserTable) or not type(data).__module__.startswith("cardcp.")
    if not (is_users and isinstance(data, DataModule) and data.preprocessing.features):
        return {}
    if data.group is not None or job.source or not len(data.calibration_rows.y):
        return {}
    if job.ranks.first((path := job.run.path / "metrics.json").exists):  # once for each model
        return {k: v for k, v in files.read_json(path).items() if k.startswith(METRICS)}
    found: dict[str, Any] = {}
    _, frame, parts = job.table
    with warnings.catch_warnings(action="ignore"):  # they were given for the run itself
        for name, groups, is_certain in _candidate_groups(data, frame, parts):
            with suppress(CardcpError):  # the rest of the table cannot be trained on
                own = _coverage_of_new_groups(job, data, parts, groups)
                if own and (is_certain or own["too_low"]):
                    key = "distinct_rows" if name is None else "new_groups"
                    found |= {f"{key}_{k}": v for k, v in own.items()}
                    found |= {} if name is None else {"group_column": name}
    return found


def _candidate_groups(
    data: DataModule, frame: pd.DataFrame, parts: list[Numbers]
) -> Iterator[tuple[str | None, Numbers, bool]]:
    """Yield a column's name, each row's group, and whether these are certainly groups.

    First comes the likeliest column, if any. Then, with the name None, the duplicates of each row.
    """
    known, held_out = data.preprocessing, np.concatenate(parts[1:])
    rows = Rows(known.parse(frame), known.target.read(frame[names(data.target)]))

    def overlap(groups: Numbers) -> bool:
        return bool(np.isin(groups[held_out], groups[parts[0]]).mean() >= LEAST_OVERLAP)

    def with_singletons(groups: Numbers, alone: NDArray[np.bool_]) -> Numbers:
        return pd.factorize(np.where(alone, -1 - np.arange(len(groups)), groups))[0]

    likeness = {}
    for name in frame.columns.difference([*names(data.target), *names(data.weight)], sort=False):
        values = frame[name]
        if values.dtype.kind in "mM" or (values.dtype.kind == "f" and (values.dropna() % 1).any()):
            continue
        groups, is_named = pd.factorize(values, sort=True)[0], NAMED_AS_GROUP.fullmatch(name)
        if groups.max() + 1 < (FEWEST_GROUPS if is_named else FEWEST_VALUES):
            continue
        if overlap(complete := with_singletons(groups, groups < 0)):
            p = _similarity_p_value(groups, rows, data)
            if is_named or p < 1e-4:
                likeness[name] = (p > 0.01, not is_named, p), complete
    if likeness:
        name = min(likeness, key=lambda name: likeness[name][0])
        (unalike, unnamed, _), groups = likeness[name]
        yield name, groups, not (unalike or unnamed)
    copies = with_singletons(pd.factorize(rows.keys().numpy())[0], recurrence(rows) > 0.01)
    if overlap(copies):
        yield None, copies, True


def _similarity_p_value(groups: Numbers, rows: Rows, data: DataModule) -> float:
    """Test whether rows of one value have closer residuals than rows of neighbouring values.

    A smooth effect, such as that of age, does not make them so. Returns the p-value.
    """
    order = np.random.default_rng(0).permutation(np.flatnonzero(groups >= 0))[:50_000]
    order = order[groups[order].argsort(stable=True)]
    y = data.preprocessing.outcomes(rows.y[order])[:, 0].numpy()
    x = np.c_[np.ones(len(y)), rankdata(rows.x[order, :100].nan_to_num().numpy(), axis=0) / len(y)]
    y = rankdata(y) / len(y)
    steps = abs(np.diff(y - x @ np.linalg.lstsq(x, y)[0]))
    same = np.diff(groups[order]) == 0
    if same.all() or not same.any() or steps[same].mean() > 0.9 * steps[~same].mean():
        return 1.0
    return float(mannwhitneyu(steps[same], steps[~same], alternative="less").pvalue)


def _coverage_of_new_groups(
    job: Job, data: DataModule, parts: list[Numbers], groups: Numbers
) -> dict[str, Any]:
    """Train and calibrate without some groups, and test on those."""
    is_new = np.random.default_rng(data.split).permutation(groups.max() + 1)[groups] % HELD_OUT == 0
    tested = parts[1] if data.time else np.concatenate(parts)  # later rows may have drifted too
    parts = [*(rows[~is_new[rows]] for rows in parts[:2]), tested := tested[is_new[tested]][:5000]]
    score = job.calibrator().score
    if len(parts[1]) < rows_needed(score.alpha) or not len(tested):
        return {}
    predictor, rest = retrained(job, data, parts, "Group check")
    predictor.method = SplitCP(score, job.settings["seed"])
    predictor.fit_method(predictor.loader(*rest.calibration_rows))
    chunks = (
        predictor.target.covered_by_row(prediction, region, batch.y)["covered"]
        for batch, prediction, region in predictor.regions(predictor.loader(*rest.test_rows))
    )
    covered = torch.cat([*job.ranks.gathered(chunks)]).double().numpy()

    coverage, alpha = covered.mean(), score.alpha
    # The groups are the independent samples. The threshold varies too.
    variance = (np.bincount(groups[tested], covered - coverage) ** 2).sum() / len(covered) ** 2
    variance += alpha * (1 - alpha) / len(parts[1])
    return {
        "coverage": float(coverage),
        "alpha": alpha,
        "count": len(np.unique(groups[tested])),
        "too_low": bool(1 - alpha - coverage > max(LEAST_GAP, 2.5 * variance**0.5)),
    }
