"""Erases labels and dead letters, by the calls that they belong to and by what they mention."""

import itertools
from contextlib import suppress
from typing import Any

import msgspec

from inferlog.pipeline.admin.erasure.search import Cleaned, FileKind, Search, compressed, lines_in
from inferlog.pipeline.store.layout import file_origin
from inferlog.pipeline.streams import DEAD_LETTERS, LABELS
from inferlog.schemas.calls.body import REQUEST, RESPONSE, decode_value, encode
from inferlog.schemas.calls.protocols import read_body
from inferlog.schemas.calls.text import is_text
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.dead_letter import DeadLetter, from_content
from inferlog.schemas.inflate import inflated
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.json_text import split_strings, unmasked
from inferlog.schemas.messages.half import is_half
from inferlog.schemas.messages.label import decode_stored, encode_label

_decode = msgspec.json.Decoder(DeadLetter).decode


class Labels(FileKind):
    folder = LABELS.name

    def __init__(self, search: Search) -> None:
        super().__init__(search)
        self._ids = search.ids() | search.target.texts

    def count(self, file: File, data: bytes) -> int | None:
        return sum(self._without(line) != line for line in lines_in(file, data)) or None

    def clean(self, file: File, data: bytes) -> Cleaned:
        return compressed(file, filter(None, map(self._without, lines_in(file, data))))

    def _without(self, line: bytes) -> bytes:
        """Return the line without the labels to erase, which is empty if none is left."""
        search, label = self._search, decode_stored(line)
        call = label.model, label.id
        if not search.covers(label.model):
            return line
        if label.id in self._ids:
            if label.id in self._target.texts and call not in search.namesakes:
                return b""
            size = search.batch_sizes.get(call)
            if size and label.row is not None:
                if (*call, label.row) in search.calls:
                    return b""
            elif size:
                if not (isinstance(label.label, list) and len(label.label) == size):
                    return b""
                # The other rows of the batch keep their labels, and so their positions.
                items = enumerate(label.label)
                label.label = [None if (*call, row) in search.calls else item for row, item in items]
                if all(item is None for item in label.label):
                    return b""
                line = encode_label(label)
        return b"" if self._target.may_be_in(line) and self._has_value(label.label) else line

    def _has_value(self, label: Any) -> bool:
        """Return whether a value is in the label's text, or in a member that has the field's name.

        A number elsewhere doesn't count, since a price may well equal someone's id.
        """
        target, texts = self._target, unmasked(b" ".join(split_strings(encode(label))[1::2]))
        if target.is_mentioned(texts):
            return True
        return any(map(target.is_value, target.found_in({"request": {"": label}}, anywhere=True)))


class DeadLetters(FileKind):
    """No reader could make sense of these records, so they are searched more widely than logs."""

    folder = DEAD_LETTERS

    def __init__(self, search: Search) -> None:
        super().__init__(search)
        self._calls = {(model, call_id) for model, call_id, _ in search.calls}
        self._ids = search.ids()
        self._longer = [text.encode() for text in search.target.texts if len(text) > 3]

    def takes(self, file: File) -> bool:
        return file_origin(file.path) is not None

    def count(self, file: File, data: bytes) -> int | None:
        for line in lines_in(file, data):
            if (key := _pair_key(letter := _decode(line))) and self._holds(letter):
                self._search.pairs.add(key)
        return sum(map(self._is_erased, lines_in(file, data))) or None

    def clean(self, file: File, data: bytes) -> Cleaned:
        return compressed(file, itertools.filterfalse(self._is_erased, lines_in(file, data)))

    def _is_erased(self, line: bytes) -> bool:
        letter = _decode(line)
        return _pair_key(letter) in self._search.pairs or self._holds(letter)

    def _holds(self, letter: DeadLetter) -> bool:
        headers = {name: from_content(content) or b"" for name, content in letter.headers}
        target, parts = self._target, [from_content(letter.key) or b"", *headers.values()]
        if any(target.is_value(part.decode(errors="replace")) for part in parts):
            return True
        if any(map(target.is_mentioned, [*parts, letter.detail.encode()])):
            return True
        facts = _members(headers.get("ce_call", b""), {}) or {}
        data = from_content(letter.value) or b""
        with suppress(DataError):
            data = inflated(data, str(facts.get("content_encoding")), cut_off=True)
        if self._is_in(facts):
            return True
        if (members := _members(data, headers)) is not None:
            spellings = (data, encode(members))
            return self._is_in(members) or any(map(target.is_mentioned, spellings))
        # In protobuf the bytes around a text can be letters, and UTF-16 has zeros between them.
        bare = b"" if is_text(data) else data.replace(b"\0", b"")
        return target.is_mentioned(data, distinct_only=False) or (
            bool(bare) and any(text in bare for text in self._longer)
        )

    def _is_in(self, members: dict[str, Any]) -> bool:
        target = self._target
        if type(call_id := members.get("id")) in (str, int):
            by_id = target.field == "id" or "model" not in members  # as an example has none
            call = str(members.get("model")), str(call_id)
            if (by_id and str(call_id) in self._ids) or call in self._calls:
                return True
        return any(map(target.is_value, target.found_in({"request": members}, anywhere=True)))


def _members(data: bytes, headers: dict[str, bytes]) -> dict[str, Any] | None:
    """Decode a body in any format. Return None if it has no named fields."""
    side = RESPONSE if headers.get("ce_type", b"").endswith(b"response") else REQUEST
    try:
        body = read_body(data, side, headers.get("content-type", b"").decode("latin-1"))
        members: dict[str, Any] = decode_value(encode(body.members))
    except (DataError, msgspec.DecodeError, RecursionError):
        return None
    is_nameless = members.keys() == {side.nameless} and not (body.text or body.is_list)
    return None if is_nameless else members


def _pair_key(letter: DeadLetter) -> bytes | None:
    """Return the key that both halves of a captured call have, or None for another record."""
    headers = [(name, from_content(content)) for name, content in letter.headers]
    return dict(headers).get("ce_id") if is_half(headers) else None
