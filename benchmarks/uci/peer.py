"""Fit one peer to one split and draw from it, on one thread.

    python peer.py <peer> <split.npz> <draws a row> <result.npz>

It imports nothing of cardcp, since Treeffuser's pins keep it out of our environment.
"""

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Draw = Callable[[Any, int], Any]
"""Takes n rows and a count N, and returns draws of shape (n, N)."""


def treeffuser(x: Any, y: Any) -> Draw:
    """Its defaults."""
    from treeffuser import Treeffuser

    model = Treeffuser(seed=0, n_jobs=1).fit(x, y)
    return lambda rows, count: model.sample(rows, count, seed=0).reshape(count, len(rows)).T


def ngboost(x: Any, y: Any) -> Draw:
    """A normal. A tenth of the rows choose the number of trees, and then all rows are fitted."""
    from ngboost import NGBRegressor

    boosted = partial(NGBRegressor, learning_rate=0.03, verbose=False, random_state=0)
    if len(y) > 20_000:  # as its paper does for the largest sets
        boosted = partial(boosted, minibatch_frac=0.1)
    cut = len(y) // 10
    trial = boosted(n_estimators=2000)
    trial.fit(x[cut:], y[cut:], x[:cut], y[:cut], early_stopping_rounds=30)
    model = boosted(n_estimators=trial.best_val_loss_itr + 1).fit(x, y) if cut < 500 else trial
    trees = trial.best_val_loss_itr + 1
    return lambda rows, count: model.pred_dist(rows, trees).dist.rvs((count, len(rows)), 0).T


def uq_box(x: Any, y: Any) -> Draw:
    """The paper's networks and schedule, trained for a twentieth of the paper's steps."""
    import lightning
    import torch
    from lightning_uq_box.models import MLP, ConditionalGuidedLinearModel
    from lightning_uq_box.uq_methods import CARDRegression, DeterministicRegression

    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs, target = torch.tensor(x).float(), torch.tensor(y).float()[:, None]
    rows: Any = [{"input": a, "target": b} for a, b in zip(inputs, target, strict=True)]
    loader = torch.utils.data.DataLoader(rows, batch_size=128, shuffle=True)
    quiet: Any = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    prior = MLP(n_inputs=x.shape[1], n_hidden=[100, 50], n_outputs=1)
    lightning.Trainer(max_epochs=300, accelerator="cpu", **quiet).fit(
        DeterministicRegression(prior, torch.nn.MSELoss()), loader
    )
    noise = ConditionalGuidedLinearModel(1000, x.shape[1], 1, [128] * 3, True, True)
    model = CARDRegression(prior, noise, beta_start=1e-4, beta_end=0.02)
    lightning.Trainer(max_epochs=900, accelerator="cpu", **quiet).fit(model, loader)

    def draw(rows: Any, count: int) -> Any:
        model.n_z_samples = count
        pieces = torch.tensor(rows).float().split(4)  # small enough to stay in cache, which helps
        return torch.cat([model.predict_step(p)["samples"][-1][..., 0].T for p in pieces]).numpy()

    return draw


def cardcp(x: Any, y: Any) -> Draw:
    """Ours, timed in the same way."""
    from cardcp import CARDRegressor

    return CARDRegressor(random_state=0, device="cpu").fit(x, y).sample


PEERS = {fit.__name__: fit for fit in (treeffuser, ngboost, uq_box, cardcp)}
IMPORTS = {
    "uq_box": ["lightning_uq_box.uq_methods"],
    "cardcp": ["cardcp.estimators.regressor", "cardcp.training.trainer"],
}


def main(peer: str, split: str, count: str, result: str) -> None:
    warnings.simplefilter("ignore")
    for module in IMPORTS.get(peer, [peer]):  # imports are not timed
        __import__(module)
    rows = np.load(split)
    x, y = rows["x"], rows["y"]
    centre, scale = x.mean(0), x.std(0) + 1e-12
    start = time.process_time()
    draw = PEERS[peer]((x - centre) / scale, (y - y.mean()) / y.std())
    fitted = time.process_time()
    draws = y.mean() + y.std() * draw((rows["x_test"] - centre) / scale, int(count))
    np.savez(result, draws=draws, seconds=[fitted - start, time.process_time() - fitted])


if __name__ == "__main__":
    main(*sys.argv[1:])
