"""Matches labels with rows by their key. The keys can be shared out among tasks, since each stands alone.

Each step that takes all rows groups or joins on plain columns, which DuckDB can move to disk. Window
functions see only the few rows that have two labels.
"""

from dataclasses import astuple, dataclass, replace
from typing import Self

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.database import Database
from inferlog.pipeline.query.sql import LABEL_CLASS, literal, salted_hash
from inferlog.schemas.calls.call import FAILED
from inferlog.schemas.calls.times import DAY_MS, MAX_TIME_MS

# All that matching reads of a call: some of the table's columns, and its key, item and hash of the request.
CALL_COLUMNS = ("id", "row", "time", "batch_size", "http_status", "error", "response_id", "sample_pct")
OWN_COLUMNS = ("own_key", "own_item", "own_request")
# Whether all rows of a batch share the key, as they share a request's number. Its labels can name a row.
_IS_BATCH_KEY = "coalesce(size > 1 AND rows = calls * size, false)"
_LIST_FITS_BATCH = "(starts_with(label, '[') AND json_array_length(label) = size)"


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


@dataclass(frozen=True)
class Plan:
    """What a join has settled from all calls and labels. Most of it is SQL."""

    calls: str  # with `OWN_COLUMNS`
    labels: str
    in_range: str
    is_by_id: bool
    is_by_item: bool
    has_items: bool  # of the labels, as is the next
    has_call_times: bool
    has_dropped_days: bool  # the table of calls, so that an id may have had a call that is gone
    shared_ids: str  # a query of each `response_id` that a label names and several calls have
    is_elsewhere: str
    missing: str | None  # the label of the rows that have none, as JSON
    sample_salt: str
    sample_pct: float | None  # the highest, if any call was sampled

    @property
    def reads(self) -> str:
        """SQL that names every table and view that matching reads."""
        return " ".join((self.calls, self.labels, self.shared_ids, self.is_elsewhere))


@dataclass
class Outcome:
    """How the labels of some keys fared."""

    counts: Counts
    has_unique_ids: bool
    has_two_classes: bool  # known for sure, from the lowest and the highest label
    is_sampled_by_key: bool  # whether the key and the salt explain every call that was sampled
    examples: tuple[str | None, ...]  # if nothing matched: a call's key, a label's, a row's item, a label's

    @classmethod
    def pooled(cls, parts: list[Self]) -> Self:
        """Return the outcome of all keys, from that of each share."""
        numbers = zip(*(astuple(one.counts) for one in parts), strict=True)
        counts = Counts(*(sum(some) for some in numbers))
        if not (is_sampled_by_key := all(one.is_sampled_by_key for one in parts)):
            counts.unknown_ids += counts.sampled_out or 0
            counts.sampled_out = None if counts.unknown_ids else 0
        if not counts.matched:  # the labels are not for these calls, so none is missing
            counts.filled, counts.unlabelled = 0, counts.unlabelled + counts.filled
        examples = zip(*(one.examples for one in parts), strict=True)
        return cls(
            counts,
            all(one.has_unique_ids for one in parts),
            any(one.has_two_classes for one in parts),
            is_sampled_by_key,
            tuple(min((one for one in some if one is not None), default=None) for some in examples),
        )


