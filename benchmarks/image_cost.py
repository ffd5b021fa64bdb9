"""What images cost: 100 draws each against the paper's network, and memory as they grow in number.

    python -m benchmarks.image_cost sampling
    python -m benchmarks.image_cost memory

Neither depends on what the weights have learned, so they are left untrained or nearly so.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.harness import CPU, Targets, trained
from cardcp.progress import silent
from cardcp.runs import fitting, resolution
from cardcp.runs.registry import Registry

CLASSES = 1000


def sampling(targets: Targets) -> None:
    """From an image's pixels to its draws, on FashionMNIST."""
    torch.set_num_threads(1)
    seconds = {}
    for kind, count in (("card", 1000), ("card_paper", 1)):
        registry = Registry()
        asked = registry.compose({"data": "fashion_mnist", "model": kind})
        asked, data = resolution.load_data(asked, [], registry, silent, CPU)
        settings = resolution.for_training(asked, data, registry)
        predictor = fitting.untrained(settings, data, registry).place()
        start = time.process_time()
        prediction = predictor.model.predict(data.test_rows.x[:count], predictor.sampling)
        assert prediction.draw().y0.shape == (count, 100, 10)  # type: ignore[attr-defined]
        seconds[kind] = (time.process_time() - start) / count
        print(f"model={kind}: {seconds[kind]:.3g} CPU-s an image, over {count:,}")
    targets.check("card_paper over card", seconds["card_paper"] / seconds["card"], 500)


def memory(targets: Targets) -> None:
    """1,000 classes of small files. Each test row gets 100 draws."""
    peaks, random = [], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for first, last in ((0, 12), (12, 120)):
            for label in range(CLASSES):
                Path(folder, str(label)).mkdir(exist_ok=True)
                for i in range(first, last):
                    pixels = random.integers(0, 255, (8, 8, 3), np.uint8)
                    Image.fromarray(pixels).save(Path(folder, str(label), f"{i}.bmp"))
            images, short = CLASSES * last, ["model.prior.epochs=1", "model.diffusion.epochs=1"]
            shares = [f"data.test={last**0.5 / 20 / last}", f"data.calibration={1 / last}"]
            keys = ["data=folder", f"data.path={folder}", "model.prior.validation=0.01"]
            with trained(*keys, *short, *shares, "trainer.threads=1") as run:
                cache = sum(path.stat().st_size for path in run.folder.glob("cache/*")) / 2**30
                tested = run.metrics["n_test"]
                print(f"{images:,} images, {tested} tested: {run.cost}; {cache:.2f} GB cached")
                peaks.append(run.cost.gigabytes)
    targets.check("growth of memory with ten times the images", peaks[1] / peaks[0], high=1.1)


if __name__ == "__main__":
    verdicts = Targets()
    {"sampling": sampling, "memory": memory}[sys.argv[1] if sys.argv[1:] else "sampling"](verdicts)
    verdicts.finish()
