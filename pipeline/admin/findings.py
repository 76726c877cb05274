"""What can be wrong with one commit, or with the content of one file."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, cast

from inferlog.pipeline.store.store import Store
from inferlog.pipeline.streams import DEAD_LETTERS, TRAINING
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.recordio import read_frames
from inferlog.schemas.inflate import PieceStream, decompressed
from inferlog.schemas.journal.commit import records_ended
from inferlog.schemas.journal.commit_pb2 import Commit, File

_BLOCK = 2**20


@dataclass
class Finding:
    kind: str
    path: str
    detail: str


def commit_events(url: str, commit: Commit) -> Iterator[Finding]:
    """Yield the truncations and mended gaps of a commit, which are worth knowing but no faults."""
    where, start, end = f"{commit.topic}/{commit.partition}", commit.start_offset, commit.end_offset
    if commit.truncated_from:
        detail = f"Kafka's log of {where} was cut back from offset {commit.truncated_from} to {start}"
        yield Finding(
            "truncated", url, detail + "; the records that it lost are stored, and so are the new ones"
        )
    if commit.journal_gap and commit.lost_segments:
        detail = f"commits of {where} before offset {end} were lost; {len(commit.files)} files are kept"
        yield Finding("journal_gap", url, detail)


def commit_problems(url: str, commit: Commit, previous: Commit | None) -> Iterator[Finding]:
    """Yield the gaps, overlaps, expired offsets and wrong counts of a commit that follows `previous`."""

    def offsets(start: int, end: int) -> str:
        return f"offsets {start} to {end - 1} of {commit.topic}/{commit.partition}"

    start, end = commit.start_offset, commit.end_offset
    joins_at = commit.truncated_from or start
    if previous and previous.end_offset < joins_at:
        yield Finding("gap", url, f"no commit holds {offsets(previous.end_offset, joins_at)}")
    if previous and previous.end_offset > joins_at:
        yield Finding("overlap", url, f"two commits hold {offsets(start, min(end, previous.end_offset))}")
    for lost in commit.expired:
        when = "while they waited" if lost.end_offset <= joins_at else "before they were read"
        detail = f"Kafka deleted {offsets(lost.start_offset, lost.end_offset)} {when}"
        yield Finding("expired", url, detail)
    if commit.journal_gap:  # its counts were lost
        return
    written = sum(counts.written for counts in commit.counts)
    sampled_out = sum(counts.sampled_out for counts in commit.counts)
    rejected = sum(sum(counts.rejected.values()) for counts in commit.counts)
    letters = sum(file.records for file in commit.files if file.kind == DEAD_LETTERS)
    kept = sum(file.records for file in commit.files) - letters
    ended, waited = sum(map(records_ended, commit.counts)) + commit.lost_halves, commit.waited
    if previous and not previous.journal_gap:
        waited = len(previous.waiting)
    adds_up = ended + len(commit.waiting) - waited == commit.records_read <= end - start
    if not adds_up or (kept, letters) != (written, rejected):
        yield Finding(
            "wrong_counts",
            url,
            f"{offsets(start, end)}: {commit.records_read} read, but {written} written ({kept} in files), "
            f"{sampled_out} sampled out and {rejected} rejected ({letters} in files)"
            + (
                f"; {waited} halves waited before, and {len(commit.waiting)} after"
                if waited or commit.waiting
                else ""
            ),
        )


def measure(store: Store, file: File) -> tuple[str, int]:
    """Read a file once, and return its SHA-256 and its number of rows."""
    url, digest = store.url(file.path), hashlib.sha256()

    def hashed_blocks() -> Iterator[bytes]:
        while block := source.read(_BLOCK):
            digest.update(block)
            yield block

    with (
        store.open(file.path) as source,
        decompressed(cast(BinaryIO, PieceStream(hashed_blocks())), url) as content,
    ):
        if file.kind == TRAINING.name:
            rows = sum(1 for _ in read_frames(content, url))
        else:
            rows = sum(block.count(b"\n") for block in iter(lambda: content.read(_BLOCK), b""))
    return digest.hexdigest(), rows


def content_problem(store: Store, file: File) -> Finding | None:
    url = store.url(file.path)
    try:
        digest, rows = measure(store, file)
    except DataError as error:
        return Finding("wrong_content", url, str(error).removeprefix(f"{url}: "))
    if digest != file.sha256:
        return Finding("wrong_content", url, f"expected SHA-256 {file.sha256}, found {digest}")
    if rows != file.rows:
        return Finding("wrong_content", url, f"expected {file.rows} rows, found {rows}")
    return None
