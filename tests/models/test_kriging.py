"""Correcting f_φ by the nearest training rows."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

from cardcp import CARDRegressor, load
from cardcp.folds import Folds
from cardcp.networks.kriging import LEAST_NUGGET, Kernel, Kriging, nearest
from cardcp.training.kriging import Sample, fit_kriging


@pytest.mark.parametrize(("smoothness", "nu", "stretch"), [(-40, 0.5, 1), (40, 1.5, 3**0.5)])
def test_with_every_row_as_neighbour_it_is_a_gaussian_process_on_the_errors(
    smoothness, nu, stretch
):
    generator = torch.Generator().manual_seed(0)
    known, y, g, x, own = (torch.randn(n, 2, generator=generator) for n in (20, 20, 20, 5, 5))
    kernel, kriging = Kernel(2, 2), Kriging(2, 2, k=20)
    values = {"relevance": [0, 1], "common": 0, "smoothness": smoothness, "trust": [40, 40]}
    kernel.load_state_dict({k: torch.tensor(v) for k, v in (values | {"nugget": -2}).items()})
    kriging.keep(kernel, known, y, g)
    matern = Matern(stretch * np.exp([0, -1]), nu=nu)
    process = GaussianProcessRegressor(matern, alpha=np.exp(-2) + LEAST_NUGGET, optimizer=None)
    mean, sd = process.fit(known.double(), (y - g).double()).predict(x.double(), return_std=True)
    f, log_variance = kriging(x, own)
    np.testing.assert_allclose(f - own, mean, atol=1e-3)
    np.testing.assert_allclose(log_variance.exp() - LEAST_NUGGET, sd[:, :1] ** 2, atol=1e-3)


@given(st.integers(0, 1000), st.integers(1, 12))
def test_tied_neighbours_are_the_earliest_rows_in_any_batch(seed, k):
    grid = torch.randint(3, (60, 3), generator=torch.Generator().manual_seed(seed))
    expected = (grid[:, None] - grid).square().sum(-1).argsort(stable=True)[:, :k]
    points = 0.1 * grid.double() + 0.7
    assert torch.equal(nearest(points, points, k), expected)
    assert torch.equal(nearest(points[5:6], points, k), expected[5:6])


@pytest.mark.parametrize("grouped", [False, True])
def test_a_row_learns_from_its_twin_unless_they_are_one_group(grouped):
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(200, 2, generator=generator).repeat(2, 1) for _ in "xy")
    groups = torch.arange(400) % (200 if grouped else 400)
    sample = Sample(x, y, torch.zeros(8, 400, 2), Folds.cross(groups, 8, 2, 0), groups)
    members, _, kernel = fit_kriging(sample, 8, seed=0)
    assert (kernel is None) == grouped
    assert (members[0] - y).std() == pytest.approx(1 if grouped else 0, abs=0.1)


def test_it_restores_local_detail_with_honest_errors_and_is_saved(tmp_path):
    rng = np.random.default_rng(0)
    sites = rng.integers(0, 150, 1500)
    x = rng.random((150, 2))[sites]
    y = rng.normal(size=150)[sites] + 0.1 * rng.normal(size=1500)
    errors = {}
    for k in (0, 32):
        settings = {"model.prior.neighbours": k, "model.prior.tiles": False}
        model = CARDRegressor(model="prior", prior_epochs=3, settings=settings)
        model.fit(x[:1050], y[:1050]).save(tmp_path)
        errors[k] = np.sqrt(np.mean((load(tmp_path).predict(x[1050:]) - y[1050:]) ** 2))
        assert model.validation_metrics_["validation_rmse"] == pytest.approx(errors[k], rel=0.3)
    assert errors[32] < 0.2 < 0.7 < errors[0]


def test_no_training_row_is_kept_where_it_gains_nothing(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 2))
    model = CARDRegressor(model="prior", prior_epochs=8, settings={"model.prior.neighbours": 32})
    model.fit(x, x[:, 0] + rng.normal(size=900)).save(tmp_path)
    stored = load_file(tmp_path / "model/weights.safetensors")
    assert not [name for name, values in stored.items() if len(x) in values.shape]
