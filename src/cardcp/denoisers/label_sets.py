"""The default denoiser for several labels: the ideal denoiser of a learned `SetMixture`.

Given y_t, the posterior of the label set is again a `SetMixture`, and its mean is the estimate of
y_0. The listed sets are the commonest in training. The weight of a set s that occurs n_s times is

    log w_s = γ log n_s + (κ (f - f̄) + g(x, f)) · s + ψ(s) + constant,

where f̄ holds the labels' base rates as logits. With γ = κ = 1 and g = ψ = 0 it is Bayes' rule for
labels that are independent evidence. A training row is left out of n_s, so a set that only it has
counts as new, and w_0 learns how often new sets occur.

After training, held-out rows blend these log weights with a kernel ridge regression of each set's
indicator on x, which uses the labels of similar rows but stores no training row.
"""

from typing import Any

import torch
from scipy.optimize import minimize
from torch import Tensor, nn

from cardcp.diffusion.denoiser import Denoiser, Encoding, HeldOut
from cardcp.distributions.label_sets import SetMixture, matches
from cardcp.networks.kernel_ridge import KernelRidge
from cardcp.networks.mlp import MLP

MOST_SETS = 512
FEWEST_ROWS = 2  # that a set needs to be listed. A set of one row would reveal that row's labels
SCALE = 0.5  # of the residuals, so that the labels lie at ±1
ABSENT = -1e4  # the log weight of a set that no other row has. -∞ would have no gradient
VOTE = 5.0  # brings the kernel's weight in the blend to about 1
DROPOUT, INPUT_DROPOUT = 0.3, 0.2


