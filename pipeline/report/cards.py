"""What the page shows below the findings: a card for each measure of the calls, and for each column."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from inferlog.pipeline.report import charts
from inferlog.pipeline.report.changes import USUAL_PERIODS, pool
from inferlog.pipeline.report.charts import Chart
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.formatting import number, percent, printable, rounded
from inferlog.pipeline.report.profiles import MIN_CALLS, Profile
from inferlog.pipeline.report.report import Report
from inferlog.pipeline.report.summaries import Mix, Share, Sketch

_TOKENS = ("outputs.prompt_tokens", "outputs.completion_tokens")
_MAX_PREDICTIONS = 3
_ENOUGH_ROWS = 200  # for the latest distribution to be worth a look
_ROLES = {
    "id": "An identifier. Only its nulls are checked.",
    "clock": "Follows the clock or the calendar. Only its nulls are checked.",
    "few": "Too few calls to show its values.",
    "text": "Free text, shown by its length.",
}


@dataclass
class Card:
    """A titled box of charts, with the findings that link to it."""

    title: str
    detail: str
    charts: list[Chart]
    findings: list[Finding] = field(default_factory=list)


def call_cards(report: Report) -> Iterator[Card]:
    """Yield the cards for volume, errors, latency, versions, accuracy, tokens and predictions."""

    def card(title: str, detail: str, chart: Chart, kind: str, *columns: str) -> Card:
        own = [one for one in report.findings if one.kind == kind and (not columns or one.column in columns)]
        return Card(title, detail, [chart], own)

    calls = charts.over_time("bars", {"calls": [round(one.whole) for one in report.calls]})
    pale = [at for at, period in enumerate(report.periods) if len(period.times) < 0.9 * period.length]
    detail = f"per {report.unit}" + ("; a pale bar covers only a part of one" if pale else "")
    yield card("Calls", detail, calls | {"pale": pale}, "volume")
    yield card("Errors", "share of calls that failed", charts.shares("failed", report.calls), "errors")
    if any(one.whole for one in report.latency):
        ranks = {"median": 0.5, "95th percentile": 0.95}
        lines = {name: charts.quantile(report.latency, rank, 1000) for name, rank in ranks.items()}
        yield card(
            "Latency", "of calls that succeeded", charts.over_time("lines", {**lines}, " ms"), "latency"
        )
    if any(one.weights for one in report.versions):
        yield card("Versions", "share of rows", charts.stack(report.versions), "version")
    if (accuracy := report.accuracy) and accuracy.hits:
        chart = charts.shares("accuracy", accuracy.hits) | {"free": True}
        yield card("Accuracy", f"of {accuracy.column}, by the call's {report.unit}", chart, "accuracy")
    elif accuracy:
        misses = [rounded(one.value) if one.whole else None for one in accuracy.misses]
        yield card(
            "Mean absolute error",
            f"of {accuracy.column}",
            charts.over_time("lines", {"error": misses}),
            "accuracy",
        )
    outputs = [one for one in report.profiles if one.feature.column.startswith("outputs.")]
    if tokens := [one for one in outputs if one.feature.column in _TOKENS and one.numbers]:
        medians = {one.feature.column[8:-7]: charts.quantile(one.numbers, 0.5) for one in tokens}
        yield card("Tokens", "of the median call", charts.over_time("lines", {**medians}), "shift", *_TOKENS)
    drawn = ((one, _trend(one)) for one in outputs if one.feature.column not in _TOKENS)
    predictions = [(one, chart) for one, chart in drawn if chart and one.feature.aspect != "size"]
    for one, chart in predictions[:_MAX_PREDICTIONS]:
        detail = one.feature.name + (", median and middle half" if one.numbers else ", share of rows")
        yield card("Predictions", detail, chart, "shift", one.feature.column)


def column_cards(report: Report) -> list[Card]:
    """Return a card for each feature: first those with findings, and last those without a chart."""
    by_column: dict[str | None, list[Finding]] = {}
    for finding in report.findings:
        if finding.kind != "accuracy":
            by_column.setdefault(finding.column, []).append(finding)
    cards = []
    for one in report.profiles:
        # The cards of a list's size, norm and mean share a column.
        own = [
            finding
            for finding in by_column.get(one.feature.column, [])
            if (finding.text.startswith(one.feature.name) if finding.kind == "shift" else one.feature.keys)
        ]
        cards.append(_of_column(report, one, own))
    return sorted(cards, key=lambda card: -card.findings[0].seriousness if card.findings else not card.charts)


def _of_column(report: Report, profile: Profile, findings: list[Finding]) -> Card:
    compared = {
        report.span(indexes): indexes for indexes in _periods_to_compare(report, profile, findings) if indexes
    }
    drawn: list[Chart | None] = []
    if profile.numbers and not profile.is_constant:
        sketches: dict[str, Sketch] = {
            name: pool(profile.numbers, indexes) for name, indexes in compared.items()
        }
        drawn.append(charts.numbers_beside(sketches))
    elif profile.mixes and not profile.is_constant:
        mixes: dict[str, Mix] = {name: pool(profile.mixes, indexes) for name, indexes in compared.items()}
        mixes = {name: mix for name, mix in mixes.items() if mix.whole}
        drawn.append(charts.mix_beside(mixes) if mixes else None)
    if findings and findings[0].kind in ("nulls", "type"):
        is_null = findings[0].kind == "nulls"
        series = profile.nulls if is_null else report.misfits[profile.feature.column]
        drawn.append(charts.shares("null" if is_null else "of another type", series) | {"legend": True})
    elif findings:
        drawn.append((trend := _trend(profile)) and trend | {"legend": True})
    nulls = Share.pooled(profile.nulls)
    facts = [_constant(profile) if profile.is_constant else _ROLES.get(profile.role, "")]
    facts.append(f"Null in {percent(nulls.value)} of rows." if nulls.part and profile.feature.keys else "")
    title = profile.feature.column + (f" ({profile.feature.aspect})" if profile.feature.aspect else "")
    return Card(title, " ".join(facts).strip(), [chart for chart in drawn if chart], findings)


def _constant(profile: Profile) -> str:
    if profile.numbers:
        return f"Always {number(Sketch.pooled(profile.numbers).values[0], 0.01)}."
    return f'Always "{printable(next(iter(profile.mixes[0].weights)))}".'


def _periods_to_compare(
    report: Report, profile: Profile, findings: list[Finding]
) -> tuple[list[int], list[int]]:
    """Return the usual periods, and those to draw beside them: a change's, or else the latest."""
    for finding in findings:
        if finding.kind in ("shift", "category"):
            return finding.change.usual, finding.change.during
    if report.baseline:
        return report.baseline, report.judged
    sizes = [one.n for one in profile.numbers or profile.mixes]
    filled = [at for at, size in enumerate(sizes) if size]
    start = max(len(filled) - 1, 0)
    while start > 0 and sum(sizes[at] for at in filled[start:]) < min(
        _ENOUGH_ROWS, max(sum(sizes) / 2, MIN_CALLS)
    ):
        start -= 1
    return filled[:start][-USUAL_PERIODS:], filled[start:]


def _trend(profile: Profile) -> Chart | None:
    if any(one.n >= MIN_CALLS for one in profile.numbers):
        return charts.quartiles(profile.numbers)
    return charts.stack(profile.mixes) if profile.mixes else None
