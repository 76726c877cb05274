from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Commit(_message.Message):
    __slots__ = ("format_version", "attempt_id", "topic", "partition", "start_offset", "end_offset", "records_read", "counts", "files", "expired", "committed_ms", "topic_id", "agent", "epochs", "truncated_from", "truncations", "reused_until", "journal_gap", "lost_segments", "halves_read", "waited", "waiting", "waiting_since_ms", "lost_halves", "lost", "loss_notices", "senders", "recent_offsets", "pieces")
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_ID_FIELD_NUMBER: _ClassVar[int]
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    START_OFFSET_FIELD_NUMBER: _ClassVar[int]
    END_OFFSET_FIELD_NUMBER: _ClassVar[int]
    RECORDS_READ_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    EXPIRED_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_MS_FIELD_NUMBER: _ClassVar[int]
    TOPIC_ID_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FROM_FIELD_NUMBER: _ClassVar[int]
    TRUNCATIONS_FIELD_NUMBER: _ClassVar[int]
    REUSED_UNTIL_FIELD_NUMBER: _ClassVar[int]
    JOURNAL_GAP_FIELD_NUMBER: _ClassVar[int]
    LOST_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    HALVES_READ_FIELD_NUMBER: _ClassVar[int]
    WAITED_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    WAITING_SINCE_MS_FIELD_NUMBER: _ClassVar[int]
    LOST_HALVES_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    LOSS_NOTICES_FIELD_NUMBER: _ClassVar[int]
    SENDERS_FIELD_NUMBER: _ClassVar[int]
    RECENT_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    format_version: int
    attempt_id: str
    topic: str
    partition: int
    start_offset: int
    end_offset: int
    records_read: int
    counts: _containers.RepeatedCompositeFieldContainer[Counts]
    files: _containers.RepeatedCompositeFieldContainer[File]
    expired: _containers.RepeatedCompositeFieldContainer[OffsetRange]
    committed_ms: int
    topic_id: str
    agent: str
    epochs: _containers.RepeatedCompositeFieldContainer[Epoch]
    truncated_from: int
    truncations: int
    reused_until: int
    journal_gap: bool
    lost_segments: int
    halves_read: int
    waited: int
    waiting: _containers.RepeatedScalarFieldContainer[int]
    waiting_since_ms: _containers.RepeatedScalarFieldContainer[int]
    lost_halves: int
    lost: _containers.RepeatedCompositeFieldContainer[Loss]
    loss_notices: int
    senders: _containers.RepeatedCompositeFieldContainer[Sender]
    recent_offsets: int
    pieces: int
    def __init__(self, format_version: _Optional[int] = ..., attempt_id: _Optional[str] = ..., topic: _Optional[str] = ..., partition: _Optional[int] = ..., start_offset: _Optional[int] = ..., end_offset: _Optional[int] = ..., records_read: _Optional[int] = ..., counts: _Optional[_Iterable[_Union[Counts, _Mapping]]] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., expired: _Optional[_Iterable[_Union[OffsetRange, _Mapping]]] = ..., committed_ms: _Optional[int] = ..., topic_id: _Optional[str] = ..., agent: _Optional[str] = ..., epochs: _Optional[_Iterable[_Union[Epoch, _Mapping]]] = ..., truncated_from: _Optional[int] = ..., truncations: _Optional[int] = ..., reused_until: _Optional[int] = ..., journal_gap: _Optional[bool] = ..., lost_segments: _Optional[int] = ..., halves_read: _Optional[int] = ..., waited: _Optional[int] = ..., waiting: _Optional[_Iterable[int]] = ..., waiting_since_ms: _Optional[_Iterable[int]] = ..., lost_halves: _Optional[int] = ..., lost: _Optional[_Iterable[_Union[Loss, _Mapping]]] = ..., loss_notices: _Optional[int] = ..., senders: _Optional[_Iterable[_Union[Sender, _Mapping]]] = ..., recent_offsets: _Optional[int] = ..., pieces: _Optional[int] = ...) -> None: ...

