"""The CARD paper's two experiments on tables, cut short, with a stand-in for Yacht's file."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

SHORT = "model.prior.epochs=1", "model.diffusion.epochs=1"


def test_card_uci_ends_in_the_three_tables_beside_the_papers_and_resumes(call, tmp_path):
    np.savetxt("yacht.txt", np.random.default_rng(0).random((308, 7)))
    line = "experiment=card_uci", "data=yacht", "data.path=yacht.txt", "data.split=0,19,20", *SHORT
    ran = call("train", *line).ok()
    assert "10 done, 5 skipped" in ran.err
    for title, papers in {"RMSE": "0.65 ± 0.25", "nll_card": "1.58 ± 0.08", "QICE": "8.03"}.items():
        assert papers in ran.out.partition(title)[2].partition("\n\n")[0]
    table = pd.read_csv("runs/report.csv")
    assert table.model.tolist() == ["card", "ensemble", "gcds", "mc_dropout", "pbp"]
    assert table.model_runs.tolist() == [2] * 5

    weights = {path: path.stat().st_mtime_ns for path in Path().glob("runs/*/*/model/*")}
    call("train", *line, "model=pbp").ok()
    assert weights == {path: path.stat().st_mtime_ns for path in weights}


def test_card_toy_draws_the_eight_toys(call, tmp_path):
    quick = *SHORT, "model.prior.tiles=false", "data.test=0.02", "n_samples=20"
    quick += ("+trainer.max_steps=2", "model.prior.members=2", "model.diffusion.members=1")
    call("train", "data=toy_linear", "seed=1", *quick).ok()  # on other rows, so labelled apart
    assert "Figure: runs/toys.png" in call("train", "experiment=card_toy", *quick).ok().out
    assert Image.open("runs/toys.png").size == (1560, 741)  # two rows of four
    assert pd.read_csv("runs/report.csv").data.str.split().str[0].nunique() == 8
