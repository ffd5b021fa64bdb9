"""What the samplers and the training loop ask of a denoiser.

Shapes: n rows, m noisy points per row, p inputs, d outputs (targets or classes), K members.
"""

import inspect
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from cardcp.diffusion.schedule import Schedule
from cardcp.folds import Folds
from cardcp.rowwise import Rowwise

LEAST_NOISE = 0.02  # below this b_t, the default loss no longer weighs errors in r_0 by 1 / b_t²


@dataclass(frozen=True)
class Encoding(Rowwise):
    """What a denoiser computes from x, once per row and not at every sampler step.

    Attributes:
        context: Shape (n, any), for the denoiser's own use.
        centre: Shape (n, d). The residual that is diffused is r = (y - centre) / scale.
        scale: Shape (n, d). The paper's process has centre = f and scale = 1.
    """

    context: Tensor
    centre: Tensor
    scale: Tensor


class HeldOut(NamedTuple):
    """Training rows with f_φ's out-of-fold outputs, and the folds of the denoiser's members."""

    x: Tensor
    f: Tensor
    y: Tensor
    folds: Folds

    def take(self, rows: Tensor | slice) -> "HeldOut":
        return HeldOut(self.x[rows], self.f[rows], self.y[rows], self.folds[rows])

    @property
    def places(self) -> tuple[Tensor, Tensor]:
        """An index into the axes (K, n), which takes each row from a member that held it out."""
        return self.folds.held_out.byte().argmax(0), torch.arange(len(self.y))


class Space(Protocol):
    """What a denoiser needs of a `Target`, which this layer may not import."""

    outputs: int
    continuous: ClassVar[bool]

    def shaped(self, y: Tensor, /) -> Tensor: ...

    def spread(self, y: Tensor, error_scale: Tensor, seed: int = 0) -> Tensor: ...

    def centre(self, f: Tensor) -> Tensor: ...

    def y0(self, y: Tensor) -> Tensor: ...


