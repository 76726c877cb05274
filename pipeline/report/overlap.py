"""Tells whoever makes a training set which incidents its rows lie in, and how to leave those rows out."""

from collections.abc import Iterator
from dataclasses import replace

from inferlog.pipeline.evaluation.rule import OutputHints
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.selection import SelectedRows, Selection, condition_of
from inferlog.pipeline.report.changes import USUAL_PERIODS
from inferlog.pipeline.report.formatting import shell_word
from inferlog.pipeline.report.incidents import RELEASES
from inferlog.pipeline.report.report import make_report
from inferlog.schemas.calls.times import DAY_MS

_LISTED = 10


def overlapping_incidents(selection: Selection, rows: SelectedRows) -> Iterator[str]:
    """Yield lines that name each incident with some of the set's `rows`, and a --where that avoids them."""
    workspace, times = rows.workspace, selection.times
    # The days before the set tell what was usual, in case it begins inside an incident.
    wider = range(max(times.start - USUAL_PERIODS * DAY_MS, 0), times.stop)
    judged = Selection(selection.model, wider, labels=selection.labels, as_of=selection.as_of)
    joined = replace(rows, view=rows.join.view) if rows.join and wider == times else None
    report = make_report(workspace, judged, OutputHints(), labels_must_fit=False, joined=joined)
    if not (incidents := [one for one in report.incidents if one.lead.kind not in RELEASES]):
        return
    used = rows.view
    if rows.join:  # its copy of the rows may lack the columns that an incident names
        calls = Selection(selection.model, times, as_of=selection.as_of).run(workspace).view
        used = f"{calls} SEMI JOIN (FROM {used} WHERE label NOTNULL) USING (file, line, row)"
    counts = workspace.row(f"SELECT {', '.join(f'count_if({one.where})' for one in incidents)} FROM {used}")
    if not (found := [(one, int(count)) for one, count in zip(incidents, counts, strict=True) if count]):
        return
    yield f"Warning: the set has rows of {counted(len(found), 'incident')}."
    for incident, count in found[:_LISTED]:
        yield f"  {incident.sentence} ({counted(count, 'row')})"
    if len(found) > _LISTED:
        yield f"  and {len(found) - _LISTED:,} more, which `inferlog report` lists"
    # NOT would also drop the rows for which a segment's condition is null.
    avoiding = [f"({incident.where}) IS NOT TRUE" for incident, _ in found]
    own = [condition_of(selection.where, rows.schema)] if selection.where else []
    own = [one if "--" in one else one.replace("\n)", ")") for one in own]  # the line break ends a comment
    kept, count = workspace.row(f"SELECT count_if({' AND '.join(avoiding)}), count(*) FROM {used}")
    yield f"Without them, {kept:,} of {counted(count, 'row')} are left."
    if len(found) > 1:
        yield "`inferlog report --json` has each incident's own condition."
    where = shell_word(" AND ".join(own + avoiding))
    yield f"To leave all of them out, make the set again with --where {where}"
