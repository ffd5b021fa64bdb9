"""How figures are written for people."""


def percent(share: float) -> str:
    return f"{100 * share:.1f}%"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}"
