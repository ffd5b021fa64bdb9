"""A backbone's starting weights: published ones, or those in a user's file. No code is run."""

import argparse
import hashlib
import logging
import pickle
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from cardcp.errors import CardcpError
from cardcp.networks.images.base import ImageNetwork


def file_digest(path: Path) -> str:
    if not path.is_file():
        raise CardcpError(
            f"There is no file {path}. Set backbone.weights to one, pretrained or none."
        )
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def starting_weights(network: ImageNetwork, weights: str) -> dict[str, Tensor]:
    """Return the weights under the names of `network.body`, and in its shapes where possible."""
    if weights == "pretrained":
        return _fetched(network)
    state = saved_weights(network, Path(weights))
    return network.converted(state) if network.mismatches(state) else state


def saved_weights(network: ImageNetwork, path: Path) -> dict[str, Tensor]:
    """Return a file's weights without the prefix of any wrapper that they were saved from."""
    state = _read(path)
    first = next(iter(network.body.state_dict()))
    prefix = min(
        (name.removesuffix(first) for name in state if name.endswith(first)), key=len, default=""
    )
    return {name.removeprefix(prefix): v for name, v in state.items() if name.startswith(prefix)}


def _fetched(network: ImageNetwork) -> dict[str, Tensor]:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it would ask for a login
    try:
        return network.pretrained_weights()
    except Exception as error:  # each hub and each web client has errors of its own
        reason = " ".join(str(error).split())[:160]
        raise CardcpError(
            f"The pretrained weights cannot be fetched ({reason}). Set backbone.weights to a file "
            "of them, or train from scratch with backbone=cnn."
        ) from error


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm saves its arguments
            saved = torch.load(path, map_location="cpu", weights_only=True)
        wrappers = ("state_dict", "model_state_dict", "model", "net")
        state = next((saved[key] for key in wrappers if isinstance(saved.get(key), dict)), saved)
        return {str(name): value for name, value in state.items() if isinstance(value, Tensor)}
    except (RuntimeError, EOFError, OSError, KeyError, AttributeError, pickle.UnpicklingError,
            safetensors.SafetensorError) as error:  # fmt: skip
        raise CardcpError(
            f"{path} is damaged, or holds more than tensors, which is not safe to load. Save "
            "model.state_dict() with torch.save or as safetensors."
        ) from error
