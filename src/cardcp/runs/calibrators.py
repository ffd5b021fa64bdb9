"""A calibrator on disk: `calibrator.json` and `calibrator.safetensors`. It needs no Lightning."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from cardcp import files
from cardcp.conformal.base import Method
from cardcp.conformal.builtin import restored
from cardcp.data.rows import same_rows
from cardcp.errors import CardcpError, check_choice, warn
from cardcp.runs import migration
from cardcp.runs.registry import Registry
from cardcp.runs.tensors import read_tensors, write_tensors

DESCRIPTION, TENSORS = "calibrator.json", "calibrator.safetensors"
LATEST = "latest"


def save_calibrator(folder: Path, method: Method, description: Mapping[str, Any]) -> None:
    """Write a calibrated method. The `description` holds its method's and score's kinds."""
    kept = {each.name for each in fields(method)} | vars(replace(method)).keys()
    if lost := sorted(vars(method).keys() - kept):
        raise CardcpError(
            f"{type(method).__name__} keeps {', '.join(lost)} where it would not be saved. Keep "
            "tensors in self.state, and other values in the dataclass's fields."
        )
    write_tensors(folder / TENSORS, method.tensors())
    content = {**description, "fitted": method.fitted(), "format_version": files.FORMAT_VERSION}
    files.write_json(folder / DESCRIPTION, content)


def read_calibration(folder: Path) -> dict[str, Any]:
    """Return the content of `calibrator.json`."""
    path = files.standing(folder) / DESCRIPTION
    stored = files.check_version(path, files.read_json(path))
    try:
        return migration.calibrator(stored)
    except (KeyError, TypeError) as error:
        raise files.damaged(path, repr(error)) from error


def load_calibrator(folder: Path, registry: Registry) -> tuple[Method, dict[str, Any]]:
    """Return the calibrated method, and its description, which has the folder's `name`."""
    path = files.standing(folder) / DESCRIPTION
    description: dict[str, Any] = read_calibration(folder) | {"name": folder.name}
    try:
        kind, score = (registry.cls(g, description[g]["kind"]) for g in ("method", "score"))
        tensors = migration.calibrator_tensors(read_tensors(path.with_name(TENSORS)), description)
        return restored(kind, score, description["fitted"], tensors), description
    except (KeyError, TypeError) as error:
        raise files.damaged(path, repr(error)) from error


def is_calibration(folder: Path) -> bool:
    """Whether a folder holds a calibrator. `calibration/` may also hold a user's own folders."""
    return any((files.standing(folder) / name).exists() for name in (DESCRIPTION, TENSORS))


def calibrations_of(run: Path, name: str | None) -> list[Path]:
    """Return the folders of all a run's calibrations, or of the one with this name."""
    folders = files.folders_in(files.standing(run) / "calibration")
    found = {path.name: path for path in folders if is_calibration(path)}
    if name is None:
        return [*found.values()]
    if not found:
        raise CardcpError(f"{run} has no calibration. Make one with cardcp-calibrate.")
    if name == LATEST:  # the folders' times break ties
        return [max(found.values(), key=lambda path: (sequence_of(path), path.stat().st_mtime))]
    return [found[check_choice("calibration", name, [*found, LATEST])]]


def default_calibration(run: Path) -> Path | None:
    """Return the first calibration that was made on the newest rows, or None if several tie.

    The run's own rows count as the oldest. Other rows date from the first calibration made on them,
    and an online calibration's from its last update.
    """
    described = {path: read_calibration(path) for path in calibrations_of(run, None)}
    made = {path: sequence_of(path, "first_sequence") for path in described}

    def rows_given(path: Path) -> int:
        own = described[path]
        if own.get("fitted", {}).get("n_updated"):
            return sequence_of(path)
        same = [made[p] for p in made if same_rows(described[p].get("rows"), own.get("rows"))]
        return min(same, default=made[path]) if "input" in own else -1

    ranks = {path: (rows_given(path), -made[path]) for path in described}
    best = [path for path, rank in ranks.items() if rank == max(ranks.values())]
    return best[0] if len(best) == 1 else None


def chosen_calibration(run: Path, name: str | None) -> Path | None:
    """Return the calibration with this name, or else the default. None if the run has none."""
    found = calibrations_of(run, name)
    if len(found) < 2:
        return found[0] if found else None
    listed = ", ".join(folder.name for folder in found)
    if (default := default_calibration(run)) is None:
        raise CardcpError(
            f"{run} has several calibrations. Choose one with calibration=: {listed}."
        )
    warn(
        f"{run} has several calibrations, and the first on its newest rows is used: "
        f"{default.name}. Choose with calibration=: {listed}, {LATEST}."
    )
    return default


def sequence_numbers(run: Path, folder: Path, new: Path | None = None) -> dict[str, int]:
    """Return the run's next `sequence` number, for a result in `folder`, and its `first_sequence`.

    That is the number of the folder's first result, unless the `new` calibration has other rows.
    """
    checks = run.glob("evaluation/[!.]*/calibration/[!.]*/rows.safetensors")
    others = [*calibrations_of(run, None), *(path.parent for path in checks)]
    number = 1 + max(map(sequence_of, others), default=0)
    kept = folder in others and (new is None or same_rows(_rows(folder), _rows(new)))
    first = sequence_of(folder, "first_sequence") if kept else number
    return {"sequence": number, "first_sequence": first}


def sequence_of(folder: Path, key: str = "sequence") -> int:
    """Return a result's place in the order in which a run's were made, or 0 if it has none."""
    path = files.standing(folder) / "metrics.json"
    return int(files.read_json(path).get(key, 0)) if path.exists() else 0


def _rows(folder: Path) -> str | None:
    with suppress(CardcpError):  # a damaged calibration can be made again
        return read_calibration(folder).get("rows")
    return None
