"""Searches accuracy, errors and latency for segments, and puts those that got worse into words."""

import math
from dataclasses import replace

from inferlog.pipeline.report.checks import LEAST_ACCURACY, LEAST_IN_SEGMENT, LEAST_RATIO_IN_SEGMENT
from inferlog.pipeline.report.findings import Finding, Trend
from inferlog.pipeline.report.formatting import duration, percent
from inferlog.pipeline.report.metrics import Metric
from inferlog.pipeline.report.profiles import MIN_CALLS, Profile
from inferlog.pipeline.report.quality.quality import Quality
from inferlog.pipeline.report.rows import ROW_KEY, PeriodRows
from inferlog.pipeline.report.runs import Scale, size_of
from inferlog.pipeline.report.segments.sample import Sample
from inferlog.pipeline.report.segments.search import Search, Segment
from inferlog.pipeline.report.summaries import Floats
from inferlog.schemas.calls.call import FAILED

_FALSE_ALARMS = 0.006  # for each of accuracy, errors and latency


def find_segments(calls: PeriodRows, profiles: list[Profile], quality: Quality | None) -> list[Finding]:
    """Return the findings about segments that these inputs, or the version, define."""
    workspace, periods, found = calls.workspace, calls.periods, list[Finding]()

    def search(kind: str, column: str | None, metric: Metric, sample: Sample, loss: Floats, n: float) -> None:
        is_share = metric.scale.measure == "cohens_h"
        scale = replace(
            metric.scale, least=LEAST_IN_SEGMENT if is_share else math.log(LEAST_RATIO_IN_SEGMENT)
        )
        alpha = _FALSE_ALARMS / (len(quality.losses) if quality and kind == "accuracy" else 1)
        for segment in Search(sample, loss, n, periods, scale, alpha).segments():
            whole = replace(metric, sums=segment.sums).finding(kind, column, segment.change, periods)
            found.append(_in_segment(whole, segment, metric))

    for losses in quality.losses if quality else ():
        assert quality
        own = workspace.create_table("losses", f"SELECT key, loss FROM ({losses.query}) WHERE loss NOTNULL")
        rows = f"(SELECT *, {ROW_KEY} AS key FROM {calls.view}) JOIN {own} USING (key)"
        sample = Sample.read(calls, profiles, rows, workspace.row(f"SELECT count(*) FROM {own}")[0], ["loss"])
        search("accuracy", quality.column, losses.metric, sample, sample.losses[0], losses.repeats)
    rows = f"(SELECT *, {ROW_KEY} AS key FROM {calls.view} WHERE row = 0)"
    count, has_failed, has_latency = workspace.row(
        f"SELECT count(*), bool_or({FAILED}), count(eval_duration_us) > 0 FROM {rows}"
    )
    if has_failed or has_latency:
        took = f"CASE WHEN NOT {FAILED} AND eval_duration_us >= 0 THEN ln(eval_duration_us + 1) END"
        sample = Sample.read(calls, profiles, rows, count, [FAILED, took])
        none = sample.weights[:0]
        if has_failed:
            failures = Metric("the share of failed calls", none, Scale("cohens_h", 0), percent)
            search("errors", None, failures, sample, sample.losses[0], 1)
        latency = Metric("a typical call's latency", none, Scale("logs", 0), duration)
        search("latency", "eval_duration_us", latency, sample, sample.losses[1], 1)
    return found


def _in_segment(finding: Finding, segment: Segment, metric: Metric) -> Finding:
    """Return the finding about a segment's own figures with the segment named."""
    own, rest = (one[0, segment.change.during].sum() for one in (segment.sums, segment.rest))
    share = own / (own + rest)
    place = "where " + " and ".join(map(str, segment.conditions))
    text, headline = finding.text, finding.headline
    if segment.is_new:
        text += " before there were such rows"
    # A period with few rows would show single calls.
    lines = {
        name: replace(metric, sums=sums * (size_of(sums) >= MIN_CALLS / 2)).values
        for name, sums in (("segment", segment.sums * ~segment.before_new), ("other rows", segment.rest))
    }
    return replace(
        finding,
        text=f"{place} ({percent(share)} of rows), {text}",
        headline=f"{headline} {place}",
        harm=finding.harm * share**0.25,
        segment={one.column.feature.key: one.value for one in segment.conditions},
        rows=" AND ".join(one.sql for one in segment.conditions),
        trend=Trend(f"{metric.name} {place}", lines, metric.format),
        explains_all=segment.rest_gap < LEAST_ACCURACY,
    )


def with_segments(findings: list[Finding], segments: list[Finding]) -> list[Finding]:
    """Return both lists as one. A change of the whole that a segment explains is told with that segment."""
    kept = list(findings)
    for own in segments:
        same = (one for one in kept if (one.kind, one.segment) == (own.kind, None) and own.explains_all)
        if wholes := [one for one in same if own.change.covers(one.change)]:
            kept = [one for one in kept if one not in wholes]
            harm = max(one.harm for one in (own, *wholes))
            own = replace(own, text=f"{own.text}; overall, {wholes[0].text}", harm=harm)
        kept.append(own)
    return kept
