"""The angle of randomly rotated FashionMNIST images: coverage, and regions in two pieces.

    python -m benchmarks.rotations [images] [keys for train.py]

Angles run from 0 to 360 degrees. An item that looks alike upside down leaves two that are 180
apart. A region near 0 may also wrap round to 360, which is not counted as two pieces.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.harness import Targets, command, trained
from cardcp.data.images.archives import FashionMNIST
from cardcp.runs.registry import Registry

NEW = 1000  # images from the test part


def main() -> None:
    count, *keys = sys.argv[1:] or ["10000"]
    with tempfile.TemporaryDirectory() as name:
        folder, targets = Path(name), Targets()
        new = _write_tables(folder, int(count))
        data = ["data=table", f"data.path={folder}/train.csv", "data.image=file", "data.test=0"]
        with trained(*data, "data.target=angle", "score=density", *keys) as run:
            files = f"input={folder}/new.csv", f"output={folder}/out.csv"
            command("predict", f"run={run.folder}", *files)
        regions = [np.array(json.loads(text)) for text in pd.read_csv(folder / "out.csv").region]
    new["covered"] = [
        ((ends[:, 0] <= angle) & (angle <= ends[:, 1])).any()
        for ends, angle in zip(regions, new.angle, strict=True)
    ]
    new["degrees"] = [np.diff(ends).sum() for ends in regions]
    new["two pieces"] = [_has_opposite_pieces(ends) for ends in regions]
    print(run.cost)
    print(new.groupby("item")[["covered", "degrees", "two pieces"]].mean().round(2))
    print(new[["covered", "degrees", "two pieces"]].mean().round(3))
    shares = new.groupby("item")["two pieces"].mean()
    targets.check("coverage", new.covered.mean(), 0.87, 0.93)
    targets.check("share of bags in two pieces", shares["Bag"], 0.5)
    targets.finish()


def _write_tables(folder: Path, count: int) -> pd.DataFrame:
    found = FashionMNIST(**Registry().defaults("data", "fashion_mnist")).collect()
    assert found.test is not None
    images, y = found.rows.take(np.r_[found.train[:count], found.test[:NEW]])
    frame = pd.DataFrame({"file": [f"{row}.png" for row in range(len(y))]})
    frame["angle"] = np.random.default_rng(0).uniform(0, 360, len(y))
    for pixels, (file, angle) in zip(images.array, frame.itertuples(index=False), strict=True):
        Image.fromarray(pixels[0].numpy()).rotate(angle, Image.Resampling.BILINEAR).save(
            folder / file
        )
    frame[:-NEW].to_csv(folder / "train.csv", index=False)
    frame[-NEW:].to_csv(folder / "new.csv", index=False)
    return frame.assign(item=[found.classes[label] for label in y])[-NEW:].copy()


def _has_opposite_pieces(ends: np.ndarray) -> bool:
    centres = ends.mean(1)
    return bool((abs(centres[:, None] - centres - 180) < 60).any())


if __name__ == "__main__":
    main()
