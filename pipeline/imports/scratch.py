"""Keeps what has been read from a file on disk, so that all of it can be checked before any is used."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Scratch(Generic[T]):
    """A list in a nameless temporary file, which no other process can open. Fill it, and then read it."""

    def __init__(self) -> None:
        self._file, self._starts = tempfile.TemporaryFile(), array("Q")  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self._file.close)

    def append(self, item: T) -> None:
        self._starts.append(self._size)
        self._size += self._file.write(pickle.dumps(item))

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> T:
        self._file.seek(self._starts[index])
        item: T = pickle.load(self._file)
        return item

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))
