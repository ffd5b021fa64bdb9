"""Networks with published weights: any of timm's, and ShuffleNet, which timm lacks."""

import difflib
from contextlib import suppress
from typing import Any

import timm
from torch import Tensor
from torchvision import models

from cardcp.errors import CardcpError
from cardcp.networks.images.base import ImageNetwork, InputConfig, PretrainedInfo


class Timm(ImageNetwork):
    """One of timm's models, with the preprocessing that its weights were published with.

    Attributes:
        name: The model and the tag of its weights, as in `resnet18.a1_in1k`.
    """

    def __init__(self, channels: int, outputs: int, size: int, *, name: str) -> None:
        self.name, self.config = name, published_config(name)
        self.options: Any = {"img_size": size} if self.config.fixed_input_size else {}
        body = timm.create_model(name, num_classes=outputs, **self.options)
        stages = getattr(body, "feature_info", [])
        names = [stage["module"] for stage in getattr(stages, "info", stages)]
        layers = names[-3:-1] if len(names) < 8 else [names[len(names) * i // 4] for i in (2, 3)]
        known, c = dict(body.named_modules()), self.config
        head = c.classifier if isinstance(c.classifier, str) else c.classifier[0]
        inputs = InputConfig(c.crop_pct, c.interpolation, c.mean, c.std, c.crop_mode or "center")
        super().__init__(body, size, inputs, [layer for layer in layers if layer in known], head)

    @classmethod
    def pretrained_info(cls, **keys: Any) -> PretrainedInfo:
        config = published_config(keys["name"])
        name = f"{config.architecture}.{config.tag}" if config.tag else keys["name"]
        return PretrainedInfo(config.input_size[-1], config.num_classes, {"name": name})

    def pretrained_weights(self) -> dict[str, Tensor]:
        return timm.create_model(self.name, pretrained=True, **self.options).state_dict()

    def converted(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Apply timm's checkpoint filter, which renames weights and resizes position embeddings."""
        head = state.get(f"{self.head_name}.weight")
        # A head that is not under its usual name is either renamed by the filter, or absent.
        for outputs in (self.config.num_classes, 0) if head is None else (len(head),):
            source = {"state_dict": state, "num_classes": outputs, "label_offset": 0}
            options = self.options | {"pretrained_cfg_overlay": source, "num_classes": outputs}
            with suppress(RuntimeError, LookupError, ValueError, AssertionError):
                return timm.create_model(self.name, pretrained=True, **options).state_dict()
        return state

    def logits_and_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.body.forward_features(x)
        features = self.body.forward_head(maps, pre_logits=True)
        return self.body.forward_head(maps), features.flatten(1)


class ShuffleNet(ImageNetwork):
    """torchvision's ShuffleNet V2 1.0×."""

    def __init__(self, channels: int, outputs: int, size: int) -> None:
        input_config = InputConfig(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
        body = models.shufflenet_v2_x1_0(num_classes=outputs)
        super().__init__(body, size, input_config, ["stage3", "stage4"])

    @classmethod
    def pretrained_info(cls, **keys: Any) -> PretrainedInfo:
        return PretrainedInfo(224, 1000, {})

    def pretrained_weights(self) -> dict[str, Tensor]:
        weights = models.ShuffleNet_V2_X1_0_Weights.IMAGENET1K_V1
        return weights.get_state_dict(progress=False, check_hash=True, weights_only=True)


def published_config(name: Any) -> Any:
    """Return what timm knows of a model, without fetching anything."""
    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except (RuntimeError, AttributeError):
        config = None
    if config is None:
        near = difflib.get_close_matches(str(name), timm.list_pretrained(), n=3, cutoff=0.4)
        hint = f"Did you mean {' or '.join(near)}? " if near else ""
        raise CardcpError(
            f"timm has no model named {name}. {hint}Set backbone.name to one of those that "
            "timm.list_pretrained() gives."
        )
    return config
