"""Any `nn.Module` as a table's backbone."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cardcp.errors import CardcpError


class Members(nn.Module):
    """K modules from (B, p) to (B, outputs), run in turn, with the interface of `MLP`."""

    def __init__(self, modules: Iterable[nn.Module], inputs: int, outputs: int) -> None:
        super().__init__()
        self.each, self.outputs = nn.ModuleList(modules), outputs
        try:
            with torch.no_grad():  # which also sizes any lazy layers
                self.eval()(torch.zeros(2, inputs))
        except RuntimeError as error:
            raise CardcpError(
                f"The backbone must map a batch of {inputs} inputs to {outputs} outputs, but: "
                f"{error}. Let its first two arguments be those numbers."
            ) from error

    def features(self, x: Tensor) -> Tensor:
        """Return each member's inputs beside its outputs, shape (K, B, p + outputs)."""
        x = x.expand(len(self.each), -1, -1)
        outputs = [each(rows) for each, rows in zip(self.each, x, strict=True)]
        return torch.cat([x, torch.stack(outputs).reshape(*x.shape[:2], self.outputs)], -1)

    def head(self, features: Tensor) -> Tensor:
        return features[..., -self.outputs :]

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))
