"""`logger=wandb`: a wandb run for each job, which a resumed job continues.

wandb's own files go to `<run>/wandb`, where they outlast a run that diverges. Which wandb run is a
job's is kept under `<run>/logs`, and so is forgotten when the model is.
"""

import hashlib
import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import wandb
from lightning.pytorch.loggers import Logger
from PIL import Image

from cardcp import files
from cardcp.errors import CardcpError, DivergenceError, UnsuitableError
from cardcp.report.canvas import Plot, styled
from cardcp.report.plots import calibration_plots, model_plots
from cardcp.report.run_results import RunResults
from cardcp.report.sweep.results import data_label
from cardcp.tracking.csv_files import read_curves, stage_of
from cardcp.tracking.loggers import JobInfo, JobLogger
from cardcp.tracking.wandb_session import start
from cardcp.words import STAGES

NAMES_A_LEVEL = re.compile(r"(^|/)(coverage_class|(n|coverage|size)_segment)_")
OUR_WORDS = ("method", "score")  # any other metric that is text may quote the data


class WandbLogger(Logger, JobLogger):
    """Each stage counts its steps from 0, so it has its own axis.

    Without `details`, nothing is sent that shows a row, or names a class, segment or level.
    """

    name, version = "", ""

    def __init__(
        self, project: Any, entity: Any, group: Any, tags: Any, details: Any = False
    ) -> None:
        super().__init__()
        if not isinstance(details, bool):
            raise CardcpError(f"logger.details is {details!r}. Set it to true or false.")
        self.details = details
        self.keys = {"project": project, "entity": entity, "group": group}
        for key, value in self.keys.items():
            if isinstance(value, list | dict):
                raise CardcpError(f"logger.{key} is {value}. Set it to one name.")
        self.tags = [str(t) for t in (tags if isinstance(tags, list) else [tags]) if t is not None]
        self._open: wandb.Run | None = None
        self._needs_curves = False

    def start_job(self, job: JobInfo) -> None:
        self.job, group = job, os.environ.get("WANDB_RUN_GROUP") or f"{job.command}-{job.launch}"
        self._known = self._continued() or {"id": None, "group": group, "finished": False}
        if not self._known["finished"] or job.command == "evaluate":
            self._run()

    def start_training(self, curves: Path) -> None:
        """Whatever was finished is of an older model."""
        for path in self.job.run.glob("logs/wandb-*.json"):
            if files.read_json(path).get("finished"):
                files.remove(path)
        self._run()
        self._replay(curves)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The run's config holds the job's settings."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        axis = {f"{stage}/step": (step or 0) + 1} if (stage := stage_of(metrics)) else {}
        self._run().log({**metrics, **axis})

    def log_results(self, run_results: RunResults, metrics: Mapping[str, Any]) -> None:
        if self._open is None:  # a rerun, with nothing new to say
            return
        self._replay(self.job.run / "logs")  # if another job trained the model
        if self.details:
            self._open.log(_plots(run_results))
        self._open.summary.update(dict(metrics) if self.details else _aggregates(metrics))
        self._remember(finished=True)

    def end_job(self, status: str, error: Exception | None) -> None:
        if self._open is not None:
            reason = "" if error is None else type(error).__name__
            if error and (self.details or isinstance(error, DivergenceError | UnsuitableError)):
                reason = str(error)  # any other error may quote a cell
            self._open.summary.update({"status": status, "reason": reason})
            if status == "stopped":
                self._open.mark_preempting()
            self._open.finish(exit_code=int(status in ("failed", "stopped")))

    def _run(self) -> wandb.Run:
        if self._open is None:
            job, known = self.job, self._known
            # Hydra reads a name such as 2026 as a number.
            keys = {key: str(value) for key, value in self.keys.items() if value is not None}
            self._open = run = start(
                **{"group": known["group"]} | keys,
                dir=Path(os.environ.get("WANDB_DIR") or job.run).absolute(),
                tags=self.tags or None,
                id=known["id"],
                name=self._name(),
                job_type=job.command,
                config={**job.settings, "run": str(job.run), "command": job.command},
            )
            for stage in STAGES:
                run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
            self._needs_curves, known["id"] = run.id != known["id"], None if run.offline else run.id
            self._remember(finished=False)
        return self._open

    def _replay(self, folder: Path) -> None:
        """Give a new wandb run the curves that were logged before it began."""
        for path in sorted(folder / f"{s}.csv" for s in STAGES) if self._needs_curves else ():
            for row in read_curves(path):
                self._run().log({f"{path.stem}/{k}": float(v) for k, v in row.items() if v})
        self._needs_curves = False

    def _continued(self) -> dict[str, Any] | None:
        if not self._path().exists():
            return None
        known, job = files.check_version(self._path(), files.read_json(self._path())), self.job
        anew = job.settings["overwrite"] and known["finished"] and known["launch"] != job.launch
        return None if anew else known

    def _remember(self, *, finished: bool) -> None:
        now = {"format_version": files.FORMAT_VERSION, "launch": self.job.launch}
        files.write_json(self._path(), self._known | now | {"finished": finished})

    def _path(self) -> Path:
        """Training and calibrating to the same end are one job."""
        job = self.job
        asked = [job.settings.get(key) for key in ("model", "backbone", "seed", "input")]
        asked += [self.keys["project"], self.keys["entity"], job.command == "evaluate"]
        code = hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:6]
        return job.run / "logs" / f"wandb-{job.name}-{code}.json"

    def _name(self) -> str:
        settings = self.job.settings
        model, method, score = (settings[key]["kind"] for key in ("model", "method", "score"))
        repeat = f"split{settings['data']['split']}-seed{settings['seed']}"
        end = "evaluate" if self.job.command == "evaluate" else f"{method}-{score}"
        return f"{data_label(settings)}-{model}-{repeat}-{end}"


def _aggregates(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in metrics.items()
        if not NAMES_A_LEVEL.search(key)
        and (not isinstance(value, str) or key.rpartition("/")[2] in OUR_WORDS)
    }


def _plots(run_results: RunResults) -> dict[str, list[wandb.Image]]:
    def image(plot: Plot, lead: str = "") -> wandb.Image:
        return wandb.Image(Image.open(io.BytesIO(plot.png())), caption=lead + plot.caption)

    with styled():
        model = [image(plot) for plot in model_plots(run_results)]
        coverage = [
            image(plot, f"{result.name}: ")
            for result in run_results.calibrations
            for plot in calibration_plots(run_results, result)
        ]
    named = {"plots/model": model, "plots/calibration": coverage}
    return {name: images for name, images in named.items() if images}
