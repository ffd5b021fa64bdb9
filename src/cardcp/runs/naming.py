"""Where a job's results go in its run."""

import re
from pathlib import Path

from cardcp.runs.job import Job
from cardcp.runs.settings import CALIBRATION, SAMPLING, digest, select


def evaluation_folder(job: Job) -> Path:
    """Return the run itself, if the rows and the sampler are its own."""
    parts, sampler = [], job.settings["sampler"]
    if (name := input_name(job)) is not None:
        parts += [re.sub(r"[^\w-]", "_", Path(name).stem)[:40], job.data.fingerprint[:6]]
    if select(job.settings, SAMPLING) != select(job.run.read_config(), SAMPLING):
        options = [f"{key}{value}" for key, value in sampler.items() if key != "kind" and value]
        parts += [sampler["kind"], *options, f"n{job.settings['n_samples']}"]
    return job.run.path / "evaluation" / "-".join(parts) if parts else job.run.path


def calibration_folder(job: Job) -> Path:
    """Return `calibration/<method>-<score>-<alpha>`, with a hash if anything else is unusual."""
    settings = job.settings
    method, score = settings["method"]["kind"], settings["score"]["kind"]
    defaults = {
        "method": {"kind": method, **job.catalogue.defaults("method", method)},
        "score": {"kind": score, **job.catalogue.defaults("score", score)},
        "alpha": settings["alpha"],
        "empty": "never",
    }
    usual = select(job.run.read_config(), SAMPLING) | select(defaults, CALIBRATION)
    actual = select(settings, (*SAMPLING, *CALIBRATION))
    if input_name(job) is not None:
        actual |= {"rows": job.data.fingerprint, "test": job.data.test}
    suffix = "" if actual == usual else f"-{digest(actual, 6)}"
    return job.run.path / "calibration" / f"{method}-{score}-{settings['alpha']}{suffix}"


def input_name(job: Job) -> str | None:
    """Return the name of the file that the job's rows come from, unless they are the run's own."""
    return None if job.settings["input"] is None else Path(job.settings["input"]).absolute().name
