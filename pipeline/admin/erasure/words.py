"""Finds any of many texts as a whole word, in a time that doesn't grow with their number."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

_RUNS = bytes(byte if bytes([byte]).isalnum() else ord(" ") for byte in range(256))
_WHOLE = rb"(?<![A-Za-z0-9_])(?<![A-Za-z0-9][.-])%b(?![A-Za-z0-9_]|[.-][A-Za-z0-9])"
_ESCAPED_SPACE = re.compile(rb"\\[nrt]")


def _runs(text: bytes) -> list[bytes]:
    """Of letters and digits. Every text has the empty one."""
    return [*text.translate(_RUNS).split(), b""]


class Words:
    def __init__(self, texts: Iterable[str]) -> None:
        words = {text.encode() for text in texts}
        counts = Counter(run for word in words for run in _runs(word))
        self._by_rarest_run: dict[bytes, list[bytes]] = defaultdict(list)
        for word in words:
            self._by_rarest_run[min(_runs(word), key=lambda run: (not run, counts[run]))].append(word)

    def may_be_in(self, text: bytes) -> bool:
        return not self._by_rarest_run.keys().isdisjoint(_runs(text))

    def are_in(self, text: bytes) -> bool:
        return any(
            word in form and re.search(_WHOLE % re.escape(word), form)
            for form in {text, _ESCAPED_SPACE.sub(b" ", text)}
            for run in self._by_rarest_run.keys() & _runs(form)
            for word in self._by_rarest_run[run]
        )
