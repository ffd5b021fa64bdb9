"""The paper's noise network ε_θ(x, y_t, f, t), trained by its Algorithm 1."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, softplus

from cardcp.diffusion.denoiser import Denoiser, Encoding, HeldOut
from cardcp.errors import check_count
from cardcp.networks.images.small import lenet5


class Softplus(torch.autograd.Function):
    """log(1 + eˣ), to 1e-7. On a CPU, torch's own takes longer than the layer before it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.clamp(max=20).exp_().add_(1).log_().clamp_(min=x)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Tensor:
        return gradient * ctx.saved_tensors[0].sigmoid()


class TimedLinear(nn.Module):
    """A linear layer times a learned vector for each timestep, then batch norm if asked for."""

    def __init__(self, inputs: int, width: int, timesteps: int, normalise: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, width)
        self.gains = nn.Parameter(torch.rand(timesteps, width))
        self.norm = nn.BatchNorm1d(width) if normalise else nn.Identity()

    def forward(self, h: Tensor, t: int | Tensor) -> Tensor:
        h = self.linear(h) * embedding(torch.as_tensor(t - 1, device=h.device), self.gains)
        h = self.norm(h.flatten(0, 1)).view_as(h)
        return Softplus.apply(h) if h.is_cpu else softplus(h)


class PaperDenoiser(Denoiser):
    """`depth` timed layers and a linear output.

    For numbers, the first layer reads (y_t, f, x). For classes it reads (y_t, f), its output is
    multiplied by the `encoder`'s output for x, and every layer has batch norm.
    """

    default_schedule = "linear"
    image_input = "pixels"

    def __init__(
        self, width: int = 128, depth: int = 3, image: Sequence[int] | None = None
    ) -> None:
        """`image` has the channels and the side of the images, if x is their pixels."""
        super().__init__()
        self.width, self.depth, self.image = width, check_count("denoiser.depth", depth), image

    def setup(self, inputs: int, outputs: int) -> None:
        self.outputs, self.classes, width = outputs, not self.target.continuous, self.width
        self.encoder = self._encoder(inputs) if self.classes else nn.Identity()
        first = 2 * outputs + (0 if self.classes else inputs)
        self.layers = nn.ModuleList(
            TimedLinear(size, width, self.schedule.timesteps, self.classes)
            for size in (first, *[width] * (self.depth - 1))
        )
        self.exit = nn.Linear(width, outputs)

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        centre = self.target.centre(f)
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
        for layer in list(self.layers)[1:]:
            h = layer(h, t)
        return self.exit(h)

    def loss(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """‖ε - ε_θ‖², averaged over the coordinates. There is one member."""
        encoding = self.encode(x[0], f[0])
        r0 = self.target.y0(y[0]) - encoding.centre
        r_t, t, noise = self.schedule.diffuse(r0[:, None], generator)
        return (noise - self.noise(r_t, t, encoding.context)).square().mean(-1).T

    def finish(self, rows: HeldOut, generator: torch.Generator) -> tuple[bool, None]:
        """The network is always kept, and has no closed form to be compared with."""
        return True, None

    def _encoder(self, inputs: int) -> nn.Module:
        """LeNet-5 for small grey images, and an MLP for all else."""
        (channels, side), width = self.image or (0, 0), self.width
        if channels == 1 and inputs == side * side and side >= 24:
            body = lenet5(1, width, side)
            return nn.Sequential(nn.Unflatten(1, (1, side, side)), body, nn.BatchNorm1d(width))
        layers: list[nn.Module] = []
        for size in (inputs, width, width):
            layers += [nn.Linear(size, width), nn.BatchNorm1d(width), nn.Softplus()]
        return nn.Sequential(*layers[:-1])


class FeatureDenoiser(PaperDenoiser):
    """For an image, x is f_φ's frozen features, as in the paper's runs on ImageNet.

    Where f_φ also reads an image mirrored, f is the mean of its two sets of logits.
    """

    image_input = "mirrored"

    def __init__(self, width: int = 128, depth: int = 3) -> None:
        super().__init__(width, depth)  # with no `image`, since x is never pixels

    def setup(self, inputs: int, outputs: int) -> None:
        super().setup(inputs, outputs)
        self.inputs = inputs

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        x, mirrored = x.tensor_split([self.inputs], 1)
        return super().encode(x, (f + mirrored) / 2 if mirrored.shape[1] else f)
