"""The default denoiser for classes: the ideal denoiser of one-hot labels, with learned logits.

The ideal denoiser depends on x only through log p(y | x). We put a blend there of f_φ's logits and
of a learned g(x). The blend starts as f_φ alone, and stays so unless held-out rows show a gain.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.posterior import class_posterior
from cardcp.diffusion.schedule import Schedule
from cardcp.networks.mlp import MLP


class ClassDenoiser(Denoiser):
    """g is the mean of K members.

    Attributes:
        corrects: Whether g learns to correct f. That needs an f which errs on the training rows as
            it will on new ones. Otherwise g learns the label by itself, as a second opinion.
        blend: The weights of f, of g, and of f_φ's logits for an image's mirror image. Those may
            follow the `inputs` columns of the x that is encoded.
    """

    blend: Tensor

    def __init__(
        self,
        schedule: Schedule,
        inputs: int,
        classes: int,
        members: int,
        width: int,
        corrects: bool,
    ) -> None:
        super().__init__(schedule)
        self.inputs, self.corrects = inputs, corrects
        if corrects:
            self.g = MLP(inputs + classes, classes, members, widths=[width, width])
        else:
            self.g = MLP(inputs, classes, members, widths=[width], dropout=0.1)
        self.register_buffer("blend", torch.tensor([1.0, 0.0, 0.0]))
        with torch.no_grad():
            self.g.head.weight.zero_()
            self.g.head.bias.zero_()

    def opinions(self, x: Tensor, f: Tensor) -> Tensor:
        """Return each member's g, shape (K, B, C)."""
        return self.g(torch.cat([x, f.softmax(-1)], -1) if self.corrects else x)

    def logits(self, encoding: Encoding) -> Tensor:
        """Return the logits at the noisiest step, where y_t says nothing, shape (n, C)."""
        return encoding.context.chunk(2, 1)[0]

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        x, mirrored = x.tensor_split([self.inputs], 1)
        logits = self.blend[0] * f + self.blend[1] * self.opinions(x, f).mean(0)
        logits = logits + self.blend[2] * mirrored if mirrored.shape[1] else logits
        return Encoding(torch.cat([logits, f.softmax(-1)], 1), f.softmax(-1), torch.ones_like(f))

    def forward(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        logits, prior = context.chunk(2, 1)
        posterior = class_posterior(logits, prior, r_t, *self.schedule.scales(t))
        return posterior.softmax(-1) - prior[:, None]

    def loss(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """The cross-entropy of the label, given y_t at a random time and at the noisiest."""
        logits = (self.opinions(x, f) + self.corrects * f).flatten(0, 1)
        prior, labels = f.softmax(-1).flatten(0, 1), y.flatten()
        r0 = one_hot(labels, prior.shape[1]) - prior
        r_t, t, _ = self.schedule.diffuse(r0[:, None], generator)
        posterior = class_posterior(logits, prior, r_t, *self.schedule.scales(t))[:, 0]
        losses = [cross_entropy(each, labels, reduction="none") for each in (posterior, logits)]
        return (losses[0] + losses[1]).view(y.shape)
