"""A user's `nn.Module` as the backbone of any x. Its features are its last linear layer's input."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from cardcp.errors import CardcpError
from cardcp.networks.images.base import BackboneOutput


class OwnBackbone(nn.Module):
    """Gives a user's module the attributes of an `ImageBackbone` that `NetworkPrior` reads.

    Attributes:
        widths: The widths of the outputs, the features and the (empty) intermediate features.
    """

    mode, head, mirror = "scratch", "new", False

    def __init__(self, body: nn.Module, outputs: int, features: int) -> None:
        super().__init__()
        self.body, self.widths = body, [outputs, features, 0]

    def materialise(self, x: Any, seed: int) -> None:
        """Give any lazy layers their weights."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self.eval().forward_features(x)

    def forward(self, x: Any) -> Tensor:
        outputs = self.body(in_dtype(x, next(self.body.parameters()).dtype))
        return outputs.reshape(-1, self.widths[0])

    @torch.no_grad()
    def forward_features(self, x: Any) -> BackboneOutput:
        x = in_dtype(x, next(self.body.parameters()).dtype)
        outputs, features = with_features(self.body, x)
        return BackboneOutput(outputs.reshape(-1, self.widths[0]), features, features[:, :0])


def with_features(network: nn.Module, x: Any) -> tuple[Tensor, Tensor]:
    """Return the outputs, and what the last `nn.Linear` to be called read, shape (n, any).

    If that layer read a sequence, the features are its mean. Without one they are the outputs.
    """
    last: list[Tensor] = []

    def note(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        last[:] = arguments[:1]

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        outputs = network(x)
    if not isinstance(outputs, Tensor) or not outputs.ndim:
        raise CardcpError(
            f"The backbone returned {type(outputs).__name__}. It must return one tensor, with a "
            "row of means or logits for each row of x."
        )
    n = outputs.shape[0]
    if last and last[0].ndim > 1 and last[0].shape[0] == n:
        return outputs, last[0].reshape(n, -1, last[0].shape[-1]).mean(1)
    return outputs, outputs.reshape(n, -1)


@torch.no_grad()
def feature_width(body: nn.Module, x: Any, rows: int, outputs: int) -> int:
    """Return a module's feature width on one batch. Raise unless a row gets `outputs` numbers."""
    name = type(body).__name__
    if not any(parameter.requires_grad for parameter in body.parameters()):
        raise CardcpError(f"The backbone {name} has nothing to learn. End it in an nn.Linear.")
    try:
        found, features = with_features(body.eval(), in_dtype(x, next(body.parameters()).dtype))
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, CardcpError):
            raise
        raise CardcpError(
            f"The backbone {name} cannot read a batch's x: {error!r}. It gets x as the data gives "
            "it, as its one argument. Correct either of them."
        ) from error
    if found.shape[:1] != (rows,) or found.numel() != rows * outputs:
        raise CardcpError(
            f"The backbone {name} gives shape {tuple(found.shape)} for a batch of {rows} rows, and "
            f"the target needs {(rows, outputs)}. Give it an output for each target or class."
        )
    return features.shape[1]


def in_dtype(x: Any, dtype: torch.dtype) -> Any:
    """Return x with its floats in a network's precision. Whole numbers, such as tokens, stay."""

    def cast(part: Tensor) -> Tensor:
        return part.to(dtype) if part.is_floating_point() else part

    return cast(x) if isinstance(x, Tensor) else apply_to_collection(x, Tensor, cast)