class Denoiser(nn.Module):
    """Estimates the clean residual r_0 = y - f from r_t = a_t r_0 + b_t ε, given x and f = f_φ(x).

    A subclass takes its settings in `__init__`, makes its layers in `setup`, and writes `velocity`,
    or else `forward`. All the rest has a default.

    Attributes:
        members: K, the size of its ensemble. Each member trains on its own batch.
        default_schedule: What `schedule=auto` means for it.
        image_input: What its x is for images: a backbone's `features`, `intermediate` features,
            or for small images their `pixels`.
        extra_coordinates: How many coordinates it diffuses besides y's. See `to_residuals`.
        arguments: Its constructor's arguments, which are saved beside its weights.
    """

    members: int = 1
    extra_coordinates: int = 0
    default_schedule: ClassVar[str] = "cosine"
    image_input: ClassVar[str] = "features"
    arguments: dict[str, Any]
    error_scale: Tensor

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        given = inspect.signature(cls.__init__).bind_partial(self, *args, **kwargs)
        given.apply_defaults()
        # `load` passes them by keyword, so **kwargs is unpacked, and *args cannot be saved.
        _, *parameters = (given.signature.parameters[name] for name in given.arguments)
        named = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.__dict__["arguments"] = {name: given.arguments[name] for name in named} | given.kwargs
        return self

    def attach(self, target: Space, schedule: Schedule, inputs: int) -> Self:
        """Set the target and the schedule, and make the layers. `Card` calls it."""
        self.target, self.schedule = target, schedule
        self.register_buffer("error_scale", torch.ones(target.outputs))
        self.setup(inputs, target.outputs)
        return self

    def setup(self, inputs: int, outputs: int) -> None:
        """Make the layers, for x of width p = `inputs` and f of width d = `outputs`."""

    def encode(self, x: Tensor, f: Tensor) -> Encoding:
        """Encode x, shape (n, p), and f_φ's means or logits f, shape (n, d).

        By default the context is x beside f, and residuals are in units of f_φ's error.
        """
        centre = self.target.centre(f)
        return Encoding(torch.cat([x, centre], 1), centre, self.error_scale.expand_as(f))

    def widened(self, encoding: Encoding, variance: Tensor, least: Tensor) -> Encoding:
        """Add `variance` to the predicted variance, and make it at least `least`: both (n, d)."""
        own = self.error_scale.square()
        factor = ((own + variance).maximum(least) / own).sqrt()
        return replace(encoding, scale=encoding.scale * factor)

    def flattened(self, x: Tensor, f: Tensor, factor: Tensor) -> Encoding:
        """Like `encode`, with the logits multiplied by a `factor` of at most 1, shape (n, 1)."""
        return self.encode(x, f * factor)

    def velocity(self, r_t: Tensor, time: Tensor, context: Tensor) -> Tensor:
        """Estimate v = a_t ε - b_t r_0. Zero is right for standard normal residuals.

        Args:
            r_t: Shape (n, m, d), as is the result.
            time: t / T, shape (n, m, 1).
            context: The encoding's, shape (n, m, any).
        """
        raise NotImplementedError(f"{type(self).__name__} must define velocity or forward.")

    def forward(self, r_t: Tensor, t: int | Tensor, context: Tensor) -> Tensor:
        """Estimate r_0 from `r_t`, shape (n, m, d), at one timestep or at those of shape (n, m)."""
        (a, b), (n, m, _) = self.schedule.scales(t), r_t.shape
        time = (torch.as_tensor(t).to(r_t) / self.schedule.timesteps).expand(n, m)[..., None]
        return a * r_t - b * self.velocity(r_t, time, context[:, None].expand(n, m, -1))

    def to_residuals(self, r: Tensor, context: Tensor) -> Tensor:
        """Return (y - centre) / scale from the diffused points r, shape (n, m, any)."""
        return r

    def loss(self, x: Tensor, f: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """Return the loss on each row, shape (K, B). By default it is ‖v - v_θ‖² / d.

        K is `members`, which is 1 unless a subclass sets it. An override may use, for n rows:

        - `self.encode(x, f)`: an `Encoding`, with `context`, and `centre` and `scale`, (n, d).
        - `self.target.y0(y)`: the clean y_0, (n, d), which for classes is one-hot. The residual
          that is diffused is r_0 = (y_0 - centre) / scale.
        - `self.schedule.diffuse(r_0, generator)`: for r_0 of shape (n, m, d), the noised r_t, the
          random timesteps t, (n, m), and the noise ε, with r_t = a_t r_0 + b_t ε.
        - `self.schedule.scales(t)`: a_t and b_t, each (n, m, 1).
        - `self(r_t, t, context)`: the estimate of r_0, (n, m, d).
        - `self.error_scale`: the size of f_φ's error, (d,), which is the default `scale`.

        Args:
            x: What the denoiser reads of each row, shape (K, B, p).
            f: f_φ's means or logits, shape (K, B, d).
            y: Standardised numbers or 0/1 labels, (K, B, d); or class numbers, (K, B).
            generator: On the device of x. Draw all noise from it, so that ranks get different
                noise, validation gets the same noise in each epoch, and resuming is exact.
        """
        return self._errors(x[0], f[0], y[0], 4, generator)[1][None]

    def prepare(self, y: Tensor, error_scale: Tensor) -> None:
        """Before training, take the encoded targets, and the size of f_φ's error, shape (d,)."""
        self.error_scale.copy_(error_scale)

    def finish(self, rows: HeldOut, generator: torch.Generator) -> tuple[bool, float | None]:
        """After training, make any choice that needs held-out rows.

        Returns:
            Whether the learned part is kept, and the share by which it lowers the held-out loss of
            the untrained denoiser. By default that is the ideal denoiser of Gaussian residuals.
        """
        start, learned = self._errors(*rows[:3], 8, generator)
        return True, 1 - (learned.mean() / start.mean()).item()

    def validation_rows(self, rows: HeldOut) -> HeldOut:
        """Return the rows that the model chosen by `finish` did not train on."""
        return rows

    def encode_held_out(self, rows: HeldOut) -> Encoding:
        """Encode each row by the members that did not train on it."""
        return self.encode(rows.x, rows.f)

    def distribution(self, encoding: Encoding, keys: Tensor, sampling: Any) -> Any:
        """Return p(y | x) in the network's units, or None to get it from the sampler."""
        return None

    def logits(self, encoding: Encoding) -> Tensor | None:
        """Return log p(class | x), shape (n, d), if it is known without counting draws."""
        return None

    def _errors(
        self, x: Tensor, f: Tensor, y: Tensor, times: int, generator: torch.Generator
    ) -> Tensor:
        """Return each row's squared error of a zero velocity and of the learned one, (2, n)."""
        encoding = self.encode(x, f)
        r0 = ((self.target.y0(y) - encoding.centre) / encoding.scale)[:, None].expand(-1, times, -1)
        r_t, t, _ = self.schedule.diffuse(r0, generator)
        a, b = self.schedule.scales(t)
        estimates = torch.stack([a * r_t, self(r_t, t, encoding.context)])
        return ((estimates - r0) / b.clamp(min=LEAST_NOISE)).square().mean((2, 3))
