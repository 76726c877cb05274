"""One version of a model's Delta table, and the commit of the next.

The Parquet files are ours, written through the store, and deltalake keeps the log. A commit is never retried
on top of another, so a writer that read an outdated version is always refused.
"""

import functools
import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from typing import Any

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, Schema, Transaction
from deltalake.exceptions import DeltaError, TableNotFoundError
from deltalake.transaction import AddAction, RemoveAction

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.store.store import StorageSettings, Store, StoreError
from inferlog.pipeline.tables.columns import FIXED
from inferlog.pipeline.tables.extra import TABLES

# Application transactions, beside one for each journal, which holds the number of its next segment.
STEP = "_step"  # counts our commits of files
FORMAT = "_format"  # the format version by whose rules the calls were split into rows
KEEP_DAYS = "_keep_days"
FIRST_DAY = "_first_day"  # since the epoch; earlier ones have been dropped
_PART_NAME = re.compile(r"/part-([0-9]+)-[0-9a-f]{16}([0-9a-f]{16})\.parquet")
_PROPERTIES = {
    # Statistics of other columns would keep erased values in the log.
    "delta.dataSkippingStatsColumns": "time",
    "delta.checkpointInterval": "20",
    "delta.logRetentionDuration": "interval 2 days",
    "delta.deletedFileRetentionDuration": "interval 1 days",
}


@dataclass(frozen=True)
class Part:
    """One Parquet file."""

    path: str  # below the table's folder
    day: date
    bytes: int
    rows: int
    stats: str = ""


def table_folder(model: str) -> str:
    """deltalake can't open a path with a percent sign."""
    return f"{TABLES}/{encode_name(model).replace('%', '~')}"


def step_of(path: str) -> int | None:
    """A part can only be committed on top of the step that it is named after."""
    found = _PART_NAME.search(path)
    return int(found[1]) if found else None


def checksum_of(path: str) -> str | None:
    """The start of a part's SHA-256."""
    found = _PART_NAME.search(path)
    return found[2] if found else None


def part_path(day: date, step: int, data: bytes) -> str:
    return f"date={day}/part-{step}-{uuid.uuid4().hex[:16]}{hashlib.sha256(data).hexdigest()[:16]}.parquet"


def storage_options(store: Store, settings: StorageSettings) -> dict[str, str]:
    """The store's settings, in the words of deltalake's own client."""
    options = settings.options
    if "s3" not in store.fs.protocol:
        return {key: value for key, value in options.items() if isinstance(value, str)}
    client, extra = options.get("client_kwargs", {}), options.get("s3_additional_kwargs", {})
    endpoint = options.get("endpoint_url") or client.get("endpoint_url") or settings.endpoint_url
    endpoint = endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    found = {
        "aws_endpoint_url": endpoint,
        "allow_http": "true" if endpoint and endpoint.startswith("http:") else None,
        "aws_region": client.get("region_name") or settings.region,
        "aws_access_key_id": options.get("key"),
        "aws_secret_access_key": options.get("secret"),
        "aws_session_token": options.get("token"),
        "aws_profile": options.get("profile"),
        "aws_skip_signature": "true" if options.get("anon") else None,
        "aws_server_side_encryption": extra.get("ServerSideEncryption") or settings.sse,
        "aws_sse_kms_key_id": extra.get("SSEKMSKeyId") or settings.sse_kms_key_id,
    }
    return {key: value for key, value in found.items() if value}


@contextmanager
def _call(verb: str, url: str) -> Iterator[None]:
    try:
        yield
    except (DeltaError, OSError) as error:
        raise StoreError(f"can't {verb} the table {url}: {error}") from error


class Table:
    def __init__(self, store: Store, model: str, delta: DeltaTable) -> None:
        self.store, self.model, self._delta = store, model, delta
        self.folder, self.version = table_folder(model), delta.version()
        self.url = store.url(self.folder)
        self.schema = pa.schema(delta.schema().to_arrow())
        self._marks: dict[str, int] = {}
        self.drafted: list[str] = []  # the files that were written for the next version

    @classmethod
    def open(
        cls, store: Store, settings: StorageSettings, model: str, create: bool = False
    ) -> "Table | None":
        url, options = store.url(table_folder(model)), storage_options(store, settings)
        if re.search("%[0-9A-Fa-f]{2}", url):
            raise SetupError(f"deltalake can't open {url}, since the path has a percent sign")
        url = url.removeprefix("file://")
        with _call("open", url):
            try:
                return cls(store, model, DeltaTable(url, storage_options=options))
            except TableNotFoundError:
                if not create:
                    return None
            try:
                DeltaTable.create(
                    url,
                    FIXED,
                    partition_by=["date"],
                    configuration=_PROPERTIES,
                    storage_options=options,
                    commit_properties=CommitProperties(max_commit_retries=0),
                )
            except DeltaError:
                if not DeltaTable.is_deltatable(url, options):  # else another sync came first
                    raise
            return cls(store, model, DeltaTable(url, storage_options=options))

    def mark(self, name: str) -> int:
        """The version of an application transaction, or 0."""
        if name not in self._marks:
            with _call("read", self.url):
                self._marks[name] = self._delta.transaction_version(name) or 0
        return self._marks[name]

    @functools.cached_property
    def parts(self) -> list[Part]:
        with _call("read", self.url):
            if not self._delta.file_uris():
                return []
            found = pa.table(self._delta.get_add_actions(flatten=True))
        listed = found.select(["path", "partition.date", "size_bytes", "num_records"]).to_pylist()
        return sorted((Part(*one.values()) for one in listed), key=lambda part: (part.day, part.path))

    def commit(
        self, added: list[Part], removed: list[Part], schema: Any, marks: dict[str, int], replace: bool
    ) -> None:
        """With `replace`, the added parts are all of the table, and a column may have another type."""
        now = int(time.time() * 1000)
        actions: list[AddAction | RemoveAction] = [
            AddAction(part.path, part.bytes, {"date": str(part.day)}, now, True, part.stats) for part in added
        ]
        if not replace:
            actions += [RemoveAction(p.path, True, now, p.bytes, {"date": str(p.day)}) for p in removed]
        wanted = Schema.from_arrow(schema)
        with _call("commit to", self.url):
            known = self._delta.schema().fields
            if not replace and (grown := [field for field in wanted.fields if field not in known]):
                self._delta.alter.add_columns(grown, commit_properties=CommitProperties(max_commit_retries=0))
                if self._delta.version() != self.version + 1:
                    raise DeltaError("another writer came first")
            transactions = [Transaction(name, version) for name, version in marks.items()]
            self._delta.create_write_transaction(
                actions,
                "overwrite" if replace else "append",
                wanted,
                ["date"],
                commit_properties=CommitProperties(max_commit_retries=0, app_transactions=transactions),
            )

    def outdated_files(self) -> list[str]:
        """What no version of the last day refers to. A real vacuum would commit, and upset other syncs."""
        with _call("vacuum", self.url):
            return [f"{self.folder}/{path}" for path in self._delta.vacuum(dry_run=True, full=True)]
