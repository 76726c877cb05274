"""The report as one HTML file: its findings, and cards with the data of the charts that page.js draws."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import jinja2

from inferlog.pipeline.report.changes import USUAL_PERIODS, pool
from inferlog.pipeline.report.charts import (
    Chart,
    estimate_chart,
    histogram,
    mix_chart,
    quantiles,
    quartile_chart,
    share_chart,
    stacked_chart,
    time_chart,
    trend_chart,
)
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.formatting import dollars, duration, number, percent, printable
from inferlog.pipeline.report.frame import page_template
from inferlog.pipeline.report.llm_checks import COMPLETION_TOKENS, COST, PROMPT_TOKENS
from inferlog.pipeline.report.profiles import MIN_CALLS, Profile
from inferlog.pipeline.report.quality.quality import ACCURACY
from inferlog.pipeline.report.report import Report
from inferlog.pipeline.report.summaries import Mix, Sketch
from inferlog.schemas.calls.times import moment_of

MAX_BYTES = 3_000_000
_MAX_FINDINGS, _MAX_DETAILS = 500, 30
_TOKENS = {PROMPT_TOKENS: "prompt", COMPLETION_TOKENS: "completion"}
_OF_COLUMNS = ("nulls", "type", "shift", "category")
_MAX_PREDICTIONS, _MAX_METRICS = 3, 4
_ENOUGH_ROWS = 200  # for the latest distribution to be worth a look
_ROLES = {
    "id": "An identifier. Only its nulls are checked.",
    "clock": "Follows the clock or the calendar. Its values are not compared.",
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


def render(report: Report, template: jinja2.Template | None = None) -> bytes:
    """Return the page. If it would pass MAX_BYTES, cards are left out, those of unchanged columns first.

    A `template` is page.html in another frame than the one that makes it a file of its own.
    """
    template = template or page_template((files(__package__) / "page.html").read_text("utf-8"))
    details, calls, columns = _detail_cards(report), list(_call_cards(report)), _column_cards(report)
    first, last = (moment_of(report.periods[report.judged[end]].start).year for end in (0, -1))
    fixed = {
        "report": report,
        "year": first if first == last else f"({first} to {last})",
        "tiles": list(_tiles(report)),
    }
    count, listed = len(columns), _MAX_FINDINGS
    while True:
        cards = [*details, *calls, *columns[:count]]
        shown = {*report.findings[:listed], *(one.lead for one in report.incidents[:listed])}
        page = template.render(
            fixed,
            incidents=[(one, [f for f in one.findings if f in shown]) for one in report.incidents[:listed]],
            card_of={one: at for at, card in reversed(list(enumerate(cards))) for one in card.findings},
            details=details,
            calls=calls,
            columns=columns[:count],
            left_out=len(columns) - count,
            data=_data(report, cards),
        ).encode()
        if len(page) < MAX_BYTES or not count:
            return page
        count, listed = count * 4 // 5, max(listed * 4 // 5, 100)


def chart_periods(report: Report) -> dict[str, Any]:
    """Return the time axis that page.js draws a report's charts on."""
    return {"starts": [period.start for period in report.periods], "length": report.periods[0].length}


def _data(report: Report, cards: list[Card]) -> dict[str, Any]:
    return chart_periods(report) | {
        "cards": [
            {
                "charts": card.charts,
                "marks": [(one.change.during[0], one.change.during[-1]) for one in card.findings[:20]],
            }
            for card in cards
        ],
    }


def _tiles(report: Report) -> Iterator[tuple[str, str]]:
    calls, latency = pool(report.calls, report.judged), pool(report.latency, report.judged)
    is_sampled = calls.squares > calls.whole * 1.0001
    yield f"{calls.whole:,.0f}", "calls, estimated from a sample" if is_sampled else "calls"
    yield percent(calls.value), "failed"
    if latency.whole:
        yield duration(latency.quantile(0.5)), "median latency"
    for metric in [*(report.quality.metrics.values() if report.quality else ())][:2] + report.costs[:1]:
        if (value := metric.value(report.judged)) is not None:
            yield metric.format(value), metric.name.removeprefix("the ")


def _detail_cards(report: Report) -> list[Card]:
    """Return a card for each finding that has lines of its own, such as those of a segment."""
    return [
        Card(_capitalized(one.trend.title), "", [trend_chart(one.trend.lines, one.trend.format)], [one])
        for one in report.findings
        if one.trend and one.kind not in _OF_COLUMNS
    ][:_MAX_DETAILS]


def _capitalized(name: str) -> str:
    name = name.removeprefix("the ")
    return name[0].upper() + name[1:]


def calls_chart(report: Report) -> Chart:
    """Return a bar for each period's calls, which is pale if the period is not whole."""
    pale = [at for at, period in enumerate(report.periods) if len(period.times) < 0.9 * period.length]
    return time_chart("bars", {"calls": [round(one.whole) for one in report.calls]}) | {"pale": pale}


