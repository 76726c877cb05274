"""Goes through a model's rows in the order of time, and reads only as far as its caller asks.

A `Selection` joins all labels of its time range, which takes seconds for millions of rows. Here a few rows
are chosen first, and only the calls and labels that share their ids are joined. They get the same labels.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple, Self

import pyarrow as pa

from inferlog.pipeline.query.cost import with_cost
from inferlog.pipeline.query.join import Join
from inferlog.pipeline.query.labels import LabelSource, has_stored_labels
from inferlog.pipeline.query.sql import ALL_TIMES, during, literal, literals
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.delta import Part, Table
from inferlog.pipeline.tables.id_index import hashes_of

_KEY = "epoch_us(time) AS us, id, row, file, line"
# The rows of a batch keep their own order when the newest call comes first.
_ORDER = ("time", "id", "-row", "file", "line")
_GROWTH, _MAX_ROWS = 8, 200_000  # of a step, from each to the next and at most
_FIRST_LABELLED = 1000  # rows to join in a first step, if the labels decide which of them are wanted
_FEW_LABELS = 20_000  # up to so many, it is quicker to begin with the labels than with the rows
_MAX_LISTED = 200  # DuckDB skips most of a file for a list of values, and less of it for a subquery


class Position(NamedTuple):
    """A row's place in the order. It stays valid when rows are added or erased."""

    us: int
    id: str
    row: int
    file: str
    line: int


class Page(NamedTuple):
    view: str  # has the table's columns, `cost` and `label`
    positions: list[Position]  # of its rows, the newest first
    has_more: bool  # in the direction in which it was read


