"""The results as Markdown tables."""

import math
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.lineup import CONTENDERS
from benchmarks.results import Case, Results
from benchmarks.targets import TARGETS, Target
from benchmarks.workloads import WORKLOADS
from inferlog.pipeline.settings import Settings

MIB = 2**20
RSS_LIMIT = Settings().memory + 250 * MIB
_RATES = (10_000, 100_000, 1_000_000)
_BUSY = 0.5  # leaves a worker room to catch up after a stop
UNMEASURED = "Not measured yet."


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    rule = ["---" if number < text_columns else "---:" for number in range(len(header))]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join(lines) if len(lines) > 2 else UNMEASURED


def _rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}"


def targets_table(results: Results, targets: Sequence[Target] = TARGETS) -> str:
    def rows() -> Iterator[list[str]]:
        for target in targets:
            if (outcome := target.outcome(results)) is None:
                continue
            is_rate = target.figure == "rate"
            who = f"{CONTENDERS[target.subject].title} / {CONTENDERS[target.other].title}"
            yield [
                WORKLOADS[target.workload].title,
                who if is_rate else f"{who}, peak RSS",
                f"{outcome.ours / outcome.theirs:.2f}",
                f"{'≥' if is_rate else '≤'} {target.bound:g}",
                ("met" if outcome.met else "**missed**")
                + ("" if outcome.sound else " (short or uneven runs)"),
            ]

    return _table(["workload", "compared", "ratio", "target", "outcome"], rows(), 2)


def figures_table(results: Results) -> str:
    def cells(case: Case) -> list[str]:
        rates = [run.rate for run in case.runs]
        return [
            _rounded(case.rate),
            f"{(max(rates) - min(rates)) / case.rate:.0%}",
            _rounded(case.wall_rate),
            f"{case.median(lambda run: run.bytes_written / run.records):,.0f}",
            f"{case.peak_rss / MIB:,.0f}",
            f"{len(rates)} x {_rounded(case.median(lambda run: run.records))}",
            f"{case.start_share:.1%}",
        ]

    order = list(WORKLOADS)
    rows = [
        ["" if number else WORKLOADS[series.workload].title, CONTENDERS[name].title, *cells(case)]
        for series in sorted(results.series, key=lambda series: order.index(series.workload))
        for number, (name, case) in enumerate(series.cases.items())
    ]
    header = ["workload", "contender", "records per CPU s", "spread", "records per wall s"]
    return _table(
        [*header, "bytes written per record", "peak RSS, MiB", "runs x records", "start-up"], rows, 2
    )


def sizing_table(results: Results) -> str:
    def rows() -> Iterator[list[str]]:
        for name, workload in WORKLOADS.items():
            if series := results.latest(name, "inferlog"):
                case = series.cases["inferlog"]
                size = case.median(lambda run: run.bytes_written / run.records)
                yield [
                    workload.title,
                    *(f"{math.ceil(rate / case.rate / _BUSY)}" for rate in _RATES),
                    _rounded(series.message_bytes * _RATES[-1] / 1e6),
                    _rounded(size * _RATES[-1] / 1e6),
                ]

    cores = [f"cores for {rate:,}/s" for rate in _RATES]
    return _table(["workload", *cores, "MB/s in, at 1,000,000/s", "MB/s out"], rows(), 1)


def profile_table(results: Results) -> str:
    rows = [
        ["" if number else WORKLOADS[name].title, f"`{function}`", f"{share:.0%}"]
        for name, shares in results.profiles.items()
        for number, (function, share) in enumerate(shares.items())
    ]
    return _table(["workload", "function, with the C code that it calls", "share of samples"], rows, 2)


def memory_table(results: Results) -> str:
    rows = [
        [
            strain.title,
            f"{strain.backlog_bytes / 1e9:.2f}",
            f"{strain.run.records:,}",
            f"{strain.run.wall_seconds:.1f}",
            f"{strain.run.cpu_seconds:.1f}",
            f"{strain.run.peak_rss / MIB:.0f}",
            "met" if strain.run.peak_rss < RSS_LIMIT else "**missed**",
        ]
        for strain in results.memory.values()
    ]
    header = ["scenario", "backlog, GB", "records", "wall s", "CPU s", "peak RSS, MiB"]
    table = _table([*header, f"under {RSS_LIMIT // MIB} MiB"], rows, 1)
    runs = {name: strain.run for name, strain in results.memory.items()}
    if (small := runs.get("tenth")) and (large := runs.get("backlog")):
        table += (
            f"\n\n{large.records / small.records:.1f} times the backlog took "
            f"{large.wall_seconds / small.wall_seconds:.1f} times as long, and "
            f"{large.cpu_seconds / small.cpu_seconds:.1f} times the CPU."
        )
    return table
