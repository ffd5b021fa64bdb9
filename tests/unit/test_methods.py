"""What each method guarantees, and on which rows it may tune."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.coverage import combinations, draw_rows, measure
from cardcp.conformal import kernels, ncp
from cardcp.conformal.class_scores import APS, RAPS
from cardcp.conformal.methods import Classwise, Naive, SplitCP
from cardcp.conformal.ncp import NCP
from cardcp.conformal.neighbourhoods import Candidates, Neighbourhoods, Reference, grid_of
from cardcp.conformal.number_scores import Residual
from cardcp.prediction import ClassPrediction, NumberPrediction
from cardcp.runs.rolling import next_threshold


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(("variant", "score"), list(combinations()))
@pytest.mark.parametrize(("n", "splits"), [(20, 80), (200, 25)])
def test_mean_coverage_reaches_the_target(variant, score, n, splits):
    found = measure(variant, score, n, splits)
    assert found.mean >= 0.9 - 3 * found.error


@pytest.mark.parametrize("variant", ["cp", "ncp", "ncp k=50"])
@pytest.mark.parametrize("score", ["raps", "density"])
def test_with_2000_rows_coverage_is_tight(variant, score):
    found = measure(variant, score, 2000, 10)
    assert 0.9 - 3 * found.error <= found.mean <= 0.92


@pytest.mark.parametrize(
    ("kind", "settings"), [(SplitCP, {}), (Classwise, {}), (NCP, {}), (NCP, {"exact": False})]
)
def test_nothing_is_tuned_on_the_calibration_split(kind, settings):
    prediction, y = draw_rows("classification", 1200, seeded())
    method = kind(RAPS(alpha=0.1), **settings)
    method.calibrate(prediction, y)
    level_rows = SplitCP(RAPS(alpha=0.1))._split(
        prediction, torch.arange(1200) * 0, 1200 - method.n_level
    )[1][0]
    is_level = torch.isin(prediction.keys, level_rows.keys)
    assert 0 < is_level.sum() == method.n_level < 1200

    def tuned_with_labels_changed(rows):
        other = kind(RAPS(alpha=0.1), **settings)
        other.calibrate(prediction, torch.where(rows, (y + 1) % 5, y))
        return other.fitted()

    assert tuned_with_labels_changed(is_level) == method.fitted()
    assert tuned_with_labels_changed(~is_level) != method.fitted()


def test_below_200_rows_nothing_is_tuned_and_below_1000_ncp_is_cp():
    for n, n_level in ((199, 199), (800, 600)):
        method = NCP(RAPS(alpha=0.1))
        method.calibrate(*draw_rows("classification", n, seeded()))
        assert (method.n_level, method.score.temperature == 1) == (n_level, n < 200)
        assert "1,000" in method.fell_back


def test_tuning_never_takes_the_rows_that_a_small_alpha_needs():
    method = SplitCP(RAPS(alpha=0.004))
    method.calibrate(*draw_rows("classification", 260, seeded()))
    assert method.state["threshold"].isfinite()


@given(
    st.lists(st.tuples(st.integers(0, 5), st.floats(0, 1)), min_size=1, max_size=12),
    st.integers(-1, 6),
    st.floats(0, 1),
)
def test_a_score_is_under_the_local_threshold_exactly_if_its_level_is(neighbours, score, level):
    scores, weights = torch.tensor(sorted([*neighbours, (3, 0.3)]), dtype=torch.float64).T[:, None]
    near, score = Neighbourhoods.of(scores, weights), torch.tensor([float(score)]).double()
    for each in (torch.tensor(level).double(), *near.cumulative[0]):
        assert (score <= near.threshold(each)) == (near.level(score) <= each)
    assert near.level(torch.tensor([9.0])) == 1


def test_weights_by_hand_and_no_row_is_its_own_neighbour():
    features, scores = torch.tensor([[0.0], [1.0], [3.0], [9.0]]), torch.arange(4.0).double()
    ((_, near),) = Reference(features, scores, grid_of(features)).candidates(
        features, torch.arange(4)
    )
    above_one = torch.full((4,), 1.5)
    assert near.exponential(2, 2.0).level(above_one)[0].item() == pytest.approx(
        1 / (1 + math.exp(-1))
    )
    # The last row's ball is empty, so it weighs all the others equally.
    assert near.ball(3.5).level(above_one).tolist() == pytest.approx([0.5, 0.5, 1, 2 / 3])


@pytest.mark.parametrize("settings", [{}, {"k": 200}, {"radius": 5.0}, {"exact": False}])
def test_separated_clusters_get_their_own_thresholds_and_a_lower_mean(settings):
    """Theorem 1."""

    def rows(seed):
        noisy = (torch.arange(3000) % 2)[:, None]
        features = 100 * noisy + torch.randn(3000, 1, generator=seeded(seed))
        y = (1 + 9 * noisy) * torch.randn(3000, 1, generator=seeded(seed + 1)).double()
        return NumberPrediction(0 * y, torch.arange(3000), features=features), y

    cp, local = SplitCP(Residual(alpha=0.1)), NCP(Residual(alpha=0.1), **settings)
    cp.calibrate(*rows(0))
    local.calibrate(*rows(0))
    quiet, noisy = local.thresholds(rows(2)[0]).view(-1, 2).mean(0).tolist()
    assert (quiet, noisy) == pytest.approx((1.645, 16.45), rel=0.12)
    assert (quiet + noisy) / 2 < 0.8 * cp.state["threshold"]


@pytest.mark.parametrize(
    ("alpha", "settings", "reference"),
    [
        (0.5, {"radius": 1.0}, 300),
        (0.2, {}, 500),
        (0.1, {"k": 20}, 300),
        (0.1, {"k": 70}, 700),
        (0.1, {"k": 900}, 1200),
        (0.1, {"radius": 1.0, "exact": False}, 2400),
    ],
)
def test_the_reference_is_limited_unless_k_needs_more(monkeypatch, alpha, settings, reference):
    monkeypatch.setattr(ncp, "MOST_REFERENCE_ROWS", 300)
    method = NCP(Residual(alpha=alpha), **settings)
    method.calibrate(*noisier_to_the_right(2400, seed=0))
    assert len(method.state["scores"]) == reference
    assert method.n_level == (2400 - reference if method.exact else 2400)
    assert method.k == settings.get("k", method.k)
    new, y = noisier_to_the_right(4000, seed=1)
    covered = method.score(new, y) <= method.thresholds(new)
    assert covered.double().mean() == pytest.approx(1 - alpha, abs=0.04)


def noisier_to_the_right(n, seed):
    x, noise = torch.randn(2, n, 1, generator=seeded(seed)).double()
    return NumberPrediction(0 * x, torch.arange(n), features=x), (2 * x).exp() * noise


@pytest.mark.parametrize("settings", [{}, {"weighting": "ball"}, {"exact": False}])
def test_the_size_of_a_slice_changes_no_choice_and_no_threshold(monkeypatch, settings):
    def calibrated():
        method = NCP(Residual(alpha=0.1), **settings)
        method.calibrate(*noisier_to_the_right(1000, seed=0))
        return method.fitted(), method.thresholds(noisier_to_the_right(300, seed=1)[0]).tolist()

    whole = calibrated()
    for module in (kernels, ncp):
        monkeypatch.setattr(module, "CACHED_CELLS", 30_000)
    assert calibrated() == whole


@pytest.mark.parametrize("distinct", [5, 10**9])
def test_the_k_nearest_stay_in_order_of_score_even_with_ties(distinct):
    squared = torch.randint(distinct, (20, 50), generator=seeded()).double()
    near = Candidates(squared, torch.arange(50).expand(20, -1)).nearest(7)
    assert near.squared.sort().values.equal(squared.sort().values[:, :7])
    assert near.squared.equal(squared.gather(1, near.scores))
    assert (near.scores.diff() > 0).all()


def test_naive_takes_classes_until_their_mass_reaches_the_target():
    p = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.05, 0.9, 0.03, 0.02]])
    members = Naive(APS(alpha=0.1)).predict(ClassPrediction(p.log(), torch.arange(2))).members
    assert members.int().tolist() == [[1, 1, 1, 0], [0, 1, 0, 0]]


def test_naive_intervals_are_the_models_own():
    prediction, _ = draw_rows("regression", 500, seeded())
    size = Naive(Residual(alpha=0.1)).predict(prediction).size.mean().item()
    assert size == pytest.approx(0.7 * 2 * 1.645, rel=0.04)


def test_the_bound_on_the_next_periods_threshold_holds_nine_times_in_ten():
    periods = torch.randn(3000, 6, generator=seeded()).double()
    held = [next_threshold(each[:5]) >= each[5] for each in periods]
    assert torch.stack(held).double().mean() == pytest.approx(0.9, abs=0.02)
    assert next_threshold(torch.tensor([1.0, 3.0])) == 3
