"""The rows of a report in DuckDB, each with the index of its period."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from inferlog.pipeline.evaluation.ranking import CALL
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.runs import Sums
from inferlog.pipeline.report.summaries import LARGEST

ROW_KEY = f"hash({CALL}, row, file, line)"


@dataclass(frozen=True)
class Visits:
    """How calls come in groups, such as those of one user."""

    visitor: str  # SQL for a number that the rows of a visit share
    calls_per_visit: float  # how many calls count as one in a figure that is the same throughout a visit

    def design_effect(self, of_visitors: float, of_calls: float) -> float:
        """Return the design effect measured by visitor, held between that of batches and of whole visits."""
        return min(max(of_visitors, of_calls), of_calls * self.calls_per_visit)


@dataclass(frozen=True)
class PeriodRows:
    """`view` has the table's columns and `period`."""

    workspace: Workspace
    schema: Any
    view: str
    periods: list[Period]
    visits: Visits | None = None

    @classmethod
    def of(cls, parts: list[SelectedRows], periods: list[Period], visits: Visits | None = None) -> Self:
        """Return the rows of these selections that lie in one of the periods."""
        workspace, length = parts[0].workspace, periods[0].length
        bounds = (
            f"({at}, {p.start // length}, {p.times.start}, {p.times.stop})" for at, p in enumerate(periods)
        )
        query = f"""
            SELECT calls.*, period FROM ({" UNION ALL ".join(f"FROM {part.view}" for part in parts)}) calls
            JOIN (VALUES {", ".join(bounds)}) periods(period, number, start, stop)
            ON epoch_ms(time) // {length} = number AND epoch_ms(time) >= start AND epoch_ms(time) < stop
        """
        return cls(workspace, parts[0].schema, workspace.create_view("periods", query), periods, visits)

    @property
    def calls_per_visit(self) -> float:
        """How many calls count as one in a figure that is the same throughout a visit; 1 without visits."""
        return self.visits.calls_per_visit if self.visits else 1

    @property
    def units(self) -> str:
        """SQL for the columns `call` and `visitor`."""
        return f"{CALL} AS call, {self.visits.visitor if self.visits else 'NULL'} AS visitor"

    def repeats(self, losses: str, has_batches: bool) -> float:
        """Return the design effect: how many rows tell as much as one, as those of a call or visit agree.

        The query `losses` has `period`, `weight`, `loss` and the columns of `units`.
        """

        def within(unit: str) -> float:
            (ratio,) = self.workspace.row(f"""
                WITH losses AS (SELECT period, weight, {unit}, loss::DOUBLE AS loss FROM ({losses}))
                SELECT sum(together * together) / nullif(sum(apart), 0) FROM (
                    SELECT sum(weight * (loss - mean)) AS together,
                           sum((weight * (loss - mean)) ** 2) AS apart
                    FROM losses JOIN (SELECT period, avg(loss) AS mean FROM losses GROUP BY 1) USING (period)
                    GROUP BY period, {unit})
            """)
            return max(float(ratio or 1), 1)

        of_calls = within("call") if has_batches else 1
        if not self.visits:
            return of_calls
        return self.visits.design_effect(within("visitor"), of_calls)

    def repeats_of_calls(self, loss: str) -> float:
        """Return the design effect of visits on a figure that each call has once, given as SQL."""
        losses = f"SELECT period, weight, {self.units}, {loss} AS loss FROM {self.view} WHERE row = 0"
        return self.repeats(losses, has_batches=False)

    def sums(self, losses: str) -> Sums:
        """Return the sums for each period of a query that has `period`, `weight` and `loss`."""
        return self.by_period(f"""
            WITH losses AS MATERIALIZED (  -- or each use of the loss would compute it again
                SELECT period, weight, loss::DOUBLE AS loss FROM ({losses}))
            SELECT period, sum(weight), sum(weight * weight), sum(weight * x), sum(weight * x * x)
            FROM (SELECT *, least(loss, {LARGEST}) AS x FROM losses WHERE loss NOTNULL) GROUP BY 1
        """)

    def by_period(self, query: str) -> Sums:
        """Return the figures of a query whose first column is `period`, with 0 for the other periods."""
        periods, *columns = self.workspace.db.execute(query).fetchnumpy().values()
        figures = np.zeros((len(columns), len(self.periods)))
        figures[:, np.asarray(periods)] = [np.ma.filled(column, 0) for column in columns]
        return figures
