"""The manual's commands and Python examples, as they are printed."""

import functools
import pkgutil
import re
import shlex
import shutil
import sys
from itertools import starmap
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from sklearn.datasets import load_diabetes
from torch.utils.data import TensorDataset

import cardcp
from cardcp.cli import help, report

ROOT = Path(__file__).resolve().parents[2]
CONF = ROOT / "conf"
PAGES = {path.name: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
COMMAND = re.compile(
    r"(?:python (\w+)\.py|cardcp-(\w+)|(?:torchrun .*|sbatch .*) \S*(train)\.\w+) (.*)"
)
# These need a download or a cluster, or have a longer test of their own, so they are only planned.
PLANNED = re.compile(r"cifar|imagenet|fashion_mnist|slurm|experiment=|wandb")
SHORT = ["model.prior.epochs=2", "model.diffusion.epochs=1", "n_samples=20"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.S)


def commands(text):
    for line in text.replace("\\\n", " ").splitlines():
        if found := COMMAND.fullmatch(line.strip()):
            yield found[1] or found[2] or found[3], shlex.split(found[4], comments=True)


@pytest.fixture(scope="module")
def named_files(tmp_path_factory, houses, draw_images):
    """All that the manual's commands name, with random stand-ins for the UCI sets."""
    random, tmp_path = np.random.default_rng(0), tmp_path_factory.mktemp("manual")
    for seed, name in enumerate(["houses", "new", "next_year", "this_year"]):
        houses(seed=seed).to_csv(tmp_path / f"{name}.csv", index=False)
    flags = {name: random.integers(0, 2, 300) for name in ("urgent", "legal", "spam")}
    houses().assign(**flags).to_csv(tmp_path / "mail.csv", index=False)
    for name, days in {"sales": 100, "later_sales": 110}.items():
        sales = pd.DataFrame({"shop": 1, "day": range(days), "sold": random.poisson(5, days)})
        sales.to_csv(tmp_path / f"{name}.csv", index=False)
    houses(5).to_excel(tmp_path / "new.xlsx", index=False)
    draw_images(tmp_path / "photos")
    draw_images(tmp_path / "unsorted", count=1)
    parts = houses(90)[[]].assign(photo=sorted(tmp_path.glob("photos/*/*.png")))
    parts[:5].to_csv(tmp_path / "new_parts.csv", index=False)
    sizes = np.random.default_rng(1).normal(size=(2, 90))
    parts.assign(width=sizes[0], height=sizes[1]).to_csv(tmp_path / "parts.csv", index=False)
    logits = random.normal(size=(300, 4))
    np.savez(tmp_path / "scores.npz", logits=logits, labels=logits.argmax(1))
    for name, shape in {"yacht": (308, 7), "energy": (768, 9)}.items():
        (folder := tmp_path / "data/UCI_Datasets" / name / "data").mkdir(parents=True)
        np.savetxt(folder / "data.txt", random.integers(0, 9, shape))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


@pytest.fixture
def files(named_files, tmp_path, monkeypatch):
    shutil.copytree(named_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("cardcp.training.tiles.MOST_TILINGS", 10)  # which no key shortens
    monkeypatch.setenv("CARDCP_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(sys, "path", [*sys.path])


def covering(sweeper, get_job_batch=BasicSweeper.get_job_batch):
    """Of a sweep's jobs, keep each that has a new value of a key other than the split or seed."""
    seen, jobs = set(), []
    for job in get_job_batch(sweeper):
        own = {each for each in job if not each.startswith(("data.split=", "seed="))}
        if not jobs or own - seen:
            seen |= own
            jobs.append(job)
    return jobs


@pytest.fixture(autouse=True)
def short_sweeps(monkeypatch):
    monkeypatch.setattr(BasicSweeper, "get_job_batch", covering)


def plan(call, monkeypatch, command, arguments):
    """Compose the jobs, which checks each choice and key, and run none."""
    with monkeypatch.context() as patch:
        patch.setattr("cardcp.cli.task.Task._execute", lambda *_: None)
        patch.setattr("cardcp.cli.launch.show_tables", lambda *_: None)
        patch.setattr("cardcp.cli.slurm.which", lambda program: program)
        for launcher in ("local.LocalLauncher", "slurm.SlurmLauncher"):
            patch.setattr(f"cardcp.cli.{launcher}.run", lambda _, jobs: [job.run() for job in jobs])
        in_turn = "experiment=" in "".join(arguments) and "launcher=" not in "".join(arguments)
        call(command, *arguments, *["hydra/launcher=local"] * in_turn).ok()  # which plans faster


WITH_COMMANDS = [page for page in PAGES if [*commands("".join(blocks(page, "sh")))]]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.exports] * (page == "serving.md"))
        for page in WITH_COMMANDS
        if page != "tutorial.md"
    ],
)
def test_a_pages_commands_run_in_order(call, files, monkeypatch, page):
    for command, arguments in commands("".join(blocks(page, "sh"))):
        arguments = [re.sub(r"range\(\d+\)", "range(1)", each) for each in arguments]
        if PLANNED.search(" ".join(arguments)):
            plan(call, monkeypatch, command, arguments)
        else:
            call(command, *arguments, *SHORT * (command == "train")).ok()


def test_the_demos_commands_are_valid(call, monkeypatch):
    found = [*commands((ROOT / "Makefile").read_text().replace("@$(BIN)/", "").replace("$", ""))]
    assert len(found) == 3
    for command, arguments in found:
        plan(call, monkeypatch, command, arguments)


def test_the_examples_in_the_help_are_valid(call, monkeypatch):
    found = [*commands("\n".join([*help.COMMANDS.values(), help.PREDICT, help.EXPORT]))]
    assert len(found) > 10 and "cardcp-report runs=" in report.HELP
    for command, arguments in found:
        plan(call, monkeypatch, command, arguments)


