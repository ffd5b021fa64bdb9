"""The published tables of several targets, from their files to the sweep's table."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from hydra.utils import instantiate

from cardcp import CardcpError

QUICK = ["model.prior.epochs=2", "model.diffusion.epochs=3", "model.diffusion.components=2"]
QUICK += ["model.diffusion.members=1", "model.prior.tiles=false"]


def write(root, name, targets):
    random = np.random.default_rng(0)
    x = np.c_[np.arange(300), random.normal(size=300)]
    (root / "multi_target").mkdir()
    y = np.exp(x[:, 1:] + random.normal(size=(300, 1)) + 0.5 * random.normal(size=(300, targets)))
    np.savez(root / f"multi_target/{name}.npz", X=x, Y=y)


def read(name, root, **keys):
    given = yaml.safe_load((Path(__file__).parents[2] / f"conf/data/{name}.yaml").read_text())
    return instantiate(given, root=str(root), rows=300, _convert_="all", **keys).read()


def test_only_the_training_rows_set_the_normal_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    with pytest.raises(CardcpError, match="has no download"):
        read("rf1", tmp_path)
    write(tmp_path, "rf1", 8)
    table = read("rf1", tmp_path, time="row")  # so the first 216 rows train
    assert table[:216].filter(like="y").quantile(0.8413).tolist() == pytest.approx(
        [1] * 8, abs=0.02
    )
    assert (table.x0[216:] == table.x0[:216].max()).all()  # later than them all
    assert read("rf1", tmp_path, normal_scores=False).filter(like="y").min(axis=None) > 0


@pytest.mark.plots
def test_the_experiment_ends_in_its_table(call, tmp_path):
    write(tmp_path, "bias", 2)
    narrowed = ["data=bias", "data.split=0", "denoiser=auto", "data.root=.", "data.rows=300"]
    ran = call("train", "experiment=joint_regions", *narrowed, *QUICK, "n_samples=50").ok()
    assert "Joint regions" in ran.out and "1.07" in ran.out
    lines = list(csv.DictReader((tmp_path / "runs/report.csv").read_text().splitlines()))
    assert [line["calibration"] for line in lines] == ["cp-density", "cp-hdr"]
    assert all(0 < float(line["side"]) ** 2 <= float(line["size"]) for line in lines)
    (path,) = tmp_path.glob("runs/bias/*/metrics.json")
    metrics = json.loads(path.read_text())
    assert metrics["energy"] > metrics["crps"] and 0.7 < metrics["sum_coverage"] <= 1
    assert "How the two targets err together" in path.with_name("report.html").read_text()
