"""From a denoiser and a sampler to p(y | x), a few rows at a time so that work stays in cache."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.joint import Joint
from cardcp.diffusion.samplers import Noise, Sampler
from cardcp.distributions.draws import Draws
from cardcp.distributions.quantiles import KNOTS, QuantileFunction, trace
from cardcp.distributions.spline import MonotoneSpline
from cardcp.distributions.units import Base
from cardcp.errors import check_count
from cardcp.progress import Advance, ignore
from cardcp.randomness import RowRandom
from cardcp.tracing import chunks, together

POINTS = 4096  # residuals denoised at once. A GPU needs more to be kept busy
GPU_POINTS = 32_768


@dataclass(frozen=True)
class Sampling:
    """The sampler, the number of draws a row, and a callback that counts finished rows.

    Attributes:
        wants_mean: False if the caller ignores the mean, which then need not be computed.
    """

    sampler: Sampler
    n_samples: int
    advance: Advance = ignore
    wants_mean: bool = True

    def __post_init__(self) -> None:
        check_count("n_samples", self.n_samples, least=2)

    def distribution(self, denoiser: Denoiser, encoding: Encoding, keys: Tensor) -> Base:
        """Return p(y | x): a quantile function where the sampler gives one, and else draws."""
        own: Base | None = denoiser.distribution(encoding, keys, self)
        if own is not None:
            return own
        if not self.sampler.deterministic or _coordinates(denoiser, encoding) > 1:
            return Draws(self.draws(denoiser, encoding, keys))
        contexts = encoding.context.split(_points(encoding) // KNOTS)
        parts = [self._trace(denoiser, context) for context in contexts]
        centre, scale = encoding.centre.cpu().double(), encoding.scale.cpu().double()
        return QuantileFunction(MonotoneSpline.joined(parts), centre, scale, keys, self.n_samples)

    def draws(self, denoiser: Denoiser, encoding: Encoding, keys: Tensor) -> Tensor:
        """Return draws of y, shape (n, N, d), each by a run of the sampler."""
        size, parts = _points(encoding) // self.n_samples, []
        contexts, d = chunks(encoding.context, size), _coordinates(denoiser, encoding)
        for context, some_keys in zip(contexts, chunks(keys, size), strict=True):
            random = RowRandom(some_keys.to(context.device), "draws")
            parts.append(self._solve(denoiser, context, partial(random.normal, self.n_samples, d)))
            self.advance(context.shape[0])
        return encoding.centre.cpu()[:, None] + encoding.scale.cpu()[:, None] * together(parts)

    @torch.no_grad()
    def trajectory(self, denoiser: Denoiser, encoding: Encoding, keys: Tensor) -> Tensor:
        """Return y_t at each step of the sampler, from noise to a draw: (n, N, steps + 1, d)."""
        path, context, d = [], encoding.context, _coordinates(denoiser, encoding)
        random = RowRandom(keys.to(context.device), "draws")
        own = denoiser.distribution(encoding, keys, self)
        exact = isinstance(own, Joint) and own.closed_form

        def denoise(r_t: Tensor, t: int) -> Tensor:
            path.append(r_t)
            return denoiser(r_t, t, context)

        def noise() -> Tensor:
            start = own.to_noise(own.draws)[0] if exact else random.normal(self.n_samples, d)
            return start.to(context)

        r0 = self.sampler(denoise, denoiser.schedule, noise)
        r = torch.stack([denoiser.to_residuals(each, context) for each in (*path, r0)], 2)
        y = (encoding.centre[:, None, None] + encoding.scale[:, None, None] * r).cpu().double()
        if exact or isinstance(own, QuantileFunction):
            y[:, :, -1] = own.draws  # the same noise, without the solver's error
        return y

    def _trace(self, denoiser: Denoiser, context: Tensor) -> MonotoneSpline:
        def transport(rows: Tensor, z: Tensor) -> Tensor:
            return self._solve(denoiser, context[rows], lambda: z[..., None])[..., 0]

        knots = trace(transport, len(context))
        self.advance(len(context))
        return MonotoneSpline(*knots)

    @torch.no_grad()
    def _solve(self, denoiser: Denoiser, context: Tensor, noise: Noise) -> Tensor:
        denoise = partial(denoiser, context=context)
        r = self.sampler(denoise, denoiser.schedule, lambda: noise().to(context))
        return denoiser.to_residuals(r, context).cpu().double()


def _coordinates(denoiser: Denoiser, encoding: Encoding) -> int:
    return encoding.centre.shape[1] + denoiser.extra_coordinates


def _points(encoding: Encoding) -> int:
    return GPU_POINTS if encoding.context.is_cuda else POINTS
