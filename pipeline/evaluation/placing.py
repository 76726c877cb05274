"""The steps of the join, from the views `known` (calls) and `given` (labels) to the view `labelled`.

`key` is the SQL for what a label's id is compared with. Each step that takes all rows groups or joins on
plain columns, which DuckDB can move to disk; windows see only the few rows that occur twice.
"""

from duckdb import DuckDBPyConnection

from inferlog.pipeline.query.tables import literal

FAILED = "(error IS NOT NULL OR coalesce(http_status >= 400, false))"
# What a call asked, as a number. Calls that agree in it and in their id are repeats of one another.
ASKED = "hash(request, batch_size, rescued -> 'request')"
# A field that all rows of a batch share, as a request's number is. Its labels can name a row.
_OF_BATCHES = "coalesce(size > 1 AND rows = calls * size, false)"


def place(db: DuckDBPyConnection, key: str, in_range: str, by_id: bool, has_request: bool) -> None:
    """Makes `placed`: each label with its outcome, and with the number of rows that it is spread over."""
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE keys AS
        SELECT {key} AS key, count(*) FILTER (WHERE ok)::INTEGER AS rows,
               (count(*) FILTER (WHERE ok AND row = 0))::INTEGER AS calls,
               bool_or(ok AND {in_range}) AS wanted,
               (max(batch_size) FILTER (WHERE ok))::INTEGER AS size
        FROM (SELECT *, NOT {FAILED} AS ok FROM known) GROUP BY 1
    """)
    _find_clashes(db, by_id, has_request)
    fits_list = "starts_with(label, '[') AND json_array_length(label) = size"
    # A batch whose request and response didn't agree on its rows is one row that holds them all.
    by_call = f"""
        WHEN id IN (FROM clashes) OR (size > 1 AND rows = calls) THEN 'ambiguous'
        WHEN row >= coalesce(size, 1) THEN 'unknown_ids'
        WHEN row IS NULL AND size > 1 AND label IS NOT NULL AND NOT ({fits_list}) THEN 'ambiguous'
    """
    by_field = f"""
        WHEN {_OF_BATCHES} AND row >= size THEN 'unknown_ids'
        WHEN {_OF_BATCHES} OR rows = 1 THEN NULL
        WHEN row IS NOT NULL AND (row > 0 OR size > 1) THEN 'ambiguous'
    """
    row, label = "coalesce(row, 0)", "label"
    spread = f"CASE WHEN row IS NULL AND (label IS NULL OR {fits_list}) THEN size END"
    if not by_id:
        db.execute(f"CREATE OR REPLACE TEMP TABLE batch_keys AS SELECT key FROM keys WHERE {_OF_BATCHES}")
        row = f"CASE WHEN {_OF_BATCHES} THEN {row} ELSE 0 END"
        spread = f"CASE WHEN row IS NULL AND {_OF_BATCHES} THEN size END"
        for_each_row = "to_json(list_resize([label], size, label))"
        label = f"CASE WHEN ({spread}) NOTNULL AND NOT ({fits_list}) THEN {for_each_row} ELSE label END"
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE placed AS
        SELECT id AS key, {row} AS row, {label} AS label, age, {spread} AS spread,
               CASE WHEN rows IS NULL THEN 'unknown_ids'
                    WHEN rows = 0 THEN 'of_failed_calls'
                    WHEN NOT wanted THEN 'outside_range'
                    {by_call if by_id else by_field}
               END::ENUM('unknown_ids', 'of_failed_calls', 'outside_range', 'ambiguous') AS unfit
        FROM given LEFT JOIN keys ON id = keys.key;
        DROP TABLE keys
    """)


