"""The torchmetrics classes: known answers, any batches, and two ranks."""

import math
import multiprocessing
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics import Metric

from cardcp import CardcpError
from cardcp.distributions.draws import Draws
from cardcp.metrics import CRPS, PICP, QICE, Coverage, EnergyScore, SetSize, regression
from cardcp.prediction import NumberPrediction

ROWS = 23
random = np.random.default_rng(0)
DRAWS, Y = random.normal(size=(ROWS, 20, 3)), 1.5 * random.normal(size=(ROWS, 3))
ENDS, SETS = np.sort(DRAWS[:, :2].swapaxes(1, 2) * 3), random.random((ROWS, 4)) < 0.7
CASES = [
    *((kind, DRAWS, Y) for kind in (CRPS, EnergyScore, QICE, PICP)),
    (QICE, DRAWS[..., 0], Y[:, 0]),
    (Coverage, ENDS, Y),
    (Coverage, SETS, random.integers(0, 4, ROWS)),
    (Coverage, SETS, random.integers(0, 2, (ROWS, 4))),
    (SetSize, ENDS),
    (SetSize, SETS),
]


def test_metrics_of_draws_by_hand():
    assert isinstance(CRPS(), Metric)
    assert CRPS()([[0.0, 2.0], [1.0, 1.0]], [5.0, 0.0]) == (3 + 1) / 2
    assert EnergyScore()([[[0.0, 0], [6, 8]]], [[-3.0, -4]]) == (5 + 15) / 2 - 10 / 2
    grid = torch.linspace(0, 100, 101).expand(10, -1)
    assert QICE()(grid, torch.arange(5, 100, 10)) == 0
    assert QICE()(grid, torch.full((10,), 500)).item() == pytest.approx((0.9 + 9 * 0.1) / 10)
    assert PICP()(grid[:4], [2, 3, 97, 98]) == 0.5


def test_errors_of_two_targets_do_not_cancel_in_qice():
    grid = torch.linspace(0, 100, 101)[None, :, None].expand(5, -1, 2)
    low = torch.arange(5, 50, 10)
    assert QICE()(grid, torch.stack([low, low + 50], 1)).item() == pytest.approx(0.1)


def test_metrics_of_regions_by_hand():
    sets = torch.tensor([[1, 0, 0], [1, 1, 0], [0, 0, 0], [1, 1, 1]]).bool()
    assert Coverage()(sets, [0, 2, 1, 2]) == 0.5
    assert Coverage()(sets, [[1, 1, 0], [0, 1, 0], [0, 0, 0], [1, 0, 1]]) == 0.75
    assert SetSize()(sets) == 1.5
    ends = [[0.0, 1], [2, 5], [3, 1], [0, 4]]
    assert Coverage()(ends, [1, 1.9, 2, 0]) == 0.5
    assert SetSize()(ends) == (1 + 3 + 0 + 4) / 4
    boxes = [[[0.0, 2], [0, 3]]] * 2
    assert (Coverage()(boxes, [[1, 1], [1, 4]]), SetSize()(boxes)) == (0.5, 6)
    whole = [[-math.inf, math.inf]]
    assert (Coverage()(whole, [7.0]), SetSize()(whole)) == (1, math.inf)


def test_the_classes_agree_with_a_runs_metrics():
    draws, y = torch.from_numpy(DRAWS), torch.from_numpy(Y)
    prediction = NumberPrediction(y, y[:, 0], None, Draws(draws))
    stored = regression.summary(regression.by_row(prediction, y))
    for name, kind in {"crps": CRPS, "energy": EnergyScore, "qice": QICE, "picp": PICP}.items():
        assert kind()(draws, y).item() == pytest.approx(stored[name], rel=1e-12)


@given(st.sampled_from(CASES), st.lists(st.integers(0, ROWS), max_size=5), st.booleans())
def test_any_batches_give_the_same_value(case, cuts, by_call):
    kind, *arguments = case
    metric = kind()
    for batch in zip(*(np.split(each, sorted(cuts)) for each in arguments), strict=True):
        (metric if by_call else metric.update)(*batch)
    assert metric.compute().item() == pytest.approx(kind()(*arguments).item(), rel=1e-12)


def test_sums_stay_exact_in_a_model_of_low_precision():
    metric = SetSize().to(torch.bfloat16)
    for _ in range(3):
        metric.update(torch.tensor([[0.0, 1.0]] * 257 + [[0.0, 2.0]], dtype=torch.bfloat16))
    assert metric.compute().item() == 259 / 258


@pytest.mark.parametrize("case", [*CASES[:6], *CASES[-2:]], ids=lambda case: case[0].__name__)
def test_no_tensor_is_made_on_the_wrong_device(case):
    kind, *arguments = case
    value = kind().to("meta")(*(torch.from_numpy(each).to("meta") for each in arguments))
    assert value.device.type == "meta"


def on_one_rank(rank, store, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    values = []
    for cut in (5, ROWS):  # with the second, one rank has no rows
        for kind, *arguments in CASES:
            metric, shard = kind(), [np.split(each, [cut])[rank] for each in arguments]
            for start in range(0, len(shard[0]), 4):
                metric.update(*(each[start : start + 4] for each in shard))
            values.append(metric.compute().item())
    results.put(values)
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_ranks_with_uneven_shards_give_the_value_of_all_rows(tmp_path):
    context = multiprocessing.get_context("spawn")  # a fork hangs once torch has started threads
    results = context.Queue()
    ranks = [
        context.Process(target=on_one_rank, args=(rank, tmp_path / "store", results), daemon=True)
        for rank in range(2)
    ]
    for rank in ranks:
        rank.start()
    expected = [kind()(*arguments).item() for kind, *arguments in CASES]
    for _ in ranks:
        assert results.get(timeout=120) == pytest.approx(2 * expected, rel=1e-12)
    for rank in ranks:
        rank.join()


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (CRPS, (Y[:, 0], Y[:, 0]), r"draws have shape \(23,\)"),
        (CRPS, (DRAWS[:, :1], Y), "two or more draws"),
        (QICE, (DRAWS, Y[:, 0]), r"Give y in the shape \(23, 3\)"),
        (PICP, (DRAWS[..., 0].T, Y[:, 0]), r"draws of shape \(20, 23\)"),
        (EnergyScore, (DRAWS[..., 0], Y), r"Give y in the shape \(23,\)"),
        (Coverage, (ENDS, Y[:5]), r"ends of shape \(23, 3, 2\)"),
        (Coverage, (SETS, np.full(ROWS, 4)), "from 0 to 3"),
        (Coverage, (SETS, np.full(ROWS, 0.5)), "whole number"),
        (Coverage, (SETS, np.full((ROWS, 4), 2)), "0 and 1"),
        (SetSize, (SETS.astype(float),), "Give sets as bools"),
    ],
)
def test_wrong_shapes_are_refused(kind, arguments, message):
    with pytest.raises(CardcpError, match=message):
        kind()(*arguments)


def test_the_pure_functions_import_neither_torchmetrics_nor_lightning():
    code = "import sys, cardcp.targets; print({'torchmetrics', 'lightning'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_example_in_the_docs(capsys):
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text(encoding="utf-8")
    exec(re.search("```python\n(.*?)```", page, re.S)[1], {})
    crps, coverage, length = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert crps < 40 and coverage > 0.8 and length < 250