@pytest.fixture
def few_steps(monkeypatch):
    """The examples train for the default number of steps, which the smallest do not need."""
    made = pl.Trainer.__init__
    capped = functools.wraps(made)(lambda self, **keys: made(self, **keys | {"max_steps": 60}))
    monkeypatch.setattr("cardcp.training.tiles.MOST_TILINGS", 20)
    monkeypatch.setattr(pl.Trainer, "__init__", capped)


def python_example(page, **names):
    for block in blocks(page, "python"):
        exec(block, names)
    return names


def test_the_readmes_python(few_steps):
    x, y = (torch.tensor(each).float() for each in load_diabetes(return_X_y=True))
    parts = zip(x.tensor_split([100, 300]), y.tensor_split([100, 300]), strict=True)
    given = dict(zip(("train", "held_out", "test"), starmap(TensorDataset, parts), strict=True))
    logits = np.random.default_rng(0).normal(size=(300, 4))
    given |= {"logits": logits, "labels": logits.argmax(1), "new_logits": logits}
    given["history"] = pd.DataFrame({"unique_id": "a", "ds": range(442), "y": y})
    names = python_example("README.md", network=torch.nn.Linear(10, 1), **given)
    assert names["model"].covers(given["test"]).mean() > 0.8


def test_the_tutorial(call, few_steps):
    names = python_example("tutorial.md")
    assert names["y"][1900:].between(*names["ends"].T).mean() > 0.8
    for command, arguments in commands("".join(blocks("tutorial.md", "sh"))):
        call(command, *arguments).ok()
    found = pd.read_csv("predictions.csv")
    widths = ((found.upper - found.lower) / found["mean"]).groupby(found.kind).median()
    assert widths["villa"] > 1.5 * widths["flat"]


def test_the_python_for_a_denoiser(few_steps):
    names = python_example("extending.md")
    assert np.corrcoef(names["draws"].mean(1), names["y"][300:])[0, 1] > 0.5


def test_the_python_for_several_labels(few_steps):
    names = python_example("multilabel.md")
    assert names["sets"][names["Y"][500:] == 1].mean() > 0.8


def test_the_python_for_other_peoples_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = python_example("other-models.md")
    bands, truth = names["bands"], names["words"][2::3][names["accepted"]]
    assert names["accepted"].mean() > 0.5 and (names["answers"] != truth).mean() < 0.03
    quiet, noisy = bands.predict_interval([0, 0], features=[[0.5], [2.5]])[:, 1]
    assert noisy > 5 * quiet


def test_the_python_for_tables(few_steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = python_example("tables.md")
    assert names["y"][400:].between(*names["intervals"].T).mean() > 0.75


def test_the_python_for_datasets(few_steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        names = python_example("datasets.md")
    (low, high), y = names["ends"].T, names["y"][1300:].numpy()
    assert ((low <= y) & (y <= high)).mean() > 0.8 and (high - low).mean() < 3 * y.std()


def test_the_python_for_unfamiliar_rows(few_steps):
    assert python_example("unfamiliar.md")["found"].column.tolist()[1:] == ["size", "grade"]


def test_the_python_for_forecasts(few_steps):
    names = python_example("forecasting.md")
    assert names["paths"].shape == (20, 200, 7) and names["tested"].covered.mean() > 0.8


def test_the_python_for_drift():
    assert python_example("drift.md")["bands"].fitted_["running_coverage"] > 0.88


def test_the_python_for_several_targets(few_steps):
    names = python_example("joint.md")
    model, x = names["model"], names["X"]
    boxes = np.diff(model.predict_interval(x)).prod((1, 2))
    assert model.covers(x, names["Y"]).mean() > 0.7 and (model.region_size(x) < boxes / 2).all()


def test_the_python_for_the_api(few_steps):
    names = python_example("api.md")
    assert (
        names["sets"].shape == (44, 3) and names["sets"][range(44), names["y"][3::4]].mean() > 0.8
    )


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere_and_benchmarks_exist(page):
    text = PAGES[page].read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        if anchor and target != "api.md":  # whose anchors come from docstrings: see make docs
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for module in re.findall(r"-m (benchmarks[\w.]+)", text):
        assert (ROOT / module.replace(".", "/")).with_suffix(".py").exists(), module


def test_every_model_key_is_in_the_reference():
    text = PAGES["reference.md"].read_text()
    for path in [*CONF.glob("model/*.yaml"), *CONF.glob("experiment/*.yaml")]:
        keys = re.findall(r"^ *([a-z]\w*):", path.read_text(), re.M) * (path.parent.name == "model")
        for word in {path.stem, *keys} - {"defaults", "diffusion"}:
            assert re.search(rf"`[\w.=]*\b{word}`", text), word


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: cardcp\.(\w+)$", PAGES["api.md"].read_text(), re.M)
    assert set(cardcp.__all__) <= set(listed)


def test_the_papers_page_names_real_functions():
    names = re.findall(r"`([\w.]+:[\w.]+)`", PAGES["papers.md"].read_text())
    assert len(names) > 30 and all(pkgutil.resolve_name(f"cardcp.{name}") for name in names)


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/([\w-]+\.md)", PAGES["README.md"].read_text())
    assert {*listed, "README.md"} == set(PAGES)


def test_the_readme_says_what_coverage_needs_and_what_card_does_not_know():
    limits = " ".join(PAGES["README.md"].read_text().partition("## Limits")[2].split())
    assert "exchangeable" in limits and "sure and wrong" in limits


def test_the_python_for_ones_own_trainer(few_steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draws = python_example("training.md")["draws"]
    assert draws.shape == (5, 100, 1) and draws.std(1).mean() == pytest.approx(0.3, abs=0.1)
