"""Searches accuracy, errors and latency for segments, and puts those that got worse into words.

A segment's "typical" latency is the geometric mean.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from inferlog.pipeline.report.changes import Change
from inferlog.pipeline.report.checks import LEAST_ACCURACY, LEAST_IN_SEGMENT, LEAST_RATIO_IN_SEGMENT
from inferlog.pipeline.report.findings import Finding, Trend
from inferlog.pipeline.report.formatting import duration, percent
from inferlog.pipeline.report.metrics import Metric
from inferlog.pipeline.report.profiles import MIN_CALLS, Profile
from inferlog.pipeline.report.quality.quality import Quality
from inferlog.pipeline.report.row_choice import RowChoice
from inferlog.pipeline.report.rows import ROW_KEY, PeriodRows
from inferlog.pipeline.report.runs import Scale, size_of
from inferlog.pipeline.report.segments.sample import Sample
from inferlog.pipeline.report.segments.search import Search, Segment
from inferlog.schemas.calls.call import FAILED

_FALSE_ALARMS = 0.006  # for each of accuracy, errors and latency
_OTHER_ROWS = 0.5  # the distance of a shift after which a range of the column holds other rows than before


class _Subject(NamedTuple):
    """What is searched: a kind of finding, its metric, and SQL for a row's loss."""

    kind: str
    column: str | None
    metric: Metric
    loss: str
    repeats: float = 1
    alpha: float = _FALSE_ALARMS
    joined: str = ""  # the query that has the loss by `key`, if the calls don't have it


def find_segments(calls: PeriodRows, profiles: list[Profile], quality: Quality | None) -> Iterator[Finding]:
    """Yield the findings about segments that these inputs, or the version, define."""
    for rows, count, subjects in _samples(calls, quality):
        joins = [one.joined for one in subjects if one.joined]
        sample = Sample.read(calls, profiles, rows, count, [one.loss for one in subjects], joins)
        for (kind, column, metric, _, repeats, alpha, _), loss in zip(subjects, sample.losses, strict=True):
            is_share = metric.scale.measure == "cohens_h"
            scale = replace(
                metric.scale, least=LEAST_IN_SEGMENT if is_share else math.log(LEAST_RATIO_IN_SEGMENT)
            )
            for segment in Search(sample, loss, repeats, calls.periods, scale, alpha).segments():
                own = replace(metric, sums=segment.sums).finding(kind, column, segment.change, calls.periods)
                yield _in_segment(own, segment, metric)


def _samples(calls: PeriodRows, quality: Quality | None) -> Iterator[tuple[str, int, list[_Subject]]]:
    """Yield the rows to draw each sample from, their number, and the subjects that share that sample."""
    workspace, keyed = calls.workspace, f"(SELECT *, {ROW_KEY} AS key FROM {calls.view})"
    count, firsts, has_failed, has_latency = workspace.row(
        f"SELECT count(*), count_if(row = 0), bool_or({FAILED}), count(eval_duration_us) > 0 "
        f"FROM {calls.view}"
    )
    took = f"CASE WHEN NOT {FAILED} AND eval_duration_us >= 0 THEN ln(eval_duration_us + 1) END"
    failures = Metric("the share of failed calls", np.zeros((4, 0)), Scale("cohens_h", 0), percent)
    latency = Metric("a typical call's latency", np.zeros((4, 0)), Scale("logs", 0), duration)
    of_calls = [_Subject("errors", None, failures, FAILED)] * bool(has_failed)
    of_calls += [_Subject("latency", "eval_duration_us", latency, took)] * has_latency
    of_calls = [one._replace(repeats=calls.repeats_of_calls(one.loss)) for one in of_calls]
    rows = f"(FROM {keyed} WHERE row = 0)"
    for at, losses in enumerate(quality.losses if quality else ()):
        assert quality
        own = f"(SELECT key, loss AS loss{at} FROM ({losses.query}) WHERE loss NOTNULL)"
        alpha = _FALSE_ALARMS / len(quality.losses)
        subject = _Subject("accuracy", quality.column, losses.metric, f"loss{at}", losses.repeats, alpha, own)
        (labelled,) = workspace.row(f"SELECT count(*) FROM {own}")
        # Where most rows are single calls with a label, one pass over the table does for all.
        if min(labelled, firsts) >= 0.75 * count:
            rows, of_calls = rows + " LEFT JOIN {} USING (key)", [subject, *of_calls]
        else:
            yield keyed + " JOIN {} USING (key)", labelled, [subject]
    if of_calls:
        yield rows, firsts, of_calls


def _in_segment(finding: Finding, segment: Segment, metric: Metric) -> Finding:
    """Return the finding about a segment's own figures with the segment named."""
    place = "where " + " and ".join(map(str, segment.conditions))
    text, headline = finding.text, f"{finding.headline} {place}"
    if segment.is_new:  # the earlier figure is that of other rows
        text += " before there were such rows"
        headline = f"{place}, {text}"

    def explains(change: Change) -> bool:
        gap, _ = metric.scale.between(segment.rest, change.during, segment.change.usual)
        return gap < LEAST_ACCURACY

    # A period with few rows would show single calls.
    lines = {
        name: replace(metric, sums=sums * (size_of(sums) >= MIN_CALLS / 2)).values
        for name, sums in (("segment", segment.sums * ~segment.before_new), ("other rows", segment.rest))
    }
    return replace(
        finding,
        text=f"{place} ({percent(segment.share)} of rows), {text}",
        headline=headline,
        harm=finding.harm * segment.share**0.25,
        place=place,
        segment={one.column.feature.key: one.value for one in segment.conditions},
        rows=RowChoice.all_of(one.choice for one in segment.conditions),
        trend=Trend(f"{metric.name} {place}", lines, metric.format),
        explains=explains,
    )


def with_segments(findings: list[Finding], segments: list[Finding]) -> list[Finding]:
    """Return both lists as one. A change of the whole that one segment explains is told with that segment."""
    kept = list(findings)
    segments = [one for one in segments if not _follows_its_column(one, findings)]
    for own in segments:
        is_alone = not any(
            one is not own and one.kind == own.kind and one.change.overlaps(own.change) for one in segments
        )
        same = (one for one in kept if (one.kind, one.segment) == (own.kind, None))
        wholes = [
            one for one in same if own.change.covers(one.change) and own.explains and own.explains(one.change)
        ]
        if wholes and is_alone:
            kept = [one for one in kept if one not in wholes]
            harm = max(one.harm for one in (own, *wholes))
            own = replace(own, text=f"{own.text}; overall, {wholes[0].text}", harm=harm)
        kept.append(own)
    return kept


def _follows_its_column(segment: Finding, findings: list[Finding]) -> bool:
    """Return whether all rows got worse as a column of the segment moved far, as when its unit changes."""
    wholes = [one for one in findings if one.change.overlaps(segment.change)]
    shifts = (one for one in wholes if one.measure == "ks" and one.change.effect.size >= _OTHER_ROWS)
    has_moved = any(one.column in (segment.segment or ()) for one in shifts)
    return has_moved and any(one.kind == segment.kind for one in wholes)
