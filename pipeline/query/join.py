"""Puts each label beside the row that it is about, and accounts for every label that has no such row.

Each step that takes all rows groups or joins on plain columns, which DuckDB can move to disk. Window
functions see only the few rows that have two labels.
"""

from dataclasses import dataclass
from typing import Any

import msgspec

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.fields import Field, find_scalar
from inferlog.pipeline.query.items import find_item_field, item_text, may_rank, named_item_field
from inferlog.pipeline.query.labels import LabelSource, NoLabels, NoLabelsYet
from inferlog.pipeline.query.sql import LABEL_CLASS, REQUEST_HASH, during, literal, salted_hash
from inferlog.pipeline.query.workspace import Workspace
from inferlog.schemas.calls.call import FAILED
from inferlog.schemas.calls.times import MAX_TIME_MS, iso_time, moment_of

AMBIGUOUS = (
    "A label is ambiguous if calls with different requests share its id, "
    "or if it is for a batch and has no row, no item and no list as long as the batch."
)
# Whether all rows of a batch share the key, as they share a request's number. Its labels can name a row.
_IS_BATCH_KEY = "coalesce(size > 1 AND rows = calls * size, false)"
_LIST_FITS_BATCH = "(starts_with(label, '[') AND json_array_length(label) = size)"
_UNLIKELY_GAP = 20  # labelled calls that were to be expected; none comes by chance once in 500 million


@dataclass
class Counts:
    """What became of the rows (the first four numbers) and of the labels (the others)."""

    matched: int = 0
    filled: int = 0  # rows that have no label of their own, and got the one for missing labels
    unlabelled: int = 0
    failed: int = 0
    labels: int = 0
    unknown_ids: int = 0
    ambiguous: int = 0
    sampled_out: int | None = 0  # None where calls were sampled and it can't be told which
    of_failed_calls: int = 0
    outside_range: int = 0
    replaced: int = 0  # times that a row's label gave way to a later one

    def sentences(self) -> list[str]:
        """Return one sentence about the rows and one about the labels."""
        others_have = counted(self.unlabelled, "has", "have")
        filled = f", {self.filled:,} got --missing-label" if self.filled else ""
        rows = f"{counted(self.matched, 'row')} matched a label{filled} and {others_have} none"
        unfit = f"{self.unknown_ids:,} of {counted(self.labels, 'label')} fit no call"
        if self.sampled_out is None:
            unfit += " (calls were sampled, and it can't be told which of these were sampled out)"
        others = (
            (self.sampled_out, "of calls that were sampled out"),
            (self.ambiguous, "ambiguous"),
            (self.of_failed_calls, "of failed calls"),
            (self.outside_range, "of calls outside the time range"),
            (self.replaced, "replaced by later ones"),
        )
        return [
            rows + (f"; {self.failed:,} of failed calls left out." if self.failed else "."),
            "; ".join([unfit, *(f"{count:,} {which}" for count, which in others if count)]) + ".",
        ]


