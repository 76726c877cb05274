"""Finds any of many texts as a whole word, in a time that doesn't grow with their number."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from urllib.parse import quote_plus

_RUNS = bytes(byte if bytes([byte]).isalnum() else ord(" ") for byte in range(256))
_WHOLE = rb"(?<![A-Za-z0-9_])(?<![A-Za-z0-9][.-])%b(?![A-Za-z0-9_]|[.-][A-Za-z0-9])"
_ESCAPED_SPACE = re.compile(rb"\\[nrt]")


def _runs(text: bytes) -> list[bytes]:
    """Return the runs of letters and digits in the text, and the empty run, which every text has."""
    return [*text.translate(_RUNS).split(), b""]


class Words:
    def __init__(self, texts: Iterable[str]) -> None:
        """Each text is also found as JSON or a URL escapes it."""
        self._texts = {
            one.encode(): text for text in texts for one in (json.dumps(text)[1:-1], quote_plus(text), text)
        }
        counts = Counter(run for word in self._texts for run in _runs(word))
        self._by_rarest_run: dict[bytes, list[bytes]] = defaultdict(list)
        for word in self._texts:
            self._by_rarest_run[min(_runs(word), key=lambda run: (not run, counts[run]))].append(word)

    def may_be_in(self, text: bytes) -> bool:
        return not self._by_rarest_run.keys().isdisjoint(_runs(text))

    def found_in(self, text: bytes) -> Iterator[str]:
        """Yield the texts that stand in this one as whole words."""
        for form in {text, _ESCAPED_SPACE.sub(b" ", text)}:
            for run in self._by_rarest_run.keys() & _runs(form):
                for word in self._by_rarest_run[run]:
                    if word in form and re.search(_WHOLE % re.escape(word), form):
                        yield self._texts[word]
