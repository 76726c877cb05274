"""What workers have staged. A file that waits there would outlive the erasure."""

import re
from contextlib import suppress

from inferlog.pipeline.catalog.catalog import Catalog
from inferlog.pipeline.store.layout import JOURNALS, STAGING
from inferlog.pipeline.store.store import Exists


def settle_staged(catalog: Catalog) -> int:
    """Publish what is committed and delete what never can be, as a worker would. Returns how many stay."""
    store, left = catalog.store, 0
    for path in store.files(STAGING):
        found = re.fullmatch(rf"{STAGING}/(.+)/([0-9]+)-\w+-[^/]+", path)
        if not found:
            continue
        commits = catalog.journal_in(f"{JOURNALS}/{found[1]}").read(int(found[2]))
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
