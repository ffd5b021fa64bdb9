"""Images through the same commands as tables."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
import yaml
from PIL import Image
from torch.utils.data import DataLoader

from cardcp import load

PETS = ["data=folder", "data.path=pets", "data.test=0.3", "model.prior.epochs=6"]
WNIDS = ["n01440764", "n02102040", "n15075141"]


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def original(call_in, draw_images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    draw_images(folder / "pets", ["<script>", "=1+1", "owl, grey"], 40)
    call_in(folder, "train", *PETS, "model.diffusion.epochs=2", "run=run", plots=True).ok()
    return folder


@pytest.fixture
def pets(original, tmp_path):
    """A copy of a run, beside a copy of its images."""
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    config = tmp_path / "run/config.yaml"
    config.write_text(config.read_text().replace(str(original), str(tmp_path)))
    return tmp_path / "run"


def test_a_folder_is_learned_reported_and_predicted(call, pets, draw_images, tmp_path):
    metrics, page = read(pets / "metrics.json"), (pets / "report.html").read_text()
    assert min(metrics["accuracy"], metrics["prior_accuracy"]) > 0.9 and metrics["n_test"] == 36
    assert metrics["prior_accuracy_rejected"] > 0.9
    assert page.count("An image of the class") == 12 and "PIW by class" in page
    assert "<script" not in page and "&lt;script&gt;" in page

    new = draw_images(tmp_path / "new", ["<script>", "=1+1"], 5, side=40, seed=1)
    shutil.rmtree(tmp_path / "pets")
    call("predict", "run=run", "input=new", "output=labels.parquet").ok()
    written = pd.read_parquet(tmp_path / "labels.parquet")
    assert list(written)[:-2] == ["path", "label", "set", "p_<script>", "p_=1+1", "p_owl, grey"]
    assert written.novelty.between(0, 1).all() and written.novelty_column.isna().all()
    assert written.label.tolist() == [path.split("/")[0] for path in written.path]
    model = load(pets)
    assert model.predict_proba(new) == pytest.approx(written.iloc[:, 3:-2].to_numpy(), abs=1e-6)
    assert model.predict([new / "=1+1/3.png"]).tolist() == ["=1+1"]
    assert "10 rows of new" in call("evaluate", "run=run", "input=new").ok().out


def test_later_commands_decode_no_image(call, pets, monkeypatch):
    call("train", "run=run").ok()  # checks the copies once
    monkeypatch.setattr(Image, "open", lambda *_: pytest.fail("an image was decoded"))
    assert "Features" not in call("calibrate", "run=run", "method=ncp", "method.k=8").ok().err
    call("train", *PETS, "model.prior.from=run", "seed=1", "data.test=0.2").refused("held-out")


def test_another_run_takes_the_prior_and_its_cache(call, pets, tmp_path):
    ran = call("train", *PETS[:3], "model=prior", "model.prior.from=run", "seed=1", "run=b").ok()
    assert "Prior" not in ran.err and "Features" not in ran.err
    assert read(tmp_path / "b/metrics.json")["nll"] == read(pets / "metrics.json")["prior_nll"]
    ran = call("train", *PETS[:3], "model.prior.from=run", "data.split=1", "run=c")
    ran.refused("of this run's held-out rows")
    assert not (tmp_path / "c/config.yaml").exists()
    shutil.rmtree(pets)
    assert "Features" in call("calibrate", "run=b", "alpha=0.2").ok().err


def test_the_cache_is_never_stale(call, pets, tmp_path):
    before = {path.name for path in pets.glob("cache/*")}
    cut = next(pets.glob("cache/*"))
    for path in pets.glob("cache/*"):
        path.write_bytes(path.read_bytes()[:200])
    metrics = read(pets / "metrics.json")
    call("evaluate", "run=run").ok()
    assert read(pets / "metrics.json") == metrics and cut.name in before
    shutil.copy(tmp_path / "pets/=1+1/0.png", tmp_path / "pets/<script>/0.png")
    call("calibrate", "run=run", "alpha=0.2").refused("rows have changed")
    call("train", "run=run", "overwrite=true", "model.prior.epochs=1").ok()
    assert not before & {path.name for path in pets.glob("cache/*")}


def test_a_pretrained_model_is_calibrated_without_training_images(call, draw_images, tmp_path):
    draw_images(tmp_path / "imagenet/val", WNIDS, 14)
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), "own.safetensors")
    keys = ["data=imagenet", "data.path=imagenet", "backbone.name=test_resnet", "backbone.size=32"]
    keys += ["backbone.weights=own.safetensors"]
    assert "Prior" not in call("calibrate", *keys, "model=prior", "run=run").ok().err
    metrics = read(tmp_path / "run/calibration/cp-raps-0.1/metrics.json")
    assert (metrics["n_calibration"], metrics["n_test"]) == (21, 21)
    ran = call("train", *keys, "model.diffusion.epochs=1", "run=card").ok()
    assert "Prior" not in ran.err and "Diffusion" in ran.err
    (tmp_path / "own.safetensors").unlink()
    call("calibrate", "run=run", "score=lac").ok()


@pytest.mark.parametrize("mode", ["frozen", "finetune"])
def test_a_new_head_on_given_weights(call, draw_images, tmp_path, mode):
    draw_images(tmp_path / "pets")
    theirs = timm.create_model("test_resnet").state_dict()
    torch.save(theirs, "own.pth")
    keys = ["backbone.name=test_resnet", "backbone.size=32", "backbone.weights=own.pth"]
    call("train", *PETS[:3], *keys, f"backbone.mode={mode}", "model=prior", "run=run").ok()
    again = call("train", *PETS[:3], *keys, f"backbone.mode={mode}", "model=prior", "run=run")
    assert "already trained" in again.ok().out
    ours = safetensors.torch.load_file("run/model/weights.safetensors")
    kept = [
        torch.equal(ours[f"prior.backbone.network.body.{k}"], v)
        for k, v in theirs.items()
        if "fc." not in k
    ]
    assert all(kept) == (mode == "frozen")
    assert read(tmp_path / "run/metrics.json")["accuracy"] > 0.8


def test_weights_that_fit_never_calibrate_on_the_training_part(call, draw_images, tmp_path):
    draw_images(tmp_path / "pets/training_set"), draw_images(tmp_path / "pets/test_set")
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), "own.pth")
    keys = ["backbone.name=test_resnet", "backbone.size=32", "backbone.weights=own.pth"]
    keys += ["data.classes=[cat,dog,owl]"]  # a random head may fit another order by chance
    err = call("train", *PETS[:2], *keys, "model.diffusion.epochs=1").ok().err
    assert "90 train, 45 calibrate, 45 test" in err and "90 held-out images" in err


def test_workers_change_nothing_and_can_be_spawned(call, draw_images, tmp_path, monkeypatch):
    def started(loader, start=DataLoader.__iter__):
        if loader.num_workers:  # macOS and Windows pickle these for each worker
            sent.append(pickle.dumps((loader.dataset, loader.collate_fn, loader.worker_init_fn)))
        return start(loader)

    sent = []
    monkeypatch.setattr(DataLoader, "__iter__", started)
    draw_images(tmp_path / "pets", side=70, count=12)
    keys = [*PETS[:2], "backbone=cnn", "backbone.size=68", "backbone.width=2", "model=prior"]
    for workers in (0, 2):
        more = ["model.prior.epochs=2", "model.prior.batch_size=8", "trainer=cpu"]
        call("train", *keys, *more, f"trainer.workers={workers}", f"run={workers}").ok()
    assert sent and read(tmp_path / "0/metrics.json") == read(tmp_path / "2/metrics.json")


def test_the_papers_networks(call, draw_images, tmp_path):
    draw_images(tmp_path / "pets", count=8, side=8)
    short = ["model.diffusion.epochs=1", "model.diffusion.timesteps=3", "model.diffusion.width=8"]
    call("train", *PETS[:3], "model=card_paper", "model.prior.epochs=1", *short, "run=run").ok()
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (config["backbone"]["kind"], config["sampler"]["kind"]) == ("resnet18", "ancestral")
    weights = safetensors.torch.load_file("run/model/weights.safetensors")
    assert weights["denoiser.encoder.0.weight"].shape == (8, 3 * 8 * 8)


def test_card_gains_from_what_a_weak_prior_misses(call, tmp_path):
    random = np.random.default_rng(0)
    for label in range(2):
        (tmp_path / f"sides/{label}").mkdir(parents=True)
        for i in range(450):
            pixels = random.integers(0, 200, (8, 8), np.uint8)
            pixels[:, 5:] += 25 * label
            Image.fromarray(pixels).save(tmp_path / f"sides/{label}/{i}.png")
    keys = ["data=folder", "data.path=sides", "data.test=0.3", "model.prior.validation=0.5"]
    keys += ["model.diffusion.width=64", "model.diffusion.epochs=15", "n_samples=20"]
    call("train", *keys, "model.prior.epochs=1", "model.prior.lr=1e-4", "run=run").ok()
    metrics = read(tmp_path / "run/metrics.json")
    assert metrics["nll"] < 0.9 * metrics["prior_nll"]
    assert metrics["accuracy"] > metrics["prior_accuracy"]


def test_the_experiment_ends_in_the_confidence_table(call, draw_images, tmp_path):
    draw_images(tmp_path / "pets")
    short = "model.prior.epochs=1", "model.diffusion.epochs=1", "backbone=cnn", "backbone.width=4"
    out = call("train", "experiment=card_images", *PETS[:3], *short).ok().out
    assert all(words in out for words in ("PIW by class", "t-test by class", "f_φ  card cnn"))
    latex = (tmp_path / "runs/report.tex").read_text()
    assert all(latex.count(f"\n{name} &") == 2 for name in ("cat", "dog", "owl"))
    model = load(next(tmp_path.glob("runs/*/card-*")))
    files = sorted(tmp_path.glob("pets/*/1.png"))
    draws, table = model.sample(files), model.confidence(files)
    ends = np.quantile(-((draws - 1) ** 2), [0.025, 0.975], axis=1)
    widths = (ends[1] - ends[0])[range(3), model.classes_.searchsorted(table.label)]
    assert table.piw.to_numpy() == pytest.approx(widths, rel=1e-4)


def test_a_backbone_for_other_data_is_refused(call, draw_images, tmp_path):
    draw_images(tmp_path / "pets")
    call("train", *PETS, "backbone=mlp").refused("backbone=mlp is for tables")
    call("train", "data=digits", "backbone=cnn").refused("backbone=cnn is for images")
