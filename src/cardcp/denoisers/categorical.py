"""The default denoiser for classes: the ideal denoiser of one-hot labels, with learned logits.

The ideal denoiser depends on x only through log p(y | x). We put a blend there of f_φ's logits and
of a learned g(x). The blend starts as f_φ alone, and stays so unless held-out rows show a gain.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from cardcp.conformal.temperature import fit_blend
from cardcp.diffusion.denoiser import Denoiser, Encoding, HeldOut
from cardcp.folds import Folds
from cardcp.networks.mlp import MLP


class CategoricalDenoiser(Denoiser):
    """g is the mean of K members.

    Attributes:
        corrects: Whether g learns to correct f, which must then be out of fold. Otherwise g learns
            the label by itself, as a second classifier.
        blend: The weights of f, of g, and of f_φ's logits for the mirrored image. If there are such
            logits, they are the columns of x after the first `inputs`.
    """

    image_input = "intermediate"
    blend: Tensor

    def __init__(self, width: int = 64, members: int = 5, corrects: bool = True) -> None:
        super().__init__()
        self.width, self.members, self.corrects = width, members, corrects

    def setup(self, inputs: int, outputs: int) -> None:
        self.inputs, classes, members, width = inputs, outputs, self.members, self.width
        if self.corrects:
            self.g = MLP(inputs + classes, classes, members, widths=[width, width])
        else:
            self.g = MLP(inputs, classes, members, widths=[width], dropout=0.1)
        self.register_buffer("blend", torch.tensor([1.0, 0.0, 0.0]))
        with torch.no_grad():
            self.g.head.weight.zero_()
            self.g.head.bias.zero_()

    def finish(self, rows: HeldOut, generator: torch.Generator) -> tuple[bool, float]:
        """Fit the blend. Its gain is in the NLL of the label."""
        parts = self._parts(rows.x, rows.f, rows.folds)
        weights = fit_blend(rows.f, parts[1:], rows.y)
        self.blend[: len(weights)] = torch.tensor(weights)
        blended = self.logits(self._encoding(parts))
        gain = 1 - cross_entropy(blended, rows.y) / cross_entropy(rows.f, rows.y)
        return weights[1] > 0, gain.item()

    def logits(self, encoding: Encoding) -> Tensor:
        """Return the logits at the noisiest step, where y_t holds no information."""
        return encoding.context.chunk(2, 1)[0]

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        return self._encoding(self._parts(x, f))

    def flattened(self, x: Tensor, f: Tensor, factor: Tensor) -> Encoding:
        return self._encoding([part * factor for part in self._parts(x, f)])

    def encode_held_out(self, rows: HeldOut) -> Encoding:
        return self._encoding(self._parts(rows.x, rows.f, rows.folds))

    def forward(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        logits, prior = context.chunk(2, 1)
        posterior = class_posterior(logits, prior, r_t, *self.schedule.scales(t))
        return posterior.softmax(-1) - prior[:, None]

    def loss(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """The cross-entropy of the label, given y_t at a random time and at the noisiest."""
        logits = (self._member_logits(x, f) + self.corrects * f).flatten(0, 1)
        prior, labels = f.softmax(-1).flatten(0, 1), y.flatten()
        r0 = one_hot(labels, prior.shape[1]) - prior
        r_t, t, _ = self.schedule.diffuse(r0[:, None], generator)
        posterior = class_posterior(logits, prior, r_t, *self.schedule.scales(t))[:, 0]
        losses = [cross_entropy(each, labels, reduction="none") for each in (posterior, logits)]
        return (losses[0] + losses[1]).view(y.shape)

    def _member_logits(self, x: Tensor, f: Tensor) -> Tensor:
        """Return each member's g, shape (K, B, C)."""
        return self.g(torch.cat([x, f.softmax(-1)], -1) if self.corrects else x)

    def _parts(self, x: Tensor, f: Tensor, folds: Folds | None = None) -> list[Tensor]:
        """Return f, g, and the logits of any mirror image."""
        x, mirrored = x.tensor_split([self.inputs], 1)
        members = self._member_logits(x, f)
        g = members.mean(0) if folds is None else folds.average(members)
        return [f, g, mirrored] if mirrored.shape[1] else [f, g]

    def _encoding(self, parts: list[Tensor]) -> Encoding:
        logits = torch.stack([w * part for w, part in zip(self.blend, parts, strict=False)]).sum(0)
        prior = parts[0].softmax(-1)
        return Encoding(torch.cat([logits, prior], 1), prior, torch.ones_like(prior))


def class_posterior(logits: Tensor, f: Tensor, r_t: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return the logits of p(y_0 | y_t) for one-hot y_0. Their softmax is E[y_0 | y_t].

    Args:
        logits: log p(y | x), shape (n, C).
        f: The prior's probabilities, shape (n, C).
        r_t: y_t - f, shape (n, m, C).
        a: From `Schedule.scales`, as is `b`.
    """
    return logits[:, None] + a * (r_t + a * f[:, None]) / (b * b)
