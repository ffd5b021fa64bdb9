"""Sets and intervals from the outputs of any model. These need neither Lightning nor Hydra."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cardcp.conformal.abstain import accepted
from cardcp.conformal.base import Method
from cardcp.conformal.builtin import METHODS, SCORES, build_method, describe
from cardcp.conformal.number_scores import Quantile
from cardcp.conformal.regions import Boxes, LabelSets
from cardcp.conformal.scores import Score
from cardcp.data.arrays import as_features, as_matrix, by_name, named
from cardcp.data.class_outputs import ClassOutputs
from cardcp.data.context import as_segments, as_weights
from cardcp.data.names import labels_of
from cardcp.errors import CardcpError, check_choice, check_count, warn
from cardcp.estimators.outside import of_logits, read_numbers, read_points
from cardcp.outputs import saved_folder
from cardcp.prediction import Prediction, Task
from cardcp.runs.calibrators import DESCRIPTION, save_calibrator

SHARED = ("method", "score", "alpha", "random_state", "classes")  # the rest are options


@dataclass(eq=False, kw_only=True)
class _Conformal:
    """A `Method` on arrays. A subclass turns a model's outputs into a `Prediction`."""

    k: int | None = None
    bandwidth: float | None = None
    radius: float | None = None
    weighting: str | None = None
    exact: bool = True
    step: float | None = None
    window: int | None = None
    delay: int | None = None
    _task: ClassVar[Task]
    _calibrated: Method | None = field(default=None, init=False, repr=False)
    _description: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def fitted_(self) -> dict[str, Any]:
        """What calibration chose.

        `method` and `score` hold their settings. `n_level` counts the rows that set the threshold.
        `fell_back` says why, if NCP gave way to plain CP. Where they apply, there are also
        `segments`, `effective_rows`, `n_updated` and `running_coverage`. For `abstain`, `threshold`
        is the least top probability that is answered, at the score's `temperature`, or None if
        nothing is.
        """
        return self._method().fitted()

    @property
    def calibration_(self) -> str | None:
        """The name of the calibration that `load` opened, until another is made."""
        return self._description.get("name")

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, as scikit-learn's estimators do."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.init}

    def set_params(self, **params: Any) -> Self:
        """Change arguments, for the next `calibrate`."""
        for name in params:
            check_choice("A parameter", name, self.get_params())
        vars(self).update(params)
        return self

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the calibrator to a new folder, or over an earlier save. `load` opens it."""
        method, folder = self._method(), Path(folder).expanduser().resolve()
        with saved_folder(folder, DESCRIPTION) as scratch:
            save_calibrator(scratch, method, self._description)

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one ONNX file from the model's outputs, `X`, to the sets or the intervals.

        It needs only ONNX Runtime. `overwrite` replaces a file that is no earlier export.
        """
        from cardcp.estimators.served import Calibrator
        from cardcp.runs.export.writing import export

        export(Calibrator(self), path, overwrite)

    @classmethod
    def _restored(cls, method: Method, description: dict[str, Any]) -> Self:
        """Return the calibrator that `save` or a run of `data=logits` stored."""
        asked: dict[str, Any] = {"alpha": method.score.alpha, "empty": method.score.empty}
        asked |= {"random_state": method.seed, "classes": description["inputs"].get("classes")}
        for group, part, ours in (("method", method, METHODS), ("score", method.score, SCORES)):
            if (keys := description[group])["kind"] in ours:
                asked = keys | asked | {group: keys["kind"]}
            else:  # a user's class takes its keys itself
                known = keys | {"alpha": asked["alpha"], "empty": asked["empty"]}
                own = {f.name: known[f.name] for f in fields(part) if f.init and f.name in known}
                asked[group] = type(part)(**own)
        self = cls(**{name: asked[name] for name in cls().get_params() if name in asked})
        self._calibrated = method
        self._description = {key: description[key] for key in ("method", "score", "name", "inputs")}
        return self

    def _calibrate(
        self,
        method: Method,
        rows: Prediction,
        y: Tensor,
        schema: dict[str, Any],
        features: Any,
        by: Any,
        weights: Any,
        shift: Any,
    ) -> Self:
        """Calibrate, and keep the `schema` that new rows must match. A failure changes nothing."""
        features = named(features)
        matrix = None if features is None else as_matrix("features", features, len(y))
        rows, names = _with_context(method, rows, matrix, by, weights), labels_of(features)
        width = 0 if matrix is None else matrix.shape[1]
        schema |= {"task": self._task, "features": width, "feature_names": names}
        description = describe(method) | {"inputs": schema}
        if rows.weights is not None and not rows.weights.any():
            raise CardcpError("weights are all 0. Give some rows a weight above 0.")
        if shift is not None:
            if rows.features is None:
                raise CardcpError("shift is compared with features. Pass features= too.")
            new = as_matrix("shift", by_name("shift", shift, names), width=width)
            method.estimate_shift(rows.features, new)
        method.calibrate(rows, y.to(rows.keys.device))
        if method.fell_back:
            warn(f"NCP fell back to plain CP, because {method.fell_back}.")
        self._calibrated, self._description = method, description
        return self

    def _new_method(self) -> Method:
        given = {name: plain_number(value) for name, value in self.get_params().items()}
        defaults = type(self)().get_params()
        changed = [name for name in given if name not in SHARED and given[name] != defaults[name]]
        method = build_method(
            given["method"],
            given["score"],
            alpha=given["alpha"],
            seed=check_count("random_state", given["random_state"], least=0),
            options={name: given[name] for name in changed},
            automatic=defaults["score"],
        )
        method.check_fits(self._task, has_distribution=isinstance(method.score, Quantile))
        return method

    def _new_rows(self, rows: Prediction, features: Any, by: Any, weights: Any) -> Any:
        schema = self._schema
        matrix = as_features(features, len(rows), schema["features"], schema["feature_names"])
        return _with_context(self._method(), rows, matrix, by, weights)

    def _update(self, rows: Prediction, y: Tensor, batch: Any) -> Self:
        self._method().update(rows, y.to(rows.keys.device), None if batch is None else str(batch))
        return self

    @property
    def _schema(self) -> dict[str, Any]:
        self._method()
        return self._description["inputs"]

    def _method(self) -> Method:
        if self._calibrated is None:
            raise CardcpError(
                f"This {type(self).__name__} is not calibrated. Call calibrate first, on labelled "
                "rows that the model did not train on."
            )
        return self._calibrated


