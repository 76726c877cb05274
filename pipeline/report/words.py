"""Figures and callers' text, as they stand in a sentence."""

import math

from inferlog.pipeline.report.summaries import LARGEST


def percent(share: float) -> str:
    """Never 0% or 100% for what is nearly so."""
    if 1e-9 < share < 0.001:
        return "under 0.1%"
    if 0.999 < share < 1 - 1e-9:
        return "over 99.9%"
    return f"{share:.0%}" if 0.095 <= share <= 0.99 else f"{share:.1%}".replace(".0%", "%")


def rounded(value: float, spread: float = 0) -> float:
    """To three digits, or as many as show a spread that is small beside the value."""
    scale = min(abs(value), 10 * float(spread)) if spread > 0 else abs(value)
    return round(float(value), 2 - math.floor(math.log10(scale))) if 0 < scale < math.inf else value


def number(value: float, spread: float = 0) -> str:
    if abs(value) >= LARGEST:
        return f"beyond {math.copysign(LARGEST, value):g}"
    value = rounded(value, spread)
    return f"{value:,.10g}" if abs(value) < 1e10 else f"{value:.3g}"


def duration(microseconds: float) -> str:
    unit, size = next(one for one in (("s", 1e6), ("ms", 1e3), ("µs", 1)) if max(microseconds, 1) >= one[1])
    return f"{number(microseconds / size)} {unit}"


def direction(now: float, before: float) -> str:
    return "up" if now > before else "down"


def shown(text: str) -> str:
    """Control characters would act on a terminal."""
    text = text if len(text) <= 80 else text[:79] + "…"
    return text if text.isprintable() else ascii(text)[1:-1]
