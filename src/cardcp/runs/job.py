"""From a command's request to a job: checked settings, loaded data, and their folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cardcp.conformal.methods import Method
from cardcp.data.base import DataModule
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import CardcpError, UnsuitableError, check_count, check_number, warn
from cardcp.progress import Progress
from cardcp.runs import settings as keys
from cardcp.runs.catalogue import Catalogue
from cardcp.runs.folder import RunFolder
from cardcp.runs.settings import Settings
from cardcp.training.fitter import Hardware

N_SAMPLES = {"regression": 1000, "classification": 100}


@dataclass(frozen=True)
class Request:
    """One job of a command.

    Attributes:
        named: The keys and groups that its user named.
        launch: Shared by the jobs of a sweep, and by no others.
        in_sweep: Whether a key may be meant for other jobs.
        workers: How many jobs share this machine's cores.
    """

    settings: Settings
    named: list[str]
    launch: str
    in_sweep: bool
    catalogue: Catalogue
    progress: Progress
    workers: int = 1


@dataclass(frozen=True)
class Job:
    """Resolved settings, which of them were chosen automatically, and what they lead to."""

    settings: Settings
    automatic: list[str]
    launch: str
    data: DataModule
    run: RunFolder
    hardware: Hardware
    catalogue: Catalogue
    progress: Progress

    def build(self, group: str, *args: Any, **extra: Any) -> Any:
        return self.catalogue.build(self.settings, group, *args, **extra)

    def sampling(self) -> Sampling:
        return Sampling(self.build("sampler"), self.settings["n_samples"])

    def calibrator(self) -> Method:
        """Return a calibrator that has yet to see any rows."""
        score = self.build("score", alpha=self.settings["alpha"], empty=self.settings["empty"])
        return self.build("method", score, self.settings["seed"])

    def check_run_matches(self) -> None:
        mismatches = self.run.mismatches(self.settings, self.data.fingerprint)
        if mismatches:
            listed = "".join(f"\n  {mismatch}" for mismatch in mismatches[:6])
            raise CardcpError(
                f"{self.run.path} holds a run with other settings or data:{listed}\n"
                "Choose another folder with run=, or train again in this one with overwrite=true."
            )


def prepare(request: Request, *, retraining: bool = False) -> Job:
    """Check everything that can be checked before any work starts. Nothing is written."""
    asked, catalogue = _with_inherited(request, retraining), request.catalogue
    check_number("alpha", asked["alpha"], below=1)
    check_count("seed", asked["seed"], least=0)
    hardware = Hardware(**{key: value for key, value in asked["trainer"].items() if key != "kind"})

    for key in ("root", "path"):  # the run must find them from any working directory
        if asked["data"][key] is not None:
            asked = keys.updated(asked, {f"data.{key}": str(Path(asked["data"][key]).absolute())})
    data: DataModule = catalogue.build(asked, "data")
    data.progress = request.progress
    data.setup()
    if not data.trains:
        if "model" in request.named and asked["model"]["kind"] not in ("logits", "prior"):
            raise UnsuitableError("data=logits holds a model's outputs already. Leave out model=.")
        asked = asked | {"model": {"kind": "logits"}, "backbone": {"kind": "auto"}}
    elif asked["model"]["kind"] == "logits" and "model" not in request.named:
        asked = asked | {key: request.settings[key] for key in ("model", "backbone")}

    model = catalogue.cls("model", asked["model"]["kind"])
    automatic = {"n_samples": N_SAMPLES[data.task]} | model.automatic(asked, data)
    settings = keys.updated(catalogue.resolve(asked, automatic), {"data.task": data.task})
    filled = keys.filled_in(asked, settings)
    job = Job(
        settings,
        filled,
        request.launch,
        data,
        RunFolder.of(settings),
        hardware,
        catalogue,
        request.progress,
    )
    job.sampling()
    given, kept = keys.flatten(request.settings), keys.flatten(settings)
    idle = [key for key in request.named if given.get(key) is not None and key not in kept]
    if idle and not request.in_sweep:
        warn(f"This model, sampler, method and score do not use {', '.join(idle)}.")
    job.calibrator().check_fits(data.preprocessing.task, model.gives_distribution)
    return job


def _with_inherited(request: Request, retraining: bool) -> Settings:
    asked = request.settings
    if asked["run"] is None or not RunFolder.of(asked).started:
        return asked
    stored = RunFolder.of(asked).read_config()
    if retraining:  # what suited the old data or model is chosen afresh
        stored = keys.left_open(stored, stored["automatic"])
    return keys.inherit(stored, asked, request.named)