@dataclass(frozen=True)
class Pager:
    """The rows of a model that lie in a time range and meet two conditions."""

    workspace: Workspace
    model: str
    labels: LabelSource  # of the store's labels, and not of a file
    times: range = ALL_TIMES
    where: str = "true"  # SQL on the table's columns and `cost`
    label_where: str | None = None  # SQL that may also name `label_json`, as in a `Selection`
    # These two only save reading: SQL on `label` that must hold for `label_where` to hold, and an id that
    # `where` asks for.
    needed_label: str | None = None
    needed_id: str | None = None

    @property
    def table(self) -> Table:
        return self.workspace.table_of(self.model)

    @property
    def has_labels(self) -> bool:
        return has_stored_labels(self.workspace, self.model)

    def page(self, size: int, after: Position | None = None, newer: bool = False) -> Page:
        """Return the next `size` rows beyond a position: the older ones, or else the `newer`."""
        workspace, views, count = self.workspace, [], 0
        for view in self.steps(max(size + 1, _FIRST_LABELLED if self.label_where else 0), after, newer):
            views.append(f"FROM {view}")
            if (count := count + workspace.row(f"SELECT count(*) FROM {view}")[0]) > size:
                break
        rows = " UNION ALL ".join(views) or f"FROM {self._unlabelled(workspace.read_parts(self.table, []))}"
        nearest = f"FROM ({rows}) ORDER BY {order(newer)} LIMIT {size}"
        view = workspace.create_table("page", f"FROM ({nearest}) ORDER BY {order()}")
        positions = list(itertools.starmap(Position, workspace.rows(f"SELECT {_KEY} FROM {view}")))
        return Page(view, positions, count > size)

    def count(self) -> int:
        """Return the number of all the rows, which takes reading them."""
        workspace, count = self.workspace, 0
        if not self.label_where:
            return int(workspace.row(f"SELECT count(*) FROM {self.unlabelled_rows()}")[0])
        for step in self.steps(_MAX_ROWS):
            count += workspace.row(f"SELECT count(*) FROM {step}")[0]
            workspace.db.execute(f"DROP TABLE {step}")
        return count

    def unlabelled_rows(self) -> str:
        """Create a view of all the rows that meet `where`, in no order and without labels."""
        return self._matching(self._parts_to_search(self.times.start * 1000, self.times.stop * 1000))

    def steps(self, size: int, after: Position | None = None, newer: bool = False) -> Iterator[str]:
        """Yield tables that together have the rows beyond a position, each further on than the last.

        The first looks at `size` rows that meet `where`. The caller may drop a table that it has read.
        """
        workspace, pager = self.workspace, self._to_labelled_calls(_FEW_LABELS)
        for step in itertools.count(1):
            keys = pager._next_keys(size, after, newer)
            if found := workspace.row(f"SELECT count(*) FROM {keys}")[0]:
                yield self._with_labels(keys)
                after = Position(*workspace.row(f"FROM {keys} OFFSET {found - 1}"))
            workspace.db.execute(f"DROP TABLE {keys}")
            if found < size:
                return
            size = min(size * _GROWTH, _MAX_ROWS)
            if step == 2 and pager is self:  # the newest million calls may have no labels yet
                pager = self._to_labelled_calls(None)

    def _to_labelled_calls(self, limit: int | None) -> Self:
        """Return a pager that passes over the rows for whose id no label meets `needed_label`.

        If more labels than `limit` meet it, this pager is returned.
        """
        workspace, source = self.workspace, self.labels
        if self.needed_label is None or source.missing is not None:
            return self
        if not (label_table := workspace.label_table_of(self.model)):
            return replace(self, where="false")
        fitting = f"FROM {workspace.read_parts(label_table, label_table.readable_parts)}"
        if self.needed_label != "true" and not source.member:
            # Most models have few distinct labels. A list may hold one for each row of a batch.
            values = workspace.create_table("values", f"SELECT DISTINCT label {fitting}")
            query = f"FROM {values} WHERE starts_with(label, '[') OR {self.needed_label}"
            fitting += f" WHERE label IN (FROM {workspace.create_table('values', query)})"
        ids = workspace.create_table("ids", f"SELECT hash(id) AS hash {fitting} LIMIT {limit or 'ALL'}")
        if (count := workspace.row(f"SELECT count(*) FROM {ids}")[0]) == limit:
            return self
        if not count:
            return replace(self, where="false")
        key = source.key_field(self.table.schema)
        if key.names == ("id",):
            answered = workspace.read_parts(self.table, self.table.readable_parts, "response_id NOTNULL")
            workspace.db.execute(
                f"INSERT INTO {ids} SELECT hash(id) FROM {answered} WHERE hash(response_id) IN (FROM {ids})"
            )
        own = "id" if key.names == ("id",) else key.text
        return replace(self, where=f"({self.where}) AND hash({own}) IN (FROM {ids})")

    def _parts(self, start_us: int, stop_us: int) -> list[Part]:
        parts = self.table.readable_parts
        return [one for one in parts if one.times_us.start < stop_us and start_us < one.times_us.stop]

    def _parts_to_search(self, start_us: int, stop_us: int) -> list[Part]:
        parts = self._parts(start_us, stop_us)
        if self.needed_id is None or len(parts) < 2:
            return parts
        index = self.workspace.tables.id_index(self.table, sync=False)  # a model without labels has none
        return index.may_hold(hashes_of(pa.array([self.needed_id])), parts)

    def _matching(self, parts: list[Part]) -> str:
        """Create a view of the rows in these parts that meet `where`."""
        view = self.workspace.read_parts(self.table, parts, during(self.times))
        if "cost" in self.where:  # only then, since finding the prices reads the rows once more
            view = with_cost(self.workspace, view, self.table.schema, self.model)
        return self.workspace.create_view("matching", f"FROM {view} WHERE {self.where}")

    def _next_keys(self, size: int, after: Position | None, newer: bool) -> str:
        """Create a table with the positions of the next `size` rows that meet `where`, in their order."""
        workspace, start_us, stop_us = self.workspace, self.times.start * 1000, self.times.stop * 1000
        beyond, sign = "true", ">" if newer else "<"
        if after:
            start_us, stop_us = (after.us, stop_us) if newer else (start_us, after.us + 1)
            time = f"make_timestamptz({after.us})"
            place = f"{time}, {literal(after.id)}, {-after.row}, {literal(after.file)}, {after.line}"
            beyond = f"time {sign}= {time} AND (time <> {time} OR ({', '.join(_ORDER)}) {sign} ({place}))"
        keys = workspace.create_table("keys", f"SELECT {_KEY} FROM {workspace.read_parts(self.table, [])}")
        for parts in _in_growing_runs(self._parts_to_search(start_us, stop_us), newer):
            query = f"SELECT {_KEY} FROM {self._matching(parts)} WHERE {beyond} ORDER BY {order(newer)}"
            if not (size := size - workspace.row(f"INSERT INTO {keys} {query} LIMIT {size}")[0]):
                break
        return keys

    def _read(self, keys: str) -> str:
        """Create a table of the whole rows at these positions."""
        workspace = self.workspace
        times = [us for (us,) in workspace.rows(f"SELECT DISTINCT us FROM {keys} LIMIT {_MAX_LISTED + 1}")]
        first, last = workspace.row(f"SELECT min(us), max(us) FROM {keys}")
        parts = self._parts(first, last + 1)
        condition = f"time BETWEEN make_timestamptz({first}) AND make_timestamptz({last})"
        if len(times) <= _MAX_LISTED:
            parts = [one for one in parts if any(us in one.times_us for us in times)]
            condition += f" AND time IN ({', '.join(f'make_timestamptz({us})' for us in times)})"
        rows = workspace.read_parts(self.table, parts, condition)
        return workspace.create_table("rows", f"FROM {rows} SEMI JOIN {keys} USING (file, line, row)")

    def _unlabelled(self, rows: str) -> str:
        priced = with_cost(self.workspace, rows, self.table.schema, self.model)
        return self.workspace.create_view("unlabelled", f"SELECT *, NULL::JSON AS label FROM {priced}")

    def _with_labels(self, keys: str) -> str:
        """Create a table of the rows at these positions that meet `label_where`, each with its label."""
        workspace = self.workspace
        with workspace.temporary_tables() as kept:
            rows = self._read(keys)
            view = self._joined(rows) if self.has_labels else self._unlabelled(rows)
            own = f"SELECT *, label AS label_json FROM {view} SEMI JOIN {keys} USING (file, line, row)"
            query = f"SELECT * EXCLUDE (label_json) FROM ({own}) WHERE {self.label_where or 'true'}"
            kept.append(workspace.create_table("step", query))
        return kept[0]

    def _joined(self, rows: str) -> str:
        """Create a view of these rows, and of all that compete with them for a label, with their labels."""
        workspace, table, source = self.workspace, self.table, self.labels
        calls, ids = self._sharing_keys(rows)
        label_table = workspace.label_table_of(self.model)
        assert label_table
        own = source.for_join(workspace, self._with_ids(label_table, ids, ["id"]))
        labels = workspace.create_table("labels", f"FROM {own}")
        priced = with_cost(workspace, calls, table.schema, self.model)
        join = Join(workspace, priced, table, ALL_TIMES, labels, source, "false")
        return workspace.create_view("labelled", f"SELECT * EXCLUDE (label_ms) FROM {join.view}")

    def _sharing_keys(self, rows: str) -> tuple[str, str]:
        """Return a table of the rows that have the same ids as these, and a table of those ids."""
        workspace, table = self.workspace, self.table
        key = self.labels.key_field(table.schema)
        columns = ["id", "response_id"] if key.names == ("id",) else [key.text]
        while True:
            ids = workspace.create_table("ids", _values_of(columns, rows))
            keys = workspace.create_table("keys", f"SELECT {_KEY} FROM {self._with_ids(table, ids, columns)}")
            if not workspace.row(f"FROM {keys} ANTI JOIN {rows} USING (file, line, row) LIMIT 1"):
                return rows, ids
            # A retry has the id of its call, and a `response_id` of its own.
            workspace.db.execute(f"INSERT INTO {keys} SELECT {_KEY} FROM {rows}")
            rows = self._read(keys)

    def _with_ids(self, table: Table, ids: str, columns: list[str]) -> str:
        """Create a view of a table's rows that have one of the ids in any of these columns."""
        workspace, parts = self.workspace, table.readable_parts
        if columns[0] == "id":
            parts = workspace.id_index(table).may_hold(workspace.hashes(ids), parts)
        some = [one for (one,) in workspace.rows(f"FROM {ids} LIMIT {_MAX_LISTED + 1}")]
        wanted = literals(some) if len(some) <= _MAX_LISTED else f"(FROM {ids})"
        view = workspace.read_parts(table, parts)
        each = (f"FROM {view} WHERE {column} IN {wanted}" for column in columns)
        return workspace.create_view("sharing", " UNION ALL ".join(each))


def order(oldest_first: bool = False) -> str:
    """Return what follows ORDER BY for the order of a page."""
    return ", ".join(f"{one} {'ASC' if oldest_first else 'DESC'}" for one in _ORDER)


def _values_of(columns: list[str], rows: str) -> str:
    return (
        f"SELECT DISTINCT id FROM (SELECT unnest([{', '.join(columns)}]) AS id FROM {rows}) WHERE id NOTNULL"
    )


def _in_growing_runs(parts: list[Part], oldest_first: bool) -> Iterator[list[Part]]:
    """Yield the parts of one day, then of the next 8 days, and so on. Most pages need only the first."""
    day = attrgetter("day")
    days = (
        list(some) for _, some in itertools.groupby(sorted(parts, key=day, reverse=not oldest_first), day)
    )
    for power in itertools.count():
        if not (run := list(itertools.islice(days, _GROWTH**power))):
            return
        yield [part for some in run for part in some]
