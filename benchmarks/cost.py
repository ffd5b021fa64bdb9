"""CPU time of `model=card` against `model=card_paper` on one Concrete split, on one thread.

The paper's recipe is run whole but for its 5,000 diffusion epochs. Their cost is the slope between
two short runs.
"""

import time
from statistics import median

import torch

from benchmarks.harness import Finished, Targets, trained
from cardcp.diffusion.samplers import Ancestral, ProbabilityFlow, Sampler
from cardcp.diffusion.sampling import Sampling
from cardcp.prediction import NumberPrediction

SPLIT = ("data=concrete", "data.calibration=0", "trainer=cpu")
FEW, MORE, ALL = 25, 425, 5000


def drawing_seconds(run: Finished, sampler: Sampler, repeats: int) -> float:
    """From raw test rows to 1,000 draws for each."""
    model, data = run.load()
    times = []
    for _ in range(repeats):
        start = time.process_time()
        prediction = model.predict(data.test_rows.x, Sampling(sampler, 1000))
        assert isinstance(prediction, NumberPrediction) and prediction.distribution is not None
        assert prediction.distribution.draws.shape == (103, 1000, 1)
        times.append(time.process_time() - start)
    return median(times)


def command_seconds(*arguments: str) -> float:
    with trained(*SPLIT, *arguments) as run:
        return run.cpu_seconds


def main() -> None:
    torch.set_num_threads(1)
    with trained(*SPLIT, "model=card") as run:
        ours = median([run.cpu_seconds, *(command_seconds("model=card") for _ in range(2))])
        flow = drawing_seconds(run, ProbabilityFlow(16), repeats=9)
        own_steps = drawing_seconds(run, Ancestral(), repeats=1)
    with trained(*SPLIT, "model=card_paper", f"model.diffusion.epochs={FEW}") as run:
        paper_steps = drawing_seconds(run, Ancestral(), repeats=1)
        rest = run.cpu_seconds
    short = ("model=card_paper", "model.prior.epochs=1", "sampler=ode")
    few, more = (command_seconds(*short, f"model.diffusion.epochs={n}") for n in (FEW, MORE))
    epoch = (more - few) / (MORE - FEW)
    paper = rest + epoch * (ALL - FEW)

    print(f"model=card, whole command:        {ours:8.1f} s")
    print(f"model=card_paper, whole command:  {paper:8.1f} s ({epoch:.4f} s an epoch)")
    print(f"103 × 1,000 draws, ODE:           {flow:8.3f} s")
    print(f"  1,000 ancestral steps, card:    {own_steps:8.1f} s")
    print(f"  the same, card_paper's network: {paper_steps:8.1f} s")
    targets = Targets()
    targets.check("card_paper over card", paper / ours, low=40)
    targets.check("ancestral over ODE, the same network", own_steps / flow, low=1000)
    targets.check("ancestral over ODE, the paper's network", paper_steps / flow, low=1000)
    targets.finish()


if __name__ == "__main__":
    main()
