"""Chooses the logged calls on which two models are compared."""

from dataclasses import replace

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.sql import REQUEST_HASH, literal, salted_hash
from inferlog.pipeline.report.formatting import printable
from inferlog.schemas.calls.call import FAILED
from inferlog.schemas.errors import DataError

WARNING = "Warning:"  # begins a note that goes to standard error too, before any request is sent
# Unlike an id, this also tells apart two calls that share their id and their time, unless they are batches.
CALL_KEY = "hash(id, time, model_version, file, if(batch_size > 1, 0, line))"
_CAUSES = {
    "trained_on": "in the train split of --trained-on",
    "redacted": "that redaction changed, which only --against can compare",
    "other_version": "of other versions than the main one; --where model_version=V chooses another",
    "not_in_file": "that the file has no prediction for",
    "shared_id": "whose id other requests have too, so that the file needs the column time",
    "unwritable": "whose request can't be written again, as when a file or a large body was not kept",
    "no_form": "logged by an earlier release, which kept no record of a request's form",
    "no_log": "whose log file is gone or has changed",
    "odd_route": "whose route leads out of the URL's path",
    "not_sent": "not sent, since a server had failed all of the first ones",
    "current_failed": "that the server of --against failed",
}
_UNLIKELY_GAP = 20  # calls of a version that were to be expected after its last one
_MAX_VERSIONS = 50


