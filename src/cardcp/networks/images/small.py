"""Networks to train from scratch on small images: LeNet-5, the default CNN, and CIFAR's ResNets."""

from collections import OrderedDict

from torch import nn

from cardcp.errors import CardcpError, check_choice, check_count
from cardcp.networks.images.base import ImageNetwork, InputConfig

CIFAR = InputConfig(mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.2010))


class LeNet5(ImageNetwork):
    """As in the CARD paper: with batch norm, ReLU and average pooling."""

    def __init__(self, channels: int, outputs: int, size: int) -> None:
        super().__init__(lenet5(channels, outputs, size), size, InputConfig(), ["second"])


class CNN(ImageNetwork):
    """Four convolutions of `width` to 8 × `width` channels, and one hidden layer."""

    def __init__(self, channels: int, outputs: int, size: int, *, width: int) -> None:
        w = check_count("backbone.width", width)
        body = OrderedDict[str, nn.Module](
            first=_convolution(channels, w),
            second=_convolution(w, 2 * w, halve=True),
            third=_convolution(2 * w, 4 * w, halve=True),
            fourth=_convolution(4 * w, 8 * w),
            hidden=nn.Sequential(
                nn.MaxPool2d(2, ceil_mode=True),
                nn.Flatten(),
                nn.Linear(8 * w * (-(-size // 8)) ** 2, 8 * w, bias=False),
                nn.BatchNorm1d(8 * w),
                nn.ReLU(),
            ),
            fc=nn.Linear(8 * w, outputs),
        )
        super().__init__(nn.Sequential(body), size, InputConfig(), ["third", "fourth"])


class ResNet(ImageNetwork):
    """torchvision's, with a 3 × 3 stem and no first pooling, which suits 32 × 32 images."""

    def __init__(self, channels: int, outputs: int, size: int, *, depth: int) -> None:
        from torchvision import models

        check_choice("backbone.depth", str(depth), ["18", "34", "50", "101", "152"])
        body = models.get_model(f"resnet{depth}", num_classes=outputs, zero_init_residual=True)
        body.conv1, body.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
        super().__init__(body, size, CIFAR, ["layer2", "layer3"])


def lenet5(channels: int, outputs: int, size: int) -> nn.Sequential:
    """Smaller images are padded to 32 × 32."""
    if size < 24:
        raise CardcpError(f"LeNet-5 needs 24 pixels a side, not {size}. Set backbone.size=32.")
    padding = max(0, (32 - size) // 2)
    side = ((size + 2 * padding - 4) // 2 - 4) // 2

    def block(inputs: int, width: int, padding: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, width, 5, padding=padding)
        return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU(), nn.AvgPool2d(2))

    hidden = [nn.Flatten(), nn.Linear(16 * side**2, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()]
    return nn.Sequential(
        OrderedDict[str, nn.Module](
            first=block(channels, 6, padding),
            second=block(6, 16, 0),
            hidden=nn.Sequential(*hidden),
            fc=nn.Linear(84, outputs),
        )
    )


def _convolution(inputs: int, width: int, halve: bool = False) -> nn.Module:
    """Pooling before batch norm leaves it a quarter of the work."""
    return nn.Sequential(
        nn.Conv2d(inputs, width, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True) if halve else nn.Identity(),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
    )
