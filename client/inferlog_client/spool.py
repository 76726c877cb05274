"""One sender's folder on disk, in which its messages wait until Kafka has them.

The folder holds numbered segments of checksummed frames, the files of calls that are under way, and a state
file. Its owner holds a lock on the state file, so any process can tell that the owner has died.
"""

import os
import re
import shutil
import struct
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import orjson

from .stamps import digest

Folder = str | os.PathLike[str]
DEFAULT_MAX_BYTES = 2**30
SEGMENT, PARKED, BODY = ".log", ".call", ".body"
# The sender's id, which marks where a frame begins, then the length and the CRC-32 of what follows.
_HEAD = struct.Struct("<8sII")
_STATE = "state"
# The state is overwritten in place, so that it can still be saved when the disk is full.
_STATE_BYTES = 2**14
_NAME = re.compile(r"[0-9a-f]{16}")
_locked: "weakref.WeakSet[Spool]" = weakref.WeakSet()


@dataclass(frozen=True)
class SpoolSettings:
    root: str | None  # None keeps messages in memory alone
    max_bytes: int = DEFAULT_MAX_BYTES

    def folder(self, brokers: list[str], topic: str) -> str | None:
        """Return the folder that all senders to this topic share."""
        if self.root is None:
            return None
        name = f"{topic.lstrip('.')[:100]}-{digest(topic, *sorted(brokers))[:12].decode()}"
        return os.path.join(self.root, name)


def spool_root(choice: Folder | bool | None) -> str | None:
    """Return the absolute path of the chosen folder. True means the user's own, and False or None none."""
    if choice is True:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return os.path.abspath(os.path.join(state, "inferlog", "spool"))
    return os.path.abspath(os.path.expanduser(choice)) if choice else None


def framed(sender: bytes, payload: bytes) -> bytes:
    return _HEAD.pack(sender, len(payload), crc32(payload)) + payload


def frames(sender: bytes, data: bytes) -> Iterator[tuple[int, memoryview | None]]:
    """Yield each frame's offset and payload, and None for damage that a sound frame follows.

    What is torn at the end is passed over: its writer died or failed before the call was answered.
    """
    view, at, is_damaged = memoryview(data), 0, False
    while 0 <= at <= len(data) - _HEAD.size:
        mark, size, checksum = _HEAD.unpack_from(data, at)
        payload = view[at + _HEAD.size : at + _HEAD.size + size]
        if mark == sender and len(payload) == size and crc32(payload) == checksum:
            if is_damaged:
                yield at, None
            yield at, payload
            at, is_damaged = at + _HEAD.size + size, False
        else:
            at, is_damaged = data.find(sender, at + 1), True


def write_all(descriptor: int, data: bytes | bytearray) -> None:
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, memoryview(data)[written:])


class Spool:
    """A sender's folder, locked by this process. Every method that touches the disk may raise OSError."""

    def __init__(self, path: str) -> None:
        """Lock an existing folder, or raise BlockingIOError if its owner is alive."""
        import fcntl  # which Windows lacks

        self.path, self._saved = path, b""
        self._state = os.open(os.path.join(path, _STATE), os.O_RDWR | os.O_CREAT, 0o600)
        _locked.add(self)
        try:
            fcntl.flock(self._state, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self.is_deleted:  # another process has just sent all of it
                raise BlockingIOError
        except OSError:
            self.unlock()
            raise

    @classmethod
    def create(cls, shared: str, sender: bytes) -> "Spool":
        """Make a sender's folder. It gets its name only once it is locked, lest it pass for a dead one's."""
        os.makedirs(os.path.dirname(shared), 0o700, exist_ok=True)
        os.makedirs(shared, 0o700, exist_ok=True)
        os.mkdir(draft := os.path.join(shared, f"new-{sender.hex()}"), 0o700)
        spool = None
        try:
            spool = cls(draft)
            write_all(spool._state, bytes(_STATE_BYTES))
            os.rename(draft, path := os.path.join(shared, sender.hex()))
        except BaseException:
            if spool:
                spool.unlock()
            shutil.rmtree(draft, ignore_errors=True)
            raise
        spool.path = path
        return spool

    @property
    def sender(self) -> bytes:
        return bytes.fromhex(os.path.basename(self.path))

    @property
    def is_deleted(self) -> bool:
        return self._state < 0 or not os.fstat(self._state).st_nlink

    def file(self, name: object, suffix: str) -> str:
        return f"{self.path}/{name}{suffix}"

    def open(self, name: object, suffix: str) -> int:
        """Return a descriptor for appending to a file that only this user can read."""
        return os.open(self.file(name, suffix), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def append(self, name: object, suffix: str, data: bytes | bytearray) -> None:
        descriptor = self.open(name, suffix)
        try:
            write_all(descriptor, data)
        finally:
            os.close(descriptor)

    def read(self, name: object, suffix: str, start: int, end: int) -> bytes:
        with open(self.file(name, suffix), "rb") as file:
            file.seek(start)
            return file.read(end - start)

    def delete(self, name: object, suffix: str) -> None:
        with suppress(OSError):
            os.unlink(self.file(name, suffix))

    def sizes(self, suffix: str) -> dict[str, int]:
        """Return the size of each file that has this suffix, by the rest of its name."""
        return {name.removesuffix(suffix): size for name, size in _sizes(self.path) if name.endswith(suffix)}

    def save(self, state: dict[str, Any]) -> None:
        data = framed(self.sender, orjson.dumps(state))
        if data != self._saved and os.pwrite(self._state, data, 0) < len(data):
            raise OSError("the state was written in part")
        self._saved = data

    def load(self) -> dict[str, Any]:
        data = os.pread(self._state, os.fstat(self._state).st_size, 0)
        _, payload = next(frames(self.sender, data), (0, None))
        return dict(orjson.loads(payload)) if payload else {}

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.unlock()

    def unlock(self) -> None:
        state, self._state = self._state, -1
        if state >= 0:
            os.close(state)


def senders_in(shared: str | None) -> list[str]:
    """Return the folders of all senders, alive or dead."""
    with suppress(OSError):
        names = os.listdir(shared) if shared else []
        return [f"{shared}/{name}" for name in names if _NAME.fullmatch(name)]
    return []


def bytes_in(folder: str) -> int:
    return sum(size for name, size in _sizes(folder) if name != _STATE)


def _sizes(folder: str) -> Iterator[tuple[str, int]]:
    """Yield each file's name and size. Its owner may delete a file, or the folder, at any moment."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                yield entry.name, entry.stat().st_size


def _unlock_all() -> None:
    """A child that kept its copy of a lock would make a dead parent look alive."""
    for spool in list(_locked):
        spool.unlock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
