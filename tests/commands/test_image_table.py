"""A table whose column names images, from training to predictions."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

TABLE = ["data=table", "data.path=rows/spots.csv", "data.image=file", "run=run"]
SMALL = ["backbone=cnn", "backbone.width=4", "trainer.threads=1"]


@pytest.fixture
def spots(tmp_path):
    """A bright square on noise, and where it is. The paths start from the table's folder."""
    random, folder = np.random.default_rng(0), tmp_path / "rows"
    (folder / "images").mkdir(parents=True)
    frame = pd.DataFrame(random.integers(0, 13, (300, 2)), columns=["across", "down"])
    frame["file"] = [f"images/spot  {row}.png" for row in random.permutation(len(frame))]
    for across, down, file in frame.itertuples(index=False):
        pixels = random.integers(0, 60, (16, 16), np.uint8)
        pixels[down : down + 4, across : across + 4] = 255
        Image.fromarray(pixels).save(folder / file)
    frame[["across", "down"]] = 1000 + 10.5 * frame[["across", "down"]]
    frame["batch"] = np.arange(len(frame)) // 3
    frame.to_csv(folder / "spots.csv", index=False)
    return frame


def test_it_learns_a_position_and_predicts_in_order(spots, call, tmp_path):
    epochs = "model.prior.epochs=10", "model.diffusion.epochs=3"
    ran = call("train", *TABLE, *SMALL, "data.target=across", *epochs).ok()
    assert "not used: down, batch" in " ".join(ran.err.split())
    assert json.loads((tmp_path / "run/metrics.json").read_text())["rmse"] < spots.across.std() / 3
    assert list((tmp_path / "run/cache").glob("*.npy"))

    new = spots[:40].copy()
    new.loc[::2, "file"] = [str(tmp_path / "rows" / file) for file in new.file[::2]]
    new.to_csv(tmp_path / "rows/new.csv", index=False)
    call("predict", "run=run", "input=rows/new.csv", "keep=batch").ok()
    listed = pd.read_csv(tmp_path / "predictions.csv")
    assert listed[["file", "batch"]].equals(new[["file", "batch"]])
    assert (listed["mean"] - new.across).abs().mean() < spots.across.std() / 3

    call("predict", "run=run", "input=rows/images", "output=all.csv").ok()
    by_name = pd.read_csv(tmp_path / "all.csv", index_col="path")["mean"]
    names = spots.file[:40].str.removeprefix("images/")
    np.testing.assert_allclose(by_name[names], listed["mean"], rtol=1e-5)

    call("evaluate", "run=run", "input=rows/new.csv").ok()
    (result,) = (tmp_path / "run/evaluation").glob("new-*/metrics.json")
    assert json.loads(result.read_text())["n_test"] == 40
    call("evaluate", "run=run", "input=rows/images").refused("a table with the column file")


@pytest.mark.parametrize(
    ("keys", "column"),
    [
        (["data.target=[across,down]", "data.group=batch"], "upper_down"),
        (["data.target=side", "data.time=batch"], "set"),
    ],
)
def test_several_numbers_or_a_class(spots, call, tmp_path, keys, column):
    spots["side"] = np.where(spots.across < 1063, "left", "right")
    spots[:120].to_csv(tmp_path / "rows/spots.csv", index=False)
    call("train", *TABLE, *SMALL, *keys, "model.prior.epochs=2", "model.diffusion.epochs=2").ok()
    spots[["file"]][:3].to_csv(tmp_path / "rows/new.csv", index=False)
    call("predict", "run=run", "input=rows/new.csv").ok()
    found = pd.read_csv(tmp_path / "predictions.csv")
    assert found.file.equals(spots.file[:3]) and found[column].notna().all()


@pytest.mark.parametrize(
    ("path", "phrase"),
    [("gone.png", "do not exist"), (None, "name no image"), ("spots.csv", "cannot be used")],
)
def test_a_bad_path_is_named(spots, call, tmp_path, path, phrase):
    spots.loc[7, "file"] = path
    spots[["file", "across"]].to_csv(tmp_path / "rows/spots.csv", index=False)
    call("train", *TABLE, "data.target=across").refused(phrase, path or "file")
    assert not (tmp_path / "run").exists()
