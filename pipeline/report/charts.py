"""Turns summaries into the data of the charts that page.js draws."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from inferlog.pipeline.report.formatting import (
    dollars,
    duration,
    number,
    percent,
    printable,
    rounded,
    shortened,
)
from inferlog.pipeline.report.profiles import MIN_CALLS
from inferlog.pipeline.report.quality.estimate import Estimate
from inferlog.pipeline.report.summaries import LARGEST, Mix, Share, Sketch

# `type` is bars, lines, band or stack, with a value for each period; or histogram or shares, with their `x`.
Chart = dict[str, Any]
_BINS, _MAX_BARS, _MAX_LAYERS = 16, 7, 6
_LABEL_LENGTH = 20
_OTHERS = "(others)"


def time_chart(type: str, series: Mapping[str, Sequence[float | None]], unit: str = "") -> Chart:
    """Return a chart whose series have a value for each period."""
    return {"type": type, "unit": unit, "series": list(series.items())}


def share_chart(name: str, series: list[Share]) -> Chart:
    """Return a line chart of a share, in percent."""
    return time_chart("lines", {name: [_percent(one.value) if one.whole else None for one in series]}, "%")


def trend_chart(lines: Mapping[str, Sequence[float | None]], format: Callable[[float], str]) -> Chart:
    """Return a line chart of figures that sentences write with `format`, in the same unit."""
    factor, unit = {percent: (100, "%"), duration: (0.001, " ms"), dollars: (1, " $")}.get(format, (1, ""))
    scaled = {name: [x and _short(rounded(x * factor)) for x in line] for name, line in lines.items()}
    values = [x for line in lines.values() for x in line if x is not None]
    # Shares near the top, as accuracy is, would look flat on an axis from 0.
    return time_chart("lines", scaled, unit) | {
        "free": bool(values) and 0.3 < min(values) <= max(values) <= 1
    }


def estimate_chart(estimate: Estimate) -> Chart:
    """Return what a chart of accuracy has in addition for the estimate: its values and its band."""
    points = [(at, estimate.metric.value([at]) or 0, *band) for at, band in sorted(estimate.bands.items())]
    return {"estimate": [(at, *map(_percent, shares)) for at, *shares in points], "legend": True}


def quartile_chart(series: list[Sketch]) -> Chart:
    """Return a chart of the quartiles. A period with few rows is blank, as it would show single calls."""
    rows = [one.quantiles([0.25, 0.5, 0.75]).tolist() if one.n >= MIN_CALLS else None for one in series]
    lines = {
        name: [row and _short(rounded(row[at], row[2] - row[0])) for row in rows]
        for at, name in enumerate(("lower quartile", "median", "upper quartile"))
    }
    return time_chart("band", lines)


def quantiles(series: list[Sketch], rank: float, unit: float = 1) -> list[float | None]:
    """Return one quantile for each period, divided by `unit`."""
    return [_short(rounded(one.quantile(rank) / unit)) if one.whole else None for one in series]


def stacked_chart(series: list[Mix]) -> Chart:
    """Return a stacked chart of the commonest values' shares in each period."""
    values = _commonest([one for one in series if one.whole], _MAX_LAYERS)
    mixes = [one.only(values) for one in series]
    layers = {
        name: [one.share(value) for one in mixes] for value, name in zip(values, _labels(values), strict=True)
    }
    if any(one.others.value > 1e-9 for one in mixes):
        layers[_OTHERS] = [one.others for one in mixes]
    return time_chart("stack", {name: [_percent(one.value) for one in y] for name, y in layers.items()}, "%")


def mix_chart(sides: dict[str, Mix]) -> Chart:
    """Return a bar chart that shows the named mixes side by side."""
    values = _commonest(list(sides.values()), _MAX_BARS)
    mixes = {name: mix.only(values) for name, mix in sides.items()}
    rest = any(mix.others.value > 1e-9 for mix in mixes.values())
    series = [
        (name, [_percent(one.value) for one in [*map(mix.share, values), *[mix.others] * rest]])
        for name, mix in mixes.items()
    ]
    names = [*_labels(values), *[_OTHERS] * rest]
    return {"type": "shares", "unit": "%", "x": names, "series": series}


def histogram(sides: dict[str, Sketch]) -> Chart | None:
    """Return a histogram of the named sketches. The outer bins take the tails, to hide single calls."""
    if not (sides := {name: one for name, one in sides.items() if one.n >= MIN_CALLS}):
        return None
    both = Sketch.pooled(list(sides.values()))
    distinct = np.unique(both.values)
    if len(distinct) <= _MAX_BARS:
        common = distinct[np.diff(both.up_to(distinct), prepend=0) * both.n >= MIN_CALLS - 1e-6]
        gap = float(np.diff(distinct).min()) if len(distinct) > 1 else 0
        mixes = {
            name: Mix(
                one.whole, 0, {number(x, gap): float(one.weights[one.values == x].sum()) for x in common}
            )
            for name, one in sides.items()
        }
        return mix_chart(mixes)
    ends = [one.quantiles([tail := max(0.01, 5 / one.n), 1 - tail]) for one in sides.values()]
    low, high = float(np.min(ends)), float(np.max(ends))
    is_whole = bool((distinct == np.trunc(distinct)).all())
    width = _round_step(max((high - low) / _BINS or abs(low) or 1, 1 / LARGEST), is_whole)
    edges = np.arange(np.floor(low / width), np.floor(high / width) + 2) * width
    inner = edges[1:-1] - width * 1e-9  # a bin has its lower edge
    series = [
        (name, [_percent(b - a) for a, b in pairwise([0, *one.up_to(inner).tolist(), 1])])
        for name, one in sides.items()
    ]
    start = edges[0].item() - 0.5 * (is_whole and width == 1)  # a count's bar stands on its number
    return {"type": "histogram", "unit": "%", "from": start, "step": width, "series": series}


def _round_step(least: float, is_whole: bool) -> float:
    power = 10.0 ** float(np.floor(np.log10(least)))
    step = next(power * times for times in (1, 2, 5, 10) if power * times >= least * 0.8)
    return max(step, 1) if is_whole else step


def _commonest(mixes: list[Mix], count: int) -> list[str]:
    """Return the values with the largest share in any period, so that a new value is among them."""
    peaks = {value: max(one.share(value).value for one in mixes) for value in Mix.pooled(mixes).weights}
    chosen = sorted((value for value in peaks if peaks[value]), key=lambda value: -peaks[value])[:count]
    if all(value.isdigit() for value in chosen):
        return sorted(chosen, key=lambda value: (len(value), value))
    return sorted(chosen, key=lambda value: (-sum(one.share(value).part for one in mixes), value))


def _labels(values: list[str]) -> list[str]:
    """Return short names that tell the values apart, by keeping the part in which they first differ."""
    names = [shortened(printable(value), _LABEL_LENGTH) for value in values]
    for at, value in enumerate(values):
        twins = [other for other in values if shortened(printable(other), _LABEL_LENGTH) == names[at]]
        if len(twins) > 1:
            same = len(list(takewhile(lambda letters: len(set(letters)) == 1, zip(*twins, strict=False))))
            names[at] = "…" + shortened(printable(value[max(same - 4, 0) :]), _LABEL_LENGTH)
    return [name if names.count(name) == 1 else f"{name} ({at + 1})" for at, name in enumerate(names)]


def _percent(share: float) -> float:
    return _short(round(100 * share, 2 if share < 0.01 else 1))


def _short(value: float) -> float:
    return int(value) if value == int(value) and abs(value) < 1e15 else value
