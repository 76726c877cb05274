"""Makes a journal whole again after segments were deleted, and records the gap.

The missing numbers are filled, so that no paused worker can take them and every reader works as before.
The last commit of each filling adopts the files that the lost commits wrote.

Where the latest segments are lost, work resumes at the group's offset if the files have a row for each offset
up to there. Otherwise the user must pass `--offset`, since a reset group or a store from a backup would lose
records. An offset inside the files is refused, and one that the files or the group don't confirm needs
`--force`. A shared file's members are found again from their lines.
"""

import itertools
import math
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from inferlog.pipeline.admin.verify import measure
from inferlog.pipeline.catalog.catalog import Catalog, Journal
from inferlog.pipeline.catalog.safeguards import is_after, position
from inferlog.pipeline.errors import Stop
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.layout import STAGING, Source, file_origin, file_subject, is_shared, source_named
from inferlog.pipeline.store.shared_files import found_members
from inferlog.pipeline.streams import LOGS, STREAMS
from inferlog.schemas.calls.attachments import FILES
from inferlog.schemas.calls.times import MAX_TIME_MS
from inferlog.schemas.inflate import decompressed
from inferlog.schemas.journal.commit import LATEST_VERSION, encode_segment
from inferlog.schemas.journal.commit_pb2 import Commit, File
from inferlog.schemas.journal.members import shared_file

# Returns the group's offset, for a stream's name and a partition.
GroupOffset = Callable[[str, Source], int | None]
# Where Kafka's log of a partition ends, if it has that partition.
LogEnd = Callable[[Source], int | None]
_LATER_ROW = re.compile(rb'"row_*":[1-9]')  # of a batch, whose first row has counted its record
# A line of a sampled or a captured call stands for more records than one.
_MORE_RECORDS = re.compile(rb'"(sample_pct|route|http_status)_*":')


@dataclass
class Filling:
    """A run of missing segments, and the commit that will stand for them."""

    journal: Journal
    numbers: range
    commit: Commit  # for the last of the numbers
    at_end: bool
    by_group: bool = False  # whether the group's offset says where it ends

    @property
    def rows(self) -> int:
        return sum(file.records for file in self.commit.files)

    @property
    def offsets(self) -> int:
        return self.commit.end_offset - self.commit.start_offset

    def __str__(self) -> str:
        commit, where = self.commit, f"{self.commit.topic}/{self.commit.partition}"
        if commit.truncated_from:
            return (
                f"{where}: goes back from offset {commit.truncated_from} to {commit.start_offset}; "
                "what Kafka has between them is stored, also if it was before"
            )
        lost = "its latest segments" if self.at_end else f"segments {self.numbers[0]} to {self.numbers[-1]}"
        return (
            f"{where}: lost {lost}, up to offset {commit.end_offset}; {len(commit.files):,} files are kept, "
            f"with {self.rows:,} rows for {self.offsets:,} offsets"
        )


