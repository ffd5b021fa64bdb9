"""The paper's noise network ε_θ(x, y_t, f, t), trained by its Algorithm 1."""

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, softplus

from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.schedule import Schedule


class TimedLinear(nn.Module):
    """A linear layer times a learned vector for each timestep, then batch norm if asked for."""

    def __init__(self, inputs: int, width: int, timesteps: int, normalise: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, width)
        self.gains = nn.Parameter(torch.rand(timesteps, width))
        self.norm = nn.BatchNorm1d(width) if normalise else nn.Identity()

    def forward(self, h: Tensor, t: int | Tensor) -> Tensor:
        h = self.linear(h) * self.gains[t - 1]
        return softplus(self.norm(h.flatten(0, 1)).view_as(h))


class PaperDenoiser(Denoiser):
    """Three timed layers and a linear output.

    For numbers, the first layer reads (y_t, f, x). For classes it reads (y_t, f), its output is
    multiplied by the `encoder`'s output for x, and every layer has batch norm.
    """

    def __init__(
        self, schedule: Schedule, inputs: int, outputs: int, width: int, encoder: nn.Module | None
    ) -> None:
        super().__init__(schedule)
        self.outputs, self.classes = outputs, (classes := encoder is not None)
        self.encoder = nn.Identity() if encoder is None else encoder
        first = 2 * outputs + (0 if classes else inputs)
        self.layers = nn.ModuleList(
            TimedLinear(size, width, schedule.timesteps, classes) for size in (first, width, width)
        )
        self.exit = nn.Linear(width, outputs)

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        centre = f.softmax(-1) if self.classes else f
        return Encoding(torch.cat([centre, self.encoder(x)], 1), centre, torch.ones_like(f))

    def forward(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        a, b = self.schedule.scales(t)
        return (r_t - b * self.noise(r_t, t, context)) / a

    def noise(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        """Return ε_θ, in the shape of `r_t`."""
        context = context[:, None].expand(-1, r_t.shape[1], -1)
        f, x = context[..., : self.outputs], context[..., self.outputs :]
        if self.classes:
            h = self.layers[0](torch.cat([r_t + f, f], -1), t) * x
        else:
            h = self.layers[0](torch.cat([r_t + f, f, x], -1), t)
        return self.exit(self.layers[2](self.layers[1](h, t), t))

    def loss(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """‖ε - ε_θ‖², averaged over the coordinates. There is one member."""
        encoding = self.encode(x[0], f[0])
        y0 = one_hot(y[0], self.outputs) if self.classes else y[0]
        r_t, t, noise = self.schedule.diffuse((y0 - encoding.centre)[:, None], generator)
        return (noise - self.noise(r_t, t, encoding.context)).square().mean(-1).T


def mlp_encoder(inputs: int, width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for size in (inputs, width, width):
        layers += [nn.Linear(size, width), nn.BatchNorm1d(width), nn.Softplus()]
    return nn.Sequential(*layers[:-1])
