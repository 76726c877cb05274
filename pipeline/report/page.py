"""The report as one HTML file."""

import base64
import gzip
import hashlib
from collections.abc import Iterator
from importlib.resources import files

import jinja2

from inferlog.pipeline.report.cards import Card, call_cards, column_cards
from inferlog.pipeline.report.changes import pool
from inferlog.pipeline.report.formatting import duration, number, percent
from inferlog.pipeline.report.report import Report
from inferlog.schemas.calls.times import moment_of

MAX_BYTES = 3_000_000
_MAX_FINDINGS = 500


def render(report: Report) -> bytes:
    """Return the page. If it would pass MAX_BYTES, cards are left out, those of unchanged columns first."""
    own = files(__package__)
    script, style = ((own / name).read_text("utf-8") for name in ("page.js", "page.css"))
    # Plotly is 4.7 MB as it comes. The browser unpacks it.
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template = environment.from_string((own / "page.html").read_text("utf-8"))
    calls, columns = list(call_cards(report)), column_cards(report)
    fixed = {
        "report": report,
        "year": moment_of(report.periods[-1].start).year,
        "tiles": list(_tiles(report)),
        "script": script,
        "digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "style": style,
        "plotly": base64.b64encode(gzip.compress(plotly, 5, mtime=0)).decode(),
    }
    count, listed = len(columns), _MAX_FINDINGS
    while True:
        cards = [*calls, *columns[:count]]
        card_numbers = {id(one): at for at, card in reversed(list(enumerate(cards))) for one in card.findings}
        page = template.render(
            fixed,
            findings=[(one, card_numbers.get(id(one))) for one in report.findings[:listed]],
            calls=calls,
            columns=columns[:count],
            left_out=len(columns) - count,
            data=_data(report, cards),
        ).encode()
        if len(page) < MAX_BYTES or not count:
            return page
        count, listed = count * 4 // 5, max(listed * 4 // 5, 100)


def _data(report: Report, cards: list[Card]) -> dict[str, object]:
    return {
        "starts": [period.start for period in report.periods],
        "length": report.periods[0].length,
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
    if (accuracy := report.accuracy) and accuracy.hits and (hits := pool(accuracy.hits, report.judged)).whole:
        yield percent(hits.value), "accuracy"
    elif accuracy and accuracy.misses and (misses := pool(accuracy.misses, report.judged)).whole:
        yield number(misses.value), "mean absolute error"
