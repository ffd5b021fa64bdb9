"""The denoiser of a forecast's whole path: a Student's t for each window, and a diffusion on top.

An encoder reads the window once. It gives each step's scale σ, trained by that step's likelihood
alone, and the scale s of each of the path's cosine frequencies, trained by the whole path's. (One
joint likelihood would bend σ to suit the correlations.) With σ divided by the sd that s implies,

    z = DCT((y - f) / σ) / s,    z = shape / √w,    w ~ Gamma(ν / 2, ν / 2),

with a standard normal shape if the t is right. The network diffuses the shape beside log w, which
is drawn from its posterior in training. So what it sees has light tails and no strong correlation,
and few steps of the sampler suffice.

Shapes: n windows, m noisy points for each, d targets, H steps.
"""

import math

import torch
from torch import Tensor, nn

from cardcp.diffusion.denoiser import Denoiser, Encoding, HeldOut
from cardcp.errors import UnsuitableError, check_count
from cardcp.networks.series import drawn_in

FREEDOM = 5  # ν
SIZE_MEAN, SIZE_SD = 0.11, 0.4  # roughly the mean and sd of log(1 / √w)
FREQUENCIES = 8  # of the embedding of time
PACE = 10.0  # the parameters that all windows share learn this much faster
JOINT = 0.3  # the weight of the path's likelihood beside that of its steps
NOISINGS = 2  # times that each window is noised in a step
WILDEST = 30.0  # with depth 0, errors are clamped to this multiple of f_φ's scale


