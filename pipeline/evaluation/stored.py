"""A model's labels in a store, according to the journals."""

import io
from collections.abc import Iterator

import msgspec

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.streams import LABELS
from inferlog.pipeline.tables.sync import few_at_a_time
from inferlog.schemas.inflate import decompressed
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.messages.label import StoredLabel, decode_stored


def label_files(catalog: Catalog) -> list[tuple[int, File]]:
    """Of all models, each with the time of its commit."""
    found = []
    for journal in catalog.required_journals():
        length = journal.span().stop
        last = journal.last_commit(length)
        if last and last.agent in ("", LABELS.name):
            for commit in journal.between(0, 2**63, length):
                found += [(commit.committed_ms, file) for file in commit.files if file.kind == LABELS.name]
    return found


def label_lines(catalog: Catalog, files: list[File], expired: list[File]) -> Iterator[bytes]:
    """Blocks of whole lines, checked against the commits. Files that are gone are added to `expired`."""
    for some in few_at_a_time(files):
        for file, found in zip(some, catalog.store.each(catalog.content, some), strict=True):
            if found is None:
                expired.append(file)
                continue
            with decompressed(io.BytesIO(found[1]), file.path) as content:
                while block := content.read(2**20):
                    yield block + content.readline()


def labels_of(catalog: Catalog, models: set[str], call_id: str) -> list[StoredLabel]:
    """Oldest first."""
    files, needle = (
        [file for _, file in label_files(catalog) if file.name in models],
        msgspec.json.encode(call_id),
    )
    blocks = (block for block in label_lines(catalog, files, []) if needle in block)
    near = (decode_stored(line) for block in blocks for line in io.BytesIO(block) if needle in line)
    found = [label for label in near if label.id == call_id]
    return sorted(found, key=lambda label: (label.time_ms, label.kafka_ms, label.offset))
