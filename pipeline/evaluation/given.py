"""The labels that a join starts from, out of a store or a file, as the view `given`."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from inferlog.pipeline.evaluation.file import LabelFile
from inferlog.pipeline.evaluation.stored import label_files, label_lines
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.query.tables import Tables, literal
from inferlog.pipeline.query.values import near_twins
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.messages.label import StoredLabel, encode_label

_COLUMNS = "{id: VARCHAR, label: JSON, row: INTEGER, time_ms: BIGINT, kafka_ms: BIGINT, 'offset': BIGINT}"


@dataclass
class Origin:
    """Which labels were used, for a snapshot's provenance."""

    source: str
    files: int
    sha256: str  # of a file's labels as lines, or of the stored files' checksums
    labels: int = 0


def known_by(committed: list[tuple[int, File]], as_of: int | None) -> list[File]:
    """What the store had at a time. If it had nothing yet, its history was loaded later, and all counts."""
    early = [file for committed_ms, file in committed if as_of is not None and committed_ms < as_of]
    return early or [file for _, file in committed]


def stored_lines(
    tables: Tables, model: str, as_of: int | None, note: Callable[[str], None]
) -> tuple[Origin, Iterable[bytes]]:
    of_all = label_files(tables.catalog)
    committed = [one for one in of_all if one[1].name == model]
    if twins := near_twins({file.name for _, file in of_all}, [model]):
        count = sum(file.rows for _, file in of_all if file.name == twins[0])
        note(f"Warning: not using {counted(count, 'label')} sent for {twins[0]!r}, not {model!r}.")
    files = sorted(known_by(committed, as_of), key=lambda file: file.path)
    if late := sum(file.rows for _, file in committed) - sum(file.rows for file in files):
        note(f"Ignoring {counted(late, 'label')} stored after --as-of.")
    elif as_of is not None and files and min(ms for ms, _ in committed) >= as_of:
        note(
            "All labels were stored after --as-of, so only their own times count. "
            "A label that is sent later with an earlier time would change the result."
        )
    used = [file for file in files if as_of is None or file.min_time_ms < as_of]
    digest = hashlib.sha256("".join(file.sha256 for file in used).encode()).hexdigest()

    def lines() -> Iterable[bytes]:
        expired: list[File] = []
        yield from label_lines(tables.catalog, used, expired)
        if expired:
            note(f"Missing: {counted(sum(file.rows for file in expired), 'label')} in deleted files.")

    return Origin("store", len(used), digest), lines()


def file_lines(
    file: LabelFile, as_of: int | None, note: Callable[[str], None]
) -> tuple[Origin, Iterable[bytes]]:
    origin, digest = Origin(file.name, 1, ""), hashlib.sha256()
    undated = 0

    def line(number: int, label: StoredLabel) -> bytes:
        nonlocal undated
        undated += label.time_ms is None
        label.offset = number
        digest.update(text := encode_label(label))
        return text

    def lines() -> Iterable[bytes]:
        yield from (line(number, label) for number, label in enumerate(file))
        origin.sha256 = digest.hexdigest()
        for text in file.notes():
            note(text)
        if undated and as_of is not None:
            note(f"Warning: --as-of keeps {counted(undated, 'label')} with no time; see --time-column.")

    return origin, lines()


def load(
    tables: Tables, lines: Iterable[bytes], scratch: Path, as_of: int | None, member: str | None
) -> None:
    """`age` orders the labels of one row. One from a file that gives it no time is as new as can be."""
    with (path := scratch / "labels.jsonl").open("wb") as file:
        file.writelines(lines)
    label, wanted = "label", ["true" if as_of is None else f"coalesce(time_ms < {as_of}, true)"]
    if member:
        pointer = literal("/" + member.replace("~", "~0").replace("/", "~1").replace(".", "/"))
        of_items = f"to_json([json_extract(item, {pointer}) FOR item IN json_extract(label, '$[*]')])"
        label = f"CASE WHEN starts_with(label, '[') THEN {of_items} ELSE json_extract(label, {pointer}) END"
        label = f"nullif({label}, 'null'::JSON)"
        wanted.append(f"(label IS NULL OR starts_with(label, '[') OR json_exists(label, {pointer}))")
    tables.db.execute(f"""
        CREATE OR REPLACE TEMP VIEW given AS
        SELECT id, row, {label} AS label, {{
            'time': coalesce(time_ms, {MAX_TIME_MS + 1}), 'sent': coalesce(kafka_ms, 0), 'offset': "offset"
        }} AS age
        FROM read_json({literal(str(path))}, format = 'newline_delimited', columns = {_COLUMNS})
        WHERE {" AND ".join(wanted)}
    """)
