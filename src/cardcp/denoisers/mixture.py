"""The default denoiser for numbers: a closed form that gets near, and a learned correction.

An encoder reads x and f once per row and proposes a Gaussian mixture for the residual. That
mixture's ideal denoiser is known, so modes and uneven noise cost no diffusion training at all. A
small network of r_t and t then corrects its velocity, starting from zero, by the denoising loss.
It learns what the mixture cannot say, such as how several targets move together.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from cardcp.diffusion.denoiser import Denoiser, Encoding, HeldOut
from cardcp.diffusion.posterior import Mixture
from cardcp.diffusion.samplers import ClosedForm
from cardcp.diffusion.sampling import Sampling
from cardcp.distributions.mixture_quantiles import MixtureQuantiles
from cardcp.distributions.units import Units
from cardcp.distributions.warp import BUMP
from cardcp.networks.mlp import MLP, usual_waves

LOG_SD_RANGE = (-9.0, 5.0)  # of a component, in units of f_φ's error
NARROWEST = 0.01  # in units of the whole mixture's sd; the samplers cannot resolve less
FAR = 1e6  # the end of a gap that lies on a bound
COMMON = 0.1  # the share of rows for which a whole number gets a component of its own
NOISINGS = 2  # times that each training row is noised in a step
SHIFTS, SPREADS = (1, 0.75, 0.5, 0.25, 0), (1, 1.03, 1.06, 1.1, 1.15, 1.2, 1.3)


class MixtureDenoiser(Denoiser):
    """The mixture pools those of K members, each of which holds out its own rows.

    Each atom of the target's `units` gets a further component, pinned to the middle of its gap. A
    learned mean would have to cancel f exactly, and would miss.
    """

    atom: Tensor
    adjustment: Tensor
    gaps: Tensor

    def __init__(
        self, width: int = 64, members: int = 5, components: int = 4, units: Units | None = None
    ) -> None:
        super().__init__()
        self.units = units if units and units.atoms.shape[1] == 1 else Units.identity(1)
        self.width, self.members = width, members
        self.components = components + len(self.units.atoms)
        self._corrects = float(not len(self.units.atoms))

    def setup(self, inputs: int, outputs: int) -> None:
        self.targets = targets = outputs
        width, members = self.width, self.members
        self.register_buffer("atom", torch.tensor(math.inf))  # none
        self.register_buffer("adjustment", torch.ones(2))
        gaps = torch.zeros(3, len(self.units.atoms))  # their starts, middles and ends
        self.register_buffer("gaps", gaps, persistent=bool(gaps.numel()))
        outputs = self.components * (1 + 2 * targets)
        waves = usual_waves(inputs + targets)
        self.encoder = MLP(inputs + targets, outputs, members, widths=[width, width], waves=waves)
        self.condition = nn.Sequential(
            nn.Linear(inputs + targets, width), nn.Tanh(), nn.Linear(width, width)
        )
        self.entry = nn.Linear(2 * targets + 2, width)
        self.hidden = nn.Linear(width, width)
        self.exit = nn.Linear(width, targets)
        self._start_as_gaussian()

    def prepare(self, y: Tensor, error_scale: Tensor) -> None:
        """Where one value is still common, as a rating may be, a component is pinned to it too."""
        super().prepare(y, error_scale)
        if (units := self.units.warped(error_scale)).has_atoms:
            start, middle, end = (units.encode(units.atoms, share) for share in (0.0, 0.5, 1.0))
            start = start.where(units.atoms > units.low, -FAR)
            self.gaps.copy_(
                torch.cat([start, middle, end.where(units.atoms < units.high, FAR)], 1).T
            )
        value = y[:, 0].mode().values
        is_common = (y == value).sum() >= max(COMMON * len(y), 20)
        if is_common and self.targets == 1 and self.components > 1 + self.gaps.shape[1]:
            self.atom.copy_(value)

    def finish(self, rows: HeldOut, generator: torch.Generator) -> tuple[bool, float | None]:
        """Undo what training overfitted, as far as the rows that the members held out show it.

        On few rows the members move the mean by chance, and are a little too sure. So their mean
        may be drawn back to f, and their spread widened. It is never narrowed. And the correction
        is dropped unless it clearly helps.
        """
        (x, f, y, _), held_out = rows, rows.folds.held_out
        inputs = torch.cat([x, f], -1)
        mixtures = self._mixtures(inputs)
        choices = torch.cartesian_prod(torch.tensor(SHIFTS), torch.tensor(SPREADS))
        fits = [self._fit(mixtures.adjusted(*each), f, y)[held_out].mean() for each in choices]
        self.adjustment.copy_(choices[torch.stack(fits).argmax()])

        own = held_out[0]
        first = self._encoding(mixtures.adjusted(*self.adjustment)[:1, own], inputs[own], f[own])
        start, learned = self._losses(first, y[own], 32, generator)
        gains = start - learned
        kept = len(gains) > 1 and bool(gains.mean() > 2 * gains.std() / math.sqrt(len(gains)))
        if not kept:
            self.exit.weight.zero_()
            self.exit.bias.zero_()
        return kept, (gains.mean() / start.mean()).item() if self._corrects else None

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        inputs = torch.cat([x, f], -1)
        mixtures, corrects = self._mixtures(inputs), self.exit.weight.any()
        if (adjustment := self.adjustment.tolist()) != [1, 1]:
            mixtures = mixtures.adjusted(*adjustment)
        return self._encoding(mixtures, inputs if corrects else None, f)

    def encode_held_out(self, rows: HeldOut) -> Encoding:
        inputs, holder = torch.cat([rows.x, rows.f], -1), rows.folds.held_out.byte().argmax(0)
        mixtures = self._mixtures(inputs).adjusted(*self.adjustment)
        return self._encoding(mixtures[holder[None], torch.arange(len(holder))], inputs, rows.f)

    def distribution(
        self, encoding: Encoding, keys: Tensor, sampling: Sampling
    ) -> MixtureQuantiles | None:
        """With one target and no correction, the reverse process would only return the mixture."""
        if self.targets > 1 or self.exit.weight.any() or type(sampling.sampler) is not ClosedForm:
            return None
        parts = encoding.context[:, self.width :], encoding.centre, encoding.scale
        flat, centre, scale = (part.detach().cpu().double() for part in parts)
        logits, means, variances = flat.chunk(3, 1)
        components = torch.stack([logits.softmax(1), means, variances.sqrt()], 1)
        return MixtureQuantiles(components, centre, scale, keys, sampling.n_samples)

    def forward(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        r0 = self._closed_form(r_t, t, context)
        return self._corrected(r0, r_t, t, context) if self.exit.weight.any() else r0

    def loss(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """Each member's negative log likelihood, and the squared error of the velocity.

        The correction learns from the first member's mixture and rows, so that the rows which that
        member holds out validate both.
        """
        inputs = torch.cat([x, f], -1)
        mixtures = self._mixtures(inputs)
        likelihood = -self._fit(mixtures, f, y)
        first = self._encoding(mixtures[:1], inputs[0], f[0])
        start, learned = self._losses(first, y[0], NOISINGS, generator)
        # Counting from the bare mixture, whose units change as it learns, makes epochs comparable.
        return torch.cat([likelihood[:1] + len(x) * (learned - start), likelihood[1:]])

    def _fit(self, mixtures: Mixture, f: Tensor, y: Tensor) -> Tensor:
        """Return the log likelihood. Of an atom it is that of all its gap, as in a Tobit model."""
        found = mixtures.log_prob((y - f) / self.error_scale)
        for start, _, end in self.gaps.T:
            mass = mixtures.mass((start - f) / self.error_scale, (end - f) / self.error_scale)
            found = (mass + 1e-30).log().where(((start <= y) & (y <= end))[..., 0], found)
        return found

    def _encoding(self, members: Mixture, inputs: Tensor | None, f: Tensor) -> Encoding:
        """Pool the members' mixtures, and standardise the result. A correction needs `inputs`."""
        with torch.no_grad():  # they learn by their likelihood alone
            log_weights, means, variances = (
                part.movedim(0, 1).flatten(1, 2)
                for part in (members.log_weights, members.means, members.variances)
            )
            log_weights = log_weights - math.log(len(members.means))
            mean, sd = Mixture(log_weights, means, variances).moments()
            means = (means - mean[:, None]) / sd[:, None]
            variances = (variances / sd[:, None].square()).clamp(min=NARROWEST**2)
        condition = f.new_zeros(len(f), self.width) if inputs is None else self.condition(inputs)
        parts = [condition, log_weights, means.flatten(1), variances.flatten(1)]
        return Encoding(torch.cat(parts, 1), f + self.error_scale * mean, self.error_scale * sd)

    def _losses(
        self, encoding: Encoding, y: Tensor, times: int, generator: torch.Generator
    ) -> list[Tensor]:
        """Return each row's squared error of the velocity, without the correction and with it."""
        r0 = ((y - encoding.centre) / encoding.scale)[:, None].expand(-1, times, -1)
        r_t, t, _ = self.schedule.diffuse(r0, generator)
        start = self._closed_form(r_t, t, encoding.context)
        # A correction would blur the mass of the gaps, so with atoms it learns nothing.
        learned = start.lerp(self._corrected(start, r_t, t, encoding.context), self._corrects)
        return [
            ((estimate - r0) / self.schedule.scales(t)[1]).square().sum(-1).mean(1)
            for estimate in (start, learned)
        ]

    def _closed_form(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        mixture = Mixture(*self._split(context[:, self.width :].detach()))
        return mixture.denoise(r_t, *self.schedule.scales(t))

    def _corrected(self, r0: Tensor, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        (a, b), condition = self.schedule.scales(t), context[:, None, : self.width]
        time = torch.cat([a, b.log() / 2], -1).expand(*r_t.shape[:2], 2)
        h = self.entry(torch.cat([r_t, (r_t - a * r0) / b, time], -1)) + condition
        return r0 - a * b * self.exit(silu(self.hidden(silu(h))))

    def _mixtures(self, inputs: Tensor) -> Mixture:
        """Return each member's mixture, with the leading axes (K, B)."""
        logits, means, log_sds = self._split(self.encoder(inputs).float())
        pins = [(self.atom, -math.inf)] if self.atom.isfinite() else []
        for place, (value, log_sd) in enumerate(pins + [(v, math.log(BUMP)) for v in self.gaps[1]]):
            pinned = ((value - inputs[..., -1:]) / self.error_scale)[..., None]
            own = torch.arange(self.components, device=means.device)[:, None] == place
            means, log_sds = pinned.where(own, means), log_sds.masked_fill(own, log_sd)
        return Mixture(logits.log_softmax(-1), means, (2 * log_sds.clamp(*LOG_SD_RANGE)).exp())

    def _split(self, flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Cut the last axis into one part of shape (M,) and two of shape (M, d)."""
        components = flat.shape[-1] // (1 + 2 * self.targets)
        rest = flat[..., components:].unflatten(-1, (2, components, self.targets))
        return flat[..., :components], rest[..., 0, :, :], rest[..., 1, :, :]

    @torch.no_grad()
    def _start_as_gaussian(self) -> None:
        """Start near N(0, I) for every x, with the components apart so that they can specialise."""
        self.encoder.head.weight.mul_(0.01)
        logits, means, log_sds = self._split(self.encoder.head.bias)
        places = torch.special.ndtri((torch.arange(self.components) + 0.5) / self.components)
        logits.zero_()
        means.copy_(0.5 * places[torch.rand(means.shape).argsort(-2)])
        log_sds.fill_(-0.15)
        self.exit.weight.zero_()
        self.exit.bias.zero_()