def _find_clashes(db: DuckDBPyConnection, by_id: bool, has_request: bool) -> None:
    """A retry or a shadow version asks the same again, and has the same answer. Other reuse is a clash."""
    reused = "calls > 1 OR rows > coalesce(size, 1)" if by_id else "false"
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE reused AS SELECT key FROM keys WHERE {reused};
        CREATE OR REPLACE TEMP TABLE clashes AS
        SELECT DISTINCT id FROM known WHERE id IN (FROM reused) AND NOT {FAILED}
        GROUP BY id, row HAVING count(DISTINCT {ASKED if has_request else "uuid()"}) > 1
    """)


def has_reused_ids(db: DuckDBPyConnection) -> bool:
    return bool(db.execute("FROM reused LIMIT 1").fetchall())


def outcomes(db: DuckDBPyConnection, key: str, salt: str) -> dict[str, int]:
    """The labels that found no row, by cause, and the number of all."""
    found = dict(db.execute("SELECT unfit, count(*) FROM placed GROUP BY 1").fetchall())
    counts = {cause: count for cause, count in found.items() if cause} | {"labels": sum(found.values())}
    if "unknown_ids" in counts:
        counts["sampled_out"] = _sampled_out(db, key, salt)
        counts["unknown_ids"] -= counts["sampled_out"] or 0
    return counts


def _sampled_out(db: DuckDBPyConnection, key: str, salt: str) -> int | None:
    """It can be known if the logged calls bear out that the sample was drawn from this key with this salt."""

    def draw(text: str) -> str:
        return f"('0x' || md5({literal(salt + ':')} || {text})[:8])::BIGINT / 2 ** 32 * 100"

    ((pct, is_borne_out),) = db.execute(
        f"SELECT max(sample_pct), bool_and({draw(key)} <= sample_pct) FROM known WHERE sample_pct < 100"
    ).fetchall()
    if not is_borne_out:
        return 0 if pct is None else None
    ((count,),) = db.execute(
        f"SELECT count(*) FROM placed WHERE unfit = 'unknown_ids' AND {draw('key')} > ?", [pct]
    ).fetchall()
    return int(count)


def keep_latest(db: DuckDBPyConnection) -> int:
    """Makes the view `latest`, with one label for each row. Returns how many gave way."""
    db.execute("""
        CREATE OR REPLACE TEMP VIEW by_row AS
        SELECT key, row, label, age FROM placed WHERE unfit IS NULL AND spread IS NULL
        UNION ALL
        SELECT key, unnest(range(spread))::INTEGER, unnest(json_extract(label, '$[*]')), age
        FROM placed WHERE unfit IS NULL AND spread IS NOT NULL;
        CREATE OR REPLACE TEMP TABLE corrected AS
        SELECT key, row, count(*) - 1 AS replaced FROM by_row GROUP BY ALL HAVING count(*) > 1;
        CREATE OR REPLACE TEMP TABLE corrections AS
        SELECT key, row, label FROM by_row SEMI JOIN corrected USING (key, row)
        QUALIFY row_number() OVER (PARTITION BY key, row ORDER BY age DESC, label::VARCHAR) = 1;
        CREATE OR REPLACE TEMP VIEW latest AS
        SELECT key, row, label FROM by_row ANTI JOIN corrected USING (key, row) UNION ALL FROM corrections
    """)
    ((replaced,),) = db.execute("SELECT coalesce(sum(replaced), 0) FROM corrected").fetchall()
    return int(replaced)


def view_labelled(db: DuckDBPyConnection, key: str, in_range: str, by_id: bool) -> None:
    row = "row" if by_id else f"CASE WHEN {key} IN (FROM batch_keys) THEN row ELSE 0 END"
    db.execute(f"""
        CREATE OR REPLACE TEMP VIEW labelled AS
        SELECT calls.* EXCLUDE (own_key, own_row),
               CASE WHEN NOT {FAILED} AND label::VARCHAR <> 'null' THEN label END AS label
        FROM (SELECT *, {key} AS own_key, {row} AS own_row FROM known) calls
        LEFT JOIN (SELECT key, row AS its_row, label FROM latest) ON key = own_key AND its_row = own_row
        WHERE {in_range}
    """)
