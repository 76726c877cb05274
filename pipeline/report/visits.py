"""Finds out whether calls come in visits: several from one user, or the same request again and again.

Four calls about one customer tell hardly more than one does. Counted as four, they would make the ordinary
differences between days look like changes.
"""

import pyarrow as pa

from inferlog.pipeline.evaluation.ranking import CALL
from inferlog.pipeline.query.fields import fields_of
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import during
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.profiles import names_id
from inferlog.pipeline.report.rows import Visits

_ENOUGH_ROWS, _MAX_IDS = 50_000, 8
# A few callers who each send much of the traffic are its steady mix, and a change in that is news.
_LEAST_IDS, _LEAST_REQUESTS, _MAX_SHARE = 30, 100, 0.1
_LEAST_REPEATS = 1.3


def find_visits(rows: SelectedRows, periods: list[Period], sizes: list[int]) -> Visits | None:
    """Return the visits by an id column or by the whole request, whichever groups the calls most, if any.

    Each value's number of calls in even periods is set against that in odd ones. If calls come one by one,
    the two differ only by chance, however many there are. In visits of four, the variance is four times that.
    """
    busy = [at for at, size in enumerate(sizes) if size and not periods[at].is_baseline]
    fields = [one for one in fields_of(rows.schema) if one.names[0] in ("request", "tags")]
    ids = [one for one in fields if names_id(one.names[-1]) and not pa.types.is_nested(one.type)][:_MAX_IDS]
    keys = ids + [one for one in fields if one.names == ("request",)]
    if len(busy) < 2 or not keys:
        return None
    count = next((n for n in range(2, len(busy)) if sum(sizes[at] for at in busy[:n]) > _ENOUGH_ROWS), None)
    own = [periods[at] for at in busy[:count]]
    visitors = [f"if({one.sql} NOTNULL, hash({one.sql}), {CALL})" for one in keys]
    odd = [one.start // one.length for one in own[1::2]]
    found = rows.workspace.row(f"""
        WITH calls AS (
            SELECT unnest(range({len(keys)})) AS at_key, unnest([{", ".join(visitors)}]) AS visitor,
                   epoch_ms(time) // {own[0].length} IN {odd} AS is_odd
            FROM {rows.view} WHERE row = 0 AND {during(range(own[0].start, own[-1].times.stop))}),
        counts AS (
            SELECT at_key, count_if(is_odd)::DOUBLE AS odd, count_if(NOT is_odd)::DOUBLE AS even
            FROM calls GROUP BY at_key, visitor),
        totals AS (SELECT at_key, sum(odd) AS odds, sum(even) AS evens FROM counts GROUP BY 1)
        SELECT at_key, sum((odd * evens - even * odds) ** 2) / sum((odd + even) * odds * evens) AS repeats
        FROM counts JOIN totals USING (at_key) WHERE odd + even < {_MAX_SHARE} * (odds + evens)
        GROUP BY 1 HAVING count(*) >= if(at_key < {len(ids)}, {_LEAST_IDS}, {_LEAST_REQUESTS})
        AND isfinite(repeats) AND repeats >= {_LEAST_REPEATS}
        ORDER BY 2 DESC, 1 LIMIT 1
    """)
    return Visits(visitors[found[0]], float(found[1])) if found else None
