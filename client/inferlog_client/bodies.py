"""The bodies of calls that are under way, in a bounded amount of memory however many calls there are."""

from dataclasses import dataclass

from .backlog import Backlog
from .halves import Body
from .pieces import MAX_WHOLE_BYTES
from .spool import BODY

# So much of a body may always stay in memory, lest each token of a stream cost a write.
SMALL_BYTES = 2**14


@dataclass
class Room:
    """The memory that all bodies of a recorder share."""

    max_bytes: int
    used: int = 0


class SpillingBody(Body):
    """A body that moves to the spool when the room is used up. If the disk fails too, it is left out.

    Reading it back raises OSError if its file has been changed.
    """

    __slots__ = ("_backlog", "_counted", "_name", "_room", "_spilled")

    def __init__(self, limit: int, room: Room, backlog: Backlog, name: str) -> None:
        super().__init__(limit)
        self._room, self._backlog, self._name = room, backlog, name
        self._counted = self._spilled = 0

    def add(self, chunk: bytes) -> None:
        super().add(chunk)
        room = self._room
        # Once the spool is half full, what is left of it is for calls, and not for large bodies.
        if self.limit >= self.size > MAX_WHOLE_BYTES and not self._backlog.has_room(self.size, 0.5):
            self.limit = 0
            super().add(b"")
        elif room.used + len(chunk) > room.max_bytes and len(self.data) > SMALL_BYTES:
            if self._backlog.store(self._name, BODY, self.data):
                self._spilled, self.data = self._spilled + len(self.data), bytearray()
            else:
                self.limit = 0
                super().add(b"")
        room.used += len(self.data) - self._counted
        self._counted = len(self.data)

    def kept(self) -> bytes:
        if not self._spilled or self._hash:
            return bytes(self.data)
        assert self._backlog.spool
        if len(start := self._backlog.spool.read(self._name, BODY, 0, self._spilled)) < self._spilled:
            raise OSError("a body's file is too short")
        return start + self.data

    def discard(self) -> None:
        self._room.used -= self._counted
        if self._spilled or not self.limit:
            self._backlog.discard(self._name, BODY, self._spilled)
        self.data, self._counted, self._spilled = bytearray(), 0, 0
