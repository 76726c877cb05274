"""The pictures and other files that a training set's rows name, whose bytes a Parquet set carries."""

import hashlib
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from inferlog.pipeline.query.fields import Field, fields_of
from inferlog.pipeline.query.sql import literal
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.store.store import Store
from inferlog.pipeline.training.sets.learn import Candidate, candidates_of
from inferlog.pipeline.training.sets.rows import Recipe, SetRows
from inferlog.schemas.calls.attachments import FILES
from inferlog.schemas.errors import DataError

_BATCH_BYTES = 2**24  # of files that are in memory together, unless one row has more


@dataclass(frozen=True)
class FileColumn:
    name: str
    field: Field

    @property
    def links(self) -> str:
        """SQL for the list of a row's files, each with its `path`, `sha256` and `bytes`."""
        listed = self.field.sql if self.field.depth else f"[{self.field.sql}]"
        link = "{'path': f.path, 'sha256': f.sha256, 'bytes': f.bytes}"
        return f"[{link} FOR f IN {listed} IF f.sha256 NOTNULL]"


def split_off_files(
    rows: SetRows, candidates: list[Candidate], recipe: Recipe
) -> tuple[list[Candidate], list[FileColumn]]:
    """Return the candidates that are no part of a file, and a column for each field of files among them."""
    # An earlier set's features name no files, so those of the request are taken.
    wanted = candidates_of(rows.schema, replace(recipe, features=None)) if recipe.features else candidates
    columns = []
    for field in (one for one in fields_of(rows.schema) if one.holds_files):
        parts = [one for one in wanted if one.field.keys[: len(field.keys)] == field.keys]
        if not parts:
            continue
        candidates = [one for one in candidates if recipe.features or one not in parts]
        name = Candidate(field).name
        if "path" not in field.item.names:
            rows.note(f"No feature, as the logs have only its size and hash (see keep_files): {name}.")
        elif recipe.form != "parquet":
            rows.note(f"No feature, as it is a file (--format parquet carries its bytes): {name}.")
        else:
            columns.append(FileColumn(name, field))
    return candidates, columns


def leave_out_missing(rows: SetRows, columns: list[FileColumn], model: str) -> float:
    """Delete the rows that name a file which the model doesn't have. Return the bytes of an average row."""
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
    rows.delete(
        "no_file", f"WHERE rowid IN (SELECT own FROM ({named}) ANTI JOIN {stored} USING (path, bytes))"
    )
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
            if one.field.depth:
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
