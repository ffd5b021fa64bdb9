"""`model=card_paper` in full, on two splits of Concrete and Yacht, and its cost. It resumes."""

import tempfile
from pathlib import Path
from statistics import median

import pandas as pd

from benchmarks.harness import Targets, kept, trained
from benchmarks.uci import peers
from benchmarks.uci.protocol import PROTOCOL, RUNS, published, show

METRICS = ["prior_rmse", "rmse", "nll_card", "qice", "picp"]


def seconds_to_fit() -> float:
    """Return the CPU seconds of the default's fit on Concrete's split 0, without imports."""
    with tempfile.TemporaryDirectory() as folder:
        return peers.run("cardcp", "concrete", 0, 2, Path(folder))["fit"]


def main() -> None:
    (folder := RUNS / ".paper").mkdir(parents=True, exist_ok=True)
    rows = {}
    for name in ("concrete", "yacht"):
        for split in range(2):
            keys = f"data={name}", f"data.split={split}", "model=card_paper"
            run = kept(folder / f"{name}-{split}", *keys, *PROTOCOL)
            rows[name, str(split)] = run.metrics | {"seconds": run.cpu_seconds}
        rows[name, "published"] = {key: published(key)[name] for key in METRICS[1:4]}
    table = pd.DataFrame(rows).T[[*METRICS, "seconds"]].astype(float)
    show(table)

    ours = []
    for _ in range(3):
        with trained("data=concrete", *PROTOCOL) as run:
            ours.append(run.cpu_seconds)
    print(f"model=card on Concrete, the whole command: {median(ours):.1f} s")
    fit, paper = median(seconds_to_fit() for _ in range(3)), table.seconds["concrete"].min()
    print(f"model=card on Concrete, the fit alone: {fit:.1f} s")
    targets = Targets()
    targets.check("card_paper's command over the default's", paper / median(ours), 100)
    targets.check("card_paper's command over the default's fit", paper / fit, 100)
    targets.finish()


if __name__ == "__main__":
    main()
