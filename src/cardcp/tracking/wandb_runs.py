"""One wandb run for each job, through Lightning's `WandbLogger`.

That logger alone never ends its run, so a sweep's jobs would mix. It also forgets the run's id when
the job is resumed, and waits at a prompt if there is no login.
"""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch.loggers import WandbLogger
from PIL import Image

from cardcp import files
from cardcp.errors import CardcpError, DivergenceError, UnsuitableError, warn
from cardcp.report.canvas import styled
from cardcp.report.plots import calibration_plots, model_plots
from cardcp.report.run_results import RunResults
from cardcp.report.sweep.results import data_label
from cardcp.tracking.csv_files import read_curves
from cardcp.words import OF_A_CLASS, STAGES

NAMES_A_VALUE = re.compile(rf"(^|/)((coverage_class|(n|coverage|size)_segment)_|{OF_A_CLASS}$)")
SAFE_TEXT = ("method", "score")  # any other metric that is text may quote the data
SECONDS_TO_CONNECT = 15
_unreachable: list[str] = []  # why wandb's server failed, so that this process tries it only once


@dataclass(frozen=True)
class JobInfo:
    """Which job is being logged.

    Attributes:
        run: The run's folder.
        settings: The job's resolved settings.
        launch: Shared by the jobs of a sweep, and by no others.
        command: `train`, `calibrate` or `evaluate`.
        name: The name of its calibration or evaluation, which tells the jobs of one run apart.
    """

    run: Path
    settings: Mapping[str, Any]
    launch: str
    command: str
    name: str