class Loss(_message.Message):
    __slots__ = ("name", "count", "first_ms", "last_ms", "reason")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    FIRST_MS_FIELD_NUMBER: _ClassVar[int]
    LAST_MS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    name: str
    count: int
    first_ms: int
    last_ms: int
    reason: str
    def __init__(self, name: _Optional[str] = ..., count: _Optional[int] = ..., first_ms: _Optional[int] = ..., last_ms: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Sender(_message.Message):
    __slots__ = ("id", "number", "seen_minute", "source_ms")
    ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SEEN_MINUTE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_MS_FIELD_NUMBER: _ClassVar[int]
    id: int
    number: int
    seen_minute: int
    source_ms: int
    def __init__(self, id: _Optional[int] = ..., number: _Optional[int] = ..., seen_minute: _Optional[int] = ..., source_ms: _Optional[int] = ...) -> None: ...

class Counts(_message.Message):
    __slots__ = ("name", "written", "sampled_out", "rejected", "non_finite", "paired", "unpaired", "repeated", "redacted", "erased")
    class RejectedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class RedactedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_OUT_FIELD_NUMBER: _ClassVar[int]
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    PAIRED_FIELD_NUMBER: _ClassVar[int]
    UNPAIRED_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    REDACTED_FIELD_NUMBER: _ClassVar[int]
    ERASED_FIELD_NUMBER: _ClassVar[int]
    name: str
    written: int
    sampled_out: int
    rejected: _containers.ScalarMap[str, int]
    non_finite: int
    paired: int
    unpaired: int
    repeated: int
    redacted: _containers.ScalarMap[str, int]
    erased: int
    def __init__(self, name: _Optional[str] = ..., written: _Optional[int] = ..., sampled_out: _Optional[int] = ..., rejected: _Optional[_Mapping[str, int]] = ..., non_finite: _Optional[int] = ..., paired: _Optional[int] = ..., unpaired: _Optional[int] = ..., repeated: _Optional[int] = ..., redacted: _Optional[_Mapping[str, int]] = ..., erased: _Optional[int] = ...) -> None: ...

class File(_message.Message):
    __slots__ = ("staged_path", "path", "kind", "name", "split", "records", "rows", "bytes", "sha256", "min_time_ms", "max_time_ms", "line_notes", "members", "offset")
    STAGED_PATH_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    MIN_TIME_MS_FIELD_NUMBER: _ClassVar[int]
    MAX_TIME_MS_FIELD_NUMBER: _ClassVar[int]
    LINE_NOTES_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    staged_path: str
    path: str
    kind: str
    name: str
    split: str
    records: int
    rows: int
    bytes: int
    sha256: str
    min_time_ms: int
    max_time_ms: int
    line_notes: str
    members: _containers.RepeatedCompositeFieldContainer[Member]
    offset: int
    def __init__(self, staged_path: _Optional[str] = ..., path: _Optional[str] = ..., kind: _Optional[str] = ..., name: _Optional[str] = ..., split: _Optional[str] = ..., records: _Optional[int] = ..., rows: _Optional[int] = ..., bytes: _Optional[int] = ..., sha256: _Optional[str] = ..., min_time_ms: _Optional[int] = ..., max_time_ms: _Optional[int] = ..., line_notes: _Optional[str] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., offset: _Optional[int] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("name", "offset", "size", "records", "rows", "sha256", "start_ms", "span_ms")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    START_MS_FIELD_NUMBER: _ClassVar[int]
    SPAN_MS_FIELD_NUMBER: _ClassVar[int]
    name: str
    offset: int
    size: int
    records: int
    rows: int
    sha256: bytes
    start_ms: int
    span_ms: int
    def __init__(self, name: _Optional[str] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., records: _Optional[int] = ..., rows: _Optional[int] = ..., sha256: _Optional[bytes] = ..., start_ms: _Optional[int] = ..., span_ms: _Optional[int] = ...) -> None: ...

class OffsetRange(_message.Message):
    __slots__ = ("start_offset", "end_offset")
    START_OFFSET_FIELD_NUMBER: _ClassVar[int]
    END_OFFSET_FIELD_NUMBER: _ClassVar[int]
    start_offset: int
    end_offset: int
    def __init__(self, start_offset: _Optional[int] = ..., end_offset: _Optional[int] = ...) -> None: ...

class Epoch(_message.Message):
    __slots__ = ("number", "start_offset", "batch_ms")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    START_OFFSET_FIELD_NUMBER: _ClassVar[int]
    BATCH_MS_FIELD_NUMBER: _ClassVar[int]
    number: int
    start_offset: int
    batch_ms: int
    def __init__(self, number: _Optional[int] = ..., start_offset: _Optional[int] = ..., batch_ms: _Optional[int] = ...) -> None: ...