class Matching:
    """`view` has the rows in the time range, with `label`, `label_ms` and `has_own_label`."""

    def __init__(self, database: Database, plan: Plan) -> None:
        self._database, self._plan, self._calls = database, plan, plan.calls
        self._tables: list[str] = []
        self._has_unique_ids = False
        # A label's `call_ms` is compared with each of these, where null stands for all calls with its id.
        self._call_times = ["NULL::BIGINT", *["epoch_ms(time)"] * plan.has_call_times]
        keys = self._summarize_keys()
        # Then no label is for several rows or for none, so the labels can be counted in place of the rows.
        self._is_one_to_one = plan.is_by_id and not (plan.is_by_item or plan.has_call_times or plan.missing)
        self._is_one_to_one &= not database.row(f"SELECT 1 FROM {keys} WHERE rows > 1 OR size > 1 LIMIT 1")
        if plan.is_by_id:
            self._matches, own_row = self._match_by_id(plan.labels, keys), "row"
        else:
            self._matches = self._match_by_field(plan.labels, keys)
            batch_keys = self._create_table("batch_keys", f"SELECT key FROM {keys} WHERE {_IS_BATCH_KEY}")
            own_row = f"CASE WHEN own_key IN (FROM {batch_keys}) THEN row ELSE 0 END"
        database.db.execute(f"DROP TABLE {keys}")
        found = dict(database.rows(f"SELECT problem, count(*) FROM {self._matches} GROUP BY 1"))
        self._counts = Counts(labels=sum(found.values()), **{name: n for name, n in found.items() if name})
        self._joined = self._join(own_row)
        self.view = self._labelled()

    def outcome(self, copy: str | None = None) -> Outcome:
        """Return how the labels fared. A `copy` of some columns of `view` saves joining them again."""
        counts, plan, row = replace(self._counts), self._plan, self._database.row
        rows = copy or self.view
        if self._is_one_to_one and not copy:
            rows = (
                f"(SELECT label, true AS has_own_label FROM {self._untimed} WHERE label::VARCHAR <> 'null')"
            )
        ends = " <> ".join(f"[{LABEL_CLASS} FOR label IN [{end}(label)]][1]" for end in ("min", "max"))
        labelled, counts.matched, has_two_classes = row(
            f"SELECT count(label), count(*) FILTER (has_own_label), {ends} FROM {rows}"
        )
        calls = copy or f"{self._calls} WHERE {plan.in_range}"
        total, counts.failed = row(f"SELECT count(*), count(*) FILTER ({FAILED}) FROM {calls}")
        counts.filled, counts.unlabelled = labelled - counts.matched, total - labelled - counts.failed
        examples: tuple[str | None, ...] = (None,) * 4
        if not counts.matched:
            key, item = row(f"SELECT min(own_key), min(own_item) FROM {self._calls} WHERE {plan.in_range}")
            label_key, label_item = row(f"SELECT min(key), min(item) FROM {self._matches}")
            examples = key, label_key, item, label_item
        is_sampled_by_key = plan.sample_pct is None or self._count_sampled_out(counts)
        return Outcome(counts, self._has_unique_ids, bool(has_two_classes), is_sampled_by_key, examples)

    def _count_sampled_out(self, counts: Counts) -> bool:
        """Tell the labels of calls that were sampled out from other unknown ids, by the hash of their key.

        Return whether that hash explains every call that was logged, without which the count means nothing.
        """
        plan, row = self._plan, self._database.row
        of_call, of_label = (
            f"{salted_hash(plan.sample_salt, key)} / 2 ** 32 * 100" for key in ("own_key", "key")
        )
        outside = f"problem = 'unknown_ids' AND {of_label} > '{plan.sample_pct!r}'::DOUBLE"
        (counts.sampled_out,) = row(f"SELECT count(*) FROM {self._matches} WHERE {outside}")
        counts.unknown_ids -= counts.sampled_out or 0
        return not row(
            f"SELECT 1 FROM {self._calls} WHERE sample_pct < 100 AND {of_call} > sample_pct LIMIT 1"
        )

    def drop_tables(self) -> None:
        """Free the memory behind `view`."""
        self._database.db.execute(";".join(f"DROP TABLE IF EXISTS {name}" for name in self._tables))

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
        return self._database.create_view("each_label", query)

    def _join(self, own_row: str) -> str:
        """Create a view of the rows in the time range, each with its latest label and that label's `age`."""
        matches, database = self._matches, self._database
        by_row = f"""(
            SELECT key, row AS place, label, age, call_ms FROM {matches}
            WHERE problem IS NULL AND spread IS NULL AND item IS NULL
            UNION ALL
            SELECT key, unnest(range(spread))::INTEGER, unnest(json_extract(label, '$[*]')), age, call_ms
            FROM {matches} WHERE problem IS NULL AND spread IS NOT NULL
        )"""
        rows = f"(SELECT *, {own_row} AS own_row FROM {self._calls} WHERE {self._plan.in_range})"
        self._untimed = self._latest(f"(SELECT key, place, label, age FROM {by_row} WHERE call_ms IS NULL)")
        rows += f" calls LEFT JOIN {self._untimed} latest ON latest.key = own_key AND latest.place = own_row"
        joined = database.create_view("joined", f"SELECT calls.*, latest.label, latest.age FROM {rows}")
        if self._plan.is_by_item:
            by_item = (
                f"SELECT key, item AS place, label, age FROM {matches} WHERE problem IS NULL AND item NOTNULL"
            )
            joined = self._with_later(joined, by_item, "own_item")
        if self._plan.has_call_times:
            timed = f"SELECT key, [place, call_ms] AS place, label, age FROM {by_row} WHERE call_ms NOTNULL"
            joined = self._with_later(joined, timed, "[own_row, epoch_ms(time)]")
        return joined

    def _with_later(self, joined: str, labels: str, place: str) -> str:
        """Create a view like `joined`, where `labels` replace the older labels of the rows at `place`."""
        latest = self._latest(f"({labels})")
        rows = f"{joined} calls LEFT JOIN {latest} other ON other.key = own_key AND other.place = {place}"
        self._counts.replaced += self._database.row(f"""
            SELECT count(DISTINCT (own_key, own_row, other.place)) FROM {rows}
            WHERE calls.age NOTNULL AND other.key NOTNULL
        """)[0]
        is_later = "calls.age IS NULL OR (other.key NOTNULL AND other.age > calls.age)"
        chosen = ", ".join(
            f"if({is_later}, other.{name}, calls.{name}) AS {name}" for name in ("label", "age")
        )
        return self._database.create_view("joined", f"SELECT calls.* REPLACE ({chosen}) FROM {rows}")

    def _summarize_keys(self) -> str:
        """Create a table with each key's successful rows and calls, and the size of its largest batch."""
        first = ", min(epoch_ms(time)) AS first_ms" if self._plan.has_dropped_days else ""
        query = " UNION ALL ".join(
            f"""
            SELECT own_key AS key, {time} AS key_ms, count(*) FILTER (WHERE ok)::INTEGER AS rows,
                   (count(*) FILTER (WHERE ok AND row = 0))::INTEGER AS calls,
                   bool_or(ok AND {self._plan.in_range}) AS is_in_range,
                   (max(batch_size) FILTER (WHERE ok))::INTEGER AS size{first}
            FROM (SELECT *, NOT {FAILED} AS ok FROM {self._calls}) GROUP BY 1, 2
        """
            for time in self._call_times
        )
        query = query if self._plan.has_call_times else f"SELECT * EXCLUDE (key_ms) FROM ({query})"
        return self._create_table("keys", query)

    def _match_by_id(self, labels: str, keys: str) -> str:
        reused = f"SELECT key FROM {keys} WHERE calls > 1 OR rows > coalesce(size, 1)"
        reused = self._create_table("reused", reused)
        self._has_unique_ids = not self._database.row(f"FROM {reused} LIMIT 1")
        # A retry or a shadow version repeats a request, which has one true answer. Other reuse is a clash.
        clashes = " UNION ALL ".join(
            f"""
            SELECT (id, coalesce({time}, -1)) AS call FROM {self._calls}
            WHERE id IN (FROM {reused}) AND NOT {FAILED}
            GROUP BY 1, row HAVING count(DISTINCT own_request) > 1
        """
            for time in self._call_times
        )
        clashes = self._create_table("clashes", clashes)
        # A label from well before its id's first call may be for an earlier call that has expired.
        is_early = (
            f"call_ms IS NULL AND age[1] < first_ms - {DAY_MS}" if self._plan.has_dropped_days else "false"
        )
        # `rows = calls`: a batch whose request and response disagreed on its size was kept as one row.
        problems = f"""
            WHEN (id, coalesce(call_ms, -1)) IN (FROM {clashes}) THEN 'ambiguous'
            WHEN {is_early} THEN 'ambiguous'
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
        plan = self._plan
        same_time = "call_ms IS NOT DISTINCT FROM key_ms" if plan.has_call_times else "true"
        # Most labels have neither of these, and even a column of nulls takes its full width in memory.
        rare = (("item", "VARCHAR", plan.has_items), ("call_ms", "BIGINT", plan.has_call_times))
        stored = "".join(f"{name}, " for name, _, is_used in rare if is_used)
        nulls = "".join(f", NULL::{kind} AS {name}" for name, kind, is_used in rare if not is_used)
        query = f"""
            SELECT id AS key, {row} AS row, {stored}{label} AS label, age, {spread} AS spread,
                   CASE WHEN rows IS NULL THEN CASE WHEN id IN ({self._plan.shared_ids}) THEN 'ambiguous'
                            WHEN {self._plan.is_elsewhere} THEN 'outside_range' ELSE 'unknown_ids' END
                        WHEN rows = 0 THEN 'of_failed_calls'
                        WHEN NOT is_in_range THEN 'outside_range'
                        {problems}
                   END::ENUM('unknown_ids', 'of_failed_calls', 'outside_range', 'ambiguous') AS problem
            FROM {labels} LEFT JOIN {keys} ON id = key AND {same_time}
        """
        table = self._create_table("matches", query)
        return self._database.create_view("matches", f"SELECT *{nulls} FROM {table}")

    def _latest(self, labels: str) -> str:
        """Create a view with the latest label of each `key` and `place`, and count those that it replaces."""
        database = self._database
        corrected = (
            f"SELECT key, place, count(*) - 1 AS replaced FROM {labels} GROUP BY ALL HAVING count(*) > 1"
        )
        corrected = self._create_table("corrected", corrected)
        self._counts.replaced += database.row(f"SELECT coalesce(sum(replaced), 0) FROM {corrected}")[0]
        corrections = f"""
            FROM {labels} SEMI JOIN {corrected} USING (key, place)
            QUALIFY row_number() OVER (PARTITION BY key, place ORDER BY age DESC, label::VARCHAR) = 1
        """
        corrections = self._create_table("corrections", corrections)
        uncorrected = f"FROM {labels} ANTI JOIN {corrected} USING (key, place)"
        return database.create_view("latest", f"{uncorrected} UNION ALL FROM {corrections}")

    def _labelled(self) -> str:
        missing = "NULL"
        if self._plan.missing is not None:  # unless an ambiguous label may well be the row's
            doubtful = f"SELECT key FROM {self._matches} WHERE problem = 'ambiguous'"
            is_doubtful = f"own_key IN ({doubtful}) OR response_id IN ({self._plan.shared_ids})"
            missing = (
                f"CASE WHEN NOT coalesce({is_doubtful}, false) THEN {literal(self._plan.missing)}::JSON END"
            )
        own = "CASE WHEN label::VARCHAR <> 'null' THEN label END"
        query = f"""
            SELECT * EXCLUDE ({", ".join(OWN_COLUMNS)}, own_row, label, age),
                   NOT {FAILED} AND {own} NOTNULL AS has_own_label,
                   CASE WHEN NOT {FAILED} THEN coalesce({own}, {missing}) END AS label,
                   nullif(age[1], {MAX_TIME_MS + 1}) AS label_ms
            FROM {self._joined}
        """
        return self._database.create_view("labelled", query)

    def _create_table(self, purpose: str, query: str) -> str:
        self._tables.append(self._database.create_table(purpose, query))
        return self._tables[-1]
