"""Formats figures and callers' text for the report's sentences and charts."""

import math
import re
import shlex

from inferlog.pipeline.report.summaries import LARGEST

# Control characters, line breaks, marks that turn the direction of what follows, and halves of a pair.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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


def dollars(amount: float) -> str:
    """Return an amount in cents, or with three digits if it is below a dollar, such as $0.00125."""
    return f"${amount:,.{2 - min(math.floor(math.log10(abs(amount) or 1)), 0)}f}"


def direction(now: float, before: float) -> str:
    return "up" if now > before else "down"


def printable(text: str) -> str:
    """Return a caller's text cut to 80 characters, with what could garble a line escaped."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], shortened(text, 80))


def shortened(text: str, length: int) -> str:
    """Return the text with its middle cut out, since long names often differ only at their end."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - (length + 1) // 2 :]}"


def shell_word(text: str) -> str:
    """Return the text as one word of a shell. Double quotes read better, where they are as safe."""
    if (quoted := shlex.quote(text)) == text:
        return text
    return '"' + text.replace('"', '\\"') + '"' if set(text).isdisjoint("$`\\!") else quoted
