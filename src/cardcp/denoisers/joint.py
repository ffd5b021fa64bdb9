"""The denoiser for several targets: a mixture's ideal denoiser, and a residual network on top.

An encoder reads x and f once per row and proposes Gaussians with full or low-rank covariances. The
network starts at zero, and learns what they miss by the denoising loss. It is kept only if it gains
on held-out rows, since without it the density and the draws have a cheap closed form.

It shares `FactorMixture` with `MixtureDenoiser`, but not its class: the two differ in every layer
and in how `finish` judges them, and one target would pay for covariances and for an ODE.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cardcp.denoisers.mixture import SPREADS
from cardcp.denoisers.mlp import MLPDenoiser
from cardcp.diffusion.denoiser import LEAST_NOISE, Denoiser, Encoding, HeldOut
from cardcp.diffusion.joint import Joint
from cardcp.diffusion.likelihood import MOST_EXACT
from cardcp.distributions.factors import FactorMixture
from cardcp.errors import check_count
from cardcp.networks.mlp import MLP, usual_waves
from cardcp.progress import ignore

RANK = 8
FEW = 3  # up to this many targets, components are cheap and the network is seldom kept
PACE = 10.0  # the parameters shared by all rows learn this much faster than the encoder
LEAST_GAIN = 0.02  # the share by which the network must shrink a region's side to be kept
NOISINGS = 4  # times that each training row is noised in a step
COMPARED = 300  # held-out rows on which the network is compared with the mixture
MOST_NUMBERS = 2**17  # the cap on held-out rows × targets in choosing the spread


class JointDenoiser(Denoiser):
    """The mixture pools K members, each of which holds out its own rows.

    The network corrects the first member's mixture, and if it is kept, that is the model.

    Args:
        components: The Gaussians of each member. With up to three targets, the number is squared.
        depth: The network's residual blocks. With 0 there is only the mixture.
        rank: The rank of the covariances' low-rank part. By default they are full up to 9 targets.
        always: Whether to keep the network whatever the held-out rows say.
    """

    spread: Tensor
    kept: Tensor

    def __init__(
        self,
        width: int = 128,
        members: int = 5,
        components: int = 4,
        depth: int = 3,
        rank: int | None = None,
        always: bool = False,
    ) -> None:
        super().__init__()
        self.width, self.members, self.components, self.always = width, members, components, always
        self.depth = check_count("denoiser.depth", depth, least=int(always))
        self.rank = RANK if rank is None else check_count("denoiser.rank", rank)

    def setup(self, inputs: int, outputs: int) -> None:
        d, members = outputs, self.members
        self.many, self.rank = d > MOST_EXACT, min(self.rank, d - 1)
        count, width = self.components ** (2 if d <= FEW else 1), self.width
        # Each component's logit, log size, means, log sds and loadings. With many targets, the
        # encoder gives only a factor for each of the shared loadings.
        self.sizes = [1, 1, d, d, self.rank * (1 if self.many else d)]
        self.encoder = MLP(
            inputs + d,
            1 + count * sum(self.sizes),
            members,
            widths=[width // 2 if self.many else width] * 2,
            waves=usual_waves(inputs + d),
        )
        start = torch.zeros(members, 1, count, 3 + self.rank, d)
        start[..., 0, :].normal_(0, 0.7 / d * (count > 1))
        start[..., 1, :] = torch.linspace(-0.5, 0.2, count)[:, None]
        start[..., 3:, :].normal_(0, 0.3 / self.rank**0.5)
        self.shared = nn.Parameter(start / PACE)  # means, log sds, the diagonal's share, loadings
        self.register_buffer("spread", torch.tensor(1.0))
        self.register_buffer("kept", torch.tensor(self.always))
        with torch.no_grad():
            self.encoder.head.weight.mul_(0.01)
            self.encoder.head.bias.zero_()
        if self.depth:  # it reads the mixture's r_0 and ε, and gives a shift and a gain for that ε
            self.network = MLPDenoiser(width, self.depth)
            self.network.setup(inputs - d, 2 * d)

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        inputs = torch.cat([x, f], -1)
        members = self._mixtures(inputs)
        if self.kept:
            return self._encoding(members[0], f, inputs)
        return self._encoding(members.pooled(), f, None)

    def validation_rows(self, rows: HeldOut) -> HeldOut:
        """If the network is kept, only the first member's held-out rows are unseen."""
        return rows.take(rows.folds.held_out[0].nonzero()[:, 0]) if self.kept else rows

    def encode_held_out(self, rows: HeldOut) -> Encoding:
        own = self._mixtures(inputs := torch.cat([rows.x, rows.f], -1))[rows.places]
        return self._encoding(own, rows.f, inputs if self.kept else None)

    def widened(self, encoding: Encoding, variance: Tensor, least: Tensor) -> Encoding:
        columns, unit = encoding.context.shape[1] - bool(self.kept) * self.width, encoding.scale**2
        flat, condition = encoding.context.tensor_split([columns], 1)
        mixture = FactorMixture.unpacked(flat, self.rank, unit.shape[1])
        mixture, factor = mixture.blurred(variance / unit, least / unit)
        context = torch.cat([mixture.packed(), condition], 1)
        return Encoding(context, encoding.centre, encoding.scale * factor)

    def forward(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        return self._estimates(r_t, t, context, bool(self.kept))[1]

    def loss(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """Each member's NLL per target, and for the first, the squared error of the velocity."""
        inputs = torch.cat([x, f], -1)
        with torch.autocast(x.device.type, enabled=False):  # covariances need single precision
            members, r = self._mixtures(inputs), (y - f) / self.error_scale
            nll = -members.log_prob(r[..., None, :])[..., 0] / y.shape[-1]
            if not self.depth:
                return nll
            encoding = self._encoding(members[0].map(Tensor.detach), f[0], inputs[0])
            times = NOISINGS if not self.many and (self.always or y.shape[-1] > FEW) else 1
            r0 = ((y[0] - encoding.centre) / encoding.scale).repeat(times, 1)[:, None]
            r_t, t, noise = self.schedule.diffuse(r0, generator)
            b = self.schedule.scales(t)[1]
            if self.many:  # the opposite noise too, which shares the mixture's work
                r_t = torch.cat([r_t, r_t - 2 * b * noise], 1)
            context = encoding.context.repeat(times, 1)
            estimates = torch.stack(self._estimates(r_t, t, context, learned=True))
        errors = ((estimates - r0) / b.clamp(min=LEAST_NOISE)).square().mean((2, 3))
        start, learned = errors.unflatten(1, (times, -1)).mean(1)
        # If the network will probably be dropped, keep its gradient but add 0 to the loss, so that
        # it does not affect the choice of epoch.
        change = learned - (start if self.always or self.many else learned.detach())
        return torch.cat([nll[:1] + len(x) * change, nll[1:]])

    def finish(self, rows: HeldOut, generator: torch.Generator) -> tuple[bool, float | None]:
        """Widen the mixture if it is too narrow, and keep the network if it clearly lowers the NLL.

        The gain is 1 - exp(-ΔNLL / d), the share by which a region's side shrinks. The network
        corrects one member, so it must also beat the gain from pooling all the members.
        """
        d = rows.y.shape[1]
        x, f, y, folds = rows.take(slice(MOST_NUMBERS // d))
        held_out = folds.held_out
        inputs, r = torch.cat([x, f], -1), ((y - f) / self.error_scale)[:, None]
        members = self._mixtures(inputs)
        fits = torch.stack([members.widened(torch.tensor(s)).log_prob(r)[..., 0] for s in SPREADS])
        best = int(fits[:, held_out].mean(1).argmax())
        own, gain = held_out[0].nonzero()[: COMPARED // (3 if self.many else 1), 0], None
        if self.depth and len(own) > 1:
            self.kept.fill_(True)
            encoding = self._encoding(members[0, own], f[own], inputs[own])
            each = fits[best][:, own]
            learned = self.distribution(encoding, own, None).log_prob(y[own])
            pooling = each.logsumexp(0) - math.log(len(each)) - each.mean(0)
            gains = (learned + self.error_scale.log().sum() - each[0] - pooling).nan_to_num() / d
            clear = gains.mean() >= max(LEAST_GAIN, 2 * gains.std().item() / len(own) ** 0.5)
            self.kept.fill_(self.always or bool(clear))
            gain = -gains.mean().clamp(min=-10).neg().expm1().item()
        self.spread.fill_(1.0 if self.kept else SPREADS[best])
        return bool(self.kept), gain

    def distribution(self, encoding: Encoding, keys: Tensor, sampling: Any) -> Joint:
        learned, quiet = bool(self.kept), sampling and replace(sampling, advance=ignore)
        columns = encoding.context.shape[1] - learned * self.width
        return Joint(self, encoding.map(Tensor.cpu), keys, quiet, columns, self.rank, learned)

    def _mixtures(self, inputs: Tensor) -> FactorMixture:
        """Return each member's mixture, in units of f_φ's error, with the leading axes (K, B)."""
        size, outputs = self.encoder(inputs).tensor_split([1], -1)
        each = outputs.unflatten(-1, (-1, sum(self.sizes)))
        logits, own_size, means, log_sds, loadings = each.split(self.sizes, -1)
        shared, size = PACE * self.shared, size[..., None].clamp(-6, 4)
        sds = self.spread * (size + own_size + log_sds + shared[..., 1, :]).clamp(-9, 5).exp()
        loadings, usual = loadings.unflatten(-1, (self.rank, -1)), shared[..., 3:, :]
        loadings = usual * (1 + loadings) if self.many else usual + loadings
        narrowest = 0.05 if self.many else 0.003  # else a component collapses on a common value
        return FactorMixture(
            logits[..., 0].log_softmax(-1),
            size.exp() * (means + shared[..., 0, :]),
            (sds * shared[..., 2, :].clamp(-5, 3).exp()).square() + narrowest**2,
            sds[..., None, :] * loadings,
        )

    def _encoding(self, mixture: FactorMixture, f: Tensor, inputs: Tensor | None) -> Encoding:
        """Pack the mixture as the context, followed by the network's encoding of any `inputs`.

        A few targets are standardised row by row. Many keep one scale, in which the network can
        learn their patterns.
        """
        mean, sd = (torch.zeros_like(f), torch.ones_like(f)) if self.many else mixture.moments()
        context = mixture.affine(-mean / sd, 1 / sd).packed()
        if inputs is not None:
            context = torch.cat([context, self.network.condition(inputs)], 1)
        return Encoding(context, f + self.error_scale * mean, self.error_scale * sd)

    def _estimates(
        self, r_t: Tensor, t: int | Tensor, context: Tensor, learned: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the mixture's estimate of r_0, and the network's if it is `learned`."""
        (a, b), (n, m, d) = self.schedule.scales(t), r_t.shape
        flat, condition = context.tensor_split([context.shape[1] - learned * self.width], 1)
        r0 = FactorMixture.unpacked(flat.detach(), self.rank, d).denoise(r_t, a, b)
        if not learned:
            return r0, r0
        time = (torch.as_tensor(t).to(r_t) / self.schedule.timesteps).expand(n, m)[..., None]
        noise = (r_t - a * r0) / b
        outputs = self.network.velocity(torch.cat([r0, noise], -1), time, condition[:, None])
        shift, gain = outputs.chunk(2, -1)
        return r0, r0 - b * (shift + a * gain.tanh() * noise)