class WandbRun:
    """Starts, resumes and ends a logger's run. `<run>/logs/wandb-*.json` records it for the job.

    Without `logger.details`, nothing is sent that shows a row, or names a class or a segment.
    """

    def __init__(self, job: JobInfo, logger: WandbLogger) -> None:
        self.job, self.logger, self.started, self.lacks_curves = job, logger, False, False
        self.details = job.settings["logger"].get("details", False)
        if not isinstance(self.details, bool):
            raise CardcpError(f"logger.details is {self.details!r}. Set it to true or false.")
        self.given = _arguments(logger)
        # `train` and `calibrate` share a wandb run if they make the same calibration.
        asked = [job.settings.get(key) for key in ("model", "backbone", "seed", "input")]
        asked += [self.given["project"], self.given.get("entity"), job.command == "evaluate"]
        code = hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:6]
        self.path = job.run / "logs" / f"wandb-{job.name}-{code}.json"
        group = os.environ.get("WANDB_RUN_GROUP") or f"{job.command}-{job.launch}"
        self.record: dict[str, Any] = {"id": None, "group": group, "finished": False}
        if self.path.exists():
            old = files.check_version(self.path, files.read_json(self.path))
            if not (job.settings["overwrite"] and old["finished"] and old["launch"] != job.launch):
                self.record = old

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the run open for the job. A rerun of a finished job starts none."""
        if not self.record["finished"] or self.job.command == "evaluate":
            self._start()
        status, reason = "stopped", ""
        try:
            yield
            status = "done"
        except Exception as error:
            status = "skipped" if isinstance(error, UnsuitableError) else "failed"
            quotes_no_cell = isinstance(error, DivergenceError | UnsuitableError)
            reason = str(error) if self.details or quotes_no_cell else type(error).__name__
            raise
        finally:
            if self.started:
                run = self.logger.experiment
                run.summary.update({"status": status, "reason": reason})
                if status == "stopped":
                    run.mark_preempting()
                run.finish(exit_code=int(status in ("failed", "stopped")))

    def start_training(self, curves: Path) -> None:
        """Delete the records of an older model's finished jobs, and send the curves so far."""
        for path in self.job.run.glob("logs/wandb-*.json"):
            if files.read_json(path).get("finished"):
                files.remove(path)
        if not self.started:
            self._start()
        self._send_curves(curves)

    def log_results(self, run_results: RunResults, metrics: Mapping[str, Any]) -> None:
        """Send the summary, a table of the model and one of its calibrations, and perhaps plots."""
        if not self.started:
            return
        self._send_curves(self.job.run / "logs")  # if another job trained the model
        model = {"name": self.job.settings["model"]["kind"], **run_results.evaluations[0].metrics}
        calibrations = [{"name": each.name, **each.metrics} for each in run_results.calibrations]
        for key, rows in {"evaluation": [model], "calibrations": calibrations}.items():
            if rows:
                table = pd.DataFrame([{"name": row["name"]} | self._allowed(row) for row in rows])
                self.logger.log_table(f"tables/{key}", dataframe=table)
        if self.details:
            self._send_plots(run_results)
        self.logger.experiment.summary.update(self._allowed(metrics))
        self._write_record(finished=True)

    def _start(self) -> None:
        job, settings = self.job, self.job.settings
        model, method, score = (settings[key]["kind"] for key in ("model", "method", "score"))
        repeat = f"split{settings['data']['split']}-seed{settings['seed']}"
        end = "evaluate" if job.command == "evaluate" else f"{method}-{score}"
        defaults = {
            "name": f"{data_label(settings)}-{model}-{repeat}-{end}",
            "group": self.record["group"],
            "job_type": job.command,
            "config": {**settings, "run": str(job.run), "command": job.command},
            "allow_val_change": True,  # a job may resume on other hardware
        }
        keys = defaults | self.given
        if (folder := Path(keys["dir"])) == job.run / "logs":  # it is deleted if training diverges
            folder = Path(os.environ.get("WANDB_DIR") or job.run)
        keys["dir"] = folder.absolute()  # wandb's process may have another working folder
        run = _connect(self.logger, keys, self.record["id"])
        self.started, self.lacks_curves = True, run.id != self.record["id"]
        self.record["id"] = None if run.offline else run.id
        self._write_record(finished=False)

    def _write_record(self, *, finished: bool) -> None:
        now = {"format_version": files.FORMAT_VERSION, "launch": self.job.launch}
        files.write_json(self.path, self.record | now | {"finished": finished})

    def _allowed(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        if self.details:
            return dict(metrics)
        return {key: value for key, value in metrics.items() if not _may_quote_data(key, value)}

    def _send_curves(self, folder: Path) -> None:
        """Give a new wandb run the curves that were logged before it began."""
        for stage in STAGES if self.lacks_curves else ():
            for row in read_curves(folder / f"{stage}.csv"):
                step = int(row.pop("step")) - 1
                values = {f"{stage}/{key}": float(cell) for key, cell in row.items() if cell}
                self.logger.log_metrics(values, step)
        self.lacks_curves = False

    def _send_plots(self, run_results: RunResults) -> None:
        named = {"plots/model": model_plots(run_results)}
        for result in run_results.calibrations:
            named[f"plots/{result.name}"] = calibration_plots(run_results, result)
        with styled():
            for key, lazy in named.items():
                if plots := list(lazy):
                    images = [Image.open(io.BytesIO(plot.png())) for plot in plots]
                    self.logger.log_image(key, images, caption=[plot.caption for plot in plots])


def _may_quote_data(key: str, value: Any) -> bool:
    is_free_text = isinstance(value, str) and key.rpartition("/")[2] not in SAFE_TEXT
    return is_free_text or bool(NAMES_A_VALUE.search(key))


def _arguments(logger: WandbLogger) -> dict[str, Any]:
    """Return the user's arguments of `wandb.init`, with names as text: Hydra makes 2026 an int."""
    keys = {key: value for key, value in logger._wandb_init.items() if value not in (None, [])}
    for key in keys.keys() & {"project", "entity", "group"}:
        if isinstance(keys[key], list | dict):
            raise CardcpError(f"logger.{key} is {keys[key]}. Set it to one name.")
        keys[key] = str(keys[key])
    if (tags := keys.get("tags")) is not None:
        keys["tags"] = [*map(str, tags if isinstance(tags, list) else [tags])]
    return keys


def _connect(logger: WandbLogger, keys: dict[str, Any], resumed: str | None) -> Any:
    """Start the logger's run and return it. It is offline without a login or a server."""
    import wandb  # it takes a second, which the other loggers need not wait for

    def start(quietly: str, **more: Any) -> Any:
        settings = {"console": "off", "init_timeout": SECONDS_TO_CONNECT, quietly: True}
        logger._wandb_init = {"settings": settings} | keys | more
        return logger.experiment

    mode, why = "offline" if logger._offline else keys.get("mode") or configured_mode(), None
    if mode not in ("offline", "dryrun", "disabled"):
        why = "There is no wandb login (run wandb login, or set WANDB_API_KEY)"
        try:
            if not _unreachable and wandb.login(prompt=False, verify=False):
                return start("quiet", id=keys.get("id", resumed))
        except wandb.Error as error:
            _unreachable.append(f"wandb could not start online ({_brief(error)})")
    try:  # with a new id, since offline folders that share one replace each other on upload
        run = start("silent", mode=mode if mode == "disabled" else "offline", resume=None)
    except (wandb.Error, ValueError) as error:
        raise CardcpError(
            f"wandb did not start ({_brief(error)}). Check the keys under logger."
        ) from error
    if why:
        why, folder = next(iter(_unreachable), why), run.settings.sync_dir
        warn(f"{why}, so this job logs offline. Upload it with: wandb sync {folder}")
    return run


def configured_mode() -> str:
    """Return the mode in `WANDB_MODE`, or in wandb's own settings."""
    import wandb

    return wandb.setup().settings.mode


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
