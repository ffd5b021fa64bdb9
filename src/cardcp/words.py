"""The keys whose value is one of a few words. It imports no torch, so a slip is told at once."""

from typing import Any

from cardcp.errors import check_choice

WORDS = {
    "empty": ("never", "pad", "allow"),
    "data.task": ("auto", "regression", "classification", "multilabel"),
    "data.scaling": ("robust", "plain", "none"),
    "backbone.mode": ("auto", "frozen", "finetune", "scratch"),
    "backbone.activation": ("silu", "relu", "leaky_relu"),
    "method.weighting": ("exponential", "ball"),
    "trainer.accelerator": ("auto", "cpu", "gpu"),
    "model.prior.optimizer": ("adam", "soap"),
    "model.diffusion.optimizer": ("adam", "soap"),
    "model.prior.lr_schedule": ("cosine", "constant"),
    "model.diffusion.lr_schedule": ("cosine", "constant"),
}


def check_word(key: str, value: Any) -> str:
    return check_choice(key, value, WORDS[key])
