"""The steps of the join, from the views `known` (calls) and `given` (labels) to the view `labelled`.

`key` is the SQL for what a label's id is compared with. Each step that takes all rows groups or joins on
plain columns, which DuckDB can move to disk; windows see only the few rows that occur twice.
"""

from duckdb import DuckDBPyConnection

from inferlog.pipeline.tables.tables import literal

FAILED = "(error IS NOT NULL OR coalesce(http_status >= 400, false))"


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
    _tell_repeats_from_clashes(db, by_id, has_request)
    fits_list = "starts_with(label, '[') AND json_array_length(label) = size"
    # A batch whose request and response didn't agree on its rows is one row that holds them all.
    by_call = f"""
        WHEN id IN (FROM clashes) OR (size > 1 AND rows = calls) THEN 'ambiguous'
        WHEN row >= coalesce(size, 1) THEN 'unknown_ids'
        WHEN row IS NULL AND size > 1 AND label IS NOT NULL AND NOT ({fits_list}) THEN 'ambiguous'
    """
    spread = f"CASE WHEN row IS NULL AND (label IS NULL OR {fits_list}) THEN size END"
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE placed AS
        SELECT id AS key, {"coalesce(row, 0)" if by_id else "0"} AS row, label, age,
               {spread if by_id else "NULL::INTEGER"} AS spread,
               CASE WHEN rows IS NULL THEN 'unknown_ids'
                    WHEN rows = 0 THEN 'of_failed_calls'
                    WHEN NOT wanted THEN 'outside_range'
                    {by_call if by_id else "WHEN row > 0 THEN 'ambiguous'"}
               END::ENUM('unknown_ids', 'of_failed_calls', 'outside_range', 'ambiguous') AS unfit
        FROM given LEFT JOIN keys ON id = keys.key;
        DROP TABLE keys
    """)


def _tell_repeats_from_clashes(db: DuckDBPyConnection, by_id: bool, has_request: bool) -> None:
    """A retry or a shadow version asks the same again, and has the same answer. Other reuse is a clash."""
    asked = "md5(concat(to_json(request), batch_size, rescued -> 'request'))" if has_request else "uuid()"
    reused = "calls > 1 OR rows > coalesce(size, 1)" if by_id else "false"
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE reused AS SELECT key FROM keys WHERE {reused};
        CREATE OR REPLACE TEMP TABLE copies AS
        SELECT id, row, time, file, line, {asked} AS asked FROM known
        WHERE id IN (FROM reused) AND NOT {FAILED};
        CREATE OR REPLACE TEMP TABLE clashes AS
        SELECT DISTINCT id FROM copies GROUP BY id, row HAVING count(DISTINCT asked) > 1;
        CREATE OR REPLACE TEMP TABLE repeats AS
        SELECT id, row, file, line FROM copies WHERE id NOT IN (FROM clashes)
        QUALIFY row_number() OVER (PARTITION BY id, row ORDER BY time, file, line) > 1;
        DROP TABLE copies
    """)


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
    ((repeats,),) = db.execute("SELECT count(*) FROM repeats").fetchall()
    repeated = "(id, row, file, line) IN (SELECT (id, row, file, line) FROM repeats)" if repeats else "false"
    db.execute(f"""
        CREATE OR REPLACE TEMP VIEW labelled AS
        SELECT known.*, {repeated} AS repeated,
               CASE WHEN NOT {FAILED} AND label::VARCHAR <> 'null' THEN label END AS label
        FROM known LEFT JOIN (SELECT key, row AS its_row, label FROM latest)
          ON key = {key} {"AND its_row = row" if by_id else ""}
        WHERE {in_range}
    """)