@dataclass(eq=False)
class ConformalClassifier(_Conformal):
    """Turns a classifier's logits or probabilities into sets that hold the true class.

    Settings left as None are tuned, on rows that do not set the threshold.

    Attributes:
        method: `cp`, `ncp`, `classwise`, `online`, `abstain`, or `naive`, which has no guarantee.
            Or a `Method` of your own, as an instance or a class.
        score: `raps`, `aps`, `lac` or `saps`, or a `Score` of your own.
        alpha: The share of misses allowed.
        empty: `never`, `pad` or `allow`: what becomes of sets that would be empty.
        random_state: The seed. A row's random numbers depend only on it and the row.
        classes: Each column's label. Leave it out if a frame's columns are named after the labels,
            if the labels are column numbers, or if every label occurs and the columns are sorted.
        temperature: Divides the logits.
        recalibration: `temperature`, or `neighbours`, which improves the probabilities themselves.
        penalty: λ of `raps` and `saps`.
        k_reg: The ranks that `raps` does not penalise.
        k: NCP's number of neighbours.
        bandwidth: How fast their weights fall with distance.
        radius: The distance within which NCP weighs rows equally, in place of `k` and `bandwidth`.
        weighting: `exponential` or `ball`. The three settings above imply it.
        exact: False gives the paper's form of NCP, which has no guarantee.
        step: For `online`: how far a miss moves the threshold.
        window: For `online`: how many of the latest scores set the threshold.
        delay: For `online`: how many rows still lack their labels when a batch is predicted.
        delta: For `abstain`: the chance that more than alpha of its answers are wrong.
    """

    method: str | Method | type[Method] = "cp"
    score: str | Score | type[Score] = "raps"
    alpha: float = 0.1
    empty: str = "never"
    random_state: int = 0
    _: KW_ONLY
    classes: Sequence[Any] | None = field(default=None, repr=False)
    temperature: float | None = None
    penalty: float | None = None
    k_reg: int | None = None
    recalibration: str | None = None
    delta: float = 0.1
    _task = "classification"

    def calibrate(
        self,
        logits: Any,
        labels: Any,
        features: Any = None,
        *,
        by: Any = None,
        weights: Any = None,
        shift: Any = None,
    ) -> Self:
        """Learn from labelled rows that the classifier did not train on.

        Args:
            logits: Logits or probabilities, shape (n, C), or (n,) for the second of two classes.
            labels: Shape (n,).
            features: Φ(x) for NCP, shape (n, D). Without them it uses the largest probabilities.
            by: Each row's segment, shape (n,). Every segment is then covered.
            weights: Each row's density ratio, of new rows to these, shape (n,).
            shift: The `features` of unlabelled new rows, from which weights are estimated.
        """
        method, logits = self._new_method(), named(logits)
        layout = ClassOutputs.fit(logits, labels, self.classes)
        rows = of_logits(method, layout.logits(logits))
        y = layout.encode(labels, len(rows))
        return self._calibrate(method, rows, y, asdict(layout), features, by, weights, shift)

    @property
    def classes_(self) -> NDArray[Any]:
        """The label of each column of a set."""
        return np.array(self._schema["classes"])

    def predict_set(
        self, logits: Any, features: Any = None, *, by: Any = None, weights: Any = None
    ) -> NDArray[np.bool_]:
        """Return which classes are in each row's set, shape (n, C)."""
        sets = self._method().predict(self._rows(logits, features, by, weights))
        assert isinstance(sets, LabelSets)
        return sets.members.cpu().numpy()

    def accepts(self, logits: Any, features: Any = None) -> NDArray[np.bool_]:
        """Return which rows `method="abstain"` answers with their top class, shape (n,)."""
        return accepted(self._method().predict(self._rows(logits, features))).cpu().numpy()

    def p_values(
        self, logits: Any, features: Any = None, *, by: Any = None, weights: Any = None
    ) -> NDArray[np.float64]:
        """Return each class's conformal p-value, shape (n, C). The set is those above alpha."""
        return self._method().p_values(self._rows(logits, features, by, weights)).cpu().numpy()

    def update(self, logits: Any, labels: Any, features: Any = None, *, batch: Any = None) -> Self:
        """Update a calibration of `method="online"` with newly labelled rows, oldest first.

        `batch` is an optional name for these rows. If that name was given before, they are skipped.
        """
        rows = self._rows(logits, features)
        y = ClassOutputs.restored(self._schema).encode(labels, len(rows))
        return self._update(rows, y, batch)

    def _rows(self, logits: Any, features: Any, by: Any = None, weights: Any = None) -> Any:
        rows = of_logits(self._method(), ClassOutputs.restored(self._schema).logits(logits))
        return self._new_rows(rows, features, by, weights)


