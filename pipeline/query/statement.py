"""Runs a user's SQL, and prints the result."""

import re
import shutil
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any

import duckdb

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.query.label_view import label_view_names
from inferlog.pipeline.query.sql import literal, quoted
from inferlog.pipeline.query.workspace import Workspace
from inferlog.schemas.json_text import has_non_finite, null_non_finite

_COPY_FORMATS = {"jsonl": "json", "csv": "csv", "parquet": "parquet, COMPRESSION zstd"}
_SHOWN_ROWS = 100
_FORMULA = r"(?s)^\s*([=@]|[+-].*[^0-9 .,()/eE+-])"  # but not a number or a phone number


def models_in(sql: str, models: list[str]) -> list[str]:
    """Return the models whose views the SQL names, so that no other is synced. If it names none, all."""

    def is_named(view: str) -> bool:
        forms = {view, view.replace('"', '""'), view.replace("'", "''")}
        return any(re.search(rf"(?<!\w){re.escape(one)}(?!\w)", sql, re.IGNORECASE) for one in forms)

    of_labels = label_view_names(models)
    return [model for model in models if is_named(model) or is_named(of_labels[model])] or models


def _without_last_semicolon(sql: str) -> str:
    """DuckDB can't show the result of a statement that has a comment after it."""
    text = sql.encode()
    last = max((start for start, kind in duckdb.tokenize(sql) if kind.name != "comment"), default=0)
    return text[:last].decode() if text.startswith(b";", last) else sql


def _without_formulas(result: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, and callers choose that text."""
    cells = [
        f"CASE WHEN regexp_matches(#{at}, {literal(_FORMULA)}) THEN '''' || #{at} ELSE #{at} END"
        if str(kind) == "VARCHAR"
        else f"#{at}"
        for at, kind in enumerate(result.types, 1)
    ]
    return result.project(
        ", ".join(f"{cell} AS {quoted(name)}" for cell, name in zip(cells, result.columns, strict=True))
    )


def _with_nulls_for_non_finite(path: Path) -> Path:
    """Return a copy of a JSONL file with null for DuckDB's NaN and Infinity, which are not JSON."""
    with path.open("rb") as source, path.with_name("finite").open("wb") as copy:
        while block := source.read(2**20) + source.readline():
            copy.write(null_non_finite(block)[0] if has_non_finite(block) else block)
    return Path(copy.name)


def run_query(workspace: Workspace, sql: str, form: str, output: Path | None) -> None:
    """Run the SQL, and write its result in the format `form` to `output`, or else to standard output."""
    try:
        result = workspace.db.sql(_without_last_semicolon(sql))
        if result is None:
            if output or not sql.strip():
                raise SetupError("the SQL gives no result")
            return
        if form == "table":
            width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 100_000
            result.show(max_rows=_SHOWN_ROWS, max_width=width)
            return
        if form == "csv":
            result = _without_formulas(result)
        # Through a file, so that a query that fails halfway leaves no part of a result.
        with tempfile.TemporaryDirectory(dir=output.parent if output else None) as folder:
            path = Path(folder, "result")
            view = f"result_{uuid.uuid4().hex}"  # DuckDB puts it beside the models' views
            result.query(view, f"COPY {view} TO {literal(str(path))} (FORMAT {_COPY_FORMATS[form]})")
            if form == "jsonl":
                path = _with_nulls_for_non_finite(path)
            if output:
                path.replace(output)
            else:
                with path.open("rb") as file:
                    shutil.copyfileobj(file, sys.stdout.buffer)
    except duckdb.Error as error:
        raise SetupError(str(error)) from None
