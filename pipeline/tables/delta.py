"""One version of a model's Delta table, and the commit of the next.

The Parquet files are ours, written through the store, and deltalake keeps the log. A commit is never retried
on top of another, so a writer that read an outdated version is always refused.
"""

import functools
import hashlib
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import msgspec
import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, Schema, Transaction
from deltalake.exceptions import DeltaError, TableNotFoundError
from deltalake.transaction import AddAction, RemoveAction
from fsspec.asyn import sync

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.store.store import StorageSettings, Store, StoreError
from inferlog.pipeline.streams import LABELS, LOGS, Stream
from inferlog.pipeline.tables.columns import FIXED
from inferlog.pipeline.tables.extra import TABLES
from inferlog.pipeline.tables.label_file import LABEL_COLUMNS
from inferlog.schemas.calls.times import EPOCH

# Application transactions, beside one for each journal, which holds the number of its next segment.
STEP = "_step"  # counts our commits of files
FORMAT = "_format"  # the format version by whose rules the calls were split into rows
DISTINCT = "_distinct"  # 1 once the table holds no row twice
KEEP_DAYS = "_keep_days"
FIRST_DAY = "_first_day"  # since the epoch; earlier ones have been dropped
_PART_NAME = re.compile(r"/part-([0-9]+)-[0-9a-f]{16}([0-9a-f]{16})\.parquet")
_ALL_US = range(2**62)
_FIXED_COLUMNS = {LOGS: FIXED, LABELS: LABEL_COLUMNS}
_PROPERTIES = {
    # Statistics of other columns would keep erased values in the log.
    "delta.dataSkippingStatsColumns": "time",
    # Each opening of the table fetches every entry since the last checkpoint, twice.
    "delta.checkpointInterval": "5",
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
    times_us: range = _ALL_US  # that its rows lie in

    @property
    def stats(self) -> str:
        """What the table's log says of the file."""
        stats: dict[str, Any] = {"numRecords": self.rows}
        if self.times_us != _ALL_US:
            low, high = ({"time": EPOCH + timedelta(microseconds=self.times_us[end])} for end in (0, -1))
            stats |= {"minValues": low, "maxValues": high, "nullCount": {"time": 0}}
        return msgspec.json.encode(stats).decode()


def table_folder(model: str, stream: Stream = LOGS) -> str:
    """Return the folder of a model's table of calls or of labels.

    deltalake can't open a path with a percent sign, so a tilde stands for it. In a model's name two
    hexadecimal digits always follow that, so no model has the folder of another's labels.
    """
    return f"{TABLES}/{encode_name(model).replace('%', '~')}" + ("" if stream == LOGS else f"~{stream.name}")


def step_of(path: str) -> int | None:
    """A part can only be committed on top of the step that it is named after."""
    found = _PART_NAME.search(path)
    return int(found[1]) if found else None


def checksum_of(path: str) -> str | None:
    """The start of a part's SHA-256."""
    found = _PART_NAME.search(path)
    return found[2] if found else None


def part_path(day: date, step: int, data: bytes, draft_id: str = "") -> str:
    unique = (draft_id + uuid.uuid4().hex)[:16]
    return f"date={day}/part-{step}-{unique}{hashlib.sha256(data).hexdigest()[:16]}.parquet"


async def _s3_access(fs: Any) -> tuple[Any, dict[str, str | None]]:
    """Return s3fs's client, and the keys that it signs with now: its own, a profile's or a role's."""
    client = await fs.set_session()
    names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
    keys = (fs.key, fs.secret, fs.token) if fs.key else tuple(map(fs.client_kwargs.get, names))
    if not (fs.anon or keys[0]) and (credentials := await fs.session.get_credentials()):
        frozen = await credentials.get_frozen_credentials()
        keys = frozen.access_key, frozen.secret_key, frozen.token
    is_signed = keys[0] and not fs.anon
    return client, dict(zip(names, keys, strict=True)) if is_signed else {"aws_skip_signature": "true"}


def storage_options(store: Store, settings: StorageSettings) -> dict[str, str]:
    """Return the options for deltalake's own client. On S3 it is given all that s3fs has found by itself."""
    options = settings.options
    if "s3" not in store.fs.protocol:
        return {key: value for key, value in options.items() if isinstance(value, str)}
    client, keys = sync(store.fs.loop, _s3_access, store.fs)
    endpoint, region = client.meta.endpoint_url, client.meta.region_name
    is_usual = re.fullmatch(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com", endpoint)
    extra = options.get("s3_additional_kwargs", {})
    found = {
        "aws_endpoint_url": None if is_usual else endpoint,
        "allow_http": "true" if endpoint.startswith("http:") else None,
        "aws_region": "us-east-1" if region == "aws-global" else region,
        **keys,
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
    """The table of a model's calls, or of its labels, as `stream` says."""

    def __init__(
        self, store: Store, settings: StorageSettings, model: str, stream: Stream, options: dict[str, str]
    ) -> None:
        self.store, self.model, self._settings, self._options = store, model, settings, options
        self.stream, self.fixed, self.folder = stream, _FIXED_COLUMNS[stream], table_folder(model, stream)
        self.url = store.url(self.folder)
        self._delta = delta = DeltaTable(self.url.removeprefix("file://"), storage_options=options)
        self.version = delta.version()
        stored = pa.schema(delta.schema().to_arrow())
        # A table of an earlier release reads as null in the columns that have come since.
        self.new_columns = [field for field in self.fixed if field.name not in stored.names]
        self.schema = pa.schema([*stored, *self.new_columns])
        self._marks: dict[str, int] = {}
        # It is in the names of the files that are written for the next version.
        self.draft_id = uuid.uuid4().hex[:6]
        # A private copy reads the parts that it has left unchanged from the stored table, its base.
        self.base: Table | None = None
        self.borrowed: list[Part] = []

    @classmethod
    def open(
        cls, store: Store, settings: StorageSettings, model: str, create: bool = False, stream: Stream = LOGS
    ) -> "Table | None":
        url, options = store.url(table_folder(model, stream)), storage_options(store, settings)
        if re.search("%[0-9A-Fa-f]{2}", url):
            raise SetupError(f"deltalake can't open {url}, since the path has a percent sign")
        url = url.removeprefix("file://")
        with _call("open", url):
            try:
                return cls(store, settings, model, stream, options)
            except TableNotFoundError:
                if not create:
                    return None
            try:
                DeltaTable.create(
                    url,
                    _FIXED_COLUMNS[stream],
                    partition_by=["date"],
                    configuration=_PROPERTIES,
                    storage_options=options,
                    commit_properties=CommitProperties(max_commit_retries=0),
                )
            except DeltaError:
                if not DeltaTable.is_deltatable(url, options):  # else another sync came first
                    raise
            return cls(store, settings, model, stream, options)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the log, which a task on a cluster seldom needs, and the keys that it was read with."""
        return {name: one for name, one in vars(self).items() if name not in ("_delta", "_options", "parts")}

    @functools.cached_property
    def _delta(self) -> DeltaTable:
        return DeltaTable(self.url, self.version, storage_options(self.store, self._settings))

    def drafted(self) -> list[str]:
        """Return the files that were written for the next version, by this process or by its tasks."""
        return [
            path for path in self.store.files(self.folder) if re.search(f"/part-[0-9]+-{self.draft_id}", path)
        ]

    def latest(self) -> "Table":
        """Return the table's newest version."""
        with _call("open", self.url):
            options = storage_options(self.store, self._settings)
            return Table(self.store, self._settings, self.model, self.stream, options)

    @property
    def title(self) -> str:
        """What a message calls the table, after "the"."""
        return f"{'table' if self.stream == LOGS else 'label table'} of {self.model!r}"

    def mark(self, name: str) -> int:
        """The version of an application transaction, or 0."""
        if not self._marks:
            self._marks = self._marks_of_last_commit()
        if name not in self._marks:
            with _call("read", self.url):
                self._marks[name] = self._delta.transaction_version(name) or 0
        return self._marks[name]

    def _marks_of_last_commit(self) -> dict[str, int]:
        """Return the marks in the log's last entry, which deltalake would fetch again for each of them."""
        entry = self.store.read(f"{self.folder}/_delta_log/{self.version:020d}.json") or b""
        actions = (msgspec.json.decode(line) for line in entry.splitlines() if line.startswith(b'{"txn"'))
        return {action["txn"]["appId"]: action["txn"]["version"] for action in actions}

    @functools.cached_property
    def parts(self) -> list[Part]:
        with _call("read", self.url):
            if not self._delta.file_uris():
                return []
            found = pa.table(self._delta.get_add_actions(flatten=True))
        columns = [found[name] for name in ("path", "partition.date", "size_bytes", "num_records")]
        columns += [found[name].cast(pa.int64()) for name in ("min.time", "max.time")]
        parts = (
            # Delta keeps these times only to the millisecond.
            Part(path, day, size, rows, times_us=_ALL_US if last is None else range(first, last + 1000))
            for path, day, size, rows, first, last in zip(*(one.to_pylist() for one in columns), strict=True)
        )
        return sorted(parts, key=lambda part: (part.day, part.times_us.start, part.rows, part.path))

    @property
    def readable_parts(self) -> list[Part]:
        """All parts that hold its rows, with those that a private copy has borrowed."""
        return [*self.borrowed, *self.parts]

    def holder_of(self, part: Part) -> "Table":
        """Return the table in whose folder one of the readable parts lies."""
        return self.base if self.base and part not in self.parts else self

    def url_of(self, part: Part) -> str:
        return self.holder_of(part).store.url(f"{self.folder}/{part.path}")

    def parts_before(self, day: int) -> list[Part]:
        """Return the parts of the days before this one, which is counted from 1970."""
        return [part for part in self.parts if (part.day - EPOCH.date()).days < day]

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
            # A role's keys are temporary, and may have been replaced while the parts were written.
            if (options := storage_options(self.store, self._settings)) != self._options:
                self._delta, self._options = DeltaTable(self.url, self.version, options), options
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
