"""A saved estimator outlives an upgrade or names its version, and a damaged one is refused."""

import io
import re
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import sklearn
import torch
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.stats import rv_histogram
from sklearn import ensemble, linear_model, preprocessing, svm, tree
from sklearn.base import BaseEstimator, RegressorMixin, is_classifier
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline

from cardcp import CARDClassifier, CardcpError, CARDRegressor, load
from cardcp.runs.tensors import read_tensors, write_tensors

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(1, 3, (300, 3)).round(1)  # so that many lie on a cut
Y = np.exp(X[:, 0]) + X[:, 1] * RANDOM.uniform(size=300)
GAPS = np.where(RANDOM.random(X.shape) < 0.1, np.nan, X)
LIGHT, CAT = {"n_estimators": 5, "verbose": -1}, {"verbose": 0, "allow_writing_files": False}
RIDGE, SQUARES = linear_model.Ridge(), preprocessing.PolynomialFeatures()
STATE = "prior._extra_state"

COMMON = [
    RIDGE,
    linear_model.LinearRegression(fit_intercept=False),
    linear_model.PoissonRegressor(),
    linear_model.LogisticRegression(max_iter=500),
    linear_model.SGDClassifier(loss="log_loss", alpha=0.1, random_state=0),
    svm.LinearSVC(),
    tree.DecisionTreeRegressor(),
    ensemble.RandomForestRegressor(5),
    ensemble.ExtraTreesClassifier(5),
    ensemble.GradientBoostingRegressor(n_estimators=5),
    ensemble.GradientBoostingClassifier(n_estimators=5),
    ensemble.HistGradientBoostingRegressor(max_iter=5, loss="gamma"),
    ensemble.HistGradientBoostingClassifier(max_iter=5),
    LGBMRegressor(**LIGHT),
    LGBMClassifier(**LIGHT),
    CatBoostRegressor(5, loss_function="Poisson", **CAT),
    CatBoostClassifier(5, **CAT),
    make_pipeline(SimpleImputer(), preprocessing.StandardScaler(), RIDGE),
    make_pipeline(preprocessing.MinMaxScaler(), tree.DecisionTreeRegressor()),
    make_pipeline(preprocessing.RobustScaler(), LGBMRegressor(**LIGHT)),
    GridSearchCV(RIDGE, {"alpha": [1, 2]}),
]


class Histogram(RegressorMixin, BaseEstimator):
    """Once fitted, it holds an object that nothing vouches for."""

    def fit(self, x, y):
        self.found_ = rv_histogram(np.histogram(y), density=False)
        return self

    def predict(self, x):
        return np.full(len(x), self.found_.mean())


class Level:
    value = 0.0


class Average(RegressorMixin, BaseEstimator):
    def fit(self, x, y):
        self.level_ = Level()
        self.level_.value = float(y.mean())
        return self

    def predict(self, x):
        return np.full(len(x), self.level_.value)


def saved(prior, folder, x=X, y=Y):
    cls = CARDClassifier if is_classifier(prior) else CARDRegressor
    (model := cls(model="prior", prior=prior).fit(x, y)).save(folder)
    return model


def change(folder, edit):
    """Edit the stored prior's arrays, and keep the file's checksum right."""
    weights = read_tensors(path := folder / "model/weights.safetensors")
    arrays = safetensors.numpy.load(weights[STATE].numpy().tobytes())
    edit(arrays := {name: array.copy() for name, array in arrays.items()})
    state = torch.frombuffer(bytearray(safetensors.numpy.save(arrays)), dtype=torch.uint8)
    write_tensors(path, weights | {STATE: state})


def in_skops(edit):
    """Return the edit of the arrays that passes each member of skops' archive through `edit`."""

    def edited(arrays):
        old, content = zipfile.ZipFile(io.BytesIO(arrays["skops"].tobytes())), io.BytesIO()
        with zipfile.ZipFile(content, "w") as new:
            for name in old.namelist():
                new.writestr(name, edit(name, old.read(name)))
        arrays["skops"] = np.frombuffer(content.getvalue(), np.uint8)

    return edited


@pytest.mark.parametrize("prior", COMMON, ids=lambda prior: type(prior).__name__)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_common_one_predicts_as_itself_under_another_release(prior, tmp_path, monkeypatch):
    x = GAPS if sklearn.utils.get_tags(prior).input_tags.allow_nan else X
    classes = [np.digitize(Y, cuts) for cuts in ([8], [6, 12])]
    method = "predict_proba" if hasattr(prior, "predict_proba") else "predict"
    for y in classes if is_classifier(prior) else [Y]:
        own = sklearn.clone(prior).fit(x[:200], y[:200])
        saved(FrozenEstimator(own), tmp_path / "saved", x[:200], y[:200])
        with monkeypatch.context() as later:
            later.setattr(sklearn, "__version__", "7.0.0")
            later.setitem(sys.modules, "skops.io", None)
            found = getattr(load(tmp_path / "saved"), method)(x[200:])
        np.testing.assert_allclose(found, getattr(own, method)(x[200:]), 1e-5, 1e-3)


