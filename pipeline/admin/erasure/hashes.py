"""Hashes of erased values, and the search that finds such a value in a text again by its hash alone."""

import hmac
import json
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

import numpy as np

from inferlog.agents.logs.redaction import pseudonymiser
from inferlog.schemas.tensor import Array

_IS_ALNUM = np.array([bytes([byte]).isalnum() for byte in range(256)])
_ESCAPES = re.compile(rb'(?:\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt]))+')
_MAX_ESCAPE_LEVELS = 6
_MASK = 2**20 - 1  # of a checksum


class Hasher:
    """Hashes texts under an HMAC key, which may be empty, and a salt.

    A hash reads `length-checksum-digest`. The checksum adds up a keyed weight for each byte, so it can be
    had for every position in a text at once, and only a few places need the slow digest.
    """

    def __init__(self, key: bytes, salt: str) -> None:
        self.salt = salt
        # Under the key itself, a digest would be the pseudonym that the logs have.
        self._digest = pseudonymiser(hmac.digest(key, salt.encode(), "sha256"))
        self._weights = [int(self._digest(b"\xff%c" % byte)[:8], 16) for byte in range(256)]
        self.key_check = self._digest(b"")[:32] if key else ""

    def hash(self, text: str) -> str:
        data = text.encode()
        return f"{len(data)}-{sum(map(self._weights.__getitem__, data)) & _MASK}-{self._digest(data)[:32]}"

    def running_checksums(self, octets: Array) -> Array:
        """Return the sums of the first 0, 1, 2, … weights. A difference of two gives a slice's checksum."""
        sums = np.zeros(len(octets) + 1, np.uint32)
        np.array(self._weights, np.uint32).take(octets).cumsum(out=sums[1:])
        return sums


class Finder:
    """Finds the texts that have certain hashes. Each hash is wanted only in records up to some time."""

    def __init__(self, hasher: Hasher) -> None:
        self._hasher, self._hashes = hasher, set[str]()
        self._by_length: dict[int, tuple[int, Array]] = {}  # the latest time, and a flag for each checksum

    def __bool__(self) -> bool:
        return bool(self._hashes)

    def add(self, hashed: str, until_ms: int) -> None:
        length, checksum = map(int, hashed.split("-")[:2])
        latest, is_wanted = self._by_length.get(length) or (until_ms, np.zeros(_MASK + 1, bool))
        is_wanted[checksum] = True
        self._hashes.add(hashed)
        self._by_length[length] = max(latest, until_ms), is_wanted

    def find(self, text: bytes, since_ms: int, in_words: bool = False) -> dict[str, str]:
        """Return what the text has of the wanted values, by hash, also where JSON or a URL escapes them.

        `since_ms` is the time of its oldest record. With `in_words`, letters and digits may touch a value.
        """
        tables = {size: one for size, (until, one) in list(self._by_length.items()) if until >= since_ms}
        candidates: set[bytes] = set()
        for reading in _readings(text) if tables else ():
            octets = np.frombuffer(reading, np.uint8)
            sums = self._hasher.running_checksums(octets)
            is_alnum = np.zeros(len(octets), bool) if in_words else _IS_ALNUM.take(octets)
            starts = np.flatnonzero(np.append(True, ~is_alnum))
            may_end = np.append(~is_alnum | (octets == ord("0")), True)  # 1.5 may be written as 1.50
            before = sums[starts]
            for size, is_wanted in tables.items():
                fitting = starts.searchsorted(len(sums) - size)
                checksums = (sums[size:].take(starts[:fitting]) - before[:fitting]) & _MASK
                hits = starts[:fitting][is_wanted.take(checksums)]
                candidates.update(reading[at : at + size] for at in hits[may_end[hits + size]].tolist())
        texts = (one.decode(errors="replace") for one in candidates)
        return {hashed: one for one in texts if (hashed := self._hasher.hash(one)) in self._hashes}


def _readings(text: bytes) -> Iterator[bytes]:
    """Yield the text with one level of JSON's escapes after another undone, each also read as a URL."""
    for _ in range(_MAX_ESCAPE_LEVELS):
        yield text
        if b"%" in text or text.count(b"+") > text.count(b'+00"'):  # which ends the time in a flat line
            yield unquote_to_bytes(text.replace(b"+", b" "))
        if b"\\" not in text:
            return
        text, count = _ESCAPES.subn(
            lambda found: json.loads(b'"%b"' % found[0]).encode(errors="replace"), text
        )
        if not count:
            return
