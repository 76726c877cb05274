"""Leaves no file staged that a worker checked before an erasure and could commit after its search."""

import re
import time
from contextlib import suppress

from inferlog.pipeline.catalog.catalog import Journal
from inferlog.pipeline.store.layout import JOURNALS, STAGING
from inferlog.pipeline.store.store import Exists, Store
from inferlog.schemas.journal.commit_pb2 import Commit

PATIENCE_SECONDS = 3.0


def settle_staged(store: Store, fence: bool) -> int:
    """Publish or delete the staged files. Return how many stay, since no commit names them yet.

    With `fence`, a commit that doesn't come soon never will: an empty segment takes its number. Its worker,
    if it lives, then reads those records again.
    """
    left, deadline = 0, time.monotonic() + PATIENCE_SECONDS
    for path in store.files(STAGING):
        found = re.fullmatch(rf"{STAGING}/(.+)/([0-9]+)-\w+-[^/]+", path)
        if not found:
            continue
        journal, slot = Journal(store, f"{JOURNALS}/{found[1]}"), int(found[2])
        commits = _await_or_fence(store, journal, slot, deadline) if fence else journal.read(slot)
        if commits is None:
            left += 1
            continue
        for file in (file for commit in commits for file in commit.files if file.staged_path == path):
            try:
                with suppress(Exists):
                    store.copy(path, file.path)
            except OSError:
                if store.size(path) is not None:  # else its worker was quicker
                    raise
        store.delete(path)
    return left


def _await_or_fence(store: Store, journal: Journal, slot: int, deadline: float) -> list[Commit] | None:
    while (commits := journal.read(slot)) is None and time.monotonic() < deadline:
        time.sleep(0.1)
    if commits is not None:
        return commits
    if slot == journal.length():  # a later one would leave a hole; its journal has lost segments
        store.claim(journal.path(slot), b"")
    return journal.read(slot)
