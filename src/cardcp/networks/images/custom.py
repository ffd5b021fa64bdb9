"""Any `nn.Module` from a batch of images to logits, as a backbone."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cardcp.errors import CardcpError
from cardcp.networks.images.base import ImageNetwork, InputConfig


class Custom(ImageNetwork):
    """The module reads floats from -1 to 1, shape (B, channels, size, size).

    Its head is the last `nn.Linear` that it calls, and is replaced if it has another number of
    outputs. Its features are that layer's input.
    """

    memory_format = torch.contiguous_format  # or its own calls of `view` would fail

    def __init__(
        self,
        build: Callable[..., nn.Module],
        channels: int,
        outputs: int,
        size: int,
        /,
        **keys: Any,
    ) -> None:
        offered = dict.fromkeys(("channels", "in_channels", "in_chans"), channels)
        offered |= {"outputs": outputs, "num_classes": outputs, "size": size, "img_size": size}
        wanted = {k: v for k, v in offered.items() if k in inspect.signature(build).parameters}
        shape, label = (2, channels, size, size), getattr(build, "__name__", build)
        try:
            body = build(**wanted | keys)
            head, _ = _probe(body, shape)
            if head and (old := body.get_submodule(head)).out_features != outputs:
                parent, _, name = head.rpartition(".")
                setattr(body.get_submodule(parent), name, nn.Linear(old.in_features, outputs))  # type: ignore[arg-type]
            _, logits = _probe(body, shape)
        except (TypeError, RuntimeError, ValueError, AttributeError) as error:
            raise CardcpError(
                f"The backbone {label} cannot be built and run on images of shape {shape}: "
                f"{error}. Correct its arguments, or set backbone.size."
            ) from error
        if not head or not isinstance(logits, Tensor) or logits.shape != (2, outputs):
            raise CardcpError(
                f"The backbone {label} must end in an nn.Linear, and return logits of shape "
                f"(images, {outputs})."
            )
        super().__init__(body, size, InputConfig(), [], head)

    def in_head(self, name: str) -> bool:
        return name.startswith(f"{self.head_name}.")

    def logits_and_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        inputs: list[Tensor] = []
        head = self.body.get_submodule(self.head_name)
        with head.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
            return self.body(x), inputs[-1].flatten(1)


@torch.no_grad()
def _probe(body: nn.Module, shape: tuple[int, ...]) -> tuple[str, Any]:
    """Run blank images. Return the name of the last linear layer called, and the output."""
    names, called = {m: name for name, m in body.named_modules() if isinstance(m, nn.Linear)}, [""]
    hooks = [m.register_forward_hook(lambda layer, *_: called.append(names[layer])) for m in names]
    output = body.eval()(torch.zeros(shape))
    body.train()
    for hook in hooks:
        hook.remove()
    return called[-1], output
