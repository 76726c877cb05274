"""The pictures and other files that a training set's rows name, whose bytes a Parquet set carries."""

import hashlib
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from inferlog.pipeline.query.fields import Field, fields_of, narrowed
from inferlog.pipeline.query.sql import literal
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.training.sets.learn import Candidate, candidates_of
from inferlog.pipeline.training.sets.rows import Recipe, SetRows
from inferlog.schemas.calls.attachments import FILES
from inferlog.schemas.errors import DataError

_BATCH_BYTES = 2**24  # of files that are in memory together, unless one row has more
_LINKS = '[{"path": "VARCHAR", "sha256": "VARCHAR", "bytes": "BIGINT"}]'


@dataclass(frozen=True)
class FileColumn:
    name: str
    field: Field
    is_list: bool = False

    @property
    def value(self) -> str:
        """SQL for the field as JSON. One file and a list of them, or a file and text, don't share a type."""
        return f"coalesce({self.field.rescued}, to_json({self.field.sql}))"

    @property
    def links(self) -> str:
        """SQL for the list of a row's files, each with its `path`, `sha256` and `bytes`."""
        listed = f"if(json_type({self.value}) = 'ARRAY', {self.value}, json_array({self.value}))"
        return f"[f FOR f IN from_json({listed}, '{_LINKS}') IF f.sha256 NOTNULL AND f.bytes NOTNULL]"

    @property
    def is_other(self) -> str:
        """SQL for whether the row has something here that is no file, such as a picture in base64."""
        count = f"if(json_type({self.value}) = 'ARRAY', json_array_length({self.value}), 1)"
        return f"""({self.value} NOT IN ('null', '""') AND len({self.links}) < {count})"""


def _file_columns(rows: SetRows, wanted: list[Candidate]) -> Iterator[tuple[FileColumn, bool]]:
    """Yield each wanted field that has files in at least half of its rows, and whether any was kept.

    Where fewer rows have a file than have another value, those with a file are deleted from `rows`.
    """
    prefixes = {one.field.keys[:end] for one in wanted for end in range(2, len(one.field.keys) + 1)}
    fields = [one for one in fields_of(rows.schema) if one.keys in prefixes]
    if not rows.workspace.row(f"""SELECT 1 FROM {rows.table} WHERE contains(rescued, '"sha256"') LIMIT 1"""):
        fields = [one for one in fields if one.holds_files]
    for field in narrowed(rows.workspace, rows.table, fields):
        if field.holds_files or field.may_be_rescued:
            column = FileColumn(Candidate(field).name, field)
            with_files, others, most, is_kept = rows.workspace.row(f"""
                SELECT count(*) FILTER (WHERE len(links) > 0), count(*) FILTER (WHERE is_other),
                       max(len(links)), bool_or(links[1].path NOTNULL)
                FROM (SELECT {column.links} AS links, {column.is_other} AS is_other FROM {rows.table})
            """)
            if with_files >= others and (with_files or field.holds_files):
                yield replace(column, is_list=most > 1 or field.depth > 0), is_kept or not with_files
            elif with_files:
                rows.delete("odd_file", f"WHERE len({column.links}) > 0")


def split_off_files(
    rows: SetRows, candidates: list[Candidate], recipe: Recipe
) -> tuple[list[Candidate], list[FileColumn]]:
    """Return the candidates that are no part of a file, and a column for each field of files among them."""
    # An earlier set's features name no files, so those of the request are taken.
    wanted = candidates_of(rows.schema, replace(recipe, features=None)) if recipe.features else candidates
    columns = []
    for column, is_kept in _file_columns(rows, wanted):
        name, keys = column.name, column.field.keys
        candidates = [one for one in candidates if recipe.features or one.field.keys[: len(keys)] != keys]
        if not is_kept:
            rows.note(f"No feature, as the logs have only its size and hash (see keep_files): {name}.")
        elif recipe.form != "parquet":
            rows.note(f"No feature, as it is a file (--format parquet carries its bytes): {name}.")
        else:
            columns.append(column)
    return candidates, columns


def leave_out_missing(rows: SetRows, columns: list[FileColumn], model: str) -> float:
    """Delete the rows that lack a file, or name one that the model doesn't have.

    Return the bytes of an average row.
    """
    workspace, store = rows.workspace, rows.workspace.tables.store
    links = f"flatten([{', '.join(f'coalesce({one.links}, [])' for one in columns)}])"
    own = literal(f"{FILES}/{encode_name(model)}/dt=")
    folder = "regexp_extract(link.path, '^(.*/dt=[0-9-]+)/[^/]+$', 1)"
    folders = f"SELECT DISTINCT {folder} AS folder FROM (SELECT unnest({links}) AS link FROM {rows.table})"
    stored = workspace.create_table("files", "SELECT '' AS path, 0::BIGINT AS bytes LIMIT 0")
    for (folder,) in workspace.rows(f"FROM ({folders}) WHERE starts_with(folder, {own})"):
        if posixpath.dirname(folder).count("/") == 1:  # a caller can put any path in its request
            sizes = store.files(folder)
            listing = pa.table(
                [pa.array(sizes, pa.string()), pa.array(sizes.values(), pa.int64())], ["p", "b"]
            )
            workspace.db.from_arrow(listing).insert_into(stored)
    named = f"SELECT own, link.* FROM (SELECT rowid AS own, unnest({links}) AS link FROM {rows.table})"
    is_missing = f"rowid IN (SELECT own FROM ({named}) ANTI JOIN {stored} USING (path, bytes))"
    rows.delete("no_file", f"WHERE {' OR '.join([is_missing, *(one.is_other for one in columns)])}")
    count, size = workspace.row(
        f"SELECT count(*), sum(list_sum([f.bytes FOR f IN {links}])) FROM {rows.table}"
    )
    return float(size or 0) / max(count, 1)


def with_bytes(batch: Any, columns: list[FileColumn], store: Store) -> Iterator[Any]:
    """Yield the rows, a few at a time, with each file's bytes in place of the `links` in its column."""
    links = {one.name: batch[one.name].to_pylist() for one in columns}
    start = size = 0
    for end, row in enumerate(zip(*links.values(), strict=True), 1):
        size += sum(link["bytes"] for own in row for link in own or ())
        if size < _BATCH_BYTES and end < len(batch):
            continue
        some = batch[start:end]
        for one in columns:
            found = store.each(lambda own: _contents(store, own), links[one.name][start:end])
            if one.is_list:
                array = pa.array(found, pa.list_(pa.binary()))
            else:
                array = pa.array([own[0] if own else None for own in found], pa.binary())
            some = some.set_column(some.schema.get_field_index(one.name), one.name, array)
        yield some
        start, size = end, 0


def _contents(store: Store, links: list[dict[str, Any]] | None) -> list[bytes] | None:
    found = [store.read(link["path"]) for link in links or ()]
    for link, data in zip(links or (), found, strict=True):
        if data is None or hashlib.sha256(data).hexdigest() != link["sha256"]:
            raise DataError(f"{store.url(link['path'])} is gone, or is not the file that its call had")
    return [data for data in found if data is not None] or None