def _call_cards(report: Report) -> Iterator[Card]:
    def card(title: str, detail: str, chart: Chart, *kinds: str, about: str = "") -> Card:
        own = (one for one in report.findings if one.kind in kinds and not one.segment)
        return Card(title, detail, [chart], [one for one in own if about in one.text])

    if quality := report.quality:
        for name, metric in quality.metrics.items():
            chart = trend_chart({name: metric.values}, metric.format) | {"early": quality.delays.too_early}
            detail, kinds = f"of {quality.column}, by the call's {report.unit}", ["accuracy"]
            if name == ACCURACY and quality.estimate and quality.estimate.bands:
                chart, kinds = chart | estimate_chart(quality.estimate), ["accuracy", "estimate"]
                detail += "; the estimate is from scores, not labels"
            own = card(_capitalized(name), detail, chart, *kinds, about=name)
            if own.findings or not name.startswith("recall") or len(quality.metrics) <= _MAX_METRICS:
                yield own
    calls = calls_chart(report)
    detail = f"per {report.unit}" + ("; a pale bar covers only a part of one" if calls["pale"] else "")
    yield card("Calls", detail, calls, "volume")
    yield card("Errors", "share of calls that failed", share_chart("failed", report.calls), "errors")
    if any(one.whole for one in report.latency):
        ranks = {"median": 0.5, "95th percentile": 0.95}
        lines = {name: quantiles(report.latency, rank, 1000) for name, rank in ranks.items()}
        yield card("Latency", "of calls that succeeded", time_chart("lines", lines, " ms"), "latency")
    if any(one.weights for one in report.versions):
        yield card("Versions", "share of rows", stacked_chart(report.versions), "version")
    costs = {one.name: one.values for one in report.costs}
    if COST in costs:
        yield card("Cost", "mean of a call", trend_chart({"cost": costs[COST]}, dollars), "cost", about=COST)
    if tokens := {short: costs[name] for name, short in _TOKENS.items() if name in costs}:
        yield card("Tokens", "mean of a call", trend_chart(tokens, number), "cost", about="tokens")
    outputs = [one for one in report.profiles if one.feature.column.startswith("outputs.")]
    drawn = ((one, _trend(report, one)) for one in outputs if not one.feature.column.endswith("_tokens"))
    predictions = [(one, chart) for one, chart in drawn if chart and one.feature.aspect != "size"]
    for one, chart in [one for one in predictions if not one[0].is_constant][:_MAX_PREDICTIONS]:
        detail = one.feature.name + (", median and middle half" if one.numbers else ", share of rows")
        yield Card("Predictions", detail, [chart])


def _column_cards(report: Report) -> list[Card]:
    """Return a card for each feature: first those with findings, and last those without a chart."""
    by_column: dict[str | None, list[Finding]] = {}
    for finding in report.findings:
        if finding.kind in _OF_COLUMNS:
            by_column.setdefault(finding.column, []).append(finding)
    cards = []
    for one in report.profiles:
        # The cards of a list's size, norm and mean share a column.
        own = [
            finding
            for finding in by_column.get(one.feature.column, [])
            if (finding.subject == one.feature.name if finding.kind == "shift" else one.feature.keys)
        ]
        cards.append(_of_column(report, one, own))
    return sorted(cards, key=lambda card: -card.findings[0].seriousness if card.findings else not card.charts)


def _of_column(report: Report, profile: Profile, findings: list[Finding]) -> Card:
    compared = {
        report.span(indexes): indexes for indexes in _periods_to_compare(report, profile, findings) if indexes
    }
    drawn: list[Chart | None] = []
    if profile.numbers and not profile.is_constant:
        sketches = {name: pool(profile.numbers, indexes) for name, indexes in compared.items()}
        drawn.append(histogram(sketches))
    elif profile.mixes and not profile.is_constant:
        mixes: dict[str, Mix] = {name: pool(profile.mixes, indexes) for name, indexes in compared.items()}
        mixes = {name: mix for name, mix in mixes.items() if mix.whole}
        drawn.append(mix_chart(mixes) if mixes else None)
    kind, misfits = findings[0].kind if findings else "", report.misfits.get(profile.feature.column)
    if kind == "nulls":
        drawn.append(share_chart("null", profile.nulls[: len(report.periods)]) | {"legend": True})
    elif kind == "type" and misfits:
        drawn.append(share_chart("of another type", misfits) | {"legend": True})
    elif findings and (own := findings[0].trend):
        drawn.append(trend_chart(own.lines, own.format) | {"legend": True})
    elif findings:
        drawn.append((trend := _trend(report, profile)) and trend | {"legend": True})
    nulls = pool(profile.nulls, report.judged)
    facts = [_constant(profile) if profile.is_constant else _ROLES.get(profile.role, "")]
    facts.append(
        f"Null in {percent(nulls.value)} of the whole period's rows."
        if nulls.part and profile.feature.keys
        else ""
    )
    title = profile.feature.title + (f" ({profile.feature.aspect})" if profile.feature.aspect else "")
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
    if profile.has_training:
        return [len(report.periods)], report.judged
    if report.baseline:
        return report.baseline, report.judged
    sizes = [one.n for one in profile.numbers or profile.mixes]
    filled = [at for at, size in enumerate(sizes) if size]
    start = max(len(filled) - 1, 0)
    enough = min(_ENOUGH_ROWS, max(sum(sizes) / 2, MIN_CALLS))
    while start > 0 and sum(sizes[at] for at in filled[start:]) < enough:
        start -= 1
    return filled[:start][-USUAL_PERIODS:], filled[start:]


def _trend(report: Report, profile: Profile) -> Chart | None:
    numbers, mixes = profile.numbers[: len(report.periods)], profile.mixes[: len(report.periods)]
    if any(one.n >= MIN_CALLS for one in numbers):
        return quartile_chart(numbers)
    return stacked_chart(mixes) if any(one.whole for one in mixes) else None
