"""The texts that a stream of no known form spreads over its events, so that rules can see them whole."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from inferlog.schemas.calls.body import Body, decode_value, raw
from inferlog.schemas.calls.protocols.wire import RESPONSE

_Path = tuple[str | int, ...]


class Pieces:
    """A text is the strings at one path of all events, unless they only repeat each other."""

    def __init__(self, stream: Body) -> None:
        self._stream = stream
        self._events = decode_value(stream.members.get(RESPONSE.nameless, b"[]"))
        by_path: dict[_Path, list[tuple[Any, Any]]] = defaultdict(list)
        for event in self._events:
            for path, holder in _strings(event, ()):
                by_path[path].append((holder, path[-1]))
        self._places = [own for own in by_path.values() if len({holder[key] for holder, key in own}) > 1]

    def texts(self) -> Iterator[tuple[str, list[str]]]:
        """Each one's key and pieces."""
        return ((str(own[0][1]), [holder[key] for holder, key in own]) for own in self._places)

    def replace(self, texts: list[str | None]) -> None:
        """Each text then stands whole in its first event. None is for one to leave alone."""
        for own, text in zip(self._places, texts, strict=True):
            for number, (holder, key) in enumerate(own if text is not None else ()):
                holder[key] = "" if number else text
        if any(text is not None for text in texts):
            self._stream.members[RESPONSE.nameless] = raw(self._events)


def _strings(holder: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if type(holder) in (dict, list):
        for key, value in holder.items() if type(holder) is dict else enumerate(holder):
            if type(value) is str:
                yield (*path, key), holder
            elif type(value) in (dict, list):
                yield from _strings(value, (*path, key))
