"""Reusing another run's f_φ, and checking new rows against those that a model trained on."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cardcp import files
from cardcp.data.trained_on import TrainedOn
from cardcp.errors import CardcpError, UnsuitableError, warn
from cardcp.models.base import Model
from cardcp.models.weights import file_digest
from cardcp.runs import migration, storage
from cardcp.runs.folder import RunFolder
from cardcp.runs.settings import Settings, flatten, updated
from cardcp.runs.tensors import read_tensors, write_tensors

if TYPE_CHECKING:
    from cardcp.data.base import Data
    from cardcp.data.new_rows import NewRows
    from cardcp.runs.job import Job

TRAINED_ON = "trained_on.safetensors"


def record_rows(job: "Job") -> None:
    """Store enough of the training rows and their groups to recognise them in another table."""
    data, column = job.data, getattr(job.data, "group", None)
    groups = None if column is None else job.table.frame[column].iloc[job.table.parts[0]]
    known = TrainedOn.of(data.train_rows, groups) if data.learns else TrainedOn()
    write_tensors(job.run.path / TRAINED_ON, vars(known))


def trained_on(folder: Path) -> TrainedOn:
    """Read a run's or a saved estimator's record of its training rows. It is empty if missing."""
    path = folder / TRAINED_ON
    return TrainedOn(**migration.trained_on(read_tensors(path) if path.exists() else {}))


def check_unseen_rows(data: "NewRows", run: RunFolder) -> None:
    """Refuse to calibrate on the model's training rows or groups, and warn of testing on them."""
    known, column = trained_on(run.path), run.read_config()["data"].get("group")
    labels = data.labels(str(column)) if len(known.groups) else None
    if column is not None and labels is None:
        lacks = f"{data.path} has no column {column}"
        why = lacks if len(known.groups) else f"{run.path} has no record of its groups"
        warn(f"{why}, so these rows are taken to be of groups that the model never trained on.")
    groups = [None if labels is None else labels.iloc[part] for part in data.parts]
    kept = known.for_calibration(data.calibration_rows, groups[1])
    data.calibration_rows = data.calibration_rows.take(kept)
    data.parts[1] = data.parts[1][kept.numpy()]
    if count := known.known_rows(data.test_rows):
        warn(f"The model trained on about {count:,} of these test rows, which flatters it.")
    elif groups[2] is not None and (count := int(known.known_groups(groups[2]).sum())):
        warn(f"{count:,} of these test rows are of groups that it trained on, which flatters it.")


def with_source_settings(asked: Settings, named: Sequence[str]) -> Settings:
    """Take the settings of f_φ from the run that `model.prior.from` names."""
    prior = asked["model"].get("prior", {})
    if prior.get("from") is None or (prior.get("sha256") and "model.prior.from" not in named):
        return asked
    if "sha256" not in prior:
        kind = asked["model"]["kind"]
        raise UnsuitableError(f"model={kind} has no f_φ. Leave out model.prior.from.")
    source = RunFolder.at(prior["from"])
    source.check_trained()
    config = source.read_config()
    if "sha256" not in config["model"].get("prior", {}):
        raise CardcpError(f"{source.path} has no f_φ of its own. Name another run.")
    if (weight := config["data"].get("weight")) != asked["data"].get("weight"):
        raise CardcpError(
            f"The f_φ in {source.path} learned with data.weight={weight or 'null'}. Set the same, "
            "or leave out model.prior.from."
        )
    for key in ("bounds", "discrete"):  # f_φ brings its encoding of the targets, which has these
        if asked["data"].get(key) not in (None, stored := config["data"].get(key)):
            raise CardcpError(
                f"The f_φ in {source.path} learned with data.{key}={json.dumps(stored)}. Leave out "
                f"data.{key}, or model.prior.from."
            )
    theirs = flatten({"model": {"prior": config["model"]["prior"]}, "backbone": config["backbone"]})
    ours = flatten(asked) | {"backbone": asked["backbone"]["kind"]}
    theirs |= {"backbone": config["backbone"]["kind"], "model.prior.from": prior["from"]}
    for key in named:
        if key not in theirs or key == "backbone.weights":
            continue
        untagged = str(theirs[key]).partition(".")[0] if key == "backbone.name" else "auto"
        if ours[key] not in (theirs[key], untagged):
            raise CardcpError(
                f"{key} is {ours[key]}, but the f_φ in {source.path} has {theirs[key]}. "
                "Leave out that key, or model.prior.from."
            )
    sha256 = file_digest(source.model / storage.WEIGHTS)
    own = {"from": str(source.path.absolute()), "sha256": sha256}
    taken = {
        "model.prior": config["model"]["prior"] | own,
        "backbone": config["backbone"],
        "prior": config["prior"],
        "data.scaling": config["data"]["scaling"],
    }
    return updated(asked, taken)


def check_source(source: RunFolder, data: "Data") -> None:
    """Refuse an f_φ that trained on other rows than the data's training rows."""
    if storage.read_preprocessing(source.model).classes != data.preprocessing.classes:
        raise CardcpError(f"The f_φ in {source.path} is for other data. Name another run.")
    if trained_on(source.path).differs_from(data.train_rows):
        raise CardcpError(
            f"The f_φ in {source.path} trained on other rows than this run's, and may have seen "
            "some of this run's held-out rows. Use the same data, data.split, data.test and "
            "data.calibration as that run."
        )


def take_prior(source: RunFolder, model: Model, sha256: str) -> None:
    path = source.model / storage.WEIGHTS
    if file_digest(path) != sha256:
        raise CardcpError(f"{source.path} has been trained anew. Train again with overwrite=true.")
    stored = storage.read_weights(source.model, model)
    state = {k.removeprefix("prior."): v for k, v in stored.items() if k.startswith("prior.")}
    try:
        model.get_submodule("prior").load_state_dict(state)
    except RuntimeError as error:
        raise files.damaged(path, "its f_φ does not fit this data") from error
