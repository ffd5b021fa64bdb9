"""`data=logits`: a classifier's saved outputs, for which nothing is trained."""

import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cardcp.conformal.limits import check_size
from cardcp.data.arrays import as_features, as_labels, as_matrix
from cardcp.data.base import Data
from cardcp.data.class_outputs import LARGEST_LOGIT, ClassOutputs
from cardcp.data.download import data_folders
from cardcp.data.number_files import DAMAGE, REMEDY
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.rows import Rows, fingerprint
from cardcp.data.splits import Shares
from cardcp.data.target_columns import TargetColumn
from cardcp.errors import CardcpError, warn

LAYOUT = "an .npz with the arrays logits and labels, and optionally features and classes"


@dataclass(kw_only=True, eq=False, repr=False)
class Logits(Data):
    """Each row of x is the logits, then any features.

    Attributes:
        name: Reads `logits/<name>.npz` under `data.root`, if `data.path` is not set.
    """

    name: str | None = None

    def setup(self, stage: str = "fit") -> None:
        if self.test is None or self.calibration is None:
            raise CardcpError(
                "data=logits needs the shares data.test and data.calibration. Set them to "
                "numbers, or leave them out."
            )
        arrays = read_arrays(self._path(), labelled=True)
        logits = arrays["logits"] = as_matrix("logits", arrays["logits"], masks=True)  # not twice
        outputs = ClassOutputs.fit(logits, arrays["labels"], arrays.get("classes"))
        features = as_matrix("features", arrays["features"]).shape[1] if "features" in arrays else 0
        source = asdict(outputs) | {"task": "classification", "features": features}
        targets = [TargetColumn("label")]
        self.preprocessing = Preprocessing([], targets, outputs.classes, source=source)
        y = outputs.encode(arrays.pop("labels"), len(logits))
        rows = Rows(as_rows(arrays, source), y)
        self.fingerprint, self.task, self.learns = fingerprint(rows), "classification", False
        order = np.random.default_rng(self.split).permutation(len(logits))
        self.divide(rows, Shares(self.test, self.calibration, self.split, False).at_random(order))

    def _path(self) -> Path:
        if self.path is None and self.name is None:
            raise CardcpError(f"data=logits needs a file. Set data.path to {LAYOUT}.")
        if self.path is not None and self.name is not None:
            raise CardcpError("data.path and data.name both name a file. Add data.name=null.")
        return Path(self.path or data_folders(self.root)[0] / "logits" / f"{self.name}.npz")


def as_rows(arrays: Mapping[str, Any], source: Mapping[str, Any]) -> Tensor:
    """Return the logits beside any features, checked against the layout stored in `source`.

    Masks stay as they are, for the model to fill. Any labels are checked against the columns.
    """
    layout = ClassOutputs.restored(source)
    logits = layout.unfilled(arrays["logits"])
    theirs = as_labels(arrays["classes"]).tolist() if "classes" in arrays else source["classes"]
    if len(theirs) != len(source["classes"]) or set(theirs) != set(source["classes"]):
        raise CardcpError(
            "This file's classes are not the run's. Give it the same model's outputs."
        )
    if theirs != source["classes"]:
        places = {name: place for place, name in enumerate(theirs)}
        logits = logits[:, [places[name] for name in source["classes"]]]
    if "labels" in arrays and (misfit := layout.misfit(logits, arrays["labels"])):
        warn(f"{misfit} Save classes in the .npz, with each column's label in order.")
    if not source["features"]:
        return logits
    features = as_features(arrays.get("features"), len(logits), source["features"])
    assert features is not None
    check_size("features", features, LARGEST_LOGIT)
    return torch.cat([logits, features.float()], 1)


def read_arrays(path: Path, *, labelled: bool) -> dict[str, Any]:
    if not path.is_file():
        raise CardcpError(f"There is no file {path}. Save {LAYOUT} there, or set data.path.")
    if not zipfile.is_zipfile(path):
        raise CardcpError(f"{path} is cut off, or is not {LAYOUT}. Save it with numpy.savez.")
    try:
        with np.load(path, allow_pickle=False) as archive:
            names = archive.files
            wanted = ("logits", "features", "classes", *["labels"] * labelled)
            arrays = {name: archive[name] for name in wanted if name in names}
    except DAMAGE as error:
        if "allow_pickle" in str(error):
            raise CardcpError(
                f"{path} holds Python objects, which are not safe to load. Save text labels "
                "as labels.astype(str)."
            ) from error
        raise CardcpError(f"{path} is damaged: {error}. {REMEDY}") from error
    if "logits" not in arrays or (labelled and "labels" not in arrays):
        raise CardcpError(f"{path} holds {', '.join(names) or 'nothing'}. It must be {LAYOUT}.")
    return arrays
