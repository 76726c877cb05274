"""From lines of labels to the rows of a label table."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from inferlog.pipeline.store.lines import line_blocks
from inferlog.schemas.calls.times import DAY_MS
from inferlog.schemas.errors import DataError
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.messages.label import StoredLabel

_TIME = pa.timestamp("us", "UTC")
LABEL_COLUMNS = pa.schema(
    [
        ("id", pa.string()),
        ("row", pa.int64()),
        ("item", pa.string()),
        ("label", pa.string()),  # as JSON, and null where it withdraws the earlier ones
        ("time", _TIME),
        ("call_time", _TIME),
        ("kafka_time", _TIME),
        ("offset", pa.int64()),
        # Of the later of `time` and `kafka_time`. A label that names an earlier time may be of a recent call.
        ("date", pa.date32()),
        ("file", pa.string()),
        ("line", pa.int64()),
        ("file_sha256", pa.string()),
    ]
)


class _RawLabel(StoredLabel, gc=False):
    label: msgspec.Raw


_decode_lines = msgspec.json.Decoder(_RawLabel).decode_lines


def label_rows(block: bytes, file: File, first_line: int) -> Any:
    """Return whole lines of a file of labels as an Arrow table."""
    labels = _decode_lines(block)

    def column(name: str, kind: Any) -> Any:
        return pa.array(list(map(attrgetter(name), labels)), kind)

    text = pa.array([bytes(one.label) for one in labels], pa.binary()).cast(pa.string())
    time, call_time, kafka_time = (
        pc.multiply(column(name, pa.int64()), 1000) for name in ("time_ms", "call_time_ms", "kafka_ms")
    )
    day = pc.divide(pc.max_element_wise(time, kafka_time), DAY_MS * 1000)
    columns = {
        "id": column("id", pa.string()),
        "row": column("row", pa.int64()),
        "item": column("item", pa.string()),
        "label": pc.if_else(pc.equal(text, "null"), None, text),
        "time": time,
        "call_time": call_time,
        "kafka_time": kafka_time,
        "offset": column("offset", pa.int64()),
        "date": day.cast(pa.int32()),
        "file": pa.repeat(file.path, len(labels)),
        "line": pa.array(range(first_line, first_line + len(labels)), pa.int64()),
        "file_sha256": pa.repeat(file.sha256, len(labels)),
    }
    return pa.table(columns, LABEL_COLUMNS)


def read_labels(file: File, data: bytes, url: str) -> Iterator[Any]:
    """Yield the labels of a stored file as Arrow tables."""
    line = 0
    for block in line_blocks(data, url):
        try:
            rows = label_rows(block, file, line)
        except msgspec.DecodeError as error:
            raise DataError(f"{url} has a line that is no label: {error}") from None
        line += len(rows)
        yield rows


def as_stored(row: dict[str, Any], model: str) -> StoredLabel:
    """Return the label that a row of a label table was made from."""
    label = None if row["label"] is None else msgspec.json.decode(row["label"])
    time_ms, kafka_ms, call_ms = (
        None if row[name] is None else round(row[name].timestamp() * 1000)
        for name in ("time", "kafka_time", "call_time")
    )
    return StoredLabel(
        model, row["id"], label, row["row"], row["item"], time_ms, kafka_ms, row["offset"], call_ms
    )
