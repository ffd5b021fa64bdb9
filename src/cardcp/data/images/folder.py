"""`data=folder` and ImageNet: a subfolder of images for each class, or ImageNet's flat val/.

torchvision's `ImageFolder` does not do this job. It takes hidden folders for classes, skips formats
that it cannot read without a word, and numbers each part's classes by that part alone.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from cardcp.data.columns import names
from cardcp.data.download import data_folders
from cardcp.data.images import imagenet, scan
from cardcp.data.images.base import Collection, ImageData
from cardcp.data.images.collections import ImageFiles
from cardcp.data.rows import Rows
from cardcp.errors import CardcpError, warn
from cardcp.progress import Progress

MOST_CLASSES = 25_000
PART = re.compile(
    r"(?:\w+[_ -])?(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)"
    r"|(?P<test>test(?:ing)?|eval|holdout))(?:[_ -]?(?:set|data|images))?",
    re.IGNORECASE,
)

Listing = dict[str, list[str]]
"""For each class, the paths of its images."""


@dataclass(kw_only=True, eq=False, repr=False)
class Folder(ImageData):
    """The classes lie in the folder itself, or in its parts `train`, `val` and `test`.

    Attributes:
        name: The folder under `data.root` to read, if `data.path` is not set.
        classes: If given, only these are read. Their order is that of a trained head's outputs.
    """

    name: str | None = None
    classes: Sequence[str] | None = None

    def collect(self) -> Collection:
        folder, places = self._layout
        wanted = None if self.classes is None else [*dict.fromkeys(map(_nfc, names(self.classes)))]
        parts = {part: list_classes(folder, place, wanted) for part, place in places.items()}
        classes = _same_classes(folder, places, parts)
        rows = labelled_images(folder, list(parts.values()), classes, self.progress)
        ends = np.cumsum([sum(map(len, listing.values())) for listing in parts.values()])
        numbers = dict(zip(parts, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
        train = numbers.pop("train", np.arange(0))
        if not len(train) and len(numbers) == 1:  # a lone part is split, whatever its name
            train = numbers.popitem()[1]
        test = numbers.pop("test") if "test" in numbers else numbers.pop("val", None)
        shape = [3, int(rows.x.sides.median())]
        return Collection(rows, classes, shape, train, test, numbers.get("val"), wanted)

    def setup(self, stage: str = "fit") -> None:
        super().setup(stage)
        counts = [len(rows.y) for rows in (self.train_rows, self.calibration_rows, self.test_rows)]
        classes = self.collection.classes
        if self.comes_trained:
            for rows in (self.calibration_rows, self.test_rows):
                check_unseen(rows.x, in_parts=any(self._layout[1].values()))
        warn_of_copies(self)
        self.understood = [
            ("Classes", f"{len(classes):,}: {', '.join(classes[:6])}{', …' * (len(classes) > 6)}"),
            ("Images", "{:,} train, {:,} calibrate, {:,} test".format(*counts)),
        ]

    @cached_property
    def _layout(self) -> tuple[Path, dict[str, str]]:
        """The data set's folder, and the subfolder of each of its parts."""
        if self.path is None and self.name is None:
            raise CardcpError(
                "data=folder needs data.path: a folder with a subfolder for each class."
            )
        folder = Path(self.path or data_folders(self.root)[0] / str(self.name))
        if not folder.is_dir():
            raise CardcpError(
                f"{folder} is not a folder, and these images are not downloaded. Put them there, "
                "with a subfolder for each class in train/ and val/, or set data.path."
            )
        folder = imagenet.unnested(folder)
        return folder, _parts(folder) or {"train": ""}


def warn_of_copies(data: ImageData) -> None:
    held_out = [data.calibration_rows.x, data.test_rows.x]
    trained = data.train_rows.x.keys
    copies = [name for x in held_out for name in x[torch.isin(x.keys, trained)].names.tolist()]
    if copies:
        warn(
            f"{len(copies):,} held-out images, such as {copies[0]}, are copies of training "
            "images. Unless new images will be too, the metrics and the sets are too good."
        )


def list_classes(folder: Path, place: str = "", wanted: Sequence[str] | None = None) -> Listing:
    """List the classes in one part of a folder. None may be empty."""
    found = {_nfc(name): name for name in scan.subfolders(folder / place)}
    flat = {} if found else _flat_listing(folder, place)
    if lacking := sorted(set(wanted or ()) - set(found or flat)):
        raise CardcpError(
            f"{folder / place} lacks {len(lacking)} of the classes in data.classes, such as "
            f"{lacking[0]}. Add them, or set data.classes=null to read those that are there."
        )
    if flat:
        return {name: flat[name] for name in sorted(wanted or flat)}
    if not 0 < len(wanted or found) <= MOST_CLASSES:
        raise CardcpError(
            f"{folder / place} has {len(found):,} subfolders. Put each class's images in a "
            f"subfolder named for it, for at most {MOST_CLASSES:,} classes."
        )
    inside = {name: Path(place, found[name]).as_posix() for name in sorted(wanted or found)}
    listing = {name: scan.image_names(folder, within) for name, within in inside.items()}
    if empty := [inside[name] for name, images in listing.items() if not images]:
        others = f", nor do {len(empty) - 1} other classes" * (len(empty) > 1)
        raise CardcpError(f"{folder / empty[0]} holds no images{others}. Add some, or remove it.")
    if loose := scan.image_names(folder, place, deep=False):
        warn(
            f"{len(loose):,} images lie in no class's folder, such as {loose[0]}, and are left out."
        )
    return listing