class Join:
    """Joins the view `labels` to the view `calls`. The result is `view`: the rows in `times`, with `label`.

    Beside it, `label_ms` has the label's time, if it has one.
    A row's key is what a label's id is compared with: the call's id, or the field that `source` names.
    Labels that name a row, an item, or a row and its call's time are joined apart, and the latest counts.
    `is_elsewhere` is SQL for whether a label's `id` is that of a call outside `times` which `calls` lacks.
    """

    def __init__(
        self,
        workspace: Workspace,
        calls: str,
        schema: Any,
        times: range,
        labels: str,
        source: LabelSource,
        is_elsewhere: str,
    ) -> None:
        self._workspace, self._calls, self._in_range = workspace, calls, during(times)
        self.key = find_scalar(
            schema, source.join_on or "id", ("request", "tags") if source.join_on else ("",)
        )
        self.is_by_id = self.key.names == ("id",)
        self._key_sql = "id" if self.is_by_id else self.key.text
        self.has_unique_ids = False  # known for sure: no two calls that succeeded share an id
        self.item: Field | None = None  # the field that the labels' items are in
        self._has_two_classes = False  # known for sure, from the lowest and the highest label
        self.notes: list[str] = []  # for the user
        self._item_error: NoLabels | None = None  # why `item` could not be found
        self._schema, self._is_elsewhere = schema, is_elsewhere
        self._is_shared_id = "false"  # SQL for whether a label's id is the `response_id` of several calls
        if self.is_by_id and "response_id" in schema.names:
            labels = self._with_call_ids(labels)
        if not self.is_by_id:
            labels = workspace.create_view(
                "labels", f"SELECT * REPLACE (NULL::BIGINT AS call_ms) FROM {labels}"
            )
        self._has_call_times = self._has_any(labels, "call_ms")
        # A label's `call_ms` is compared with each of these, where null stands for all calls with its id.
        self._call_times = ["NULL::BIGINT", *["epoch_ms(time)"] * self._has_call_times]
        labels = self._with_items(labels, source.item)
        keys = self._summarize_keys()
        # Then no label is for several rows or for none, so the labels can be counted in place of the rows.
        self._is_one_to_one = self.is_by_id and not (self.item or self._has_call_times)
        self._is_one_to_one &= not workspace.row(f"SELECT 1 FROM {keys} WHERE rows > 1 OR size > 1 LIMIT 1")
        if self.is_by_id:
            matches, own_row = self._match_by_id(labels, keys, "request" in schema.names), "row"
        else:
            matches = self._match_by_field(labels, keys)
            batch_keys = workspace.create_table("batch_keys", f"SELECT key FROM {keys} WHERE {_IS_BATCH_KEY}")
            own_row = f"CASE WHEN {self._key_sql} IN (FROM {batch_keys}) THEN row ELSE 0 END"
        workspace.db.execute(f"DROP TABLE {keys}")
        self._matches, self.counts = matches, self._count_labels(matches, source.sample_salt)
        self._joined = self._join(own_row)
        self.view = self._labelled()
        self._count_rows()
        if source.missing is not None and self.counts.matched:
            self._fill(source.missing)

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
        of_call, of_label = self._examples(self._key_sql, "key")
        items = ""
        if self.item:
            of_row, item = self._examples(self.item.text, "item")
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
        if self.counts.filled or not self.counts.unlabelled or self._has_two_classes:
            return False
        classes = f"SELECT {LABEL_CLASS} AS class FROM {self.view} WHERE label NOTNULL"
        first, last = self._workspace.row(f"SELECT min(class), max(class) FROM ({classes})")
        return bool(first == last and first not in (None, "0", "-1"))

    def each_label(self) -> str:
        """Create a view of each row's label, and of each label in the time range that has a `problem`."""
        timed = f"SELECT key FROM {self._matches} WHERE call_ms NOTNULL"
        query = f"""
            SELECT DISTINCT id, row, own_item AS item, label, age, NULL::VARCHAR AS problem,
                   CASE WHEN id IN ({timed}) THEN epoch_ms(time) END AS call_ms
            FROM {self._joined} WHERE label NOTNULL AND NOT {FAILED}
            UNION ALL
            SELECT key, NULL, item, label, age, problem::VARCHAR, call_ms FROM {self._matches}
            WHERE problem <> 'outside_range'
        """
        return self._workspace.create_view("each_label", query)

    def _has_any(self, view: str, column: str) -> bool:
        return bool(self._workspace.row(f"SELECT 1 FROM {view} WHERE {column} NOTNULL LIMIT 1"))

    def _examples(self, of_row: str, of_label: str) -> tuple[Any, ...]:
        return self._workspace.row(
            f"SELECT (SELECT min({of_row}) FROM {self.view}), (SELECT min({of_label}) FROM {self._matches})"
        )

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
        self._is_shared_id = f"id IN (SELECT response_id FROM {aliases} WHERE is_shared)"
        query = f"""
            SELECT labels.* REPLACE (coalesce(call_id, id) AS id) FROM {labels} labels
            LEFT JOIN (FROM {aliases} WHERE NOT is_shared) ON id = response_id
        """
        return workspace.create_view("labels", query)

    def _with_items(self, labels: str, path: str | None) -> str:
        """Set `item`, and return the labels with `has_item`: whether a row of their call has their item."""
        workspace = self._workspace
        self.item = named_item_field(self._schema, path) if path else None
        query = f"SELECT *, false AS has_item FROM {labels}"
        self._has_items = self._has_any(labels, "item")
        if not self._has_items:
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

    def _join(self, own_row: str) -> str:
        """Create a view of the rows in the time range, each with its latest label and that label's `age`."""
        matches, workspace = self._matches, self._workspace
        by_row = f"""(
            SELECT key, row AS place, label, age, call_ms FROM {matches}
            WHERE problem IS NULL AND spread IS NULL AND item IS NULL
            UNION ALL
            SELECT key, unnest(range(spread))::INTEGER, unnest(json_extract(label, '$[*]')), age, call_ms
            FROM {matches} WHERE problem IS NULL AND spread IS NOT NULL
        )"""
        own_item = item_text(self._schema, self.item) if self.item else "NULL::VARCHAR"
        rows = f"""(
            SELECT *, {self._key_sql} AS own_key, {own_row} AS own_row, {own_item} AS own_item
            FROM {self._calls} WHERE {self._in_range}
        )"""
        self._untimed = self._latest(f"(SELECT key, place, label, age FROM {by_row} WHERE call_ms IS NULL)")
        rows += f" calls LEFT JOIN {self._untimed} ON key = own_key AND place = own_row"
        joined = workspace.create_view("joined", f"SELECT calls.*, label, age FROM {rows}")
        if self.item:
            by_item = (
                f"SELECT key, item AS place, label, age FROM {matches} WHERE problem IS NULL AND item NOTNULL"
            )
            joined = self._with_later(joined, by_item, "own_item")
        if self._has_call_times:
            timed = f"SELECT key, [place, call_ms] AS place, label, age FROM {by_row} WHERE call_ms NOTNULL"
            joined = self._with_later(joined, timed, "[own_row, epoch_ms(time)]")
        return joined

    def _with_later(self, joined: str, labels: str, place: str) -> str:
        """Create a view like `joined`, where `labels` replace the older labels of the rows at `place`."""
        latest = self._latest(f"({labels})")
        rows = f"{joined} calls LEFT JOIN {latest} other ON other.key = own_key AND other.place = {place}"
        self.counts.replaced += self._workspace.row(f"""
            SELECT count(DISTINCT (own_key, own_row, other.place)) FROM {rows}
            WHERE calls.age NOTNULL AND other.key NOTNULL
        """)[0]
        is_later = "calls.age IS NULL OR (other.key NOTNULL AND other.age > calls.age)"
        chosen = ", ".join(
            f"if({is_later}, other.{name}, calls.{name}) AS {name}" for name in ("label", "age")
        )
        return self._workspace.create_view("joined", f"SELECT calls.* REPLACE ({chosen}) FROM {rows}")

    def _labelled(self, missing: str = "NULL") -> str:
        """Create the view that callers read. `missing` is SQL for the label of a row that has none."""
        label = f"coalesce(CASE WHEN label::VARCHAR <> 'null' THEN label END, {missing})"
        query = f"""
            SELECT * EXCLUDE (own_key, own_row, own_item, label, age),
                   CASE WHEN NOT {FAILED} THEN {label} END AS label,
                   nullif(age[1], {MAX_TIME_MS + 1}) AS label_ms
            FROM {self._joined}
        """
        return self._workspace.create_view("labelled", query)

    def _fill(self, missing: Any) -> None:
        """Give a label to the rows that have none, unless an ambiguous label may well be theirs."""
        self._note_gaps()
        doubtful = f"SELECT key FROM {self._matches} WHERE problem = 'ambiguous'"
        is_doubtful = f"coalesce(own_key IN ({doubtful}), false)"
        if "response_id" in self._schema.names:
            is_doubtful += f" OR coalesce(response_id IN ({doubtful}), false)"
        label = literal(msgspec.json.encode(missing).decode())
        self.view = self._labelled(f"CASE WHEN NOT ({is_doubtful}) THEN {label}::JSON END")
        counts = self.counts
        counts.filled = self._workspace.row(f"SELECT count(label) FROM {self.view}")[0] - counts.matched
        counts.unlabelled -= counts.filled

    def _note_gaps(self) -> None:
        """Warn of calls from before labels were sent, and of calls whose labels can't have come yet."""
        calls = f"""
            SELECT epoch_ms(time) AS ms, count(label) > 0 AS has_label FROM {self.view}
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

    def _summarize_keys(self) -> str:
        """Create a table with each key's successful rows and calls, and the size of its largest batch."""
        query = " UNION ALL ".join(
            f"""
            SELECT {self._key_sql} AS key, {time} AS key_ms, count(*) FILTER (WHERE ok)::INTEGER AS rows,
                   (count(*) FILTER (WHERE ok AND row = 0))::INTEGER AS calls,
                   bool_or(ok AND {self._in_range}) AS is_in_range,
                   (max(batch_size) FILTER (WHERE ok))::INTEGER AS size
            FROM (SELECT *, NOT {FAILED} AS ok FROM {self._calls}) GROUP BY 1, 2
        """
            for time in self._call_times
        )
        query = query if self._has_call_times else f"SELECT * EXCLUDE (key_ms) FROM ({query})"
        return self._workspace.create_table("keys", query)

    def _match_by_id(self, labels: str, keys: str, has_request: bool) -> str:
        reused = f"SELECT key FROM {keys} WHERE calls > 1 OR rows > coalesce(size, 1)"
        reused = self._workspace.create_table("reused", reused)
        self.has_unique_ids = not self._workspace.row(f"FROM {reused} LIMIT 1")
        # A retry or a shadow version repeats a request, which has one true answer. Other reuse is a clash.
        clashes = " UNION ALL ".join(
            f"""
            SELECT (id, coalesce({time}, -1)) AS call FROM {self._calls}
            WHERE id IN (FROM {reused}) AND NOT {FAILED}
            GROUP BY call, row HAVING count(DISTINCT {REQUEST_HASH if has_request else "uuid()"}) > 1
        """
            for time in self._call_times
        )
        clashes = self._workspace.create_table("clashes", clashes)
        # `rows = calls`: a batch whose request and response disagreed on its size was kept as one row.
        problems = f"""
            WHEN (id, coalesce(call_ms, -1)) IN (FROM {clashes}) THEN 'ambiguous'
            WHEN size > 1 AND rows = calls THEN 'ambiguous'
            WHEN item NOTNULL THEN if(has_item, NULL, 'unknown_ids')
            WHEN row >= coalesce(size, 1) THEN 'unknown_ids'
            WHEN row IS NULL AND size > 1 AND label IS NOT NULL AND NOT {_LIST_FITS_BATCH} THEN 'ambiguous'
        """
        spread = (
            f"CASE WHEN row IS NULL AND item IS NULL AND (label IS NULL OR {_LIST_FITS_BATCH}) THEN size END"
        )
        return self._match(labels, keys, "coalesce(row, 0)", "label", spread, problems)

    def _match_by_field(self, labels: str, keys: str) -> str:
        problems = f"""
            WHEN item NOTNULL THEN if(has_item, NULL, 'unknown_ids')
            WHEN {_IS_BATCH_KEY} AND row >= size THEN 'unknown_ids'
            WHEN {_IS_BATCH_KEY} OR rows = 1 THEN NULL
            WHEN row IS NOT NULL AND (row > 0 OR size > 1) THEN 'ambiguous'
        """
        row = f"CASE WHEN {_IS_BATCH_KEY} THEN coalesce(row, 0) ELSE 0 END"
        spread = f"CASE WHEN row IS NULL AND item IS NULL AND {_IS_BATCH_KEY} THEN size END"
        repeated = "to_json(list_resize([label], size, label))"
        label = f"CASE WHEN ({spread}) NOTNULL AND NOT {_LIST_FITS_BATCH} THEN {repeated} ELSE label END"
        return self._match(labels, keys, row, label, spread, problems)

    def _match(self, labels: str, keys: str, row: str, label: str, spread: str, problems: str) -> str:
        """Create a table of the labels, each with the `problem` that keeps it from a row, if there is one.

        A label for a whole batch is a list, and `spread` is the number of rows that share it out.
        """
        same_time = "call_ms IS NOT DISTINCT FROM key_ms" if self._has_call_times else "true"
        # Most labels have neither of these, and even a column of nulls takes its full width in memory.
        rare = (("item", "VARCHAR", self._has_items), ("call_ms", "BIGINT", self._has_call_times))
        stored = "".join(f"{name}, " for name, _, is_used in rare if is_used)
        nulls = "".join(f", NULL::{kind} AS {name}" for name, kind, is_used in rare if not is_used)
        query = f"""
            SELECT id AS key, {row} AS row, {stored}{label} AS label, age, {spread} AS spread,
                   CASE WHEN rows IS NULL THEN CASE WHEN {self._is_shared_id} THEN 'ambiguous'
                            WHEN {self._is_elsewhere} THEN 'outside_range' ELSE 'unknown_ids' END
                        WHEN rows = 0 THEN 'of_failed_calls'
                        WHEN NOT is_in_range THEN 'outside_range'
                        {problems}
                   END::ENUM('unknown_ids', 'of_failed_calls', 'outside_range', 'ambiguous') AS problem
            FROM {labels} LEFT JOIN {keys} ON id = key AND {same_time}
        """
        table = self._workspace.create_table("matches", query)
        return self._workspace.create_view("matches", f"SELECT *{nulls} FROM {table}")

    def _latest(self, labels: str) -> str:
        """Create a view with the latest label of each `key` and `place`, and count those that it replaces."""
        workspace = self._workspace
        corrected = (
            f"SELECT key, place, count(*) - 1 AS replaced FROM {labels} GROUP BY ALL HAVING count(*) > 1"
        )
        corrected = workspace.create_table("corrected", corrected)
        self.counts.replaced += workspace.row(f"SELECT coalesce(sum(replaced), 0) FROM {corrected}")[0]
        corrections = f"""
            FROM {labels} SEMI JOIN {corrected} USING (key, place)
            QUALIFY row_number() OVER (PARTITION BY key, place ORDER BY age DESC, label::VARCHAR) = 1
        """
        corrections = workspace.create_table("corrections", corrections)
        uncorrected = f"FROM {labels} ANTI JOIN {corrected} USING (key, place)"
        return workspace.create_view("latest", f"{uncorrected} UNION ALL FROM {corrections}")

    def _count_labels(self, matches: str, salt: str) -> Counts:
        found = dict(self._workspace.rows(f"SELECT problem, count(*) FROM {matches} GROUP BY 1"))
        counts = Counts(labels=sum(found.values()), **{name: n for name, n in found.items() if name})
        if not counts.unknown_ids:
            return counts
        # Labels of sampled-out calls can be told apart only if this key and salt explain every logged call.
        of_call, of_label = (f"{salted_hash(salt, key)} / 2 ** 32 * 100" for key in (self._key_sql, "key"))
        figures = f"max(sample_pct), bool_and({of_call} <= sample_pct)"
        pct, explains = self._workspace.row(f"SELECT {figures} FROM {self._calls} WHERE sample_pct < 100")
        if explains:
            outside = f"problem = 'unknown_ids' AND {of_label} > '{pct!r}'::DOUBLE"
            (counts.sampled_out,) = self._workspace.row(f"SELECT count(*) FROM {matches} WHERE {outside}")
            counts.unknown_ids -= counts.sampled_out or 0
        elif pct is not None:
            counts.sampled_out = None
        return counts

    def _count_rows(self) -> None:
        counts, workspace = self.counts, self._workspace
        ends = " <> ".join(f"[{LABEL_CLASS} FOR label IN [{end}(label)]][1]" for end in ("min", "max"))
        labelled = f"{self._untimed} WHERE label::VARCHAR <> 'null'" if self._is_one_to_one else self.view
        counts.matched, self._has_two_classes = workspace.row(f"SELECT count(label), {ends} FROM {labelled}")
        rows, counts.failed = workspace.row(
            f"SELECT count(*), count(*) FILTER (WHERE {FAILED}) FROM {self._calls} WHERE {self._in_range}"
        )
        counts.unlabelled = rows - counts.matched - counts.failed
