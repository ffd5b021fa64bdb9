"""Draw the lower half of a FashionMNIST image, given its upper half: 392 targets at once.

    python examples/image_halves.py [epochs]

It scores the diffusion and a mixture alone, and saves their draws as halves.png.
"""

import gzip
import sys
import time

import numpy as np
import torch
from matplotlib.image import imsave

from cardcp import CARDRegressor
from cardcp.metrics.regression import energy, variogram

FOLDER = "/usr/share/datasets/fashion-mnist"  # apt install dataset-fashion-mnist
EPOCHS = int(sys.argv[1]) if len(sys.argv) > 1 else 10
TRAIN, TEST, DRAWS, SHOWN = 50_000, 200, 20, 12
PRIOR = {"model.prior.members": 1, "model.prior.optimizer": "adam", "model.prior.lr": 0.003}
PRIOR |= {"model.prior.noise_weighting": 0.0, "backbone.widths": [256, 256]}
PRIOR |= {"data.scaling": "plain"}


def halves(part: str, count: int) -> np.ndarray:
    """Return the upper and the lower half of each image, shape (count, 2, 392)."""
    with gzip.open(f"{FOLDER}/{part}-images-idx3-ubyte.gz") as file:
        return np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 2, 392)[:count] / 255


train, test = halves("train", TRAIN), halves("t10k", TEST)
lower_halves = [test[:SHOWN, 1]]
for denoiser, rank, shown in (("mixture", 8, 1), ("mlp", 4, 3)):
    start, settings = time.process_time(), PRIOR | {"denoiser.rank": rank}
    model = CARDRegressor(denoiser=denoiser, prior_epochs=3, diffusion_epochs=EPOCHS)
    model.set_params(settings=settings).fit(train[:, 0], train[:, 1])
    minutes = (time.process_time() - start) / 60
    draws, truth = model.sample(test[:, 0], DRAWS).clip(0, 1), torch.from_numpy(test[:, 1])
    scores = (score(torch.from_numpy(draws), truth).mean() for score in (energy, variogram))
    print(
        "{}: energy {:.4f}, variogram {:.5f}, {:.1f} CPU-minutes".format(denoiser, *scores, minutes)
    )
    lower_halves += list(draws[:SHOWN, :shown].swapaxes(0, 1))

rows = [np.hstack(np.c_[test[:SHOWN, 0], lower].reshape(-1, 28, 28)) for lower in lower_halves]
imsave("halves.png", np.kron(np.vstack(rows), np.ones((2, 2))), cmap="gray_r")