class LabelSetDenoiser(Denoiser):
    """K members, whose weights are averaged.

    Attributes:
        sets: Shape (MOST_SETS, L), commonest first.
        counts: Their n_s, and 0 beyond the last.
        blend: The weights of the members' log w and of the kernel's, and a shift of log w_0.
        kept: Whether the mixture is used. If not, labels are drawn independently, as f_φ predicts.
    """

    sets: Tensor
    counts: Tensor
    base_rates: Tensor
    blend: Tensor
    kept: Tensor

    def __init__(self, width: int = 64, members: int = 5) -> None:
        super().__init__()
        self.width, self.members = width, members

    def setup(self, inputs: int, outputs: int) -> None:
        members, widths = self.members, [self.width]
        self.dropout = nn.Dropout(INPUT_DROPOUT)
        self.g = MLP(inputs + outputs, outputs + 1, members, widths=widths, dropout=DROPOUT)
        self.psi = MLP(outputs, 1, members, widths=widths, activation="relu")
        self.gamma = nn.Parameter(torch.full((members, 1, 1), 0.8))
        self.kappa = nn.Parameter(torch.full((members, 1, 1), 0.7))
        self.novelty = nn.Parameter(torch.zeros(members, 1, 1))
        for parameter in (*self.g.head.parameters(), *self.psi.head.parameters()):
            nn.init.zeros_(parameter)
        self.register_buffer("sets", torch.zeros(MOST_SETS, outputs))
        self.register_buffer("counts", torch.zeros(MOST_SETS))
        self.register_buffer("base_rates", torch.zeros(outputs))
        self.kernel = KernelRidge()
        self.register_buffer("blend", torch.tensor([1.0, 0.0, 0.0]))
        self.register_buffer("kept", torch.tensor(True))
        self.listed = 0
        self.register_load_state_dict_post_hook(LabelSetDenoiser._count_listed)

    def prepare(self, y: Tensor, error_scale: Tensor) -> None:
        sets, counts = y.bool().unique(dim=0, return_counts=True)
        order = counts.argsort(descending=True, stable=True)[:MOST_SETS]
        order = order[: max(1, int((counts >= FEWEST_ROWS).sum()))]
        self.sets[: len(order)], self.counts[: len(order)] = sets[order], counts[order]
        self.base_rates.copy_(((y.sum(0) + 0.5) / (len(y) + 1)).logit())
        self._count_listed()
        listed = counts[order].where(counts[order] > 1, 0).sum()
        nn.init.constant_(self.novelty, (1 - (listed + 0.5) / (len(y) + 1)).logit().item())

    def loss(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """The NLL of the label set, given y_t at a random time and at the noisiest."""
        with torch.autocast(x.device.type, enabled=False):  # the evidence needs single precision
            mixture, centre = self._members(x, f, y), f.sigmoid()
            r_t, t, _ = self.schedule.diffuse((y - centre) / SCALE, generator)
            return -mixture.log_prob(y) - mixture.given(self._evidence(r_t, t, centre)).log_prob(y)

    def finish(self, rows: HeldOut, generator: torch.Generator) -> tuple[bool, float]:
        """Fit the blend. The gain is in the NLL of the whole set, over independent labels."""
        sets, start = self.sets[: self.listed], self.blend.clone()
        self.kernel.fit(rows.x, matches(rows.y, sets), rows.folds)
        parts = self._held_out_parts(rows)

        def nll(blend: Tensor) -> Tensor:
            return -SetMixture(rows.f, _blended(blend, *parts), sets).log_prob(rows.y).sum()

        def loss(values: Any) -> tuple[float, Any]:
            with torch.enable_grad():  # a standard normal prior steadies a fit to few rows
                blend = start.new_tensor(values).requires_grad_()
                value = (nll(blend) + (blend - start).square().sum() / 2) / len(rows.y)
                return value.item(), torch.autograd.grad(value, blend)[0].double().numpy()

        bounds = [(0.1, 2), (0, 3), (-5, 5)]
        best = minimize(loss, start.tolist(), jac=True, bounds=bounds, tol=1e-5).x
        self.blend.copy_(start.new_tensor(best))
        alone = -SetMixture.independent(rows.f).log_prob(rows.y).sum()
        gain = 1 - (nll(self.blend) / alone.clamp(min=1e-6)).item()
        self.kept.fill_(gain > 0)
        return gain > 0, gain

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        weights = self._members(x, f).log_weights.exp().mean(0)
        fitted = len(self.kernel.x)
        return self._encoding(f, weights, self.kernel(x) if fitted else 0.0)

    def encode_held_out(self, rows: HeldOut) -> Encoding:
        return self._encoding(rows.f, *self._held_out_parts(rows))

    def flattened(self, x: Tensor, f: Tensor, factor: Tensor) -> Encoding:
        """Multiply f by `factor`, and move a share 1 - `factor` of the weight to w_0."""
        weights = self.encode(x, f).context[:, f.shape[1] :] + factor.log()
        first, listed = weights[:, :1].logaddexp((-factor).log1p()), weights[:, 1:]
        f = f * factor
        return Encoding(torch.cat([f, first, listed], 1), f.sigmoid(), torch.full_like(f, SCALE))

    def mixture(self, context: Tensor) -> SetMixture:
        """Return p(y | x), which the reverse process draws from."""
        f, log_weights = context.tensor_split([self.target.outputs], -1)
        return SetMixture(f, log_weights, self.sets[: log_weights.shape[-1] - 1].to(f))

    def forward(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        mixture = self.mixture(context[:, None])
        centre = mixture.logits.sigmoid()
        return (mixture.given(self._evidence(r_t, t, centre)).mean - centre) / SCALE

    def _count_listed(self, *_: Any) -> None:
        """Keep the count in Python, so that no training step waits to read it from the device."""
        self.listed = int((self.counts > 0).sum())

    def _evidence(self, r_t: Tensor, t: int | Tensor, centre: Tensor) -> Tensor:
        """Return log p(r_t | y_l = 1) - log p(r_t | y_l = 0) for each label."""
        a, b = self.schedule.scales(t)
        return a / (SCALE * b * b) * (r_t - a * (0.5 - centre) / SCALE)

    def _members(self, x: Tensor, f: Tensor, own: Tensor | None = None) -> SetMixture:
        """Return each member's mixture. Training rows' `own` sets are left out of the counts."""
        sets, counts = self.sets[: self.listed], self.counts[: self.listed]
        counts = counts if own is None else counts - matches(own, sets).to(counts)
        g = self.g(torch.cat([self.dropout(x), 2 * f.sigmoid() - 1], -1))
        logits = (self.kappa * (f - self.base_rates) + g[..., 1:]) @ sets.T + self.psi(sets).mT
        logits = (logits + self.gamma * counts.clamp(min=1).log()).masked_fill(counts < 1, ABSENT)
        first = self.novelty + g[..., :1]
        log_weights = torch.cat([first, logits.log_softmax(-1).masked_fill(counts < 1, ABSENT)], -1)
        return SetMixture(f, log_weights.log_softmax(-1), sets)

    def _held_out_parts(self, rows: HeldOut) -> tuple[Tensor, Tensor]:
        weights = rows.folds.average(self._members(rows.x, rows.f, rows.y).log_weights.exp())
        return weights, self.kernel.held_out(rows.x, rows.folds)

    def _encoding(self, f: Tensor, weights: Tensor, votes: Tensor | float) -> Encoding:
        own = _blended(self.blend, weights, votes) if self.kept else torch.zeros_like(f[:, :1])
        return Encoding(torch.cat([f, own], 1), f.sigmoid(), torch.full_like(f, SCALE))


def _blended(blend: Tensor, weights: Tensor, votes: Tensor | float) -> Tensor:
    """Return log w, shape (n, 1 + M), from the members' w and the kernel's votes, (n, M)."""
    first, listed = weights.clamp(min=1e-30).log().tensor_split([1], 1)
    logits = (blend[0] * listed + blend[1] * VOTE * votes).log_softmax(1)
    return torch.cat([first + blend[2], logits + listed.logsumexp(1, True)], 1).log_softmax(1)