class Mender:
    def __init__(
        self, catalog: Catalog, settings: Settings, group_offset: GroupOffset, log_end: LogEnd
    ) -> None:
        self._catalog, self._settings = catalog, settings
        self._group_offset, self._log_end = group_offset, log_end
        self._sizes = catalog.stored_files()

    def plan(self, offsets: Mapping[Source, int], force: bool = False) -> list[Filling]:
        """Return what to fill. `offsets` says where to go on, for partitions where the group doesn't know.

        With `force`, such an offset may pass over records that no file accounts for.
        """
        paths: dict[Source, list[str]] = defaultdict(list)
        for path in self._sizes:
            if origin := file_origin(path):
                paths[source_named(*origin[:2])].append(path)
        known = {*paths, *(source_named(*one.folder.split("/")[-2:]) for one in self._catalog.journals())}
        for source in offsets.keys() - known:
            raise Stop(f"this store has nothing of {source}")
        fillings = [
            filling
            for source in sorted(known, key=str)
            for filling in self._fillings(source, paths[source], offsets.get(source))
        ]
        _refuse_guesses(fillings)
        for filling in fillings:
            if filling.at_end and not filling.by_group and not filling.commit.truncated_from:
                self._check_against_files(filling, force)
        store = self._catalog.store
        if any(filling.at_end and filling.commit.files for filling in fillings) and store.folders("tables"):
            raise Stop(
                f"{store.url('tables')} counts segments that are lost. Delete it first: "
                "`inferlog table sync` makes it again from the logs."
            )
        return fillings

    def _fillings(self, source: Source, paths: list[str], offset: int | None) -> Iterator[Filling]:
        journal = self._catalog.journal(source, with_expired=True, whole_files=True)
        numbers = journal.numbers()
        segments = dict(zip(numbers, self._catalog.store.each(journal.commits, numbers), strict=True))
        commits = {number: found[-1] for number, found in segments.items() if found}
        orphans = set(paths) - {
            file.path for one in itertools.chain(*segments.values()) for file in one.files
        }
        kinds = {path.partition("/")[0] for path in paths} | {commit.agent for commit in commits.values()}
        kinds |= {name for name in STREAMS if source.topic in self._settings.of(name).topics}
        agent = next((name for name in STREAMS if name in kinds), LOGS.name)
        previous = None
        for before, number in itertools.pairwise([-1, *numbers, None]):
            assert before is not None
            previous = commits.get(before, previous)
            own = sorted((path for path in orphans if is_after(path, previous)), key=position)
            gap = _gap_after(previous, source, agent, own)
            if number is None:
                if offset is not None:
                    self._check_offset(source, offset, previous, bool(own))
                if self._end_at(gap, source, own, offset):
                    gap.files.extend(self._catalog.store.each(self._describe, own))
                    yield Filling(journal, range(before + 1, before + 2), gap, True, by_group=offset is None)
            elif number > before + 1:
                following = next(
                    (commits[later] for later in numbers if later >= number and later in commits), gap
                )
                gap.end_offset = following.truncated_from or following.start_offset
                gap.start_offset = gap.start_offset if previous or own else gap.end_offset
                own = [path for path in own if not is_after(path, following)]
                orphans -= set(own)
                gap.files.extend(self._catalog.store.each(self._describe, own))
                yield Filling(journal, range(before + 1, number), gap, at_end=False)

    def _check_offset(self, source: Source, offset: int, last: Commit | None, has_orphans: bool) -> None:
        """Refuse an offset that Kafka's log shows to be a mistake, since a commit can't be taken back."""
        end = self._log_end(source)
        if end is None:
            return
        if offset > end and not has_orphans:
            raise Stop(f"Kafka's log of {source} ends at {end}, so no worker can go on at {offset}")
        if last and last.epochs and offset < last.end_offset <= end and not has_orphans:
            raise Stop(
                f"the journal of {source} is at offset {last.end_offset}, so going back to {offset} would "
                "store records twice. If Kafka's log was cut back, a worker finds that by itself."
            )

    def _check_against_files(self, filling: Filling, force: bool) -> None:
        """Refuse a given offset that would store some of the files' records again, or pass over others."""
        commit, offset = filling.commit, filling.commit.end_offset
        source = source_named(*filling.journal.folder.split("/")[-2:])
        counts = self._catalog.store.each(self._records_in, commit.files)
        least, records = commit.start_offset, 0
        # A file's records lie at or after the offset in its name, and so do those of all later files.
        for file, (count, _) in zip(reversed(commit.files), reversed(counts), strict=True):
            truncations, start = position(file.path)
            if truncations == position(commit.files[-1].path)[0]:
                least = max(least, start + (records := records + count))
        if offset < least:
            raise Stop(
                f"the files of {source} hold records up to offset {least - 1} at least, so going on at "
                f"{offset} would store some twice. Give the first offset that is not in the store."
            )
        if force:
            return
        most = max(least, commit.start_offset + sum(count for _, count in counts))
        if offset > most:
            raise Stop(
                f"the store accounts for {source} only before offset {most}, so going on at {offset} would "
                "lose what lies between. If nothing there is to be stored, as with transactions, a model "
                "that is sampled at 0% or files that have expired, add --force."
            )
        group = self._group_offset(commit.agent, source) if least < most else None
        if group is not None and group != offset and least <= group <= most:
            raise Stop(
                f"the files of {source} don't show where they end, and the group says at {group}, not at "
                f"{offset}. If the group was reset or the store is from a backup, add --force."
            )

    def _records_in(self, file: File) -> tuple[int, float]:
        """Return the least and the most Kafka records that a file can stand for."""
        if file.kind != LOGS.name:
            return file.records, file.records
        least, is_bounded = 0, True
        with self._catalog.store.open(file.path) as stored, decompressed(stored, file.path) as lines:
            for line in lines:
                least += not _LATER_ROW.search(line)
                is_bounded = is_bounded and not _MORE_RECORDS.search(line)
        return least, file.rows if is_bounded else math.inf

    def _end_at(self, gap: Commit, source: Source, paths: list[str], offset: int | None) -> bool:
        """Set where the gap at a journal's end stops, and return whether a commit is needed there."""
        if paths:
            truncations, last_start = position(paths[-1])
            offset = self._group_offset(gap.agent, source) if offset is None else offset
            if offset is None or offset <= last_start:
                is_read_now = source == self._settings.source(source.topic, source.partition)
                name = source.topic if is_read_now else f"{source.topic}~{source.generation}"
                raise Stop(
                    f"{self._catalog.store.url(paths[-1])} begins at offset {last_start}, and the group "
                    f"doesn't say where it ends. Give --offset {name}/{source.partition}=N, with the "
                    "first offset that is not in the store."
                )
            gap.truncations = max(gap.truncations, truncations)
            if truncations:
                gap.reused_until = max(gap.reused_until, *(position(path)[1] + 1 for path in paths))
        elif offset is None or offset == gap.start_offset:
            return False
        elif offset < gap.start_offset:
            gap.truncated_from, gap.reused_until = gap.start_offset, max(gap.reused_until, gap.start_offset)
            gap.start_offset, gap.truncations, gap.journal_gap = offset, gap.truncations + 1, False
        gap.end_offset, gap.committed_ms = offset, max(gap.committed_ms, int(time.time() * 1000))
        return True

    def fill(self, filling: Filling) -> None:
        """Write the missing segments from the last one down, so that an interrupted run can be repeated."""
        store, commit = self._catalog.store, filling.commit
        commit.lost_segments = len(filling.numbers) * commit.journal_gap
        empty = Commit(topic=commit.topic, partition=commit.partition, agent=commit.agent, journal_gap=True)
        empty.start_offset = empty.end_offset = commit.start_offset
        empty.committed_ms = commit.committed_ms
        self._create(filling.journal, filling.numbers[-1], commit)
        for stop in range(len(filling.numbers) - 1, 0, -256):
            some = filling.numbers[max(stop - 256, 0) : stop]
            store.each(lambda number: self._create(filling.journal, number, empty), some)

    def _create(self, journal: Journal, number: int, commit: Commit) -> None:
        signed = Commit(format_version=LATEST_VERSION, attempt_id=uuid.uuid4().hex)
        signed.MergeFrom(commit)
        self._catalog.store.create(journal.path(number), encode_segment(signed))

    def _describe(self, path: str) -> File:
        store = self._catalog.store
        kind, name, split = file_subject(path, self._settings.logs.folder)
        file = File(
            path=path, kind=kind, name=name, split=split, bytes=self._sizes[path], max_time_ms=MAX_TIME_MS
        )
        file.staged_path = f"{STAGING}/adopted"  # there is none
        file.sha256, file.rows = measure(store, file)
        file.records = 0 if kind == FILES else file.rows
        if is_shared(path):
            with store.open(path) as stream:
                members = found_members(stream, path, store.url(path))
            file.members.extend(shared_file(members).members if members else ())
        return file