def test_any_other_names_the_release_that_it_needs(tmp_path, monkeypatch):
    saved(svm.SVR(), tmp_path / "saved")
    needed = re.escape(f"pip install scikit-learn=={sklearn.__version__}")
    monkeypatch.setattr(sklearn, "__version__", "7.0.0")
    with pytest.raises(CardcpError, match=needed):
        load(tmp_path / "saved")


@pytest.mark.parametrize(
    "prior",
    [
        make_pipeline(preprocessing.SplineTransformer(), RIDGE),
        make_pipeline(preprocessing.FunctionTransformer(np.log1p), RIDGE),
        make_pipeline(SelectKBest(f_regression, k=1), RIDGE),
        make_pipeline(preprocessing.MinMaxScaler(clip=True), RIDGE),
        make_pipeline(SQUARES, LGBMRegressor(**LIGHT)),
        make_pipeline(SQUARES, ensemble.HistGradientBoostingRegressor(max_iter=3)),
        GridSearchCV(KNeighborsRegressor(), {"p": [1, 2]}, scoring="r2"),
        ensemble.BaggingRegressor(max_features=2),
    ],
    ids=["spline", "ufunc", "selection", "clip", "lightgbm", "histogram", "search", "bagging"],
)
def test_what_is_saved_opens(prior, tmp_path):
    model = saved(prior, tmp_path / "saved")
    assert np.array_equal(load(tmp_path / "saved").predict(2 * X), model.predict(2 * X))


def test_a_class_of_the_users_opens_with_the_other_classes_of_its_module(tmp_path):
    model = saved(Average(), tmp_path / "saved")
    assert load(tmp_path / "saved", prior_class=Average).predict(X[:1]) == model.predict(X[:1])


@pytest.mark.parametrize(
    ("prior", "cause"),
    [
        (make_pipeline(preprocessing.FunctionTransformer(lambda x: x), RIDGE), "lambda"),
        (Histogram(), "rv_histogram"),
    ],
)
def test_what_would_not_open_is_refused_and_nothing_is_written(prior, cause, tmp_path):
    earlier = saved(RIDGE, tmp_path / "earlier")
    model = CARDRegressor(model="prior", prior=prior).fit(X, Y)
    for name in ("new", "earlier"):
        with pytest.raises(CardcpError, match=f"cannot be saved.*{cause}"):
            model.save(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["earlier"]
    assert np.array_equal(load(tmp_path / "earlier").predict(X), earlier.predict(X))


@pytest.mark.parametrize(
    ("name", "value"), [("children", 10**9), ("children", 0), ("columns", 3), ("roots", -9)]
)
def test_a_wrong_index_in_a_forest_is_a_clear_error(name, value, tmp_path):
    saved(ensemble.RandomForestRegressor(2), tmp_path / "saved")
    change(tmp_path / "saved", lambda arrays: arrays[f"0.0.1/{name}"].put(0, value))
    with pytest.raises(CardcpError, match=r"damaged.*does not exist"):
        load(tmp_path / "saved")


@pytest.mark.parametrize("first", ["passthrough", SQUARES])
def test_a_wrong_index_in_lightgbms_text_is_a_clear_error(first, tmp_path):
    def wrong(name, text):
        return re.sub(rb"left_child=-?\d+", b"left_child=99999", text)

    def edit(arrays):
        arrays["0.0.0/model"] = np.frombuffer(wrong("", arrays["0.0.0/model"].tobytes()), np.uint8)

    saved(make_pipeline(first, LGBMRegressor(**LIGHT)), tmp_path / "saved")
    change(tmp_path / "saved", in_skops(wrong) if first is SQUARES else edit)
    with pytest.raises(CardcpError, match=r"damaged.*does not exist"):
        load(tmp_path / "saved")


@pytest.mark.parametrize(
    ("last", "field"),
    [
        (tree.DecisionTreeRegressor(), "left_child"),
        (ensemble.GradientBoostingRegressor(n_estimators=2), "feature"),
        (ensemble.HistGradientBoostingRegressor(max_iter=2), "right"),
        (KNeighborsRegressor(), "idx_end"),
    ],
)
def test_a_wrong_index_in_skops_file_is_a_clear_error(last, field, tmp_path):
    def edit(name, content):
        if name.endswith(".npy") and field in (
            (a := np.load(io.BytesIO(content))).dtype.names or ()
        ):
            a[field][0] = 10**8
            np.save(changed := io.BytesIO(), a)
            return changed.getvalue()
        return content

    saved(make_pipeline(SQUARES, last), tmp_path / "saved")
    change(tmp_path / "saved", in_skops(edit))
    with pytest.raises(CardcpError, match=r"damaged.*not exist"):
        load(tmp_path / "saved")


def test_no_module_that_the_file_names_is_imported(tmp_path):
    module = "sklearn.experimental.enable_hist_gradient_boosting"

    def edit(name, content):
        return content.replace(b"sklearn.svm._classes", module.encode())

    saved(svm.SVR(), tmp_path / "saved")
    change(tmp_path / "saved", in_skops(edit))
    with pytest.raises(CardcpError, match="could run code"):
        load(tmp_path / "saved")
    assert module not in sys.modules
