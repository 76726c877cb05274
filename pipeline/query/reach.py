"""Chooses the calls and the labels that a join must read for a time range, and no others.

These are the calls of the range's days, the labels from its first day on, and all calls and labels of other
days that share an id with those calls. So each row gets the label that a join of everything would give it.

The requests to the store thus follow the days that are asked for. Three things still grow with the store's
age: the Delta log (an entry for each Parquet file), the index of ids, and `tables/_index.json` (an entry for
each hour with lost or rejected events). `--as-of` reads the commits since that time.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from inferlog.pipeline.query.labels import LabelRows, TableLabels
from inferlog.pipeline.query.sql import days_during, whole_days
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.delta import Part, Table
from inferlog.pipeline.tables.id_index import id_hash


@dataclass(frozen=True)
class Reach:
    calls: str  # a view
    labels: str  # a view with the columns of a label table
    is_elsewhere: str = "false"  # SQL for whether a label's `id` is that of a call which `calls` lacks
    has_earlier_labels: bool = False  # whether the model has labels from before the range


def reach_of(workspace: Workspace, table: Table, labels: LabelRows, times: range, known: str) -> Reach:
    """Return what to join for a range of call times. Only calls that meet the condition `known` count."""
    first, last = days_during(times)
    calls = own = workspace.create_view(
        "calls", f"FROM {workspace.read(table, whole_days(times))} WHERE {known}"
    )
    other_parts = [part for part in table.readable_parts if not first <= part.day <= last]
    recent, earlier_parts = labels.since(first)
    if not (other_parts or earlier_parts):
        return Reach(calls, recent)
    ids = workspace.create_table(
        "ids", f"SELECT id FROM {own} UNION ALL SELECT response_id FROM {own} WHERE response_id NOTNULL"
    )
    is_elsewhere = "false"
    if other_parts:
        sharing, is_elsewhere = _search_calls(workspace, table, other_parts, ids, recent, known)
        calls = workspace.create_view("calls", f"FROM {own} UNION ALL FROM {sharing}")
    if earlier_parts and isinstance(labels, TableLabels):
        recent = workspace.create_view(
            "labels", f"FROM {recent} UNION ALL FROM {labels.with_ids(ids, earlier_parts)}"
        )
    return Reach(calls, recent, is_elsewhere, bool(earlier_parts))


def _search_calls(
    workspace: Workspace, table: Table, parts: list[Part], ids: str, labels: str, known: str
) -> tuple[str, str]:
    """Return a view of these parts' calls that have one of `ids`, and `Reach.is_elsewhere` for the labels.

    A label that names such a call's `response_id` is for its id too, so those are added to `ids`.
    """
    of_labels = workspace.hashes(f"(SELECT id FROM {labels} ANTI JOIN {ids} USING (id))")
    while True:
        of_calls = workspace.hashes(ids)
        found = workspace.id_index(table).find(np.concatenate([of_calls, of_labels]), parts)
        # Where a part has only the ids of labels, it is enough to know so.
        hashes = np.concatenate([of_calls[:0], *found.values()])
        is_of_call = np.split(np.isin(hashes, of_calls), np.cumsum(list(map(len, found.values())))[:-1])
        shared = [part for part, marks in zip(found, is_of_call, strict=False) if marks.any()]
        has_id = f"id IN (FROM {ids}) OR response_id IN (FROM {ids})"
        calls = workspace.read_parts(table, shared, f"({has_id}) AND {known}")
        others = f"SELECT DISTINCT response_id FROM {calls} WHERE response_id NOT IN (FROM {ids})"
        if not (shared and workspace.row(f"INSERT INTO {ids} {others} AND response_id NOTNULL")[0]):
            break
    elsewhere = workspace.copy_arrow("elsewhere", pa.table({"hash": hashes[np.isin(hashes, of_labels)]}))
    return calls, f"{id_hash('id')} IN (FROM {elsewhere})"
