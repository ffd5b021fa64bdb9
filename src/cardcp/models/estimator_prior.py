"""f_φ as any scikit-learn estimator, which gets the user's own X and y."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.sparse import issparse
from sklearn.base import is_classifier
from sklearn.utils import get_tags
from torch import Tensor

from cardcp.batch import Batch
from cardcp.data.cache import shuffled
from cardcp.data.columns import Category
from cardcp.data.given import CATEGORY, GivenRows, take
from cardcp.data.names import labels_of, listed
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import CardcpError, UnsuitableError, warn
from cardcp.folds import Folds
from cardcp.models import estimator_files
from cardcp.models.base import MakeTrainer
from cardcp.models.learner import Learner, package, weight_key
from cardcp.models.portable import outputs
from cardcp.models.prior import Conditions, OutOfFold, Prior
from cardcp.prediction import Prediction
from cardcp.progress import Progress
from cardcp.training.recipe import PriorRecipe

LEAST_PROBABILITY = 1e-4  # added before the log, since a tree may give a probability of 0
MOST_CHECKED = 1000  # rows, on which a stored form must agree with the estimator


@dataclass(frozen=True)
class Form:
    """What the fitted estimators read and give.

    Attributes:
        encoded_x: Whether they read the encoded inputs, and not the user's X.
        encoded_y: Whether they predict standardised numbers or class indices, and not the user's y.
        columns: The names of the columns of the user's X.
        means: The mean of each numeric column that had no gap in training, to fill later gaps.
        places: For each member, the index of each of its classes among the data's, or -1.
    """

    encoded_x: bool = True
    encoded_y: bool = True
    columns: list[str] = field(default_factory=list)
    means: dict[str, float] = field(default_factory=dict)
    places: list[list[int]] = field(default_factory=list)


class Training(NamedTuple):
    """All the training rows: their raw x, the rows with x encoded, and the clones' folds."""

    raw: Tensor
    rows: Batch
    folds: Folds


