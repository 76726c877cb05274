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
class PeriodRows:
    """`view` has the table's columns and `period`."""

    workspace: Workspace
    schema: Any
    view: str
    periods: list[Period]

    @classmethod
    def of(cls, parts: list[SelectedRows], periods: list[Period]) -> Self:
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
        return cls(workspace, parts[0].schema, workspace.create_view("periods", query), periods)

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
