"""Joins the pieces of text in a stream whose format is not known.

A match for scrubbing or masking can span several pieces. Where the stream stays a list of events, the changed
text is stored whole in the first of its events.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any

from inferlog.schemas.calls.body import REQUEST, RESPONSE, Body, decode_value, encode, raw
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.protocols import splits

_Path = tuple[str | int, ...]


def has_stream(call: Call) -> bool:
    """Return whether the outputs are such a stream. JSON lines that answer a batch are its rows instead."""
    return call.outputs.is_stream and not (
        call.outputs.is_list and splits(call.request, REQUEST, Body({}), call.rows_from)
    )


class StreamTexts:
    """The texts that a stream of no known format spreads over its events, so that rules can see them whole.

    The strings at one path of all events are the pieces of a text, unless they only repeat each other.
    """

    def __init__(self, stream: Body) -> None:
        self._stream = stream
        self._events = decode_value(stream.members.get(RESPONSE.nameless, b"[]"))
        by_path: dict[_Path, list[tuple[Any, Any]]] = defaultdict(list)
        for event in self._events:
            for path, holder in _strings(event, ()):
                by_path[path].append((holder, path[-1]))
        self._texts = [own for own in by_path.values() if len({holder[key] for holder, key in own}) > 1]

    def pieces(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each text's key and its pieces."""
        return ((str(own[0][1]), [holder[key] for holder, key in own]) for own in self._texts)

    def rewrite(self, change: Callable[[bytes], bytes | None], spared: Container[str] = ()) -> None:
        """Pass all texts through `change` as one JSON list, but for those that have a piece in `spared`."""
        texts = [
            {key: None if any(map(spared.__contains__, own)) else "".join(own)} for key, own in self.pieces()
        ]
        if changed := change(encode(texts)):
            pairs = zip(texts, decode_value(changed), strict=True)
            self.replace([None if new == old else new.popitem()[1] for old, new in pairs])

    def replace(self, texts: list[str | None]) -> None:
        """Put each new text whole into its first event, and empty the others. None leaves a text alone."""
        for own, text in zip(self._texts, texts, strict=True):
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
