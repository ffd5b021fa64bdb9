"""Toys with a known p(y | x): the eight of the CARD paper, and one with six targets."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cardcp.data.number_files import read_numbers
from cardcp.data.tabular import DataModule
from cardcp.errors import check_choice, check_count

Array = NDArray[np.float64]
SHAPES = (
    "linear",
    "quadratic",
    "loglog_linear",
    "loglog_cubic",
    "sinusoidal",
    "inverse_sinusoidal",
    "8gaussians",
    "full_circle",
)


def draw_toy(shape: str, rows: int, generator: np.random.Generator) -> tuple[Array, Array]:
    """Return x and y, each of shape (rows,)."""
    u, noise = generator.random(rows), generator.normal(size=rows)
    match check_choice("data.shape", shape, SHAPES):
        case "linear":
            x = 10 * u - 5
            return x, 2 + 3 * x + 2 * noise
        case "quadratic":
            x = 10 * u - 5
            return x, 3 * x**2 + 2 * x + 1 + 2 * noise
        case "loglog_linear":
            return 10 * u, 10 * u * np.exp(0.15 * noise)
        case "loglog_cubic":
            return 10 * u, (10 * u) ** 3 * np.exp(0.15 * noise)
        case "sinusoidal":
            return u, u + 0.3 * np.sin(2 * np.pi * u) + 0.08 * noise
        case "inverse_sinusoidal":
            return u + 0.3 * np.sin(2 * np.pi * u) + 0.08 * noise, u
        case "8gaussians":
            angle = np.floor(8 * u) * np.pi / 4
            x, y = 2 * np.cos(angle), 2 * np.sin(angle)
            return (x + 0.1 * noise) / 1.414, (y + 0.1 * generator.normal(size=rows)) / 1.414
        case _:
            radius = 10 + 0.5 * noise
            return radius * np.cos(2 * np.pi * u), radius * np.sin(2 * np.pi * u)


@dataclass(kw_only=True, eq=False, repr=False)
class Toy(DataModule):
    """The same points for every split and seed."""

    shape: str
    rows: int

    def read(self) -> pd.DataFrame:
        if self.path is not None:
            return read_numbers(Path(self.path), ["x", "y"])
        generator = np.random.default_rng(list(self.shape.encode()))
        points = draw_toy(self.shape, check_count("data.rows", self.rows), generator)
        return pd.DataFrame(np.column_stack(points), columns=["x", "y"])


@dataclass(kw_only=True, eq=False, repr=False)
class Corners(DataModule):
    """Six targets, each x ± 1 plus noise: 64 modes, too many for the mixture's Gaussians."""

    rows: int

    def read(self) -> pd.DataFrame:
        columns = ["x", *(f"y{i}" for i in range(6))]
        if self.path is not None:
            return read_numbers(Path(self.path), columns)
        generator, rows = np.random.default_rng(0), check_count("data.rows", self.rows)
        x = generator.uniform(-1, 1, (rows, 1))
        y = generator.normal(x + generator.choice([-1, 1], (rows, 6)), 0.2)
        return pd.DataFrame(np.column_stack([x, y]), columns=columns)
