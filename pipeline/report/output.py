"""A report, or a fleet of them, as text and as JSON."""

from dataclasses import dataclass
from typing import Any

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.report.formatting import percent, printable
from inferlog.pipeline.report.quality.quality import ACCURACY, MAE, NDCG, ROC_AUC
from inferlog.pipeline.report.report import Report
from inferlog.pipeline.report.summaries import Share
from inferlog.schemas.calls.times import DAY_MS, moment_of

_LISTED = 4  # findings below an incident
_JSON_NAMES = {ACCURACY: "accuracy", ROC_AUC: "roc_auc", NDCG: "ndcg", MAE: "mae"}


def as_json(report: Report) -> dict[str, Any]:
    """Return what `report --json` prints for one model."""
    indexes = {one: at for at, one in enumerate(report.findings)}
    return {
        "model": report.model,
        "state": report.state,
        "by": report.unit,
        "calls": round(sum(report.calls[at].whole for at in report.judged)),
        "rows": sum(report.rows[at] for at in report.judged),
        "incidents": [one.as_json(indexes) for one in report.incidents],
        "findings": [one.as_json() for one in report.findings],
        "days": _days(report),
        "notes": report.notes,
    }


def _days(report: Report) -> list[dict[str, Any]]:
    """Return each date's figures. A report by the hour has those of the date's hours together."""
    by_day: dict[int, list[int]] = {}
    for at in report.judged:
        by_day.setdefault(report.periods[at].start // DAY_MS, []).append(at)
    quality, days = report.quality, []
    metrics, estimate = (quality.metrics, quality.estimate) if quality else ({}, None)
    for day, own in by_day.items():
        estimated = [at for at in own if estimate and at in estimate.bands]
        days.append(
            {
                "date": moment_of(day * DAY_MS).date(),
                "rows": sum(report.rows[at] for at in own),
                "labelled": sum(quality.delays.labelled[at] for at in own) if quality else 0,
                "too_early": bool(quality and set(own) & set(quality.delays.too_early)),
                **{
                    key: metrics[name].value(own) if name in metrics else None
                    for name, key in _JSON_NAMES.items()
                },
                "estimated_accuracy": estimate.metric.value(estimated) if estimate else None,
                "estimate_band": estimate.band(estimated) if estimate and estimated else None,
            }
        )
    return days


def as_text(report: Report) -> str:
    """Return the incidents, each above its first findings, and then the notes."""
    rows = counted(sum(report.rows[at] for at in report.judged), "row")
    lines = [f"{printable(report.model)}, {report.span(report.judged)}: {rows}. {report.method}", ""]
    for incident in report.incidents:
        lines.append(f"{incident.lead.kind:<9} {incident.sentence}")
        if len(own := incident.findings) > 1:
            lines += [f"{'':<9}   - {one.sentence}" for one in own[:_LISTED]]
            lines += [f"{'':<9}   - and {len(own) - _LISTED:,} more, which -o and --json have"] * (
                len(own) > _LISTED
            )
    lines += [report.verdict] * (not report.incidents)
    return "\n".join([*lines, "", *report.notes]).rstrip()


@dataclass
class FleetRow:
    """What a fleet's table and JSON keep of one model."""

    cells: list[str]
    json: dict[str, Any]


FLEET_HEADER = ["model", "state", "calls", "last call", "failed", "quality", "incidents", "most serious"]
# The states that need someone come first.
STATES = ("unreadable", "silent", "failing", "incident", "recovered", "too little data", "no calls", "ok")


def current_quality(report: Report) -> tuple[str, str, str] | None:
    """Return the main metric's name and value, and the day since which it has dropped, if that lasts.

    The value is that of the days since then, or else of the whole range.
    """
    falls = (one for one in report.findings if one.kind == "accuracy" and not one.change.is_over)
    current = max((one.change.during for one in falls), default=report.judged)
    since = "" if current == report.judged else str(report.periods[current[0]])
    figures = (
        (one.name.removeprefix("the "), one.format(value), since)
        for one in (report.quality.metrics.values() if report.quality else ())
        if (value := one.value(current)) is not None
    )
    return next(figures, None)


def fleet_row(report: Report) -> FleetRow:
    calls = Share.pooled([report.calls[at] for at in report.judged])
    lasting = [one for one in report.incidents if not one.is_over] or report.incidents
    cells = [
        printable(report.model),
        report.state,
        f"{calls.whole:,.0f}",
        "" if report.last_call is None else f"{moment_of(report.last_call):%Y-%m-%d %H:%M}",
        percent(calls.value) if calls.whole else "",
        report.unjudged or " ".join((current_quality(report) or ())[:2]),
        str(len(report.incidents)),
        lasting[0].sentence if lasting else "",
    ]
    return FleetRow(cells, as_json(report))


def row_without_report(model: str, state: str, cause: str) -> FleetRow:
    empty = {"model": model, "state": state, "incidents": [], "findings": [], "days": [], "notes": [cause]}
    return FleetRow([printable(model), state, *[""] * (len(FLEET_HEADER) - 3), cause], empty)


def fleet_text(rows: list[FleetRow]) -> str:
    """Return a table with one line for each model."""
    table = [FLEET_HEADER, *(row.cells for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
