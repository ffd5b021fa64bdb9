"""The kinds of target. Each owns its encoding, f_φ's loss, its predictions and its metrics."""

from cardcp.denoisers.joint import JointDenoiser
from cardcp.denoisers.mlp import MLPDenoiser
from cardcp.diffusion.denoiser import Denoiser
from cardcp.targets.base import Target
from cardcp.targets.classification import Classification
from cardcp.targets.forecast import Forecast
from cardcp.targets.multilabel import Multilabel
from cardcp.targets.regression import Regression

__all__ = ["TARGETS", "Classification", "Regression", "Target"]

TARGETS: dict[str, type[Target]] = {
    kind.task: kind for kind in (Regression, Classification, Multilabel, Forecast)
}


def mixture_denoiser(
    target: Target,
    one_network: bool,
    width: int,
    members: int,
    components: int,
    depth: int | None = None,
    rank: int | None = None,
    diagonal: bool = False,
) -> Denoiser:
    """`denoiser=mixture`: of Gaussians for regression, and of one-hot points for classes.

    If f_φ is `one_network`, its logits on its training rows are overfitted, and are not corrected.
    With `diagonal`, several targets are independent within each Gaussian, and get no joint regions.
    """
    if _is_joint(target) and not diagonal:
        return JointDenoiser(width, members, components, 3 if depth is None else depth, rank)
    return target.mixture_denoiser(width, members, components, one_network)


def mlp_denoiser(
    target: Target, width: int, members: int, components: int, depth: int, rank: int | None = None
) -> Denoiser:
    """`denoiser=mlp`: a residual network, which for several targets starts from their mixture."""
    if _is_joint(target):
        return JointDenoiser(width, members, components, depth, rank, always=True)
    return MLPDenoiser(width, depth)


def _is_joint(target: Target) -> bool:
    return target.continuous and target.outputs > 1
