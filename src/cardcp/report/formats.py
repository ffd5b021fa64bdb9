"""How metrics are written for people."""

import numpy as np

PRIOR = "f_φ"


def percent(share: float) -> str:
    return f"{100 * share:z.1f}%"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}"


def mean_size(size: float | None) -> str:
    """Write the mean size of regions. JSON has null for infinity."""
    return "infinite" if size is None else number(size)


def moment(value: float, kind: str) -> str:
    """Write a raw value of a column of numbers, dates or times of day."""
    if kind not in ("date", "time"):
        return f"{value:,.7g}"
    text = str(np.datetime64(round(value * 86400), "s")).replace("T", " ")
    return text[11:] if kind == "time" else text.removesuffix(" 00:00:00")


def shortened(names: list[str], count: int) -> str:
    """Join `names`, which are the first of `count`, and say how many more there are."""
    return ", ".join([*names, *[f"{count - len(names)} more"] * (count > len(names))])
