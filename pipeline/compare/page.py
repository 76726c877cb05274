"""A comparison as one HTML file, in the frame of the report's page."""

from collections.abc import Iterator
from importlib.resources import files

from inferlog.pipeline.compare.comparison import Comparison
from inferlog.pipeline.compare.estimates import Difference
from inferlog.pipeline.compare.presentation import metric_line, other_lines, summary
from inferlog.pipeline.report.charts import histogram, mix_chart
from inferlog.pipeline.report.formatting import percent, printable
from inferlog.pipeline.report.frame import page_template
from inferlog.pipeline.report.page import Card
from inferlog.pipeline.report.summaries import Sketch
from inferlog.schemas.calls.times import moment_of

_MAX_CARDS = 30


def render(made: Comparison) -> bytes:
    """Return the page. Like a report, it holds aggregates only."""
    cards = list(_cards(made))[:_MAX_CARDS]
    first, last = (f"{moment_of(ms):%-d %b %Y}" for ms in made.times)
    tiles = [(f"{made.failures.calls:,}", "calls"), (f"{made.failures.count:,}", "failed")]
    tiles += [] if made.agreement is None else [(percent(made.agreement), "agreement")]
    return (
        page_template((files(__package__) / "page.html").read_text("utf-8"))
        .render(
            made=made,
            model=printable(made.model),
            days=first if first == last else f"{first} to {last}",
            tiles=tiles,
            summary=list(summary(made)),
            metrics=[
                (metric_line(one), _bar(one, made.tolerance), one.name in made.deciding)
                for one in made.metrics.values()
            ],
            segments=[
                (one, percent(one.share), metric_line(one.difference), _bar(one.difference, made.tolerance))
                for one in made.segments
            ],
            others=list(other_lines(made)),
            cards=cards,
            data={"cards": [{"charts": card.charts, "marks": []} for card in cards]},
        )
        .encode()
    )


def _bar(one: Difference, tolerance: float) -> dict[str, float]:
    """Return where an interval lies, in percent of a bar with 0 in its middle and better to the right."""
    sign = 1 if one.gain == one.difference else -1
    (low, high), band = sorted(sign * end for end in one.interval), one.tolerated(tolerance)
    scale = 48 / (max(-low, high, 1.5 * band) or 1)
    return {
        "low": 50 + low * scale,
        "high": 50 + high * scale,
        "at": 50 + one.gain * scale,
        "band": band * scale,
    }


def _cards(made: Comparison) -> Iterator[Card]:
    for output in made.outputs:
        if chart := histogram(output.sketches):
            yield Card(output.name, "share of rows", [chart])
        if len(output.mixes) == 2:
            yield Card(output.name, "share of rows in each class", [mix_chart(output.mixes)])
    for name, sketches in made.durations.items():
        in_ms = {
            side: Sketch(one.whole, one.squares, one.values / 1000, one.weights)
            for side, one in sketches.items()
        }
        if chart := histogram(in_ms):
            yield Card(name.replace("_", " ").capitalize(), "share of calls, by milliseconds", [chart])
