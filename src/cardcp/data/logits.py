"""`data=logits`: a classifier's saved outputs, for which nothing is trained."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from cardcp.data.arrays import ClassOutputs, as_matrix
from cardcp.data.base import DataModule, Rows, fingerprint
from cardcp.data.download import data_folders
from cardcp.data.preprocessing import Column, Preprocessing
from cardcp.data.table import DAMAGE, REMEDY, Table
from cardcp.errors import CardcpError

LAYOUT = "an .npz with the arrays logits and labels, and optionally features and classes"


@dataclass(kw_only=True, eq=False, repr=False)
class Logits(DataModule):
    """Each row of x is the logits, then any features.

    Attributes:
        name: Reads `logits/<name>.npz` under `data.root`, if `data.path` is not set.
    """

    target: str = "labels"
    name: str | None = None
    trains: ClassVar[bool] = False

    def read(self) -> Table:
        arrays = self._arrays()
        outputs = as_matrix("logits", arrays["logits"])
        self.outputs = ClassOutputs.fit(outputs, arrays["labels"], arrays.get("classes"))
        self.labels = self.outputs.encode(arrays["labels"], len(outputs))
        parts = [self.outputs.logits(outputs)]
        if "features" in arrays:
            parts.append(as_matrix("features", arrays["features"], len(outputs)).float())
        return Table([], torch.cat(parts, 1).numpy())

    def setup(self, stage: str = "fit") -> None:
        x, y = torch.from_numpy(self.read().values), self.labels
        self.fingerprint, self.task = fingerprint(x, y[:, None]), "classification"
        self.train_rows, self.calibration_rows, self.test_rows = (
            Rows(x[part], y[part]) for part in self.parts(len(x))
        )
        self.preprocessing = Preprocessing([], [Column("label")], self.outputs.classes)

    def _arrays(self) -> dict[str, Any]:
        if self.path is None and self.name is None:
            raise CardcpError(f"data=logits needs a file. Set data.path to {LAYOUT}.")
        if self.path is not None and self.name is not None:
            raise CardcpError("data.path and data.name both name a file. Add data.name=null.")
        path = Path(self.path or data_folders(self.root)[0] / "logits" / f"{self.name}.npz")
        if not path.is_file():
            raise CardcpError(f"There is no file {path}. Save {LAYOUT} there, or set data.path.")
        if not zipfile.is_zipfile(path):
            raise CardcpError(f"{path} is cut off, or is not {LAYOUT}. Save it with numpy.savez.")
        try:
            with np.load(path, allow_pickle=False) as archive:
                names = archive.files
                wanted = ("logits", "labels", "features", "classes")
                arrays = {name: archive[name] for name in wanted if name in names}
        except DAMAGE as error:
            if "allow_pickle" in str(error):
                raise CardcpError(
                    f"{path} holds Python objects, which are not safe to load. Save text labels "
                    "as labels.astype(str)."
                ) from error
            raise CardcpError(f"{path} is damaged: {error}. {REMEDY}") from error
        if not {"logits", "labels"} <= set(arrays):
            raise CardcpError(f"{path} holds {', '.join(names) or 'nothing'}. It must be {LAYOUT}.")
        return arrays
