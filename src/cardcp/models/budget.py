"""How long and how wide the default recipes train. It depends on the number of rows alone."""

import math
from collections.abc import Mapping
from typing import Any

from cardcp.errors import check_count

STEPS = {  # steps at 1,000 rows or fewer, the power of the rows by which they grow, and their cap
    "prior": (1000, 0.5, 20_000),
    "diffusion": (200, 1.0, 6000),
}


def stage_budget(stage: str, settings: Mapping[str, Any], rows: int) -> dict[str, int]:
    """Return the batch size and the epochs of `prior` or `diffusion`, by dotted key."""
    key, given = f"model.{stage}", settings["model"][stage]["batch_size"]
    usual = 128 if rows < 2000 else 256 if rows < 100_000 else 512
    batch_size = usual if given is None else check_count(f"{key}.batch_size", given)
    fewest, power, most = STEPS[stage]
    steps = min(fewest * max(1, rows / 1000) ** power, most)
    steps_per_epoch = math.ceil(0.8 * rows / batch_size)  # a member holds out about a fifth
    return {f"{key}.batch_size": batch_size, f"{key}.epochs": math.ceil(steps / steps_per_epoch)}


def widths(rows: int) -> list[int]:
    """Return the hidden layers of the default f_φ."""
    return [64 if rows < 10_000 else 128] * 3
