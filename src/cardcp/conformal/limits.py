"""The largest numbers that can be squared and summed without overflow."""

from torch import Tensor

from cardcp.errors import CardcpError

LARGEST = 1e150


def check_size(name: str, values: Tensor, limit: float = LARGEST) -> None:
    if values.numel() and (largest := max(values.max().item(), -values.min().item())) > limit:
        raise CardcpError(
            f"{name} reaches {largest:.3g} in size, and the limit is {limit:g}. "
            "Divide by a constant, or take logarithms."
        )
