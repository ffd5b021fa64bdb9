"""The default denoiser for numbers: a Gaussian mixture's closed form, and a learned correction.

An encoder reads x and f once per row and proposes a Gaussian mixture for the residual. That
mixture's ideal denoiser is known, so modes and uneven noise cost no diffusion training at all. A
small network of r_t and t then corrects its velocity, starting from zero, by the denoising loss.
It learns what the mixture cannot represent. For one target, a correction that is worth keeping is
then distilled into a richer mixture, whose quantiles have a closed form again.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from cardcp.denoisers.distilled import ROWS, Student
from cardcp.diffusion.denoiser import Denoiser, Encoding, HeldOut
from cardcp.diffusion.samplers import ClosedForm, ProbabilityFlow
from cardcp.diffusion.sampling import Sampling
from cardcp.distributions.factors import FactorMixture
from cardcp.distributions.mixture_quantiles import MixtureQuantiles
from cardcp.distributions.units import Units
from cardcp.distributions.warp import BUMP
from cardcp.networks.mlp import MLP, usual_waves
from cardcp.tracing import precise

LOG_SD_RANGE = (-9.0, 5.0)  # of a component, in units of f_φ's error
NARROWEST = 0.01  # in units of the whole mixture's sd; the samplers cannot resolve less
FAR = 1e6  # the gap of an atom that lies on a bound extends this far outwards
COMMON = 0.1  # the share of rows for which a whole number gets a component of its own
LEAST_GAIN = 0.01  # the share by which a correction must lower the held-out loss to be kept
TEACHER = ProbabilityFlow(16)
NOISINGS = 2  # times that each training row is noised in a step
SHIFTS = (1.0, 0.75, 0.5, 0.25, 0.0)  # factors of the mixture's mean that `finish` tries
SPREADS = (1.0, 1.03, 1.06, 1.1, 1.15, 1.2, 1.3)  # and of its sd


class MixtureDenoiser(Denoiser):
    """The ideal denoiser of a Gaussian mixture, with a learned correction.

    K members each propose a mixture and hold out their own rows. Predictions pool them.

    A value that many rows share (an atom of the target's `units`) is stretched into a gap, and
    gets an extra component at its middle. A learned mean would have to cancel f, and would miss.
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
        self._corrects = not len(self.units.atoms)  # a correction would blur the atoms' mass
        self._pins_atom = False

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
        for layer in (self.condition, self.entry, self.hidden, self.exit):
            layer.requires_grad_(self._corrects)  # DDP would wait for an unused layer's gradients
        self.student: Student | None = None
        self._start_as_gaussian()
        self.register_load_state_dict_pre_hook(MixtureDenoiser._expect_student)
        self.register_load_state_dict_post_hook(MixtureDenoiser._note_atom)

    def prepare(self, y: Tensor, error_scale: Tensor) -> None:
        """Find the atoms' gaps. Also pin a component to another common value, such as a rating."""
        super().prepare(y, error_scale)
        if (units := self.units.warped(error_scale)).has_atoms:
            start, middle, end = (units.encode(units.atoms, share) for share in (0.0, 0.5, 1.0))
            start = start.where(units.atoms > units.low, -FAR)
            end = end.where(units.atoms < units.high, FAR)
            self.gaps.copy_(torch.cat([start, middle, end], 1).T)
        value = y[:, 0].mode().values
        is_common = (y == value).sum() >= max(COMMON * len(y), 20)
        if is_common and self.targets == 1 and self.components > 1 + self.gaps.shape[1]:
            self.atom.copy_(value)
        self._note_atom()

    def finish(self, rows: HeldOut, generator: torch.Generator) -> tuple[bool, float | None]:
        """Correct overfitting, by the likelihood of the rows that the members held out.

        On few rows the members' means are noisy and their variances too small. So the mean may be
        shrunk towards f, and the sd increased. The correction network is dropped unless its gain
        exceeds both `LEAST_GAIN` and two standard errors.
        """
        x, f, y, folds = rows
        inputs, (members, own) = torch.cat([x, f], -1), folds.held_out.nonzero(as_tuple=True)
        mixtures = self._mixtures(inputs)
        choices = torch.cartesian_prod(torch.tensor(SHIFTS), torch.tensor(SPREADS))
        unseen = mixtures[members, own]
        tried = (_adjusted(unseen, each) for each in choices)
        fits = [self._log_likelihood(mixture, f[own], y[own]).mean() for mixture in tried]
        self.adjustment.copy_(choices[torch.stack(fits).argmax()])
        if not self._corrects:
            return False, None

        own = folds.held_out[0]
        first = self._encoding(_adjusted(mixtures[0, own], self.adjustment), inputs[own], f[own])
        start, learned = self._losses(first, y[own], 32, generator)
        gains = (start - learned) / start.mean()
        noise = gains.std() / math.sqrt(len(gains)) if len(gains) > 1 else math.inf
        kept = bool(gains.mean() > max(LEAST_GAIN, 2 * noise))
        if kept and self.targets == 1:
            self._distil(x[:ROWS], f[:ROWS], generator)
        if not kept or self.student:
            self.exit.weight.zero_()
            self.exit.bias.zero_()
        return kept, gains.mean().item()

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        mixture = self._pooled(inputs := torch.cat([x, f], -1))
        mixture = self.student(inputs, mixture) if self.student else mixture
        return self._encoding(mixture, inputs if self.exit.weight.any() else None, f)

    def encode_held_out(self, rows: HeldOut) -> Encoding:
        mixtures = self._mixtures(inputs := torch.cat([rows.x, rows.f], -1))
        own = _adjusted(mixtures[rows.places], self.adjustment)
        if self.student:  # it expects K members, so repeat the one that held each row out
            members = own.map(lambda part: part.expand(self.members, *part.shape))
            own = self.student(inputs, members.pooled())
        return self._encoding(own, inputs, rows.f)

    def widened(self, encoding: Encoding, variance: Tensor, least: Tensor) -> Encoding:
        context, unit = encoding.context, encoding.scale.square()
        mixture, factor = self._mixture_in(context).blurred(variance / unit, least / unit)
        context = torch.cat([context[:, : self.width], mixture.packed()], 1)
        return Encoding(context, encoding.centre, encoding.scale * factor)

    def distribution(
        self, encoding: Encoding, keys: Tensor, sampling: Sampling
    ) -> MixtureQuantiles | None:
        """With one target and no correction, the reverse process would only return the mixture."""
        if self.targets > 1 or self.exit.weight.any() or type(sampling.sampler) is not ClosedForm:
            return None
        own = encoding.map(precise)
        mixture = self._mixture_in(own.context)
        return MixtureQuantiles(mixture, own.centre, own.scale, keys, sampling.n_samples)

    def forward(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        a, b = self.schedule.scales(t)
        r0 = self._mixture_in(context).denoise(r_t, a, b)
        return self._corrected(r0, r_t, a, b, context) if self.exit.weight.any() else r0

    def loss(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """Each member's negative log likelihood, and the squared error of the velocity.

        The correction learns from the first member's mixture and rows, so that the rows which that
        member holds out validate both.
        """
        inputs = torch.cat([x, f], -1)
        mixtures = self._mixtures(inputs)
        likelihood = -self._log_likelihood(mixtures, f, y)
        if not self._corrects:
            return likelihood
        first = self._encoding(mixtures.map(lambda part: part.detach()[0]), inputs[0], f[0])
        start, learned = self._losses(first, y[0], NOISINGS, generator)
        # The units change as the mixture learns. Subtracting its loss makes epochs comparable.
        return torch.cat([likelihood[:1] + len(x) * (learned - start), likelihood[1:]])

    def _pooled(self, inputs: Tensor) -> FactorMixture:
        mixtures = self._mixtures(inputs)
        is_plain = self.adjustment.tolist() == [1, 1]
        return (mixtures if is_plain else _adjusted(mixtures, self.adjustment)).pooled()

    def _distil(self, x: Tensor, f: Tensor, generator: torch.Generator) -> None:
        self.student, inputs = None, torch.cat([x, f], -1)
        own, student = self.encode(x, f), self._new_student()

        def teacher(noise: Tensor) -> Tensor:
            parts = zip(own.context.split(128), noise.split(128), strict=True)
            r = [TEACHER(partial(self, context=c), self.schedule, z.clone) for c, z in parts]
            y = own.centre[:, None] + own.scale[:, None] * torch.cat(r)
            return (y - f[:, None]) / self.error_scale

        student.fit(inputs, self._pooled(inputs), teacher, generator)
        self.student = student

    def _new_student(self) -> Student:
        inputs = next(self.condition.parameters()).shape[1]
        return Student(inputs, self.members * self.components, self.width).to(self.exit.weight)

    def _expect_student(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Before a state is loaded, make a student if the state has one."""
        has_one = any(name.startswith(f"{prefix}student.") for name in state)
        self.student = self._new_student() if has_one else None

    def _note_atom(self, *_: Any) -> None:
        """Keep this in Python, so that no training step waits to read it from the device."""
        self._pins_atom = bool(self.atom.isfinite())

    def _log_likelihood(self, mixtures: FactorMixture, f: Tensor, y: Tensor) -> Tensor:
        """A y on an atom gets the probability of the atom's whole gap, as in a Tobit model."""
        found = mixtures.log_prob(((y - f) / self.error_scale)[..., None, :])
        for start, _, end in self.gaps.T:
            mass = mixtures.mass((start - f) / self.error_scale, (end - f) / self.error_scale)
            found = (mass + 1e-30).log().where((start <= y) & (y <= end), found)
        return found[..., 0]

    def _encoding(self, mixture: FactorMixture, inputs: Tensor | None, f: Tensor) -> Encoding:
        """Standardise each row's mixture. Without `inputs`, the correction's context is zero."""
        mean, sd = mixture.moments()
        means = (mixture.means - mean[:, None]) / (unit := sd[:, None])
        variances = (mixture.variances / unit.square()).clamp(min=NARROWEST**2)
        own = replace(mixture, means=means, variances=variances).packed()
        if inputs is None:
            context = pad(own, (self.width, 0))
        else:
            context = torch.cat([self.condition(inputs), own], 1)
        return Encoding(context, f + self.error_scale * mean, self.error_scale * sd)

    def _mixture_in(self, context: Tensor) -> FactorMixture:
        return FactorMixture.unpacked(context.detach()[:, self.width :], 0, self.targets)

    def _losses(
        self, encoding: Encoding, y: Tensor, times: int, generator: torch.Generator
    ) -> list[Tensor]:
        """Return each row's squared error of the velocity, without the correction and with it."""
        r0 = ((y - encoding.centre) / encoding.scale)[:, None].expand(-1, times, -1)
        r_t, t, _ = self.schedule.diffuse(r0, generator)
        a, b = self.schedule.scales(t)
        start = self._mixture_in(encoding.context).denoise(r_t, a, b)
        learned = self._corrected(start, r_t, a, b, encoding.context)
        return [((each - r0) / b).square().sum((1, 2)) / times for each in (start, learned)]

    def _corrected(self, r0: Tensor, r_t: Tensor, a: Tensor, b: Tensor, context: Tensor) -> Tensor:
        time = torch.cat([a, b.log() / 2], -1).expand(*r_t.shape[:2], 2)
        h = self.entry(torch.cat([r_t, (r_t - a * r0) / b, time], -1))
        return r0 - a * b * self.exit(silu(self.hidden(silu(h + context[:, None, : self.width]))))

    def _mixtures(self, inputs: Tensor) -> FactorMixture:
        """Return each member's mixture, with the leading axes (K, B)."""
        logits, means, log_sds = self._split(self.encoder(inputs).float())
        pins = [(self.atom, -math.inf)] if self._pins_atom else []
        for place, (value, log_sd) in enumerate(pins + [(v, math.log(BUMP)) for v in self.gaps[1]]):
            pinned = ((value - inputs[..., -1:]) / self.error_scale)[..., None]
            own = torch.arange(self.components, device=means.device)[:, None] == place
            means, log_sds = pinned.where(own, means), log_sds.masked_fill(own, log_sd)
        variances = (2 * log_sds.clamp(*LOG_SD_RANGE)).exp()
        return FactorMixture.diagonal(logits.log_softmax(-1), means, variances)

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split the encoder's outputs into logits, (M,), and means and log sds, (M, d) each."""
        own = FactorMixture.unpacked(outputs, 0, self.targets)
        return own.log_weights, own.means, own.variances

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


def _adjusted(mixture: FactorMixture, factors: Tensor) -> FactorMixture:
    """Multiply each row's mean by the first factor, and its sd by the second."""
    shift, spread = factors[:, None]
    return mixture.affine((shift - spread) * mixture.average(mixture.means), spread)
