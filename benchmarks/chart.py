"""The chart of docs/performance.md: one panel per workload, one bar per contender."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.lineup import CONTENDERS, PLAN
from benchmarks.results import Results
from benchmarks.workloads import WORKLOADS

_OURS, _PEER, _CEILING = "#1f6fb2", "#8a949e", "#d5d9dd"


def draw_chart(results: Results, path: Path) -> None:
    panels = {name: rates for name in WORKLOADS if (rates := _rates(results, name))}
    if not panels:
        return
    heights = [len(rates) for rates in panels.values()]
    figure = Figure((8, 0.7 + 0.24 * sum(heights) + 0.36 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), (name, rates) in zip(grid, panels.items(), strict=True):
        shown = [CONTENDERS[one] for one in rates]
        colours = [_OURS if one.module is None else _PEER if one.writes else _CEILING for one in shown]
        bars = axes.barh([one.title for one in shown], list(rates.values()), color=colours)
        axes.bar_label(bars, [f"{float(f'{rate:.3g}'):,.0f}" for rate in rates.values()], padding=4)
        axes.set_title(WORKLOADS[name].title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, max(rates.values()) * 1.15), frame_on=False)
        axes.tick_params(length=0)
    figure.suptitle("Records per CPU second. Each workload has its own scale.", fontsize=11)
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "inferlog", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def _rates(results: Results, workload: str) -> dict[str, float]:
    """From the slowest to the fastest: the peers, and inferlog as it ran beside the first of them."""
    rates: dict[str, float] = {}
    for name in PLAN[workload]:
        if CONTENDERS[name].module and (
            cases := results.latest(f"{workload}/inferlog", f"{workload}/{name}")
        ):
            rates.setdefault("inferlog", cases[0].median())
            rates[name] = cases[1].median()
    return dict(sorted(rates.items(), key=lambda item: item[1]))
