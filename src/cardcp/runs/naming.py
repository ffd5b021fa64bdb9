"""Where a job's results go in its run."""

import re
from pathlib import Path
from typing import Any

from cardcp.conformal.online import Online
from cardcp.data.rows import Rows, fingerprint
from cardcp.runs.job import Job
from cardcp.runs.settings import CALIBRATION, SAMPLING, digest, select


def evaluation_folder(job: Job) -> Path:
    """Return `evaluation/<name>`, or the run's folder if the rows and the sampler are its own."""
    parts, sampler = [], job.settings["sampler"]
    if (name := input_name(job)) is not None:
        parts += [_stem(name), digest({"rows": job.data.fingerprint}, 6)]
    if select(job.settings, SAMPLING) != select(job.run.read_config(), SAMPLING):
        options = [f"{key}{value}" for key, value in sampler.items() if key != "kind" and value]
        parts += [sampler["kind"], *options, f"n{job.settings['n_samples']}"]
    return job.run.path / "evaluation" / "-".join(parts) if parts else job.run.path


def without_hash(evaluation: str, rows: str | None) -> str:
    """Return an evaluation folder's name without the hash, given the name of its input file."""
    return evaluation if rows is None else _stem(rows) + evaluation[len(_stem(rows)) + 7 :]


def calibration_folder(job: Job) -> Path:
    """Return `calibration/<name>`: the user's, or `<method>-<score>-<alpha>` and maybe a hash."""
    settings = job.settings
    if settings["name"] is not None:
        return job.run.path / "calibration" / str(settings["name"])
    method, score = settings["method"]["kind"], settings["score"]["kind"]
    defaults = {
        "method": {"kind": method, **job.registry.defaults("method", method)},
        "score": {"kind": score, **job.registry.defaults("score", score)},
        "alpha": settings["alpha"],
        "empty": "never",
    }
    usual = select(job.run.read_config(), SAMPLING) | select(defaults, CALIBRATION)
    actual = calibration_request(job)
    actual.pop("sources", None)  # an edited score or method replaces its calibration
    suffix = "" if actual == usual else f"-{digest(actual, 6)}"
    return job.run.path / "calibration" / f"{method}-{score}-{settings['alpha']}{suffix}"


def calibration_request(job: Job) -> dict[str, Any]:
    """Return the values that identify a calibration. Those of an online one omit its rows."""
    asked = select(job.settings, (*SAMPLING, *CALIBRATION))
    if job.shift is not None:
        asked["method.shift"] = fingerprint(Rows(job.shift, job.shift[:, 0]))
    if isinstance(job.calibrator(), Online):
        return asked
    if input_name(job) is not None:
        asked |= {"rows": job.data.fingerprint, "test": job.data.test}
    sources = job.registry.sources(job.settings, (*SAMPLING, *CALIBRATION))
    return asked | ({"sources": sources} if sources else {})


def _stem(name: str) -> str:
    return re.sub(r"[^\w-]", "_", Path(name).stem)[:40]


def input_name(job: Job) -> str | None:
    """Return the name of the file that the job's rows come from, unless they are the run's own."""
    return None if job.settings["input"] is None else Path(job.settings["input"]).absolute().name