def labelled_images(
    folder: Path, listings: Sequence[Listing], classes: Sequence[object], progress: Progress
) -> Rows:
    places = {name: place for place, name in enumerate(classes)}
    pairs = [pair for listing in listings for pair in listing.items()]
    if unknown := [name for name, _ in pairs if name not in places]:
        raise CardcpError(
            f"{folder} has the class {unknown[0]}, which the model does not know. Rename or "
            "remove that subfolder."
        )
    y = np.repeat([places[name] for name, _ in pairs], [len(images) for _, images in pairs])
    paths = [path for _, images in pairs for path in images]
    return Rows(scan.checked(folder, paths, progress), torch.from_numpy(y))


def check_unseen(images: ImageFiles, in_parts: bool = False) -> None:
    """Refuse to calibrate or test a pretrained head on a training part, which it may have seen.

    A part is known by its folder's name: that of `images.folder`, or with `in_parts` those of its
    subfolders.
    """
    paths = images.names.tolist()
    places = {path.partition("/")[0] if in_parts else "" for path in paths}
    named = list(filter(imagenet.TRAINING_NAME.fullmatch, paths))
    for folder in (images.folder / place for place in sorted(places)):
        parts = {_part(folder.absolute().name), _part(folder.resolve().name)}
        if "train" in parts or (parts == {None} and 0 < len(named) == len(paths)):
            raise CardcpError(
                f"{folder} holds training images, which the backbone's pretrained head may have "
                "seen, so they cannot calibrate or test it. Give it labelled images that it has "
                f"not seen, in a folder named val or test. {imagenet.LABELS_REMEDY}"
            )
    if named:
        warn(
            f"{len(named):,} held-out images, such as {named[0]}, are named like ImageNet's "
            "training images. If the pretrained head has seen them, its results are too good."
        )


def _flat_listing(folder: Path, place: str) -> Listing:
    """List the classes of ImageNet's flat val/ by its label files. Any other folder has none."""
    paths = scan.image_names(folder, place, deep=False)
    labels = imagenet.validation_labels(folder / place) if paths else {}
    listing: Listing = {}
    for path in paths:
        listing.setdefault(labels.get(Path(path).stem, ""), []).append(path)
    unlabelled = listing.pop("", [])
    if unlabelled and (listing or imagenet.VALIDATION_PREFIX in unlabelled[0]):
        raise CardcpError(
            f"There are no labels for {len(unlabelled):,} of the images in {folder / place}, such "
            f"as {Path(unlabelled[0]).name}. {imagenet.LABELS_REMEDY}"
        )
    return listing


def _nfc(name: str) -> str:
    """Join accents to their letters, which macOS stores apart."""
    return unicodedata.normalize("NFC", name)


def _part(name: str) -> str | None:
    """Return `train`, `val` or `test` if a folder of this name is such a part."""
    return match.lastgroup if (match := PART.fullmatch(name)) else None


def _parts(folder: Path) -> dict[str, str]:
    """Return each part's subfolder. A folder with a part's name but no subfolders is a class."""
    found = [name for name in scan.subfolders(folder) if "devkit" not in name]
    named = sorted(filter(_part, found), key=len, reverse=True)  # of two, the shorter name wins
    parts = {str(_part(name)): name for name in named if scan.subfolders(folder / name)}
    for name in reversed(named):
        if _part(name) == "val" and "val" not in parts and _flat_listing(folder, name):
            parts["val"] = name
    if parts and (others := [name for name in found if name not in parts.values()]):
        warn(
            f"{folder / others[0]} is not a part named train, val or test with a subfolder for "
            "each class, and is not read."
        )
    return dict(sorted(parts.items()))


def _same_classes(folder: Path, places: dict[str, str], parts: dict[str, Listing]) -> list[str]:
    classes = sorted({name for listing in parts.values() for name in listing})
    for part, listing in parts.items():
        if lacking := [name for name in classes if name not in listing]:
            raise CardcpError(
                f"The classes differ between the parts of {folder}: {places[part]} lacks "
                f"{', '.join(lacking[:5])}{', …' * (len(lacking) > 5)}. Give every part the same "
                "subfolders, or name the classes to read with data.classes."
            )
    if len(classes) < 2:
        raise CardcpError(
            f"{folder} has only the class {classes[0]}. Point data.path at a folder with a "
            "subfolder for each of two or more classes."
        )
    return classes
