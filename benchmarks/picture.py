"""Draws the README's picture, docs/eight_gaussians.png."""

import torch
from matplotlib.figure import Figure

from benchmarks.harness import ROOT, trained
from cardcp.conformal.regions import Intervals
from cardcp.diffusion.samplers import ProbabilityFlow
from cardcp.diffusion.sampling import Sampling
from cardcp.prediction import NumberPrediction
from cardcp.report.canvas import BLUE, ORANGE, PALE
from cardcp.runs.calibrators import load_calibrator
from cardcp.runs.registry import Registry


def main() -> None:
    with trained("data=toy_8gaussians", "score=density") as run:
        model, data = run.load()
        method, _ = load_calibrator(run.folder / "calibration/cp-density-0.1", Registry())
    x, y = data.test_rows
    prediction = model.predict(x, Sampling(ProbabilityFlow(16), 2))
    region = method.predict(prediction)
    assert isinstance(prediction, NumberPrediction) and isinstance(region, Intervals)
    assert prediction.distribution is not None and prediction.prior_mean is not None

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, 3, sharex=True, sharey=True)
    covered, order = region.covers(y).double().mean(), x[:, 0].argsort()
    titles = "Test rows, and f_φ", "CARD: one draw a row", f"90% regions: {covered:.1%} covered"
    for axes, title in zip(panels, titles, strict=True):
        axes.scatter(x, y, 10, PALE, linewidths=0)
        axes.set(title=title, xlabel="x", xticks=[], yticks=[])
    panels[0].set_ylabel("y")
    panels[0].plot(x[order], prediction.prior_mean[order], color=ORANGE)
    panels[1].scatter(x, prediction.distribution.draws[:, 0], 3, BLUE, linewidths=0)
    pieces = [region.pieces(row) for row in range(len(x))]
    places = x[:, 0].repeat_interleave(torch.tensor([len(each) for each in pieces]))
    panels[2].vlines(places, torch.cat(pieces)[:, 0], torch.cat(pieces)[:, 1], BLUE, linewidth=0.5)
    figure.savefig(ROOT / "docs/eight_gaussians.png", dpi=110)


if __name__ == "__main__":
    main()
