"""Whether a trained head's outputs are in the order in which its classes are taken to be."""

from typing import TYPE_CHECKING

from cardcp.data.label_order import label_misfit
from cardcp.errors import CardcpError, warn
from cardcp.models.embedding import KEY, Embedder
from cardcp.training.fitter import Fitter

if TYPE_CHECKING:
    from cardcp.data.images.base import ImageData

MOST_ROWS = 8192


def check_head_order(embedder: Embedder, data: "ImageData", fitter: Fitter) -> None:
    """Refuse a frozen head that fits far better in another order. Warn, if the order was given."""
    backbone, classes = embedder.backbone, data.preprocessing.classes
    if not classes or backbone.head != "own" or backbone.mode != "frozen":
        return
    images, y = data.train_rows if data.learns else data.calibration_rows
    if not len(y):
        return
    columns = backbone.columns.cpu()
    order = columns.argsort()  # the class of each of the head's outputs
    logits = embedder(images, fitter)[:MOST_ROWS][:, KEY + order]
    if misfit := label_misfit(logits, columns[y[:MOST_ROWS]], [classes[i] for i in order.tolist()]):
        message = f"{misfit} Set data.classes to the order that {backbone.weights} trained in."
        if data.collection.head_order is None:
            raise CardcpError(message)
        warn(message)
