"""The default denoiser for classes: the ideal denoiser of one-hot labels, with learned logits.

The ideal denoiser depends on x only through log p(y | x). We put f_φ's logits there, and learn a
correction to them from zero, so CARD starts at f_φ's accuracy.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.posterior import class_posterior
from cardcp.diffusion.schedule import Schedule
from cardcp.networks.mlp import MLP


class ClassDenoiser(Denoiser):
    """The correction is the mean of K members, each of which holds out its own rows."""

    def __init__(
        self, schedule: Schedule, inputs: int, classes: int, members: int, width: int
    ) -> None:
        super().__init__(schedule)
        self.correction = MLP(inputs + classes, classes, members, widths=[width, width])
        with torch.no_grad():
            self.correction.head.weight.zero_()
            self.correction.head.bias.zero_()

    def member_logits(self, x: Tensor, f: Tensor) -> Tensor:
        """Return each member's logits at the noisiest step, where y_t says nothing: (K, B, C)."""
        return f + self.correction(torch.cat([x, f.softmax(-1)], -1))

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        context = torch.cat([self.member_logits(x, f).mean(0), f.softmax(-1)], 1)
        return Encoding(context, f.softmax(-1), torch.ones_like(f))

    def forward(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        logits, prior = context.chunk(2, 1)
        posterior = class_posterior(logits, prior, r_t, *self.schedule.scales(t))
        return posterior.softmax(-1) - prior[:, None]

    def loss(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """The cross-entropy of the label, given y_t at a random time and at the noisiest."""
        logits, prior = self.member_logits(x, f).flatten(0, 1), f.softmax(-1).flatten(0, 1)
        labels = y.flatten()
        r0 = one_hot(labels, prior.shape[1]) - prior
        r_t, t, _ = self.schedule.diffuse(r0[:, None], generator)
        posterior = class_posterior(logits, prior, r_t, *self.schedule.scales(t))[:, 0]
        losses = [cross_entropy(each, labels, reduction="none") for each in (posterior, logits)]
        return (losses[0] + losses[1]).view(y.shape)
