"""Opens the store anew for each page, so that no page shows what has been erased since the last."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property

import duckdb

from inferlog.pipeline.query.tables import Tables
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.store.store import Store


class Refusal(Exception):
    """A request that gets a page with a title and this message, in place of what it asked for."""

    def __init__(self, status: int, title: str, message: str) -> None:
        super().__init__(message)
        self.status, self.title = status, title


class Reader:
    """A store and its settings, shared by all threads."""

    def __init__(self, store: Store, settings: Settings, command_words: tuple[str, ...]) -> None:
        """`command_words` name the store, and its settings file if it has one, in a command."""
        self.store, self.settings, self.command_words = store, settings, command_words
        self.syncing: dict[str, threading.Lock] = defaultdict(threading.Lock)  # by model


@dataclass
class Reading:
    """One look at the store, for a page or a report. Another thread can stop it."""

    reader: Reader
    notes: list[str] = field(default_factory=list)  # for the page, such as that a table is behind
    _open: Workspace | None = None
    _is_stopped: bool = False

    @cached_property
    def tables(self) -> Tables:
        """The store's tables as they are at the first use. It refuses while an erasure has not ended."""
        store, settings = self.reader.store, self.reader.settings
        tables = Tables(store, settings.storage, self.notes.append, self._go_on, settings.prices)
        if tables.catalog.rewrites.unfinished:
            raise Refusal(
                503,
                "An erasure is under way",
                "Nothing is shown until it has ended. If it was interrupted, run `inferlog erase` again.",
            )
        return tables

    @contextmanager
    def workspace(self, model: str) -> Iterator[Workspace]:
        """Yield a workspace in which the model's tables are synced, if the store may be written."""
        with Workspace(tables := self.tables) as workspace:
            self._open = workspace
            self._go_on()
            if model in tables.models():
                with self.reader.syncing[model]:  # a second page would do the same work again
                    table, _ = workspace.table_of(model), workspace.label_table_of(model)
                if tables.sync.unapplied(table):
                    message = (
                        "It can't be synced from here. Run `inferlog table sync` with the right to write."
                    )
                    raise Refusal(503, "This table still holds erased rows", message)
            yield workspace

    def stop(self) -> None:
        """End the running query or sync. Call it until the thread has ended, since it may be between two."""
        self._is_stopped = True
        if self._open:
            with suppress(duckdb.Error):  # it has been closed
                self._open.db.interrupt()

    def _go_on(self, rows: int = 0) -> None:
        if self._is_stopped:
            raise Refusal(503, "Stopped", "The server is shutting down.")


def removals(tables: Tables) -> object:
    """Return a value that changes whenever rows are erased or expire."""
    catalog = tables.catalog
    return len(catalog.rewrites.done), len(catalog.rewrites.attempts), catalog.expiry.record.rules
