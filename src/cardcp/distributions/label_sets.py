"""A distribution over whole sets of labels. Shapes: n rows, L labels, M listed sets."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from cardcp.rowwise import Rowwise


@dataclass(frozen=True)
class SetMixture(Rowwise):
    """p(y | x) = w_0 Π_l Bernoulli(y_l; sigmoid θ_l) + Σ_m w_m [y = s_m].

    The first term gives every set some probability, listed or not. The rows may have several axes.

    Attributes:
        logits: θ, shape (n, L).
        log_weights: log w, shape (n, 1 + M).
        sets: The s_m, as 0 and 1, shape (M, L).
    """

    logits: Tensor
    log_weights: Tensor
    sets: Tensor
    shared = ("sets",)

    @classmethod
    def independent(cls, logits: Tensor) -> Self:
        sets = logits.new_zeros(0, logits.shape[-1])
        return cls(logits, torch.zeros_like(logits[..., :1]), sets)

    @property
    def mean(self) -> Tensor:
        """Each label's chance, shape (n, L)."""
        weights = self.log_weights.exp()
        return weights[..., :1] * self.logits.sigmoid() + weights[..., 1:] @ self.sets

    @property
    def mode(self) -> Tensor:
        """The likeliest set, shape (n, L). If it is not listed, it is the first term's mode."""
        own = (self.logits > 0).to(self.logits)
        first = self.logits @ self.sets.T - softplus(self.logits).sum(1, keepdim=True)
        listed = (self.log_weights[:, :1] + first).logaddexp(self.log_weights[:, 1:])
        best = torch.cat([listed, self.log_prob(own)[:, None]], 1).argmax(1)
        chosen = torch.cat([self.sets, own[:1]])[best]
        return own.where((best == len(self.sets))[:, None], chosen).bool()

    def log_prob(self, y: Tensor) -> Tensor:
        """Return log p(y | x), shape (n,)."""
        y = y.to(self.logits)
        first = (y * self.logits - softplus(self.logits)).sum(-1, keepdim=True)
        listed = self.log_weights[..., 1:].masked_fill(~matches(y, self.sets), -torch.inf)
        return torch.cat([self.log_weights[..., :1] + first, listed], -1).logsumexp(-1)

    def given(self, evidence: Tensor) -> Self:
        """Return the posterior under a likelihood ∝ exp(evidence · y), which is of this form."""
        logits = self.logits + evidence
        first = (softplus(logits) - softplus(self.logits)).sum(-1, keepdim=True)
        log_weights = self.log_weights + torch.cat([first, evidence @ self.sets.T], -1)
        return replace(self, logits=logits, log_weights=log_weights.log_softmax(-1))


def matches(y: Tensor, sets: Tensor) -> Tensor:
    """Return whether each row's labels are each of the sets, shape (n, M)."""
    return y.to(sets) @ (2 * sets - 1).T == sets.sum(1)
