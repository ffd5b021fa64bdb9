"""The kinds of target. Each owns its encoding, f_φ's loss, its predictions and its metrics."""

from importlib import import_module
from pkgutil import iter_modules

from cardcp.diffusion.denoiser import Denoiser
from cardcp.targets.base import Target
from cardcp.targets.classification import Classification
from cardcp.targets.regression import Regression

__all__ = ["TARGETS", "Classification", "Regression", "Target"]

for _module in iter_modules(__path__):  # a new kind needs only its file in this folder
    import_module(f"{__name__}.{_module.name}")

TARGETS: dict[str, type[Target]] = {kind.task: kind for kind in Target.__subclasses__()}


def mixture_denoiser(
    target: Target, image: object, width: int, members: int, components: int
) -> Denoiser:
    """`denoiser=mixture`: of Gaussians for regression, and of one-hot points for classes."""
    return target.mixture_denoiser(width, members, components, bool(image))