class Calls:
    """The selected calls that succeeded, less those that are left out step by step.

    `view` has their rows, with `call`. After `freeze`, each row also has a number `n`, and a
    `unit` that it shares with the rows that are no independent evidence beside it.
    """

    def __init__(self, selected: SelectedRows, unfiltered: str, notes: list[str]) -> None:
        """`unfiltered` is a view of all rows in the time range, since --where may take a part of a batch."""
        self.selected, self.workspace, self.unfiltered = selected, selected.workspace, unfiltered
        self.notes, self.note = notes, notes.append  # for the user
        self.left_out: dict[str, int] = {}  # calls, by cause
        label = "" if selected.join else ", NULL::JSON AS label"
        every = f"(SELECT * EXCLUDE (messages), {CALL_KEY} AS call {label} FROM {selected.view})"
        self.view = self.workspace.create_view("calls", f"FROM {every} WHERE NOT {FAILED}")
        # A status from 400 to 499 is the caller's fault, and so says nothing of how often the model fails.
        self.count, failures, rate = self.workspace.row(f"""
            SELECT count(*) - count(*) FILTER (failed), count(*) FILTER (failed),
                   coalesce(sum(weight) FILTER (failed) / sum(weight), 0)
            FROM (SELECT any_value(weight) AS weight, bool_or({FAILED}) AS failed FROM {every}
                  WHERE coalesce(http_status, 0) // 100 <> 4 GROUP BY call)
        """)
        # How many failed, and among how many calls that would be if sampling had kept errors no more often.
        self.logged_failures = failures, failures / rate if failures else self.count
        if not self.count:
            raise DataError(f"no call of {selected.model!r} that succeeded fits the times and --where")

    @property
    def rows(self) -> SelectedRows:
        return replace(self.selected, view=self.view)

    def among(self, rows: str) -> SelectedRows:
        """Return the rows whose `n` a table or a view has."""
        view = self.workspace.create_view("among", f"FROM {self.view} SEMI JOIN {rows} USING (n)")
        return replace(self.selected, view=view)

    def leave_out(self, cause: str, calls: str) -> None:
        """Leave out whole calls, which the query `calls` gives, and tell the user why."""
        workspace = self.workspace
        gone = workspace.create_table(
            "gone", f"SELECT DISTINCT call FROM {self.view} WHERE call IN ({calls})"
        )
        if not (count := workspace.row(f"SELECT count(*) FROM {gone}")[0]):
            return
        self.left_out[cause], self.count = count, self.count - count
        if not self.count:
            which = (f"{counted(n, 'call')} {_CAUSES[name]}" for name, n in self.left_out.items())
            raise DataError(f"no call is left to compare: {'; '.join(which)}")
        self.note(f"Left out: {counted(count, 'call')} {_CAUSES[cause]}.")
        self.view = workspace.create_view("calls", f"FROM {self.view} ANTI JOIN {gone} USING (call)")

    def leave_out_listed(self, cause: str, calls: list[int]) -> None:
        table = self.workspace.create_table("listed", "SELECT unnest(?::UBIGINT[])", calls)
        self.leave_out(cause, f"FROM {table}")

    def keep_main_version(self) -> None:
        """Leave out calls of replaced versions, canaries and shadows, which are not the current model."""
        workspace = self.workspace
        calls = f"(SELECT DISTINCT call, time, model_version FROM {self.view} WHERE model_version NOTNULL)"
        figures = "model_version AS version, min(time) AS first, max(time) AS last, count(*) AS own"
        versions = workspace.create_table("versions", f"SELECT {figures} FROM {calls} GROUP BY 1")
        if not 1 < workspace.row(f"SELECT count(*) FROM {versions}")[0] <= _MAX_VERSIONS:
            return
        # Of those that still answer, the busiest. A shadow is about as busy as the version before it.
        (main,) = workspace.row(f"""
            WITH live AS (
                SELECT version, first FROM {versions}, {calls} GROUP BY version, first, own
                HAVING own / count_if(time <= last) * count_if(time > last) <= {_UNLIKELY_GAP}),
            busy AS (
                SELECT version, first, count_if(time >= (SELECT max(first) FROM live)) AS recent
                FROM live JOIN {calls} ON model_version = version GROUP BY ALL)
            SELECT version FROM busy WHERE recent >= 0.9 * (SELECT max(recent) FROM busy)
            ORDER BY first, version LIMIT 1
        """)
        self.note(f"The current model is version {printable(main)}.")
        self.leave_out(
            "other_version", f"SELECT call FROM {self.view} WHERE model_version <> {literal(main)}"
        )

    def draw(self, limit: int) -> None:
        """Keep a sample of so many calls, the same in every run.

        Calls with a label are drawn first. A tenth is kept for the others, which are often the newest.
        """
        if not limit or self.count <= limit:
            return
        workspace, lot = self.workspace, salted_hash("compare", "id || epoch_ms(time)")
        columns = f"call, count(label) > 0 AS has_label, {lot} AS lot"
        lots = workspace.create_table("lots", f"SELECT {columns} FROM {self.view} GROUP BY call, id, time")
        (labelled,) = workspace.row(f"SELECT count_if(has_label) FROM {lots}")
        others = min(max(limit // 10, limit - labelled), self.count - labelled)
        drawn = " UNION ALL ".join(
            f"(SELECT call FROM {lots} WHERE {condition} ORDER BY lot, call LIMIT {count})"
            for condition, count in (("has_label", limit - others), ("NOT has_label", others))
        )
        self.note(f"Took a sample of {limit:,} of {self.count:,} calls; --limit 0 takes all.")
        drawn, self.count = workspace.create_table("drawn", drawn), limit
        self.view = workspace.create_view("calls", f"FROM {self.view} SEMI JOIN {drawn} USING (call)")

    def freeze(self) -> None:
        """Copy the rows into a table, and give each its `n` and its `unit`."""
        workspace, join = self.workspace, self.selected.join
        rows = workspace.create_table(
            "rows", f"SELECT * EXCLUDE (form), row_number() OVER () AS n FROM {self.view}"
        )
        # A retry repeats a call's id and request, and calls that are joined by a field may share one label.
        request = REQUEST_HASH if "request" in self.selected.schema.names else "call"
        key = f"hash(id, {request})"
        if join and not join.is_by_id:
            key = f"if({join.key.text} IS NULL, call, hash({join.key.text}))"
        units = workspace.create_table("units", f"SELECT call, min({key}) AS unit FROM {rows} GROUP BY call")
        self.view = workspace.create_view("calls", f"FROM {rows} JOIN {units} USING (call)")
