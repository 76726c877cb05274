"""Puts each label beside the row that it is about, and accounts for every label that has no such row.

Each step that takes all rows groups or joins on plain columns, which DuckDB can move to disk. Window
functions see only the few rows that have two labels.
"""

from dataclasses import dataclass
from typing import Any

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.fields import find_scalar
from inferlog.pipeline.query.labels import LabelSource, NoLabels
from inferlog.pipeline.query.sql import REQUEST_HASH, during, salted_hash
from inferlog.pipeline.query.workspace import Workspace
from inferlog.schemas.calls.call import FAILED

AMBIGUOUS = (
    "A label is ambiguous if calls with different requests share its id, "
    "or if it is for a batch and has neither a row nor a list as long as the batch."
)
# Whether all rows of a batch share the key, as they share a request's number. Its labels can name a row.
_IS_BATCH_KEY = "coalesce(size > 1 AND rows = calls * size, false)"
_LIST_FITS_BATCH = "(starts_with(label, '[') AND json_array_length(label) = size)"


@dataclass
class Counts:
    """What became of the rows (the first three numbers) and of the labels (the others)."""

    matched: int = 0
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
        rows = f"{counted(self.matched, 'row')} matched a label and {others_have} none"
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

    A row's key is what a label's id is compared with: the call's id, or the field that `source` names.
    """

    def __init__(
        self, workspace: Workspace, calls: str, schema: Any, times: range, labels: str, source: LabelSource
    ) -> None:
        self._workspace, self._calls, self._in_range = workspace, calls, during(times)
        self.key = find_scalar(
            schema, source.join_on or "id", ("request", "tags") if source.join_on else ("",)
        )
        self.is_by_id = self.key.names == ("id",)
        self._key_sql = "id" if self.is_by_id else self.key.text
        self.has_unique_ids = False  # known for sure: no two calls that succeeded share an id
        keys = self._summarize_keys()
        if self.is_by_id:
            matches, own_row = self._match_by_id(labels, keys, "request" in schema.names), "row"
        else:
            matches = self._match_by_field(labels, keys)
            batch_keys = workspace.create_table("batch_keys", f"SELECT key FROM {keys} WHERE {_IS_BATCH_KEY}")
            own_row = f"CASE WHEN {self._key_sql} IN (FROM {batch_keys}) THEN row ELSE 0 END"
        workspace.db.execute(f"DROP TABLE {keys}")
        self.counts = self._count_labels(matches, source.sample_salt)
        query = f"""
            SELECT calls.* EXCLUDE (own_key, own_row),
                   CASE WHEN NOT {FAILED} AND label::VARCHAR <> 'null' THEN label END AS label
            FROM (SELECT *, {self._key_sql} AS own_key, {own_row} AS own_row FROM {calls}) calls
            LEFT JOIN (SELECT key, row AS its_row, label FROM {self._latest_labels(matches)})
                ON key = own_key AND its_row = own_row
            WHERE {self._in_range}
        """
        self.view = workspace.create_view("labelled", query)
        self._count_rows(matches)

    def _summarize_keys(self) -> str:
        """Create a table with each key's successful rows and calls, and the size of its largest batch."""
        query = f"""
            SELECT {self._key_sql} AS key, count(*) FILTER (WHERE ok)::INTEGER AS rows,
                   (count(*) FILTER (WHERE ok AND row = 0))::INTEGER AS calls,
                   bool_or(ok AND {self._in_range}) AS is_in_range,
                   (max(batch_size) FILTER (WHERE ok))::INTEGER AS size
            FROM (SELECT *, NOT {FAILED} AS ok FROM {self._calls}) GROUP BY 1
        """
        return self._workspace.create_table("keys", query)

    def _match_by_id(self, labels: str, keys: str, has_request: bool) -> str:
        reused = f"SELECT key FROM {keys} WHERE calls > 1 OR rows > coalesce(size, 1)"
        reused = self._workspace.create_table("reused", reused)
        self.has_unique_ids = not self._workspace.row(f"FROM {reused} LIMIT 1")
        # A retry or a shadow version repeats a request, which has one true answer. Other reuse is a clash.
        clashes = f"""
            SELECT id FROM {self._calls} WHERE id IN (FROM {reused}) AND NOT {FAILED}
            GROUP BY id, row HAVING count(DISTINCT {REQUEST_HASH if has_request else "uuid()"}) > 1
        """
        clashes = self._workspace.create_table("clashes", clashes)
        # `rows = calls`: a batch whose request and response disagreed on its size was kept as one row.
        problems = f"""
            WHEN id IN (FROM {clashes}) OR (size > 1 AND rows = calls) THEN 'ambiguous'
            WHEN row >= coalesce(size, 1) THEN 'unknown_ids'
            WHEN row IS NULL AND size > 1 AND label IS NOT NULL AND NOT {_LIST_FITS_BATCH} THEN 'ambiguous'
        """
        spread = f"CASE WHEN row IS NULL AND (label IS NULL OR {_LIST_FITS_BATCH}) THEN size END"
        return self._match(labels, keys, "coalesce(row, 0)", "label", spread, problems)

    def _match_by_field(self, labels: str, keys: str) -> str:
        problems = f"""
            WHEN {_IS_BATCH_KEY} AND row >= size THEN 'unknown_ids'
            WHEN {_IS_BATCH_KEY} OR rows = 1 THEN NULL
            WHEN row IS NOT NULL AND (row > 0 OR size > 1) THEN 'ambiguous'
        """
        row = f"CASE WHEN {_IS_BATCH_KEY} THEN coalesce(row, 0) ELSE 0 END"
        spread = f"CASE WHEN row IS NULL AND {_IS_BATCH_KEY} THEN size END"
        repeated = "to_json(list_resize([label], size, label))"
        label = f"CASE WHEN ({spread}) NOTNULL AND NOT {_LIST_FITS_BATCH} THEN {repeated} ELSE label END"
        return self._match(labels, keys, row, label, spread, problems)

    def _match(self, labels: str, keys: str, row: str, label: str, spread: str, problems: str) -> str:
        """Create a table of the labels, each with the `problem` that keeps it from a row, if there is one.

        A label for a whole batch is a list, and `spread` is the number of rows that share it out.
        """
        query = f"""
            SELECT id AS key, {row} AS row, {label} AS label, age, {spread} AS spread,
                   CASE WHEN rows IS NULL THEN 'unknown_ids'
                        WHEN rows = 0 THEN 'of_failed_calls'
                        WHEN NOT is_in_range THEN 'outside_range'
                        {problems}
                   END::ENUM('unknown_ids', 'of_failed_calls', 'outside_range', 'ambiguous') AS problem
            FROM {labels} LEFT JOIN {keys} ON id = key
        """
        return self._workspace.create_table("matches", query)

    def _latest_labels(self, matches: str) -> str:
        """Create a view with the latest label of each row, and count the labels that it replaces."""
        workspace = self._workspace
        by_row = f"""(
            SELECT key, row, label, age FROM {matches} WHERE problem IS NULL AND spread IS NULL
            UNION ALL
            SELECT key, unnest(range(spread))::INTEGER, unnest(json_extract(label, '$[*]')), age
            FROM {matches} WHERE problem IS NULL AND spread IS NOT NULL
        )"""
        corrected = (
            f"SELECT key, row, count(*) - 1 AS replaced FROM {by_row} GROUP BY ALL HAVING count(*) > 1"
        )
        corrected = workspace.create_table("corrected", corrected)
        (self.counts.replaced,) = workspace.row(f"SELECT coalesce(sum(replaced), 0) FROM {corrected}")
        corrections = f"""
            SELECT key, row, label FROM {by_row} SEMI JOIN {corrected} USING (key, row)
            QUALIFY row_number() OVER (PARTITION BY key, row ORDER BY age DESC, label::VARCHAR) = 1
        """
        corrections = workspace.create_table("corrections", corrections)
        uncorrected = f"SELECT key, row, label FROM {by_row} ANTI JOIN {corrected} USING (key, row)"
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

    def _count_rows(self, matches: str) -> None:
        """Count the rows with and without a label. Raise NoLabels if there are rows and none has a label."""
        counts = self.counts
        rows, counts.matched, counts.failed = self._workspace.row(
            f"SELECT count(*), count(label), count(*) FILTER (WHERE {FAILED}) FROM {self.view}"
        )
        counts.unlabelled = rows - counts.matched - counts.failed
        if counts.matched or not rows:
            return
        of_call, of_label = self._workspace.row(
            f"SELECT (SELECT min({self._key_sql}) FROM {self.view}), (SELECT min(key) FROM {matches})"
        )
        if counts.unknown_ids:  # ids of another kind fall outside a sample as often as the calls' own do
            counts.unknown_ids, counts.sampled_out = counts.unknown_ids + (counts.sampled_out or 0), 0
        raise NoLabels(
            f"no label fits a call: a call's {self.key} is {of_call!r}, and a label's id is {of_label!r}. "
            + counts.sentences()[1]
            + (f" {AMBIGUOUS}" if counts.ambiguous else "")
            + (" --join-on compares the labels' ids with a field of the request." if self.is_by_id else "")
        )
