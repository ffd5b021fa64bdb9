"""Each fault ends non-zero, names its cause and its remedy, and damages nothing."""

import json

import pytest

ROW = "1 2 3 4 5 6 7\n"


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ("train data=concret", ["no data named concret", "Did you mean concrete?"]),
        ("train run=run aplha=0.2", ["no key aplha", "Did you mean alpha?"]),
        ("calibrate run=run alpha=1.5", ["alpha is 1.5", "below 1"]),
        ("train data=protein data.split=5", ["data.split is 5", "from 0 to 4"]),
        ("calibrate run=absent", ["no run in absent", "Train it first"]),
        ("train run=run overwrite=true model.prior.lr=1e12", ["diverged", "Lower model.prior.lr"]),
        ("train model.prior.epoch=3", ["Did you mean model.prior.epochs?"]),
        ("train +model.prior.epoch=3", ["no key model.prior.epoch."]),
        ("train lr=0.1", ["model.diffusion.lr or model.prior.lr"]),
        ("train ~alpha", ["alpha is needed"]),
        ("train concrete", ["Cannot read the argument concrete", "key=value"]),
        ("train alpha=0.1,0.2", ["Add -m"]),
        ("train alpha=ten", ["alpha is 'ten'"]),
        ("train alpha=nan", ["alpha is nan"]),
        ("train empty=newer", ["Did you mean never?"]),
        ("train seed=0.5", ["seed is 0.5", "whole number"]),
        ("train overwrite=maybe", ["true or false"]),
        ("train run=", ["run is empty"]),
        ("train n_samples=1", ["n_samples is 1"]),
        ("train sampler.steps=0", ["sampler.steps is 0"]),
        ("train data.split=-1", ["data.split is -1"]),
        ("train data.test=1", ["data.test is 1"]),
        ("train data.calibration=0.999", ["left for training"]),
        ("train data=diabetes data.target=Größe", ["cannot be 'Größe'", "progression"]),
        ("train data=toy_linear data.task=classification", ["data.task=regression"]),
        ("train data=yacht data.path=absent.txt", ["absent.txt", "does not exist"]),
        ("train model.prior.epochs=0", ["model.prior.epochs is 0"]),
        ("train model.diffusion.batch_size=many", ["model.diffusion.batch_size"]),
        ("train backbone.widths=7", ["backbone.widths is 7", "list"]),
        ("train trainer.num_nodes=2", ["the only process", "srun"]),
        ("train score=quantile", ["score=quantile is for regression", "score=auto"]),
        ("train data=diabetes model=prior score=quantile", ["needs a distribution"]),
        ("train run=run seed=1", ["seed is 0 there and 1 here", "overwrite=true"]),
        ("train run=run data=toy_linear", ["data is diabetes there and toy_linear here"]),
        ("train run=run/model", ["holds files, but no run"]),
        ("train run=run/report.html", ["is a file"]),
        ("evaluate run=run data.split=1", ["data.split is 0 there and 1 here"]),
        ("evaluate data=diabetes", ["no run in runs/diabetes/card-split0-seed0-"]),
    ],
)
def test_refusals(call, run, contents, arguments, phrases):
    before = contents(run.parent)
    call(*arguments.split()).refused(*phrases)
    assert contents(run.parent) == before


def test_a_missing_data_file(call, server, tmp_path):
    ran = call("train", "data=yacht", "data.root=root", f"data.url={server[1]}/absent")
    ran.refused(
        "data.txt is missing", f"save it as {tmp_path}/root/UCI_Datasets/yacht/data/data.txt"
    )


@pytest.mark.parametrize("text", [ROW * 100, ROW * 307 + "1 2 3"], ids=["at a line", "in a line"])
def test_a_cut_off_data_file(call, tmp_path, text):
    (tmp_path / "data.txt").write_text(text)
    call("train", "data=yacht", "data.path=data.txt").refused("is cut off", "whole copy")


@pytest.mark.parametrize("stage", ["prior", "diffusion"])
def test_a_diverged_run_does_not_block_the_corrected_one(call, tiny, stage):
    call("train", *tiny, "run=new", f"model.{stage}.lr=1e15").refused(f"Lower model.{stage}.lr")
    call("train", *tiny, "run=new").ok()


def test_a_failed_job_does_not_stop_the_sweep(call, tiny, tmp_path):
    ran = call("train", "-m", *tiny, "model.prior.lr=0.01,1e12,0.02")
    assert ran.code == 1 and "diverged" in ran.err
    assert len(list(tmp_path.glob("runs/diabetes/*/report.html"))) == 2


@pytest.mark.parametrize("name", ["config.yaml", "model/model.json", "model/weights.safetensors"])
def test_a_damaged_file_is_named(call, run, name):
    (run / name).write_bytes((run / name).read_bytes()[:200])
    call("evaluate", "run=run").refused(name, "damaged", "Restore")


def test_a_newer_format_is_refused(call, run):
    path = run / "model/model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    call("evaluate", "run=run").refused("format 99", "Upgrade")


def test_a_lack_of_memory_is_told_plainly_and_loses_nothing(call, run, contents):
    before = contents(run)
    call("evaluate", "run=run", f"n_samples={10**14}").refused("not enough memory", "n_samples")
    assert contents(run) == before
