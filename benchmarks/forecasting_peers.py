"""NeuralForecast's NHITS and StatsForecast's ETS, on the test values of M4 and of tourism.

    pip install neuralforecast statsforecast
    python benchmarks/forecasting_peers.py ROOT m4_hourly=170 m4_weekly=150 australia_tourism=60

Each number is the CPU-seconds that NHITS may train for: give it what `cardcp-train` took. Both
train on all the values before the test. ROOT is the data root. It needs no cardcp.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MQLoss
from neuralforecast.models import NHITS
from statsforecast import StatsForecast
from statsforecast.models import AutoETS

SETS = {"m4_hourly": (48, 192, 24), "m4_weekly": (13, 156, 1), "australia_tourism": (8, 32, 4)}
LEVELS = [20, 40, 60, 80, 90]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def read(root: str, name: str) -> pd.DataFrame:
    frame = pd.read_csv(Path(root, "series", f"{name}.csv.gz"))
    if name == "australia_tourism":
        series = frame.groupby(["Region", "State", "Purpose"])
        return pd.DataFrame(
            {"unique_id": series.ngroup(), "ds": series.cumcount(), "y": frame.Trips}
        )
    return frame


def nhits(train: pd.DataFrame, horizon: int, context: int, steps: int) -> pd.DataFrame:
    keys = {"loss": MQLoss(level=LEVELS), "scaler_type": "robust", "start_padding_enabled": True}
    model = NHITS(horizon, context, max_steps=steps, windows_batch_size=256, **keys, **QUIET)
    fitted = NeuralForecast([model], freq=1)
    fitted.fit(train)
    return fitted.predict().rename(columns={"NHITS-median": "NHITS"})


def report(name: str, model: str, found: pd.DataFrame, test: pd.DataFrame, start: float) -> None:
    both = test.merge(found, on=["unique_id", "ds"])
    ends = [f"{model}-lo-{level}" for level in LEVELS[3::-1]]
    columns = [*ends, model, *(f"{model}-hi-{level}" for level in LEVELS[:4])]
    errors, levels = both.y.to_numpy()[:, None] - both[columns].to_numpy(), np.arange(1, 10) / 10
    wql = 2 * np.maximum(levels * errors, (levels - 1) * errors).mean(1).sum() / both.y.abs().sum()
    covered = both.y.between(both[f"{model}-lo-90"], both[f"{model}-hi-90"]).mean()
    seconds = time.process_time() - start
    print(
        f"{name}, {model}: wQL {wql:.4f}, 90% covers {covered:.1%}, {seconds:.0f} CPU-s", flush=True
    )


def main() -> None:
    torch.set_num_threads(1)
    for name, seconds in (argument.split("=") for argument in sys.argv[2:]):
        (horizon, context, season), frame = SETS[name], read(sys.argv[1], name)
        is_test = frame.groupby("unique_id").cumcount(ascending=False) < horizon
        train, test, costs = frame[~is_test], frame[is_test], []
        for steps in (1, 5, 35):  # to find the steps that fit, over which its rate then decays
            start = time.process_time()
            nhits(train, horizon, context, steps)
            costs.append(time.process_time() - start)
        steps, start = int(30 * float(seconds) / (costs[2] - costs[1])), time.process_time()
        report(name, "NHITS", nhits(train, horizon, context, steps), test, start)
        ets, start = StatsForecast([AutoETS(season_length=season)], freq=1), time.process_time()
        report(name, "AutoETS", ets.forecast(df=train, h=horizon, level=LEVELS), test, start)


if __name__ == "__main__":
    main()
