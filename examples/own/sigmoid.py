"""A schedule of one's own: ᾱ_t falls along a sigmoid, from 1 to nearly 0."""

import torch

import cardcp


class Sigmoid(cardcp.Schedule):
    def __init__(self, timesteps: int = 1000, steepness: float = 3.0) -> None:
        curve = torch.linspace(steepness, -steepness, timesteps + 1, dtype=torch.float64).sigmoid()
        super().__init__(((curve - curve[-1]) / (curve[0] - curve[-1])).clamp(min=1e-6))
