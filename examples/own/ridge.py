"""A model of one's own: ridge regression with Gaussian noise."""

from typing import Any

import torch
from torch import Tensor

import cardcp


class Ridge(cardcp.Model):
    tasks = ("regression",)

    def __init__(self, *given: Any, penalty: float) -> None:
        super().__init__(*given)
        inputs, targets = self.preprocessing.inputs, self.preprocessing.outputs
        self.penalty = penalty
        self.register_buffer("weights", torch.zeros(inputs, targets))
        self.register_buffer("variance", torch.ones(targets))

    def fit(self, data: cardcp.DataModule, make_trainer: Any) -> None:
        x, y, *_ = self.training_rows(data)
        self.weights = torch.linalg.solve(x.T @ x + self.penalty * torch.eye(x.shape[1]), x.T @ y)
        self.variance = (y - x @ self.weights).var(0)

    def predict(self, x: Tensor, sampling: Any) -> cardcp.Prediction:
        return self.from_gaussians(x, sampling, self.encode(x) @ self.weights, self.variance)
