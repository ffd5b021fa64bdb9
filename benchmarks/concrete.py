"""The default model on Concrete, trained on all non-test rows: the mean of splits 0 to 4."""

from statistics import mean

from benchmarks.harness import Targets, trained

KEYS = ("prior_rmse", "rmse", "prior_crps", "crps", "prior_nll", "nll", "nll_card", "qice", "picp")


def main() -> None:
    print("split", *(f"{key:>10}" for key in KEYS))
    results = []
    for split in range(5):
        with trained("data=concrete", "data.calibration=0", f"data.split={split}") as run:
            results.append(run.metrics)
        print(f"{split:<5}", *(f"{results[-1][key]:10.3f}" for key in KEYS), flush=True)
    means = {key: mean(result[key] for result in results) for key in KEYS}
    print("mean ", *(f"{means[key]:10.3f}" for key in KEYS))

    targets = Targets()
    targets.check("RMSE", means["rmse"], high=4.6)
    targets.check("nll_card", means["nll_card"], high=2.95)
    targets.check("PICP", means["picp"], 0.92, 0.98)
    targets.finish()


if __name__ == "__main__":
    main()
