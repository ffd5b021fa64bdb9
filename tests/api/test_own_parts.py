"""A method or a score may be a name, a class or an object."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from sklearn.base import clone

from cardcp import Boxes, CardcpError, CardcpWarning, ConformalRegressor, NumberScore, Score, load
from cardcp.conformal.base import Method
from cardcp.conformal.builtin import build_method
from cardcp.conformal.class_scores import APS, LAC
from cardcp.conformal.methods import SplitCP
from cardcp.conformal.ncp import NCP

Y = np.arange(1.0, 100)


@dataclass(kw_only=True)
class Wider(Method):
    k: float = 1
    q: float = field(default=0, init=False)

    def calibrate(self, prediction, y):
        prediction, y = self.tune_score(prediction, y)
        self.q = self.k * self.threshold(self.score(prediction, y)).item()

    def predict(self, prediction):
        return self.score.region(prediction, prediction.mean.new_full((len(prediction),), self.q))


@dataclass(frozen=True, kw_only=True)
class Above(NumberScore):
    low: float = 0

    def __call__(self, prediction, y):
        return (y - prediction.mean)[:, 0]

    def region(self, prediction, threshold):
        return Boxes(0 * prediction.mean + self.low, prediction.mean + threshold[:, None])


@pytest.mark.parametrize(
    ("arguments", "ends"),
    [
        ({"method": Wider(k=3), "score": Above(alpha=0.1, low=-1)}, [-1, 270]),
        ({"method": Wider, "score": Above, "k": 2, "alpha": 0.2}, [0, 160]),
        ({"method": Wider(Above(alpha=0.1), 7, k=2)}, [0, 180]),
        ({"score": Above}, [0, 90]),
    ],
)
def test_they_calibrate_clone_save_and_load(arguments, ends, tmp_path):
    before = repr(arguments)
    bands = clone(ConformalRegressor(**arguments).calibrate(0 * Y, Y)).calibrate(0 * Y, Y)
    assert bands.predict_interval([0]).tolist() == [ends] and repr(arguments) == before
    bands.save(tmp_path / "bands")
    with pytest.raises(CardcpError, match="_class="):
        load(tmp_path / "bands")
    again = load(tmp_path / "bands", method_class=Wider, score_class=Above)
    assert again.predict_interval([0]).tolist() == [ends]
    assert again.calibrate(0 * Y, Y).predict_interval([0]).tolist() == [ends]


def test_a_value_given_twice_is_never_dropped_in_silence():
    def built(*parts, **keys):
        return build_method(*parts, **keys, automatic="raps")

    expected = NCP(LAC(alpha=0.2, temperature=2), 5, k=3, bandwidth=1)
    keys = {"alpha": 0.2, "seed": 5, "options": {"bandwidth": 1, "temperature": 2}}
    assert built(NCP(k=3), "lac", **keys) == expected
    with pytest.warns(CardcpWarning, match="so 0.2 is used"):
        assert built("cp", APS(alpha=0.2)).score.alpha == 0.2
    for call, said in [
        (lambda: built("cp", APS(alpha=0.2), alpha=0.3), "alpha is 0.3, but this APS has 0.2"),
        (lambda: built(NCP(k=3), "aps", options={"k": 4}), "k is 4"),
        (lambda: built(SplitCP(APS(alpha=0.1)), "lac"), "holds a score"),
        (lambda: built("cp", "aps", options={"temprature": 1}), "Did you mean temperature"),
        (lambda: built(APS, "aps"), "a subclass of cardcp.Method"),
        (lambda: built(Method, "aps"), "abstract"),
    ]:
        with pytest.raises(CardcpError, match=said):
            call()


def test_what_would_not_be_saved_is_named(tmp_path):
    class Forgetful(SplitCP):
        def calibrate(self, prediction, y):
            super().calibrate(prediction, y)
            self.rows = y

    with pytest.raises(CardcpError, match="keeps rows where it would not be saved"):
        ConformalRegressor(Forgetful).calibrate(0 * Y, Y).save(tmp_path / "bands")
    assert not list(tmp_path.iterdir())


def test_a_score_needs_only_two_methods():
    @dataclass(frozen=True, kw_only=True)
    class Own(Score):
        task = "regression"

        def __call__(self, p, y):
            return (y - p.mean).abs()[:, 0]

        def region(self, p, t):
            return Boxes(p.mean - t[:, None], p.mean + t[:, None])

    f, y = np.random.default_rng(0).normal(size=(2, 1200))
    assert ConformalRegressor(score=Own).calibrate(f, y).predict_interval(f).shape == (1200, 2)
    with pytest.raises(CardcpError, match="needs features"):
        ConformalRegressor("ncp", score=Own).calibrate(f, y)
