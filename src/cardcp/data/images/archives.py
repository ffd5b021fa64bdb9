"""FashionMNIST and CIFAR, in their makers' binary layouts. They are downloaded once.

torchvision's dataset classes do not do this job. Its CIFAR reads only the pickled version, and its
FashionMNIST only unpacked files in a folder of its own, which Debian's package does not have.
"""

import math
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from cardcp.data.download import data_folders, download, files_in, locate
from cardcp.data.images.base import Collection, ImageData
from cardcp.data.images.collections import ImageArray
from cardcp.data.number_files import DAMAGE, REMEDY, open_bytes
from cardcp.data.rows import Rows
from cardcp.errors import CardcpError

Bytes = NDArray[np.uint8]
Part = tuple[Bytes, Bytes]
"""Images of shape (n, C, S, S), and their class numbers."""

FASHION_FILES = [
    f"{part}-{content}-ubyte"
    for part in ("train", "t10k")
    for content in ("images-idx3", "labels-idx1")
]
FASHION_FOLDERS = ("fashion_mnist", "fashion-mnist", "FashionMNIST/raw")
DEBIAN = Path("/usr/share/datasets")  # where the package dataset-fashion-mnist puts it
CIFAR_PIXELS = 3 * 32 * 32


@dataclass(kw_only=True, eq=False, repr=False)
class FashionMNIST(ImageData):
    """FashionMNIST, read from its four IDX files, which may be gzipped.

    Attributes:
        url: The address of the folder to download the files from.
        sha256: Their checksums, in the order of `FASHION_FILES`.
    """

    url: str
    sha256: Sequence[str]
    classes: Sequence[str]
    significance: ClassVar[float] = 0.01

    def collect(self) -> Collection:
        paths = self._locate()
        parts = [(_read_idx(paths[i], 3)[:, None], _read_idx(paths[i + 1], 1)) for i in (0, 2)]
        return _collection(paths[0].parent, parts, self.classes)

    def _locate(self) -> list[Path]:
        roots = [Path(self.path)] if self.path else [*data_folders(self.root), DEBIAN]
        for folder in (root / name for root in roots for name in (*FASHION_FOLDERS, "")):
            if paths := files_in(folder, FASHION_FILES):
                return paths
        if self.path:
            raise CardcpError(f"{self.path} does not hold all of {', '.join(FASHION_FILES)}.")
        return [
            download(self, f"fashion_mnist/{name}.gz", f"{self.url.rstrip('/')}/{name}.gz", sha256)
            for name, sha256 in zip(FASHION_FILES, self.sha256, strict=True)
        ]


@dataclass(kw_only=True, eq=False, repr=False)
class Cifar(ImageData):
    """CIFAR-10 or CIFAR-100. A record is `label_bytes` bytes, the last the class, then the pixels.

    Attributes:
        file: The archive's name under `data.root`.
        folder: The folder of the `members`, inside the archive or unpacked beside it.
        members: The file of class names, then the training files, then the test file.
    """

    url: str
    sha256: str
    file: str
    folder: str
    members: Sequence[str]
    label_bytes: int

    def collect(self) -> Collection:
        members = [f"{self.folder}/{member}" for member in self.members]
        paths = locate(self, self.file, members, self.url, self.sha256)
        place = paths[0] if len(paths) == 1 else paths[0].parent
        names, *batches = self._untarred(place) if len(paths) == 1 else map(Path.read_bytes, paths)
        for member, content in zip(self.members[1:], batches, strict=True):
            if not content or len(content) % (self.label_bytes + CIFAR_PIXELS):
                raise CardcpError(f"{member} in {place} is cut off. {REMEDY}")
        parts = [self._records(b"".join(some)) for some in (batches[:-1], batches[-1:])]
        return _collection(place, parts, names.decode("utf-8-sig", "replace").split())

    def _untarred(self, place: Path) -> list[bytes]:
        try:
            with tarfile.open(place) as archive:
                wanted = (m for m in archive if m.isfile() and Path(m.name).name in self.members)
                found = {Path(m.name).name: archive.extractfile(m).read() for m in wanted}  # type: ignore[union-attr]
            return [found[member] for member in self.members]
        except (*DAMAGE, tarfile.TarError) as error:
            raise CardcpError(f"{place} is cut off, or is not {self.file}. {REMEDY}") from error

    def _records(self, content: bytes) -> Part:
        records = np.frombuffer(content, np.uint8).reshape(-1, self.label_bytes + CIFAR_PIXELS)
        return records[:, -CIFAR_PIXELS:].reshape(-1, 3, 32, 32), records[:, self.label_bytes - 1]


def _read_idx(path: Path, axes: int) -> Bytes:
    try:
        with open_bytes(path, None) as file:
            magic, *shape = np.frombuffer(file.read(4 + 4 * axes), ">u4").tolist()
            values = np.frombuffer(file.read(), np.uint8)
        is_fashion = magic == 0x800 + axes and shape[1:] in ([], [28, 28])
        if not is_fashion or len(values) != math.prod(shape):
            raise ValueError("its header does not fit its content")
        return values.reshape(shape)
    except DAMAGE as error:
        raise CardcpError(f"{path} is cut off or damaged: {error}. {REMEDY}") from error


def _collection(place: Path, parts: Sequence[Part], classes: Sequence[str]) -> Collection:
    if any(len(x) != len(y) or not len(y) or y.max() >= len(classes) for x, y in parts):
        raise CardcpError(f"The labels in {place} do not fit its images and classes. {REMEDY}")
    x, y = (np.concatenate(each) for each in zip(*parts, strict=True))
    train, test = np.split(np.arange(len(y)), [len(parts[0][1])])
    rows = Rows(ImageArray.of(x), torch.from_numpy(y).long())
    return Collection(rows, list(classes), list(x.shape[1:3]), train, test)
