"""Long-run coverage on streams."""

import numpy as np
import pytest

from cardcp import CardcpError, CardcpWarning, ConformalClassifier, ConformalRegressor, load

T = np.arange(4000)
NOISE = np.random.default_rng(0).normal(size=(3, 4000))
F = NOISE[1]
STREAMS = {
    "steady": NOISE[0],
    "jump": NOISE[0] + 30 * (T > 1000),
    "widening": NOISE[0] * np.exp(T / 600),
    "wandering": NOISE[0].cumsum(),
}


def started(**settings):
    return ConformalRegressor("online", **settings).calibrate(np.zeros(300), NOISE[2, :300])


def replay(made, f, y, size=20, late=1):
    bands, batches = [], np.arange(len(y)).reshape(-1, size)
    for i, rows in enumerate(batches):
        bands.append(made.predict_interval(f[rows]))
        if i >= late:
            made.update(f[batches[i - late]], y[batches[i - late]])
    low, high = np.concatenate(bands).T
    return (low <= y) & (y <= high), high - low


def test_it_starts_as_split_cp():
    plain = ConformalRegressor().calibrate(np.zeros(300), NOISE[2, :300])
    assert (started().predict_interval(F) == plain.predict_interval(F)).all()


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("late", [0, 3])
def test_drifting_streams_are_covered_by_finite_intervals(name, late):
    made = started()
    hits, lengths = replay(made, F, F + STREAMS[name], late=late)
    assert hits.mean() == pytest.approx(0.9, abs=0.02) and np.isfinite(lengths).all()
    assert made.fitted_["running_coverage"] == pytest.approx(hits[: 4000 - 20 * late].mean())


def test_intervals_follow_a_jump_rather_than_span_it():
    assert replay(started(), F, F + STREAMS["jump"])[1][-500:].mean() < 4


def test_delay_gives_the_wait_of_rows_that_cannot_be_told_apart():
    made = started(delay=40)
    hits, _ = replay(made, 0 * F, STREAMS["wandering"], late=2)
    assert made.fitted_["running_coverage"] == pytest.approx(hits[:-40].mean())


def test_an_adversary_cannot_exceed_the_bound():
    made, misses = started(step=0.05), 0
    for t in range(600):
        high = made.predict_interval([t])[0, 1]
        y = min(high + 1, 1e6)  # just outside, as far as its range allows
        misses += y > high
        made.update([t], [y])
    assert misses <= 0.1 * 600 + 1.1 / 0.05 + 1


def test_a_named_batch_counts_once_even_after_saving(tmp_path):
    made, y = started(), F + STREAMS["wandering"]
    made.update(F[:50], y[:50]).update(F[50:99], y[50:99]).predict_interval(F[:200])
    made.update(F[99:150], y[99:150], batch="monday").save(tmp_path / "saved")
    again = load(tmp_path / "saved")
    with pytest.warns(CardcpWarning, match="given before"):
        again.update(F[:9], y[:9], batch="monday")
    found = [each.update(F[150:200], y[150:200]).predict_interval(F) for each in (made, again)]
    assert (found[0] == found[1]).all() and again.fitted_["n_updated"] == 200


def test_equal_rows_count():
    made = started()
    replay(made, np.zeros(30), np.ones(30), size=1, late=0)
    assert made.update([0], [1]).fitted_["n_updated"] == 31


def test_sets_grow_when_the_classifier_decays():
    random = np.random.default_rng(0)
    logits = 3 * random.normal(size=(5000, 5))
    labels = (logits / np.linspace(1, 6, 5000)[:, None] + random.gumbel(size=(5000, 5))).argmax(1)
    made, hits = ConformalClassifier("online").calibrate(logits[:500], labels[:500]), []
    for rows in np.arange(500, 5000).reshape(-1, 25):
        hits.append(made.predict_set(logits[rows])[np.arange(25), labels[rows]])
        made.update(logits[rows], labels[rows])
    assert np.mean(hits) == pytest.approx(0.9, abs=0.01)


def test_other_methods_refuse_updates():
    with pytest.raises(CardcpError, match="method=online"):
        ConformalRegressor().calibrate(F, F).update(F, F)