def _refuse_guesses(fillings: list[Filling]) -> None:
    """Raise Stop where the group's offset doesn't match the number of rows in the files."""
    if doubts := [one for one in fillings if one.by_group and one.rows != one.offsets]:
        found = "".join(
            f"  --offset {one.commit.topic}/{one.commit.partition}={one.commit.end_offset}  "
            f"({one.offsets:,} offsets from {one.commit.start_offset} on, but {one.rows:,} rows in files)\n"
            for one in doubts
        )
        raise Stop(
            f"the files don't bear out the group's offsets:\n{found}"
            "If sampling, calls of several rows, captured calls or transactions explain that, give these "
            "flags. If the group was reset or files are gone, as after restoring a backup, they would lose "
            "or double records: give the first offset that is not in the store."
        )


def _gap_after(previous: Commit | None, source: Source, agent: str, paths: list[str]) -> Commit:
    gap = Commit(topic=source.topic, partition=source.partition, agent=agent, journal_gap=True)
    if previous:
        gap.start_offset = previous.end_offset
        gap.committed_ms, gap.topic_id = previous.committed_ms, previous.topic_id
        gap.truncations, gap.reused_until = previous.truncations, previous.reused_until
    elif paths:
        gap.start_offset = position(paths[0])[1]
    return gap
