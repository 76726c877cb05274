"""`python -m benchmarks.report`: writes the saved results into docs/performance.md and its chart."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks.chart import draw_chart
from benchmarks.lineup import CONTENDERS
from benchmarks.peers import CONNECT_VERSION, ICEBERG_VERSION, pinned_version
from benchmarks.results import RESULTS, Results, load_results, with_range
from benchmarks.targets import TARGETS, Outcome, Target
from benchmarks.usage import ROOT
from benchmarks.workloads import WORKLOADS

PAGE = ROOT / "docs" / "performance.md"
_HEADER = """\
| workload | inferlog | bytes in/out | compared with | ratio (range) |
| --- | ---: | ---: | --- | --- |"""
_PAGE_HEADER = """\
| Workload | Rate | Bytes in/out | Ratio to Quix Streams | Other ratios |
| --- | ---: | ---: | --- | --- |"""
_BASELINE = "single/inferlog"


def write_report(results: Results, page: Path) -> None:
    """Only what stands between <!-- figures --> and <!-- /figures --> changes."""
    before, _, after = re.split("<!-- /?figures -->", page.read_text())
    shown = _page_table(results, [one for one in TARGETS if not one.other.endswith("/earlier")])
    figures = f"<!-- figures -->\n{_hardware(results)}\n\n{shown}\n<!-- /figures -->"
    draw_chart(results, page.with_suffix(".svg"))
    page.write_text(before + figures + after)


def _page_table(results: Results, targets: Sequence[Target]) -> str:
    """Return one row per workload. A workload that was measured in two series has a row for each rate."""
    rows: dict[tuple[str, ...], tuple[list[str], list[str]]] = {}
    for target in targets:
        quix, others = rows.setdefault(tuple(_own_cells(results, target)), ([], []))
        ratio = _short_ratio(target.outcome(results))
        if target.other.endswith("/quix"):
            quix.append(ratio)
        else:
            others.append(f"{'baseline' if target.other == _BASELINE else _other(results, target)}: {ratio}")
    cells = ([*own, "; ".join(quix), "; ".join(others)] for own, (quix, others) in rows.items())
    return "\n".join([_PAGE_HEADER, *(f"| {' | '.join(row)} |" for row in cells)])


def _short_ratio(outcome: Outcome | None) -> str:
    if outcome is None:
        return "not measured"
    pairs = outcome.pairs
    spread = f"{min(pairs):.2f}\N{EN DASH}{max(pairs):.2f}, " if len(pairs) > 1 else ""
    return f"{median(pairs):.2f} ({spread}n={len(pairs)})" + ("" if outcome.sound else ", short or uneven")


def table(results: Results, targets: Sequence[Target]) -> str:
    """Return one row per ratio, for the terminal. Only developers see whether a ratio meets its target."""
    lines, above = [_HEADER], ["", "", ""]
    for target in targets:
        own = _own_cells(results, target)
        shown = [
            cell if own[0] != above[0] or cell != old else "" for cell, old in zip(own, above, strict=True)
        ]
        cells = [*shown, _other(results, target), _ratio(target, target.outcome(results))]
        lines.append(f"| {' | '.join(cells)} |")
        above = own
    return "\n".join(lines)


def _own_cells(results: Results, target: Target) -> list[str]:
    workload, contender = target.subject.split("/")
    title = WORKLOADS[workload].title + CONTENDERS[contender].title.removeprefix("inferlog")
    if not (cases := results.latest(target.subject, target.other) or results.latest(target.subject)):
        return [title, "", ""]
    written = cases[0].median(lambda run: run.bytes_written / run.records)
    return [title, _rounded(cases[0].median()), f"{_rounded(cases[0].message_bytes)}/{_rounded(written)}"]


def _other(results: Results, target: Target) -> str:
    workload, contender = target.other.split("/")
    if contender == "inferlog":
        return f"own rate on {WORKLOADS[workload].title}"
    title = cases[0].title if (cases := results.latest(target.other)) else CONTENDERS[contender].title
    return f"{title}, in peak RSS" if target.of_memory else title


def _ratio(target: Target, outcome: Outcome | None) -> str:
    if outcome is None:
        return "not measured"
    text = with_range(outcome.pairs) + ("" if outcome.sound else ", short or uneven")
    if not target.bound:
        return text
    return (
        f"{text}; {'≤' if target.of_memory else '≥'} {target.bound:.3g} {'met' if outcome.met else 'MISSED'}"
    )


def _rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}"


def _hardware(results: Results) -> str:
    days = " and ".join(sorted({series.day for series in results.series}))
    return (
        f"Measured on {days} with {results.machine}. "
        f"Peers: faust-streaming {version('faust-streaming')}, aiokafka {version('aiokafka')}, "
        f"Quix Streams {pinned_version('quix', 'quixstreams')}, Spark {pinned_version('spark', 'pyspark')}, "
        f"Kafka Connect {CONNECT_VERSION}, Iceberg {ICEBERG_VERSION}, "
        f"SageMaker SDK {pinned_version('sagemaker', 'sagemaker')}."
    )


if __name__ == "__main__":
    write_report(load_results(RESULTS), PAGE)
