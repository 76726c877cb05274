"""The calls that a candidate fails, and whether chance can explain them.

A call fails if it gets an error, a redirect, a web page, no answer in time, or the wrong number of rows. Up
to eight such calls are sent again. The candidate is worse if its failures on either try are too many to be
chance at the current model's failure rate. If the current model never failed, one call that fails twice is
enough.

A call also fails if it has no usable output where the current model had one, a list of numbers of another
length, or a value far out of range. A network can't cause these, so one such call makes the candidate worse,
unless the current model also left answers empty. A failed call is in no metric.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from inferlog.pipeline.compare.calls import Calls
from inferlog.pipeline.compare.estimates import FAILURES_ALPHA
from inferlog.pipeline.compare.judging import paired_on
from inferlog.pipeline.compare.outputs import columns_of
from inferlog.pipeline.compare.pairs import SYSTEMATIC_CAUSES, Pairs
from inferlog.pipeline.compare.segments import dividing_columns, sums_by_condition
from inferlog.pipeline.compare.sources import Answered
from inferlog.pipeline.observe.counts import counted, listed
from inferlog.pipeline.report.formatting import percent
from inferlog.pipeline.report.segments.sample import Condition

_LEAST_FAILED, _MOST = 10, 0.9  # calls, and the share of them that a segment must have to be named


@dataclass(frozen=True)
class Failures:
    """The calls that the candidate failed and the current model answered."""

    causes: dict[str, int]  # the commonest first
    calls: int  # that the candidate was asked
    of_current: tuple[int, float]  # how many calls the current model failed, and out of how many
    second_tries: tuple[int, int] = 0, 0  # how many failed again when they were resent, and out of how many
    is_certain: bool = False  # one of the failures has a cause that chance can't explain
    where: Condition | None = None  # a segment that has nearly all of them

    @property
    def count(self) -> int:
        return sum(self.causes.values())

    @property
    def are_new(self) -> bool:
        """Whether the current model would hardly have failed in this way."""
        if not self.count or self.is_certain or self.count == self.calls:
            return bool(self.count)
        (own, among), (again, tries) = self.of_current, self.second_tries
        # If both fail equally often, each of all the failures is the candidate's by its share of the calls,
        # and a second try fails as rarely as the current model does.
        so_many = special.bdtrc(self.count - 1, self.count + own, self.calls / (self.calls + among))
        so_often_again = special.bdtrc(again - 1, tries, min(own / among, 1)) if again else 1
        return bool(min(so_many, so_often_again) < FAILURES_ALPHA / 2)

    def __str__(self) -> str:
        causes = listed((f"{count:,} with {cause}" for cause, count in self.causes.items()), 3)
        calls = counted(self.calls, "call")
        where = f", nearly all where {self.where}" if self.where else ""
        return f"failed {self.count:,} of {calls} that the current model answered ({causes}){where}"


def find_failures(calls: Calls, pairs: Pairs, answered: Answered) -> Failures:
    """Return the candidate's failures, and add the notes that help with them."""
    workspace, (own, among) = calls.workspace, answered.current_failures
    by_cause = f"""
        SELECT split_part(failure, ': ', 1), count(DISTINCT call) FROM {pairs.table}
        WHERE failure NOTNULL GROUP BY 1 ORDER BY 2 DESC, 1
    """
    causes = dict(workspace.rows(by_cause))
    # The current model too may have left some answers empty.
    (empty,) = workspace.row(f"SELECT count(DISTINCT call) FROM {pairs.table} WHERE only_candidate")
    of_current = (empty + round(own / among * calls.count), calls.count) if empty else (own, among)
    is_certain = not (empty or causes.keys().isdisjoint(SYSTEMATIC_CAUSES))
    where = _where_calls_fail(calls, pairs, sum(causes.values()))
    failures = Failures(causes, calls.count, of_current, answered.second_tries, is_certain, where)
    if failures.count and not failures.are_new:
        rate = percent(of_current[0] / of_current[1])
        calls.note(f"The candidate {failures}. That may be chance; the current model failed {rate}.")
    if statuses := {cause[0] for cause in causes if cause[0].isdecimal()}:
        calls.note("--differences FILE shows what the server said of each call that it failed.")
    if "4" in statuses and not answered.is_asked_again:
        calls.note("The logs have no headers, query or NaN; --against shows if the current model needs them.")
    return failures


def _where_calls_fail(calls: Calls, pairs: Pairs, count: int) -> Condition | None:
    """Return the smallest segment that has nearly all of the `count` failed calls, if it is small enough."""
    if not _LEAST_FAILED <= count <= calls.count / 2:
        return None
    workspace = calls.workspace
    (failed,) = columns_of(workspace, f"SELECT (failure NOTNULL)::DOUBLE FROM {pairs.table} ORDER BY n")
    rows = calls.among(pairs.table)
    found = []
    for column in dividing_columns(rows, paired_on(workspace, rows.view, {}), False):
        sizes, hits = (sums_by_condition(column, one) / one.sum() for one in (np.ones(len(failed)), failed))
        for at in np.flatnonzero((hits >= _MOST) & (sizes <= 0.5)):
            found.append((sizes[at], Condition(column, range(*(ends[at] for ends in column.ranges)))))
    return min(found, key=lambda one: one[0])[1] if found else None