@dataclass(eq=False)
class ConformalRegressor(_Conformal):
    """Turns point predictions into intervals that hold the truth, jointly for several targets.

    The attributes mean what they do for `ConformalClassifier`. The methods are `cp`, `ncp` and
    `online`. The score is `residual` for points, or `quantile` for lower and upper quantiles (CQR).
    """

    method: str | Method | type[Method] = "cp"
    alpha: float = 0.1
    random_state: int = 0
    _: KW_ONLY
    score: str | Score | type[Score] = "residual"
    _task = "regression"

    def calibrate(
        self,
        predictions: Any,
        y: Any,
        features: Any = None,
        *,
        by: Any = None,
        weights: Any = None,
        shift: Any = None,
    ) -> Self:
        """Learn from labelled rows that the model did not train on.

        Args:
            predictions: Shape (n,) or (n, d). Quantiles have shape (n, 2) or (n, d, 2).
            y: The true values, shape (n,) or (n, d). Columns that share names are matched by name.
            features: Φ(x) for NCP, shape (n, D). Without them it uses the predictions.
            by: As in `ConformalClassifier.calibrate`, and so are `weights` and `shift`.
        """
        method, predictions, y = self._new_method(), named(predictions), named(y)
        rows, names = read_points(method, predictions), labels_of(predictions)
        if rows.bounds is None and set(names or ()) & set(labels_of(y) or ()):
            y = by_name("y", y, names)
        schema = {"columns": rows.mean.shape[1], "names": names, "y_names": labels_of(y)}
        if not len(y := read_numbers("y", y, *rows.mean.shape)):
            raise CardcpError("There are no rows to calibrate on. Pass some labelled rows.")
        return self._calibrate(method, rows, y, schema, features, by, weights, shift)

    def predict_interval(
        self, predictions: Any, features: Any = None, *, by: Any = None, weights: Any = None
    ) -> NDArray[np.float64]:
        """Return the lower and upper ends, shape (n, 2), or (n, d, 2) for several targets."""
        box = self._method().predict(self._rows(predictions, features, by, weights))
        assert isinstance(box, Boxes)
        ends = np.stack([box.lower.cpu().numpy(), box.upper.cpu().numpy()], -1)
        return ends[:, 0] if ends.shape[1] == 1 else ends

    def update(self, predictions: Any, y: Any, features: Any = None, *, batch: Any = None) -> Self:
        """Update a calibration of `method="online"`, as `ConformalClassifier.update` does."""
        rows, schema = self._rows(predictions, features), self._schema
        aliases = schema["names"] if rows.bounds is None else None
        y = by_name("y", y, schema["y_names"] or aliases, aliases)
        return self._update(rows, read_numbers("y", y, *rows.mean.shape), batch)

    def _rows(self, predictions: Any, features: Any, by: Any = None, weights: Any = None) -> Any:
        method, schema = self._method(), self._schema
        aliases = None if isinstance(method.score, Quantile) else schema["y_names"]
        given = by_name("predictions", predictions, schema["names"], aliases)
        return self._new_rows(read_points(method, given, schema["columns"]), features, by, weights)


def _with_context(
    method: Method, rows: Prediction, features: Tensor | None, by: Any, weights: Any
) -> Prediction:
    n, device = len(rows), rows.keys.device
    features = None if features is None else features.to(device)
    rows = replace(
        rows,
        features=features,
        inputs=features,
        segments=None if by is None else as_segments(by, n, method.segments),
        weights=None if weights is None else as_weights(weights, n).to(device),
    )
    method._check_context(rows)
    return rows


def plain_number(value: Any) -> Any:
    """Turn NumPy's scalars into Python's, reading float32 as the decimal that it prints as."""
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value
