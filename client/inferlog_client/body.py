"""What a capture source keeps of a request's or a response's body."""

from hashlib import sha256
from typing import Any

from . import naming


class Body:
    """All of a body up to a limit, and past it only its size, its hash and its two ends."""

    __slots__ = ("_hash", "data", "limit", "size", "tail")

    def __init__(self, limit: int) -> None:
        self.limit, self.size, self.data, self.tail = limit, 0, bytearray(), b""
        self._hash: Any = None

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self.size <= self.limit:
            self.data += chunk
            return
        edge = naming.EDGE_BYTES
        if not self._hash:
            self._hash, self.tail = sha256(self.data), bytes(self.data[-edge:])
            self.data = (self.data[:edge] + chunk[:edge])[:edge]
        self._hash.update(chunk)
        self.tail = (self.tail + chunk[-edge:])[-edge:]

    def names(self, want_model: bool) -> tuple[Any, Any]:
        """Return the call's id and model as the body gives them, or None for each."""
        data = bytes(self.data)
        return naming.in_edges(data, self.tail) if self._hash else naming.in_body(data, want_model)

    def take(self, facts: dict[str, Any], keep: bool = True) -> bytes:
        """Return the half's value and forget it. For a body left out, add its size and hash to `facts`."""
        data, self.data = self.data, bytearray()
        if keep and not self._hash:
            return bytes(data)
        facts["size"], facts["sha256"] = self.size, (self._hash or sha256(data)).hexdigest()
        return b""