class EstimatorPrior(Prior):
    """The mean of K clones, each of which holds out a fold. A `FrozenEstimator` is used alone."""

    def __init__(
        self, preprocessing: Preprocessing, learner: Learner, seed: int, recipe: PriorRecipe
    ) -> None:
        if preprocessing.image or preprocessing.task not in ("regression", "classification"):
            raise UnsuitableError(
                "An estimator as f_φ is for tables of numbers, or of one class a row. Leave out "
                "prior=."
            )
        super().__init__(preprocessing.target, None, preprocessing.inputs, seed)
        self.preprocessing, self.learner, self.recipe = preprocessing, learner, recipe
        self.fitted: estimator_files.Fitted = []
        self.form = Form()
        self._unstorable: str | None = None  # why the fitted estimators cannot be saved

    def check_weights(self) -> None:
        estimator = self.learner.estimator
        if hasattr(estimator, "fit") and not self.learner.frozen and not weight_key(estimator):
            raise UnsuitableError(
                f"The fit of {type(estimator).__name__} takes no sample_weight. "
                "Choose another prior, or leave out the weights."
            )

    def fit(self, data: Any, make_trainer: MakeTrainer) -> None:
        self._check_estimator()
        learner, given = self.learner, self._training(data)
        rows, y = given.raw, given.rows.y
        columns = self.preprocessing.given.names if self.preprocessing.given else []
        self.form = Form(self._needs_encoding(), learner.reads_encoded_y, columns)
        try:
            self._fit_members(given, data.progress)
        except CardcpError as error:
            if self.form.encoded_x or learner.knows_columns or _only_numbers(rows):
                raise
            self.form = replace(self.form, encoded_x=True)
            try:
                self._fit_members(given, data.progress)
            except CardcpError:
                raise error from error.__cause__
            if learner.has_own_code:
                warn(f"The prior reads the encoded inputs, having failed on X: {error.__cause__}")
        means = zip(self.preprocessing.features, rows.mean(0).tolist(), strict=True)
        whole = {c.name: mean for c, mean in means if c.kind == "number" and np.isfinite(mean)}
        self.form = replace(self.form, means=whole)
        some = torch.linspace(0, len(y) - 1, min(len(y), MOST_CHECKED)).long()
        with _quiet():
            self.fitted, self._unstorable = estimator_files.storable(
                self.fitted, self._x(rows[some], given.rows.x[some]), learner.estimator
            )
        self.link.prepare(self._encoded_y(y) if self.form.encoded_y else self.target.encode(y))
        if self.target.continuous or not learner.frozen:  # a frozen classifier gets no temperature
            unseen = given.folds.unseen(len(y))
            self.link.fit(self._held_out_outputs(given)[unseen], y[unseen])

    def out_of_fold(self, data: Any) -> OutOfFold:
        given = self._training(data)
        x = torch.cat([self.link(self._held_out_outputs(given)), given.rows.x], 1)
        return OutOfFold(given.rows._replace(x=x, y=self.target.encode(given.rows.y)), given.folds)

    def _training(self, data: Any) -> Training:
        """An estimator needs the whole table, so even a lazy dataset is read into memory."""
        rows = data.feature_cache.whole(data.predict_dataloader("train"))
        if data.rows_in_memory:
            raw, rows = rows.x, data.feature_cache.whole(data.ordered_dataloader())
        else:
            raw = (rows := shuffled(rows)).x
            rows = rows._replace(x=self.preprocessing.encode_x(raw))
        return Training(raw, rows, self.folds(data).of(rows))

    def encode(self, rows: Tensor) -> Tensor:
        """The estimator may need the rows as they were given, so `forward` encodes them."""
        return rows

    def forward(self, rows: Tensor) -> Conditions:
        x = super().encode(self.preprocessing.encode_x(rows))
        if getattr(rows, "given", rows) is None:  # placeholder rows, which have no X to read
            f = x.new_zeros(len(x), self.target.outputs)
        else:
            given = self._x(rows, x)
            members = torch.stack([self._member_outputs(k, given) for k in range(len(self.fitted))])
            own_units = self.target.continuous and not self.form.encoded_y
            f = self._encoded(members.mean(0)) if own_units else self._encoded(members).mean(0)
        f = self.link(f.to(x))
        return Conditions(f, x, torch.cat([x, self.target.centre(f)], 1))

    def predict(self, rows: Tensor, keys: Any) -> tuple[Prediction, Conditions]:
        """A prediction in y's own units is a mean already, and needs no correction by the link."""
        prediction: Any
        prediction, given = super().predict(rows, keys)
        if self.target.continuous and not self.form.encoded_y:
            mean = self.preprocessing.units.bounded(given.f.cpu())
            prediction = replace(prediction, mean=mean, prior_mean=mean)
        return prediction, given

    def get_extra_state(self) -> Tensor:
        if self._unstorable:
            raise CardcpError(
                f"This model cannot be saved, since its prior would not open again: "
                f"{self._unstorable}. Replace that part by a function or a class that is defined "
                "at the top of a module, and that holds only arrays, numbers and estimators."
            )
        content = estimator_files.packed(self.fitted, asdict(self.form))
        return torch.frombuffer(bytearray(content), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        content = state.numpy().tobytes()
        with _explained("This model's f_φ is damaged", "Restore it from a copy, or train again"):
            self.fitted, form = estimator_files.unpacked(content, self.learner.estimator)
            self.form = Form(**form)

    def _check_estimator(self) -> None:
        estimator, classes = self.learner.estimator, not self.target.continuous
        if not hasattr(estimator, "get_params") or is_classifier(estimator) != classes:
            kind = "classifier" if classes else "regressor"
            raise UnsuitableError(f"prior is {estimator!r}. Give a scikit-learn {kind}.")
        scores = hasattr(estimator, "predict_proba") or hasattr(estimator, "decision_function")
        if classes and not scores:
            raise UnsuitableError(f"{estimator!r} gives no probabilities. Choose one that does.")

    def _needs_encoding(self) -> bool:
        """Whether the estimator should read the encoded inputs, and not the user's X.

        A library's estimator would read category codes such as 10115 as numbers, with no error.
        """
        given, learner = self.preprocessing.given, self.learner
        if given is None or learner.knows_columns or learner.has_own_code:
            return given is None
        dtypes = dict(zip(given.names, given.dtypes or (), strict=False))
        return any(
            isinstance(c, Category) and len(c.levels) > 2 and CATEGORY not in dtypes.get(c.name, "")
            for c in self.preprocessing.features
        )

    def _fit_members(self, given: Training, progress: Progress) -> None:
        learner, folds, labels = self.learner, given.folds, self._labels()
        x = self._x(given.raw, given.rows.x)
        ys = self._ys(given.rows.y, x)
        self.fitted, self.form = [], replace(self.form, places=[])
        held_out = folds.held_out[:1] if learner.frozen else folds.held_out
        with progress("Prior", len(held_out)) as advance:
            for k, kept in enumerate((~held_out).numpy()):
                keys = {}
                if folds.weights is not None and not learner.frozen:
                    keys = {str(weight_key(learner.estimator)): folds.weights.numpy()[kept]}
                with _explained("The prior cannot be fitted", "Change it, or leave out prior="):
                    own = [learner.new(int(self.seed) + k) for _ in ys]
                    for estimator, each in zip(own, ys, strict=True):
                        estimator.fit(take(x, kept), each[kept], **keys)
                self.fitted.append(own)
                self.form.places.append(_places(getattr(own[0], "classes_", ()), labels))
                if not kept.all():  # fail now if a held-out row has a level or a gap it cannot read
                    self._member_outputs(k, take(x, ~kept))
                advance(1)

    def _ys(self, targets: Tensor, x: Any) -> list[Any]:
        """Return the y of each of a member's estimators."""
        learner, known = self.learner, self.preprocessing
        y = (self._encoded_y(targets) if self.form.encoded_y else targets).numpy()
        y = y if self.target.continuous else self._labels()[y][:, None]
        table = pd.DataFrame(y, getattr(x, "index", None), [each.name for each in known.targets])
        jointly = learner.frozen or (
            not learner.preset and get_tags(learner.estimator).target_tags.multi_output
        )
        ys: list[Any] = [table] if jointly and y.shape[1] > 1 else [table[name] for name in table]
        indexed = known.given and known.given.indexed and not self.form.encoded_x
        return ys if indexed else [each.to_numpy() for each in ys]

    def _encoded_y(self, y: Tensor) -> Tensor:
        """Encode y with its outliers clamped, since a library's squared loss is not robust."""
        units = self.preprocessing.units
        return self.target.encode(units.usual(y) if self.target.continuous else y)

    def _labels(self) -> Any:
        """Return what the estimator calls each class. XGBoost takes only indices."""
        labels = np.array(self.preprocessing.classes or ())
        if self.form.encoded_y or package(self.learner.parts[-1]) == "xgboost":
            return np.arange(len(labels))
        return labels.astype(str) if labels.dtype.kind == "f" and (labels % 1).any() else labels

    def _x(self, rows: Tensor, encoded: Tensor) -> Any:
        """Return the rows as the fitted estimators read them."""
        given, names = self.preprocessing.given, [c.name for c in self.preprocessing.features]
        if self.form.encoded_x:
            return encoded.cpu().double().numpy()
        assert given
        if isinstance(rows, GivenRows):
            x = rows.given
        else:
            assert {*given.kinds.values()} == {"number"}
            x = given.from_file(pd.DataFrame(rows.numpy(), columns=names), {})
        if x.shape[1] > len(columns := self.form.columns):
            x = x[columns]  # a command that was not given the estimator passes every column
        if x.shape[1] < len(columns):
            absent = [n for n in given.labels or given.names if n not in (labels_of(x) or names)]
            raise CardcpError(f"The prior reads {listed(absent)}, which these rows lack. Add it.")
        return self._filled(x, rows) if rows.isnan().any() else x

    def _filled(self, x: Any, rows: Tensor) -> Any:
        """Fill gaps in columns that had none in training by the mean, unless NaN is accepted."""
        features = self.preprocessing.features
        columns = {c.name: rows[:, j] for j, c in enumerate(features) if c.name in self.form.means}
        if issparse(x) or not any(values.isnan().any() for values in columns.values()):
            return x
        places = {name: self.form.columns.index(name) for name in columns}
        with suppress(CardcpError), warnings.catch_warnings(action="ignore"):
            gaps = {place: [np.nan] for place in places.values()}
            self._member_outputs(0, _with_columns(take(x, [0]), gaps))
            return x
        filled = {places[n]: v.nan_to_num(self.form.means[n]).numpy() for n, v in columns.items()}
        return _with_columns(x, filled)

    def _member_outputs(self, k: int, x: Any) -> Tensor:
        """Return one member's predictions or log probabilities, shape (n, d)."""
        with _explained("The prior cannot predict these rows", "Change them, or the prior"):
            found = np.column_stack([outputs(each, x.copy()) for each in self.fitted[k]])
            if not np.isfinite(found).all():
                raise ValueError("some of its predictions are not finite")
            if self.target.continuous:
                return torch.from_numpy(found.reshape(x.shape[0], self.target.outputs))
        p = np.zeros((len(found), self.target.outputs + 1))  # a fold may lack a rare class
        p[:, self.form.places[k]] = found
        return torch.from_numpy(np.log(p[:, :-1] + LEAST_PROBABILITY))

    def _encoded(self, outputs: Tensor) -> Tensor:
        """Turn the members' outputs into the encoded units of a network's, and bound them."""
        if self.target.continuous and not self.form.encoded_y:
            units = self.preprocessing.units
            outputs = units.encode(outputs.clamp(units.low, units.high))
        return self.link.bounded(outputs.to(self.link.error_scale))

    def _held_out_outputs(self, training: Training) -> Tensor:
        x, y, folds = training.rows.x, self.target.encode(training.rows.y), training.folds
        given = self._x(training.raw, x)
        found = x.new_zeros(*folds.held_out.shape, self.target.outputs)
        for k, rows in enumerate(folds.held_out | ~folds.held_out.any(0)):
            if rows.any():
                own = self._member_outputs(k % len(self.fitted), take(given, rows))
                found[k, rows] = self._encoded(own).to(x)
        return self.target.out_of_fold(found, y, folds)


@contextmanager
def _explained(fault: str, remedy: str) -> Iterator[None]:
    """Turn whatever an estimator raises into a short `CardcpError`."""
    try:
        with _quiet():
            yield
    except (CardcpError, MemoryError):
        raise
    except Exception as error:
        said = " ".join(str(error).split())[:400].rstrip(".")
        raise CardcpError(f"{fault}: {said} ({type(error).__name__}). {remedy}.") from error


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")  # LightGBM's
        yield


def _only_numbers(rows: Any) -> bool:
    x = rows.given
    dtypes = x.dtypes if isinstance(x, pd.DataFrame) else [x.dtype]
    return all(dtype.kind in "biuf" for dtype in dtypes) and not rows.isnan().any()


def _with_columns(x: Any, columns: dict[int, Any]) -> Any:
    """Return a copy of a frame or an array, with other numbers in the columns at these places."""
    is_frame = isinstance(x, pd.DataFrame)
    x = x.copy() if is_frame or x.dtype.kind in "fO" else x.astype(float)
    for place, values in columns.items():
        if is_frame:
            x.isetitem(place, values)
        else:
            x[:, place] = values
    return x


def _places(own: Any, labels: Any) -> list[int]:
    """Return the index in `labels` of each fitted class. CatBoost turns some labels into text."""
    known = {key: j for j, label in enumerate(labels.tolist()) for key in (str(label), label)}
    own = np.asarray(own if len(labels) else ()).tolist()
    places = [known.get(each, known.get(str(each), -1)) for each in own]
    if len(labels) and max(places, default=-1) < 0:
        raise CardcpError(
            f"The prior's classes are {listed(own)}, and y has {listed(labels.tolist())}. Give y "
            "the labels that the prior knows."
        )
    return places
