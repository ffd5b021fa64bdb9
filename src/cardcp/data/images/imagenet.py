"""ImageNet as it is distributed: the labels of a flat `val/`, from the devkit or from Kaggle.

torchvision's `ImageNet` needs the official archives, and unpacks them into the user's folder.
"""

import csv
import io
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path

from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from cardcp.errors import CardcpError

KAGGLE_LABELS, KAGGLE_NESTING = "LOC_val_solution.csv", ("ILSVRC", "Data", "CLS-LOC")
DEVKIT = ("ILSVRC2012_validation_ground_truth.txt", "meta.mat")
VALIDATION_PREFIX = "ILSVRC2012_val_"
TRAINING_NAME = re.compile(r"(.*/)?n\d{8}_\d+\.JPEG")
LABELS_REMEDY = (
    f"Put Kaggle's {KAGGLE_LABELS} or ILSVRC2012_devkit_t12, packed or not, beside ImageNet's "
    "flat val/, or sort its images into a subfolder for each class."
)
DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, tarfile.TarError, MatReadError)


def from_imagenet(classes: Sequence[object]) -> bool:
    """Whether every class is named by a WordNet id."""
    return all(re.fullmatch(r"n\d{8}", str(name)) for name in classes)


def unnested(folder: Path) -> Path:
    """Return the folder that holds train/ and val/, which Kaggle's download nests three deep."""
    inner = (folder.joinpath(*KAGGLE_NESTING[level:]) for level in range(len(KAGGLE_NESTING)))
    return next((each for each in inner if each.is_dir()), folder)


def validation_labels(folder: Path) -> dict[str, str]:
    """Return the WordNet id for each file stem, from the nearest labels in or above `folder`."""
    folder = folder.absolute()
    for place in (folder, *folder.parents[: len(KAGGLE_NESTING) + 1]):
        unpacked = [*place.glob(DEVKIT[0]), *place.glob(f"*devkit*/data/{DEVKIT[0]}")]
        unpacked = [path for path in unpacked if path.with_name(DEVKIT[1]).exists()]
        for path in (*place.glob(KAGGLE_LABELS), *unpacked, *place.glob("*devkit_t12.tar*")):
            try:
                return _kaggle(path) if path.name == KAGGLE_LABELS else _devkit(path)
            except DAMAGE as error:
                raise CardcpError(
                    f"The labels in {path} cannot be read ({error!r}). Download them again."
                ) from error
    return {}


def _kaggle(path: Path) -> dict[str, str]:
    """Read Kaggle's labels. A row lists boxes, and each starts with the image's WordNet id."""
    rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines(), restval="")
    return {row["ImageId"]: row["PredictionString"].split()[0] for row in rows}


def _devkit(path: Path) -> dict[str, str]:
    """Read the devkit: line i has image i's ILSVRC id, which `meta.mat` maps to a WordNet id."""
    if path.name == DEVKIT[0]:
        ids, meta = (path.with_name(name).read_bytes() for name in DEVKIT)
    else:
        with tarfile.open(path) as archive:
            members = {Path(member.name).name: member for member in archive if member.isfile()}
            ids, meta = (archive.extractfile(members[name]).read() for name in DEVKIT)  # type: ignore[union-attr]
    synsets = loadmat(io.BytesIO(meta), simplify_cells=True)["synsets"]
    wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
    return {f"{VALIDATION_PREFIX}{i:08}": wnids[int(each)] for i, each in enumerate(ids.split(), 1)}