class PathDenoiser(Denoiser):
    """Every target's path goes through the same weights, and sees the mean of the others'.

    Args:
        depth: The network's residual blocks. With 0 the paths are Gaussian, and there is none.
    """

    image_input = "paths"
    basis: Tensor

    def __init__(self, width: int = 128, depth: int = 2) -> None:
        super().__init__()
        self.width, self.depth = width, check_count("denoiser.depth", depth, least=0)

    def setup(self, inputs: int, outputs: int) -> None:
        if not (horizon := getattr(self.target, "horizon", 0)):
            raise UnsuitableError("denoiser=paths is for series. Use denoiser=auto.")
        self.horizon, d, width = horizon, outputs // horizon, self.width
        self.targets, self.extra_coordinates = d, d * bool(self.depth)
        self.encoder = nn.Sequential(
            nn.Linear(inputs // d + horizon + d, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
        )
        self.head = nn.Linear(width, 2 * horizon)
        steps = torch.arange(float(horizon))
        basis = (math.pi / horizon * (steps + 0.5) * steps[:, None]).cos()
        self.register_buffer("basis", basis / basis.norm(dim=1, keepdim=True), persistent=False)
        self.shared = nn.Parameter(torch.zeros(2, horizon))
        self.mixing = nn.Parameter(torch.zeros(d, d), requires_grad=d > 1)
        last = [self.head]
        if self.depth:
            self.condition = nn.Linear(width + horizon, width)
            self.entry = nn.Linear(horizon + 1, width)
            self.clock = nn.Linear(2 * FREQUENCIES, width)
            self.others = nn.Linear(width, width) if d > 1 else None
            self.blocks = nn.ModuleList(
                nn.Sequential(
                    nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
                )
                for _ in range(self.depth)
            )
            self.exit = nn.Linear(width, 2 * (horizon + 1))
            last.append(self.exit)
        for layer in last:
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        """The context is each target's log s, and the network's encoding of the window."""
        log_scale, log_unit, context = self._encoded(x, f)
        return Encoding(context, f, (log_scale - log_unit).exp().mT.flatten(1))

    def _encoded(self, x: Tensor, f: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return log σ and the log sd that s gives each step, both (n, d, H), and the context.

        s starts as an AR(1)'s, whose coefficient is larger if f_φ's scale grows over the horizon.
        """
        log_scale, rest = x.unflatten(1, (self.targets, -1)).tensor_split([self.horizon], -1)
        which = torch.eye(self.targets).to(f).expand(f.shape[0], -1, -1)
        h = self.encoder(torch.cat([log_scale / 2, rest, drawn_in(self._by_target(f)), which], -1))
        own = self.head(h).float().unflatten(-1, (2, -1)) + PACE * self.shared
        by_step, log_s = own.clamp(-5, 5).unbind(-2)
        growth = (2 * (log_scale - log_scale[..., :1])).exp().mean(-1, keepdim=True)
        memory = (1 - 0.8 / growth).clamp(0.1, 0.98)
        turns = (math.pi * torch.arange(self.horizon).to(f) / self.horizon).cos()
        log_s = log_s - (1 + memory.square() - 2 * memory * turns).log() / 2
        log_s = log_s - ((2 * log_s).exp().mean(-1, keepdim=True)).log() / 2
        variance = (2 * log_s).exp() @ self.basis.square() * self._mixed.square().sum(1)[:, None]
        condition = [self.condition(torch.cat([h, log_s.detach()], -1))] if self.depth else []
        context = torch.cat([log_s, *condition], -1).flatten(1)
        return log_scale + by_step, variance.log() / 2, context

    def forward(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        a, b = self.schedule.scales(t)
        return a * r_t - b * self._velocity(r_t, t, context) if self.depth else a * r_t

    def to_residuals(self, r: Tensor, context: Tensor) -> Tensor:
        z, size = r.unflatten(-1, (self.targets, -1)).tensor_split([self.horizon], -1)
        z = z * (SIZE_MEAN + SIZE_SD * size).clamp(-4, 6).exp() if self.depth else z
        z = self._mixed @ z * self._log_spectrum(context)[:, None].exp()
        return (z @ self.basis).mT.flatten(-2)

    def loss(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """The encoder's NLL for each value, plus the squared error of the velocity."""
        nll, _, learned = self._losses(x[0], f[0], y[0], generator)
        return (nll + learned)[None]

    def finish(self, rows: HeldOut, generator: torch.Generator) -> tuple[bool, float | None]:
        _, start, learned = self._losses(*rows.take(slice(2**18 // rows.y.shape[1]))[:3], generator)
        return bool(self.depth), 1 - (learned.mean() / start.mean()).item() if self.depth else None

    def _losses(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """Return the NLL, and the errors of a zero velocity and of the learned one: (3, n)."""
        with torch.autocast(x.device.type, enabled=False):
            (log_scale, log_unit, context), horizon = self._encoded(x, f), self.horizon
            log_s, gaps = self._log_spectrum(context), self._by_target(y.isnan())
            errors = self._by_target(y.nan_to_num() - f)
            if not self.depth:
                reach = WILDEST * x.unflatten(1, (self.targets, -1))[..., :horizon].exp()
                errors = errors.clamp(-reach, reach)
            r = errors / log_scale.exp()
            steps = (log_scale + self._nll(r.square(), 1)) * ~gaps
            r = r.detach() * log_unit.exp()
            r = r.where(~gaps, self._imputed(r.detach(), gaps, log_s.detach(), generator))
            z = self._unmixing @ (r @ self.basis.T / log_s.exp())
            squares = z.square().sum(-1, keepdim=True)
            joint = log_s - log_unit * ~gaps + self._nll(squares, horizon) / horizon
            nll = (steps + JOINT * joint).mean((1, 2))
        if not self.depth:
            return torch.stack([nll, 0 * nll, 0 * nll])
        normals = torch.randn(*z.shape[:2], FREEDOM + horizon, generator=generator, device=z.device)
        w = normals.square().sum(-1, keepdim=True) / (FREEDOM + squares.detach())
        r0 = torch.cat([z.detach() * w.sqrt(), (-w.log() / 2 - SIZE_MEAN) / SIZE_SD], -1)
        r0 = r0.flatten(1)[:, None].expand(-1, NOISINGS, -1)
        r_t, t, noise = self.schedule.diffuse(r0, generator)
        a, b = self.schedule.scales(t)
        wanted = a * noise - b * r0
        errors = torch.stack([wanted, wanted - self._velocity(r_t, t, context)]).square()
        # The frequencies that carry most of a path count most, and so does its size.
        weights = torch.cat([0.9 * (2 * log_s.detach()).softmax(-1), torch.full_like(w, 0.1)], -1)
        return torch.cat([nll[None], (errors.mean(2) * weights.flatten(1)).sum(-1) / self.targets])

    def _nll(self, squares: Tensor, count: int) -> Tensor:
        """Return the NLL, up to a constant, of `count` standard values with this sum of squares."""
        return (FREEDOM + count) / 2 * (squares / FREEDOM).log1p() if self.depth else squares / 2

    def _imputed(
        self, r: Tensor, gaps: Tensor, log_s: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Draw missing steps from the Gaussian, given the target's others, by Matheron's rule."""
        if not (some := gaps.any(-1)).any():
            return r
        seen, s = (~gaps[some]).to(r), log_s[some].exp()
        noise = self._mixed.detach() @ torch.randn(r.shape, generator=generator, device=r.device)
        free = (noise[some] * s) @ self.basis
        covariance = (self.basis.T * s[:, None].square()) @ self.basis * seen[:, None]
        given = covariance * seen[..., None] + (1.0001 - seen).diag_embed()
        change = covariance @ torch.linalg.solve(given, (r[some] - free) * seen)[..., None]
        return r.index_put((some,), free + change[..., 0])

    def _velocity(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        r_t, time = r_t.unflatten(-1, (self.targets, -1)), torch.as_tensor(t).to(r_t)
        angles = math.pi / 2 * (time / self.schedule.timesteps).sqrt()[..., None, None]
        angles = angles * torch.arange(1, FREQUENCIES + 1, device=r_t.device)
        condition = context.unflatten(1, (self.targets, -1))[:, None, :, self.horizon :]
        h = self.entry(r_t) + (condition + self.clock(torch.cat([angles.sin(), angles.cos()], -1)))
        for depth, block in enumerate(self.blocks):
            h = h + block(h)
            if self.others and not depth:
                h = h + self.others(h.mean(-2, keepdim=True))
        shift, gain = self.exit(h).chunk(2, -1)
        return shift.addcmul(gain.clamp(-2, 2), r_t).flatten(-2)

    @property
    def _unmixing(self) -> Tensor:
        """Subtracts from each target what the earlier ones explain. Its determinant is 1."""
        return PACE * self.mixing.tril(-1) + torch.eye(self.targets).to(self.mixing)

    @property
    def _mixed(self) -> Tensor:
        """The inverse of `_unmixing`."""
        identity = torch.eye(self.targets).to(self.mixing)
        return torch.linalg.solve_triangular(self._unmixing, identity, upper=False)

    def _log_spectrum(self, context: Tensor) -> Tensor:
        return context.unflatten(1, (self.targets, -1))[..., : self.horizon]

    def _by_target(self, values: Tensor) -> Tensor:
        """From (n, H d) to (n, d, H)."""
        return values.unflatten(1, (self.horizon, self.targets)).mT
