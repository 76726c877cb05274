"""Puts each label beside the row that it is about, and accounts for every label that has no such row.

This module makes the decisions that need all calls. `matching` does the rest, for some of the keys at a time.
"""

from collections.abc import Sequence
from functools import cached_property

import msgspec

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.fields import Field
from inferlog.pipeline.query.items import find_item_field, item_text, may_rank, named_item_field
from inferlog.pipeline.query.labels import LabelSource, NoLabels, NoLabelsYet
from inferlog.pipeline.query.matching import Counts, Matching, Outcome, Plan
from inferlog.pipeline.query.shares import match_in_tasks
from inferlog.pipeline.query.sql import LABEL_CLASS, REQUEST_HASH, during
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.delta import FIRST_DAY, Table
from inferlog.schemas.calls.call import FAILED
from inferlog.schemas.calls.times import iso_time, moment_of

AMBIGUOUS = (
    "A label is ambiguous if calls with different requests share its id, "
    "if it is for a batch and has no row, no item and no list as long as the batch, "
    "or if older calls have expired and it is dated over a day before its call."
)
_UNLIKELY_GAP = 20  # labelled calls that were to be expected; none comes by chance once in 500 million


class Join:
    """Joins the view `labels` to the view `calls`. The result is `view`: the rows in `times`, with `label`.

    Beside it, `label_ms` has the label's time, if it has one.
    A row's key is what a label's id is compared with: the call's id, or the field that `source` names.
    Labels that name a row, an item, or a row and its call's time are joined apart, and the latest counts.
    `is_elsewhere` is SQL for whether a label's `id` is that of a call outside `times` which `calls` lacks.

    With `columns`, the join runs once, in tasks, and `view` is a copy. It has those, which are as in SELECT,
    beside the label's and `matching.CALL_COLUMNS`.
    """

    def __init__(
        self,
        workspace: Workspace,
        calls: str,
        table: Table,
        times: range,
        labels: str,
        source: LabelSource,
        is_elsewhere: str,
        columns: Sequence[str] = (),
    ) -> None:
        self._workspace, self._calls = workspace, calls
        self._schema = schema = table.schema
        self.key = source.key_field(schema)
        self.is_by_id = self.key.names == ("id",)
        self._key_sql = "id" if self.is_by_id else self.key.text
        self.item: Field | None = None  # the field that the labels' items are in
        self.notes: list[str] = []  # for the user
        self._item_error: NoLabels | None = None  # why `item` could not be found
        self._shared_ids = "SELECT '' LIMIT 0"  # each `response_id` that a label names and several calls have
        if self.is_by_id:
            labels = self._with_call_ids(labels)
        if not self.is_by_id:
            labels = workspace.create_view(
                "labels", f"SELECT * REPLACE (NULL::BIGINT AS call_ms) FROM {labels}"
            )
        has_call_times, has_items = (self._has_any(labels, column) for column in ("call_ms", "item"))
        labels = self._with_items(labels, source.item, has_items)
        own = {
            "own_key": self._key_sql,
            "own_item": item_text(schema, self.item) if self.item else "NULL::VARCHAR",
            "own_request": REQUEST_HASH if "request" in schema.names else "hash(file, line)",
        }
        keyed = f"SELECT *, {', '.join(f'{sql} AS {name}' for name, sql in own.items())} FROM {calls}"
        plan = Plan(
            calls=workspace.create_view("keyed", keyed),
            labels=labels,
            in_range=during(times),
            is_by_id=self.is_by_id,
            is_by_item=bool(self.item),
            has_items=has_items,
            has_call_times=has_call_times,
            has_dropped_days=bool(table.mark(FIRST_DAY)),
            shared_ids=self._shared_ids,
            is_elsewhere=is_elsewhere,
            missing=None if source.missing is None else msgspec.json.encode(source.missing).decode(),
            sample_salt=source.sample_salt,
            sample_pct=workspace.row(f"SELECT max(sample_pct) FROM {calls} WHERE sample_pct < 100")[0],
        )
        self._whole = None
        if not columns:
            self._whole = Matching(workspace, plan)
            rows = self._whole.view
        else:
            self._outcome, rows = match_in_tasks(workspace, plan, columns)
        self.view = workspace.create_view("labelled", f"SELECT * EXCLUDE (has_own_label) FROM {rows}")
        if plan.missing is not None and self.counts.matched:
            self._note_gaps(rows)

    @cached_property
    def _outcome(self) -> Outcome:
        """A join in tasks has set this. A whole one counts only when it is asked."""
        assert self._whole
        return Outcome.pooled([self._whole.outcome()])

    @property
    def counts(self) -> Counts:
        return self._outcome.counts

    @property
    def has_unique_ids(self) -> bool:
        """Whether that is known for sure, of the calls that succeeded."""
        return self._outcome.has_unique_ids

    def check(self) -> None:
        """Raise NoLabels if there are rows and none has a label, or the labels' items are in no one field."""
        counts = self.counts
        if self._item_error:
            raise self._item_error
        if counts.matched or not counts.unlabelled + counts.failed:
            return
        if not counts.labels:
            raise NoLabelsYet("no call in this time range has a label yet, and none has come since it began.")
        if counts.outside_range and not counts.ambiguous:  # so the ids are of the right kind
            raise NoLabelsYet(f"no call in this time range has a label yet. {counts.sentences()[1]}")
        of_call, of_label = self._outcome.examples[:2]
        items = ""
        if self.item:
            of_row, item = self._outcome.examples[2:]
            items = f" A row's {self.item} is {of_row!r}, and a label's item is {item!r}."
        if counts.unknown_ids:  # ids of another kind fall outside a sample as often as the calls' own do
            counts.unknown_ids, counts.sampled_out = counts.unknown_ids + (counts.sampled_out or 0), 0
        raise NoLabels(
            f"no label fits a call: a call's {self.key} is {of_call!r}, and a label's id is {of_label!r}."
            + f"{items} {counts.sentences()[1]}"
            + (f" {AMBIGUOUS}" if counts.ambiguous else "")
            + (" --join-on compares the labels' ids with a field of the request." if self.is_by_id else "")
        )

    def has_only_positives(self) -> bool:
        """Return whether some rows have no label, and all labels are one class that is not a negative one."""
        if self.counts.filled or not self.counts.unlabelled or self._outcome.has_two_classes:
            return False
        classes = f"SELECT {LABEL_CLASS} AS class FROM {self.view} WHERE label NOTNULL"
        first, last = self._workspace.row(f"SELECT min(class), max(class) FROM ({classes})")
        return bool(first == last and first not in (None, "0", "-1"))

    def each_label(self) -> str:
        """Create a view of each row's label, and of each label in the time range that has a `problem`."""
        assert self._whole, "only a join that keeps no copy has the labels at hand"
        return self._whole.each_label()

    def _has_any(self, view: str, column: str) -> bool:
        return bool(self._workspace.row(f"SELECT 1 FROM {view} WHERE {column} NOTNULL LIMIT 1"))

    def _with_call_ids(self, labels: str) -> str:
        """Return the labels with the call's id in place of an id that is only its answer's `response_id`."""
        workspace, calls = self._workspace, self._calls
        if not self._has_any(calls, "response_id"):
            return labels
        aliases = f"""
            SELECT response_id, min(id) AS call_id, min(id) <> max(id) AS is_shared FROM {calls}
            WHERE response_id IN (SELECT id FROM {labels} ANTI JOIN {calls} USING (id)) GROUP BY 1
        """
        aliases = workspace.create_table("aliases", aliases)
        self._shared_ids = f"SELECT response_id FROM {aliases} WHERE is_shared"
        query = f"""
            SELECT labels.* REPLACE (coalesce(call_id, id) AS id) FROM {labels} labels
            LEFT JOIN (FROM {aliases} WHERE NOT is_shared) ON id = response_id
        """
        return workspace.create_view("labels", query)

    def _with_items(self, labels: str, path: str | None, has_items: bool) -> str:
        """Set `item`, and return the labels with `has_item`: whether a row of their call has their item."""
        workspace = self._workspace
        self.item = named_item_field(self._schema, path) if path else None
        query = f"SELECT *, false AS has_item FROM {labels}"
        if not has_items:
            self.notes += ["--item does nothing, as no label names an item."] if path else []
            self.item = None
        elif not path and self.is_by_id and not may_rank(workspace, self._calls, self._schema):
            # The id says all, and a file of such labels may still have a column `item_id`.
            query = f"SELECT * REPLACE (NULL::VARCHAR AS item) FROM ({query})"
        elif not path:
            try:
                self.item = find_item_field(workspace, self._calls, self._schema, self._key_sql, labels)
            except NoLabels as error:
                self._item_error = error
        if self.item:
            query = f"""
                SELECT * REPLACE (has_item NOTNULL AS has_item) FROM {labels} LEFT JOIN (
                    SELECT DISTINCT {self._key_sql} AS id, {item_text(self._schema, self.item)} AS item,
                           true AS has_item
                    FROM {self._calls} WHERE NOT {FAILED}) USING (id, item)
            """
        return workspace.create_view("labels", query)

    def _note_gaps(self, rows: str) -> None:
        """Warn of calls from before labels were sent, and of calls whose labels can't have come yet."""
        calls = f"""
            SELECT epoch_ms(time) AS ms, bool_or(has_own_label) AS has_label FROM {rows}
            WHERE NOT {FAILED} GROUP BY id, time
        """
        first, last, share, before, after = self._workspace.row(f"""
            WITH calls AS MATERIALIZED ({calls})
            SELECT first, last, avg(has_label::INTEGER) FILTER (WHERE ms BETWEEN first AND last),
                   count_if(ms < first), count_if(ms > last)
            FROM calls, (SELECT min(ms) AS first, max(ms) AS last FROM calls WHERE has_label) GROUP BY ALL
        """)
        for count, which, flag, ms in (
            (before, "first", "--since", first),
            (after, "last", "--until", last + 1),
        ):
            if count * share > _UNLIKELY_GAP:
                self.notes.append(
                    f"Warning: the {which} {counted(count, 'call')} got --missing-label, and none has a "
                    f"label. If theirs were not sent, leave them out with {flag} {iso_time(moment_of(ms))}."
                )
