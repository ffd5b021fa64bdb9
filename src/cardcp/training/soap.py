"""SOAP (Vyas et al. 2024): Adam, run in the eigenbasis of each weight matrix's gradients.

With L and R the moving averages of G Gᵀ and Gᵀ G, and U and V their eigenvectors, Adam sees
Uᵀ G V, and its step is rotated back. That undoes the correlations between a layer's inputs, so a
small network needs far fewer steps, and fits a nearly noiseless target far more closely.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

WIDEST = 256  # a longer side of a matrix is not rotated, since the cost grows as its cube
REFRESH = 32  # steps between updates of the bases, which are more frequent at first
SHORT = 400  # a stage with fewer steps than this sets `bounded`


class Soap(torch.optim.AdamW):
    """SOAP for weights of shape (K, inputs, outputs) in the first group, and AdamW for the rest.

    Each of their K matrices has bases of its own, so an ensemble's members stay independent.

    Attributes:
        bounded: Whether to limit each step. While the bases settle, Adam's second moment is stale,
            and a step can be a hundred times too long. That wrecks a stage with a short warm-up.
    """

    bounded = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        group = self.param_groups[0]
        for weight in group["params"]:
            if weight.ndim == 3 and weight.grad is not None:
                with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
                    self._step(weight, weight.grad, group)
                weight.grad = None  # so that AdamW passes over it
        super().step()
        return loss

    def _step(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[weight], group["betas"]
        if not state:
            state.update(_start(weight))
        step = int(state["step"].add_(1))
        for side, g in {"left": gradient, "right": gradient.mT}.items():
            if side in state:
                moment = state[f"{side}_moment"].baddbmm_(g, g.mT, beta=beta2)
                if step % REFRESH == 0 or step.bit_count() == 1:
                    state[side] = _eigenvectors(moment, state[side])

        def turned(matrix: Tensor, back: bool = False) -> Tensor:
            if "left" in state:
                matrix = (state["left"] if back else state["left"].mT).bmm(matrix)
            if "right" in state:
                matrix = matrix.bmm(state["right"].mT if back else state["right"])
            return matrix

        mean = state["mean"].lerp_(gradient, 1 - beta1)
        square = state["square"].lerp_(turned(gradient).square(), 1 - beta2)
        update = turned(mean) / square.sqrt().add_(1e-12)
        update = turned(update.clamp_(-2, 2) if self.bounded else update, back=True)
        rate = group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)


def _start(weight: Tensor) -> dict[str, Tensor]:
    members, *sizes = weight.shape
    state = {"step": torch.tensor(0.0)}
    state |= {"mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
    for side, size in zip(("left", "right"), sizes, strict=True):
        if size <= WIDEST:
            state[side] = torch.eye(size, device=weight.device).repeat(members, 1, 1)
            state[f"{side}_moment"] = torch.zeros_like(state[side])
    return state


def _eigenvectors(moment: Tensor, guess: Tensor) -> Tensor:
    """Improve a guess by one step of orthogonal iteration."""
    size = moment.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + 1e-30
    return torch.linalg.qr(moment @ guess / size + 1e-6 * guess).Q.contiguous()
