"""Takes what erasures cover out of a cut's files before a worker commits them.

The store has only hashes of the values. Those that a file has are found by their hashes, and then the file
is searched and cleaned for them by the same code as in `erase`.

A matching record is kept out in these cases. With `--block`, its time does not matter.

- A call's time is before the erasure, or it has the id of an erased call.
- A label belongs to an erased call. A label that only has the value is treated like a call.
- A training example has an erased id.
- A dead letter's time in Kafka, in its sender's spool or in `time_ms` is before the erasure. Or it equals an
  erased letter, or has an erased call's id.

An id of under six characters may be reused, so a later call must also have the same content, and a later
example the same dataset. A label can be recognised only once its call has been seen. So a starting worker
lets the logs catch up before it reads labels and examples, and commits labels only after the calls it has
read.
"""

import hashlib
from collections import Counter

from inferlog.agents.logs.settings import tables_of
from inferlog.pipeline.admin.erasure.erased import ANY_TIME, Erased, ErasureLog, Finders
from inferlog.pipeline.admin.erasure.files import Files
from inferlog.pipeline.admin.erasure.labels_and_letters import DeadLetters, Labels, letters_in
from inferlog.pipeline.admin.erasure.logs import Logs
from inferlog.pipeline.admin.erasure.search import StreamKind
from inferlog.pipeline.admin.erasure.shards import Shards
from inferlog.pipeline.catalog.rewrites import Content
from inferlog.pipeline.store.lines import line_reader
from inferlog.pipeline.store.shared_files import assembled, bytes_of
from inferlog.schemas.errors import Reason
from inferlog.schemas.journal.commit_pb2 import Commit, File
from inferlog.schemas.journal.members import by_model

KINDS: dict[str, type[StreamKind]] = {kind.folder: kind for kind in (Logs, Labels, DeadLetters, Shards)}


class CutFilter:
    """Serves all partitions of a worker. Each method blocks."""

    def __init__(self, log: ErasureLog) -> None:
        self._log = log

    def refresh(self) -> int:
        self._log.refresh()
        self._log.check_key()
        return self._log.length

    def apply(self, commit: Commit, contents: list[bytes]) -> bool:
        log = self._log
        if not log.erasures:
            return False
        filtered, kept = Commit(), []
        filtered.CopyFrom(commit)  # which stays as it is if the store fails, so that this can be tried again
        for file, data in zip(filtered.files, contents, strict=True):
            kept.append((self._filter_shared if file.members else self._filter)(filtered, file, data))
        if filtered == commit:
            return False
        commit.CopyFrom(filtered)
        commit.ClearField("files")
        commit.files.extend(file for file in filtered.files if file.rows)
        contents[:] = [data for file, data in zip(filtered.files, kept, strict=True) if file.rows]
        return True

    def _filter(self, commit: Commit, file: File, data: bytes) -> bytes:
        """Return the file's content without what any erasure covers, and change its entry to match."""
        for finders in self._log.finders.values() if file.kind in KINDS else ():
            found = self._find(finders, file, data)
            for erased in finders.owners(found):
                data = self._clean(erased, found, commit, file, data)
        return data

    def _filter_shared(self, commit: Commit, file: File, data: bytes) -> bytes:
        """Do the same for each member of a shared file. Usually one look at the whole file finds nothing."""
        if not any(self._find(finders, file, data) for finders in self._log.finders.values()):
            return data
        members = [(one, self._filter(commit, one, bytes_of(one, data))) for one in by_model([file])]
        if kept := [(member, own) for member, own in members if member.rows]:
            entry, data = assembled(kept)
            file.CopyFrom(entry)
        else:
            file.rows = 0
        return data

    def _find(self, finders: Finders, file: File, data: bytes) -> dict[str, str]:
        """Return the erased values and ids in a file, by hash. Of later records only the ids are read."""
        kind, found, oldest_ms = KINDS[file.kind], dict[str, str](), file.min_time_ms
        for time_ms, ids in kind.ids(file, data) if finders.ids or kind is DeadLetters else ():
            found |= finders.ids.find(ids, ANY_TIME)
            oldest_ms = min(oldest_ms, time_ms)
        since_ms = 0 if found else oldest_ms
        for text in kind.texts(file, data) if since_ms <= self._log.until_ms else ():
            found |= finders.values.find(text, since_ms, in_words=kind is DeadLetters)
            if kind is not Logs:  # where an id counts only as the call's own
                found |= finders.ids.find(text, since_ms, in_words=kind is DeadLetters)
        return found

    def _clean(self, erased: Erased, found: dict[str, str], commit: Commit, file: File, data: bytes) -> bytes:
        """Return the file's content without one erasure's rows, and change its entry and counts to match."""
        search, models = erased.search(found), erased.rule.models
        kind = KINDS[file.kind](search)
        if models and isinstance(kind, Logs | Labels) and not tables_of(models, file.name, loosely=True):
            return data
        rows = kind.count(file, data)
        # Nobody can have seen the id that a table would have given to a call that has none.
        unseen = line_reader(file).id_prefix
        search.calls = {call for call in search.calls if not call[1].startswith(unseen)}
        search.other_ids = {one for one in search.other_ids if not one.startswith(unseen)}
        if entry := erased.additions(search):
            entry.by_worker = True
            self._log.append(entry)
        if rows is None:
            return data
        cleaned = kind.clean(file, data)
        for attached in filter(Files(search).takes, commit.files) if search.files else ():
            attached.rows = 0
        if isinstance(kind, DeadLetters):
            before, after = (
                Counter(one.reason for one in letters_in(file, it)) for it in (data, cleaned.data)
            )
            _count_letters(commit, file, before - after)
        else:
            _count_written(commit, file, kind.whole_calls if isinstance(kind, Logs) else None, cleaned.rows)
        content = Content(len(cleaned.data), hashlib.sha256(cleaned.data).hexdigest(), *cleaned[1:])
        file.CopyFrom(content.applied_to(file))
        return cleaned.data


def _count_written(commit: Commit, file: File, calls: int | None, rows_left: int) -> None:
    """Count the records of which the file has nothing left as erased, and no longer as written."""
    counts = next(one for one in commit.counts if one.name == file.name)
    calls = file.rows - rows_left if calls is None else calls
    # A line doesn't tell whether its call came as two records, so the model's share of such calls decides.
    pairs = round(calls * counts.paired / (2 * counts.written - counts.paired))
    records = min(calls + pairs, file.records - 1) if rows_left else file.records
    counts.written -= records
    counts.paired = max(min(counts.paired - 2 * pairs, counts.written), 0)
    counts.erased += records
    file.records -= records


def _count_letters(commit: Commit, file: File, reasons: Counter[Reason]) -> None:
    """Count dead letters as erased. They name no model, so each is taken from one that has its reason."""
    for reason in reasons.elements():
        counts = next(one for one in commit.counts if one.rejected.get(reason))
        counts.rejected[reason] -= 1
        if not counts.rejected[reason]:
            del counts.rejected[reason]
        counts.erased += 1
        file.records -= 1
