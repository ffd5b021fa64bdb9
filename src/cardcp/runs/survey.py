"""Finding the calibrations of all runs under a folder, and labelling those that go together."""

from collections.abc import Iterator
from pathlib import Path

from cardcp import files
from cardcp.errors import CardcpError
from cardcp.report.sweep import Entry, data_label
from cardcp.runs.folder import RunFolder
from cardcp.runs.settings import CALIBRATION, SAMPLING, SOURCE, TRAINING, Settings, digest, select

REPEATS = ("data.split", "seed", "data.path")  # runs that differ only in these are averaged


def survey(parent: Path) -> tuple[list[Entry], list[str]]:
    """Return the entries, and a sentence for each run that could not be counted."""
    found: list[tuple[RunFolder, Settings]] = []
    problems = []
    for run in _runs_under(parent):
        try:
            found.append((run, run.read_config()))
        except CardcpError as error:
            problems.append(str(error))

    variants: dict[tuple[str, str], set[str]] = {}
    for _, config in found:
        variants.setdefault(_labels(config), set()).add(_variant(config))
    entries: list[Entry] = []
    for run, config in found:
        data, model = _labels(config)
        model += f" {_variant(config)}" if len(variants[data, model]) > 1 else ""
        try:
            own = {
                (e.calibration, e.figures["alpha"]): e for e in _entries(run, config, data, model)
            }
        except CardcpError as error:
            problems.append(str(error))
            continue
        entries += own.values()
        if not own:
            problems.append(f"{run.path} has no calibration, so it is left out.")
    return entries, problems


def _runs_under(folder: Path) -> Iterator[RunFolder]:
    if RunFolder(folder).started:
        yield RunFolder(folder)
        return
    for child in sorted(folder.glob("[!.]*")):
        if child.is_dir() and not child.is_symlink():
            yield from _runs_under(child)


def _entries(run: RunFolder, config: Settings, data: str, model: str) -> Iterator[Entry]:
    for path in sorted(run.path.glob("calibration/[!.]*/metrics.json")):
        figures, asked = files.read_json(path), files.read_json(path.with_name("calibrator.json"))
        method, score = figures["method"], figures["score"]
        usual = select(config, SAMPLING) | {"method.kind": method, "score.kind": score}
        usual |= {"alpha": figures["alpha"], "empty": "never", "method.exact": True}
        unusual = [
            f"{key.removeprefix('method.').removeprefix('score.')}={value}"
            for key, value in select(asked, (*CALIBRATION, *SAMPLING)).items()
            if value is not None and value != usual.get(key)
        ]
        name = method if method == "naive" else f"{method}-{score}"  # naive ignores the score
        yield Entry(data, model, " ".join([name, *unusual]), figures)


def _labels(config: Settings) -> tuple[str, str]:
    model, backbone = config["model"]["kind"], config["backbone"]["kind"]
    usual = "backbone.kind" in config["automatic"] or backbone == "auto"
    return data_label(config), model if usual else f"{model} {backbone}"


def _variant(config: Settings) -> str:
    settings = select(config, (*TRAINING, *SAMPLING), [*SOURCE, *REPEATS])
    return digest(settings | {"fingerprint": config["fingerprint"]}, 6)
