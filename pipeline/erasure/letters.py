"""Dead letters. They are what no reader could make sense of, so they are searched more widely than logs."""

import io
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from inferlog.pipeline.erasure.place import Cleaned, Search, lines_in, packed
from inferlog.pipeline.erasure.target import opened, values_at
from inferlog.pipeline.store.compression import decompressed
from inferlog.pipeline.store.layout import file_origin
from inferlog.pipeline.streams import DEAD_LETTERS
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.dead_letter import DeadLetter, from_content
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.limits import MAX_MESSAGE_BYTES
from inferlog.schemas.messages.half import is_half

_decode = msgspec.json.Decoder(DeadLetter).decode


class DeadLetters:
    folder = DEAD_LETTERS

    def __init__(self, search: Search) -> None:
        self._search, self._target = search, search.target
        self._calls = {(model, call_id) for model, call_id, _ in search.calls}

    def takes(self, file: File) -> bool:
        return file_origin(file.path) is not None

    def count(self, file: File, data: bytes) -> int | None:
        for line in lines_in(file, data):
            if (key := _pair_key(letter := _decode(line))) and self._holds(letter):
                self._search.pairs.add(key)
        return sum(map(self._goes, lines_in(file, data))) or None

    def clean(self, file: File, data: bytes) -> Cleaned:
        return packed(file, itertools.filterfalse(self._goes, lines_in(file, data)))

    def _goes(self, line: bytes) -> bool:
        letter = _decode(line)
        return _pair_key(letter) in self._search.pairs or self._holds(letter)

    def _holds(self, letter: DeadLetter) -> bool:
        headers = {name: from_content(content) or b"" for name, content in letter.headers}
        key, value = from_content(letter.key) or b"", from_content(letter.value) or b""
        with suppress(DataError), decompressed(io.BytesIO(value), "") as content:
            value = content.read(MAX_MESSAGE_BYTES)
        target, parts = self._target, [key, *headers.values()]
        if any(target.is_value(part.decode(errors="replace")) or target.is_mentioned(part) for part in parts):
            return True
        return any(map(self._is_in, [value, *([headers["ce_call"]] if "ce_call" in headers else [])]))

    def _is_in(self, body: bytes) -> bool:
        target = self._target
        try:
            text = body.decode("utf-8-sig")
        except UnicodeDecodeError:  # in protobuf, the bytes around a text can be letters
            return any(len(word) > 3 and word.encode() in body for word in target.texts)
        if (node := opened(text)) is text:
            return target.is_mentioned(body, distinct_only=False)
        if type(node) is dict and type(call_id := node.get("id")) in (str, int):
            is_given = target.field == "id" and target.is_value(call_id)
            if is_given or (str(node.get("model")), str(call_id)) in self._calls:
                return True
        found = (
            (value for one in _objects(node) for value in values_at(one, target.path)) if target.path else ()
        )
        return target.is_mentioned(body) or any(map(target.is_value, found))


def _pair_key(letter: DeadLetter) -> bytes | None:
    """Both halves of a captured call have it."""
    headers = [(name, from_content(content)) for name, content in letter.headers]
    return dict(headers).get("ce_id") if is_half(headers) else None


def _objects(node: Any) -> Iterator[Any]:
    """At any depth."""
    waiting = [node]
    while waiting:
        node = opened(waiting.pop())
        if type(node) is dict:
            yield node
            waiting += node.values()
        elif type(node) is list:
            waiting += node
