"""A comparison as JSON, as text, and as a file of the rows on which the models disagree."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from inferlog.pipeline.compare.calls import WARNING
from inferlog.pipeline.compare.comparison import Comparison
from inferlog.pipeline.compare.estimates import Difference
from inferlog.pipeline.compare.outputs import SIDES, Output
from inferlog.pipeline.compare.segments import Segment
from inferlog.pipeline.compare.verdict import figure, interval_text, name_of, values_text
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.sql import quoted
from inferlog.pipeline.query.statement import run_query
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.report.formatting import dollars, duration, number, percent, printable
from inferlog.pipeline.report.summaries import Sketch

_QUANTILES = {"median": 0.5, "p95": 0.95}
_LLM_LINES: dict[str, tuple[str, Callable[[float], str]]] = {
    "prompt_tokens": ("prompt tokens, mean", number),
    "completion_tokens": ("completion tokens, mean", number),
    "cost": ("cost of a call, mean", dollars),
    "tool_calls": ("answers that call a tool", percent),
    "valid_json": ("answers in valid JSON", percent),
}
_MOVED_CLASSES, _MOVED_OUTPUTS = 3, 5


def as_json(made: Comparison) -> dict[str, Any]:
    """Return what `compare --json` prints."""
    first_token = {"first_token": _durations(own)} if (own := made.durations.get("first_token")) else {}
    return {
        "model": made.model,
        "verdict": made.verdict,
        "sentence": made.sentence,
        "calls": made.failures.calls,
        "rows": made.rows,
        "labelled": made.labelled,
        "failed": made.failures.count,
        "failures": made.failures.causes,
        "left_out": made.left_out,
        "agreement": made.agreement,
        "self_agreement": made.self_agreement,
        "tolerance": made.tolerance,
        "decided_by": made.deciding,
        "metrics": {name: _figures(one) for name, one in made.metrics.items()},
        "segments": list(map(_segment, made.segments)),
        "outputs": {one.name: _movement(one) for one in made.outputs},
        "latency": _durations(made.durations.get("latency", {})),
        "llm": made.llm | first_token or None,
        "notes": made.notes,
    }


def _figures(one: Difference) -> dict[str, float]:
    low, high = one.interval
    return {
        "current": one.current,
        "candidate": one.candidate,
        "difference": one.difference,
        "low": low,
        "high": high,
    }


def _segment(one: Segment) -> dict[str, Any]:
    condition = one.condition
    return {
        "segment": {condition.column.feature.key: condition.value},
        "where": condition.choice.sql,
        "rows": one.rows,
        "share": one.share,
        "worse": one.is_worse,
        "metric": one.difference.name,
    } | _figures(one.difference)


def _movement(one: Output) -> dict[str, Any]:
    shares = {side: {name: mix.share(name).value for name in mix.weights} for side, mix in one.mixes.items()}
    return {"agreement": one.agreement, "mean": one.means or None, "classes": shares or None}


def _durations(sketches: dict[str, Sketch]) -> dict[str, Any]:
    return {
        side: {f"{name}_ms": one.quantile(rank) / 1000 for name, rank in _QUANTILES.items()}
        if (one := sketches.get(side))
        else None
        for side in SIDES
    }


class Line(NamedTuple):
    """One line of the table that the text and the page show."""

    name: str
    current: str
    candidate: str
    difference: str = ""
    interval: str = ""


def metric_line(one: Difference) -> Line:
    difference = figure(one.name, one.difference, sign="+")
    return Line(name_of(one.name), *values_text(one), difference, interval_text(one))


def other_lines(made: Comparison) -> Iterator[Line]:
    """Yield the figures that need no labels."""

    def line(name: str, values: dict[str, Any], text: Callable[[float], str]) -> Line:
        return Line(name, *("-" if values.get(side) is None else text(values[side]) for side in SIDES))

    for output in made.outputs[:_MOVED_OUTPUTS]:
        name = output.name.removeprefix("outputs.")
        if output.sketches:
            yield line(f"{name}, mean", output.means, lambda x: number(x, abs(x) / 100))
        if len(output.mixes) == 2:
            current, candidate = output.mixes.values()
            shares = {
                value: {side: mix.share(value).value for side, mix in output.mixes.items()}
                for value in sorted(current.weights.keys() | candidate.weights.keys(), reverse=True)
            }
            moved = sorted(
                shares, key=lambda one: -round(abs(shares[one]["candidate"] - shares[one]["current"]), 9)
            )
            for value in moved[: 1 if len(moved) == 2 else _MOVED_CLASSES]:
                yield line(f"{name}, share of class {printable(value)}", shares[value], percent)
    for key, figures in made.llm.items():
        if any(figures[side] for side in SIDES):
            yield line(_LLM_LINES[key][0], figures, _LLM_LINES[key][1])
    for key, sketches in made.durations.items():
        for name, rank in _QUANTILES.items():
            values = {side: one.quantile(rank) for side, one in sketches.items()}
            yield line(f"{key.replace('_', ' ')}, {name}", values, duration)


def summary(made: Comparison) -> Iterator[str]:
    """Yield sentences on how much was compared, and on how far the models agree."""
    calls, labelled = made.failures.calls, "" if made.has_labels else ", with no labels"
    size = counted(calls, "call") + (f" ({made.rows:,} rows)" if made.rows != calls else "")
    failed = f"{made.failures.count:,}" if made.failures.count else "none"
    yield f"Compared {size}{labelled}. The candidate failed {failed}."
    if 0 < made.labelled < made.rows:
        yield f"The metrics are of the {counted(made.labelled, 'row')} with a label and both answers."
    for output in (one for one in made.outputs[:_MOVED_OUTPUTS] if one.agreement is not None):
        if output.name != "outputs.tool_calls" or "tool_calls" not in made.llm:
            change = output.means.get("change")
            moved = f", and moves by {number(change)} on average" if change else ""
            yield f"In {percent(output.agreement or 0)} of the rows {output.name} {output.agrees_if}{moved}."
    for key, which, same in (
        ("tool_calls", "calls a tool", "both call the same with the same arguments"),
        ("valid_json", "answers in valid JSON", "both do"),
    ):
        if (share := made.llm.get(key, {}).get("agreement")) is not None:
            yield f"Where either model {which}, {same} in {percent(share)} of the calls."
    if made.self_agreement is not None:
        often = percent(made.self_agreement)
        yield f"Asked again, the current model agrees with its logged answers in {often} of the rows."


def print_text(made: Comparison) -> None:
    """Print a table, what was compared, the segments that are clearly worse, and last the verdict."""
    if lines := [*map(metric_line, made.metrics.values()), *other_lines(made)]:
        headers = ["", *SIDES, "difference", "95% interval"][: 5 if made.metrics else 3]
        columns = (Column(name, justify="right" if name else "left") for name in headers)
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for line in lines:
            table.add_row(*map(Text, line[: len(headers)]))
        Console(width=10_000).print(table, "")
    print(*summary(made), *(note for note in made.notes if not note.startswith(WARNING)), sep="\n")
    for segment in (one for one in made.segments if one.is_worse):
        name, current, candidate, *_ = metric_line(segment.difference)
        where = f"{segment.condition} ({percent(segment.share)} of the rows)"
        print(f"Worse where {where}: {name} goes from {current} to {candidate}.")
    print(f"\n{made.sentence}")


def write_differences(workspace: Workspace, made: Comparison, path: Path) -> None:
    """Write the rows on which the models disagree or the candidate failed, as the file's suffix says."""
    columns, joins = ["id", "row", "time", "scalar_of(label) AS label"], ""
    for at, output in enumerate(made.outputs):
        name = output.name.removeprefix("outputs.")
        columns += [f"o{at}.{side} AS {quoted(f'{side}_{name}')}" for side in SIDES]
        joins += f" LEFT JOIN {output.table} o{at} USING (n)"
    query = f"""
        SELECT {", ".join(columns)}, failure AS error FROM {made.pairs.table} pairs {joins}
        WHERE failure NOTNULL OR NOT pairs.agrees ORDER BY time, id, row
    """
    run_query(workspace, query, path.suffix.lower().lstrip("."), path)
