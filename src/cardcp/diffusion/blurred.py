"""`sampler=blurred`, for comparing classes by their prediction interval width (PIW)."""

from dataclasses import dataclass

from torch import Tensor

from cardcp.diffusion.samplers import Ancestral, Denoise, Noise
from cardcp.diffusion.schedule import Schedule
from cardcp.errors import check_number


@dataclass(frozen=True)
class Blurred(Ancestral):
    """Algorithm 2, ending in r_0 = r̂_0 + blur · z in place of r̂_0.

    A good denoiser gives nearly exactly 0 for a class that it rules out, so that class has the
    narrowest PIW. With this noise, the PIW of -(y_0 - 1)² is about 8 · blur for a class at 0, and
    only 5 · blur² for one at 1.
    """

    blur: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("sampler.blur", self.blur, zero=True)

    def __call__(self, denoise: Denoise, schedule: Schedule, noise: Noise) -> Tensor:
        return super().__call__(denoise, schedule, noise) + self.blur * noise()
