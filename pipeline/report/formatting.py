"""Formats figures and callers' text for the report's sentences and charts."""

import math

from inferlog.pipeline.report.summaries import LARGEST


def percent(share: float) -> str:
    """Return a share as a percentage, which is never rounded to 0% or 100%."""
    if 1e-9 < share < 0.001:
        return "under 0.1%"
    if 0.999 < share < 1 - 1e-9:
        return "over 99.9%"
    return f"{share:.0%}" if 0.095 <= share <= 0.99 else f"{share:.1%}".replace(".0%", "%")


def rounded(value: float, spread: float = 0) -> float:
    """Return the value with three digits, or with more if those would hide a difference of `spread`."""
    scale = min(abs(value), 10 * float(spread)) if spread > 0 else abs(value)
    return round(float(value), 2 - math.floor(math.log10(scale))) if 0 < scale < math.inf else value


def number(value: float, spread: float = 0) -> str:
    if abs(value) >= LARGEST:
        return f"beyond {math.copysign(LARGEST, value):g}"
    value = rounded(value, spread)
    return f"{value:,.10g}" if abs(value) < 1e10 else f"{value:.3g}"


def duration(microseconds: float) -> str:
    """Return a duration in the unit that suits it, such as 12.5 ms."""
    unit, size = next(one for one in (("s", 1e6), ("ms", 1e3), ("µs", 1)) if max(microseconds, 1) >= one[1])
    return f"{number(microseconds / size)} {unit}"


def direction(now: float, before: float) -> str:
    return "up" if now > before else "down"


def printable(text: str) -> str:
    """Return a caller's text cut to 80 characters, with control characters escaped for the terminal."""
    text = text if len(text) <= 80 else text[:79] + "…"
    return text if text.isprintable() else ascii(text)[1:-1]
