"""Erases labels and dead letters, by the calls that they belong to and by what they mention."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from inferlog.client.stamps import STAMP, stamped_ms
from inferlog.pipeline.admin.erasure.search import Cleaned, Search, StreamKind, compressed, ids_in, lines_in
from inferlog.pipeline.store.layout import file_origin
from inferlog.pipeline.streams import DEAD_LETTERS, LABELS
from inferlog.schemas.calls.body import REQUEST, RESPONSE, decode_value, encode
from inferlog.schemas.calls.field_names import leads_to_item_ids
from inferlog.schemas.calls.protocols import read_body
from inferlog.schemas.calls.text import is_text
from inferlog.schemas.calls.times import parse_time
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.dead_letter import DeadLetter, from_content
from inferlog.schemas.inflate import inflated
from inferlog.schemas.journal.commit_pb2 import File
from inferlog.schemas.json_text import split_strings, unmasked
from inferlog.schemas.messages.half import is_half
from inferlog.schemas.messages.label import StoredLabel, decode_stored, encode_label

_decode = msgspec.json.Decoder(DeadLetter).decode
_OWN_TIME = re.compile(rb'"time_ms"\s*+:\s*+"?([0-9][-+:.0-9TZ]{0,40})')


class Labels(StreamKind):
    folder = LABELS.name

    def __init__(self, search: Search) -> None:
        super().__init__(search)
        self._ids = search.ids() | search.target.texts

    def count(self, file: File, data: bytes) -> int | None:
        return sum(self._without(line) != line for line in lines_in(file, data)) or None

    def clean(self, file: File, data: bytes) -> Cleaned:
        return compressed(file, filter(None, map(self._without, lines_in(file, data))))

    def matches(self, label: StoredLabel) -> bool:
        """Return whether the label, or a part of it, is to be erased."""
        return self._without(line := encode_label(label)) != line

    def _without(self, line: bytes) -> bytes:
        """Return the line without the labels to erase, which is empty if none is left."""
        search, label = self._search, decode_stored(line)
        call = label.model, label.id
        if not search.covers(label.model):
            return line
        if search.has_response(*call):
            return b""
        if label.id in self._ids:
            if label.id in self._target.texts and call not in search.namesakes and self._take(label):
                return b""
            size = search.batch_sizes.get(call)
            if size and label.row is not None:
                if (*call, label.row) in search.calls:
                    return b""
            elif size and label.item is not None:
                is_whole_call = all((*call, row) in search.calls for row in range(size))
                if is_whole_call or search.has_item(*call, label.item):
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
        has_value = self._target.may_be_in(line) and (
            self._has_value(label.label) or self._is_item(label.item)
        )
        return b"" if has_value and self._take(label) else line

    def _take(self, label: StoredLabel) -> bool:
        """Return whether the erasure reaches a label that has a value, and if so note its id."""
        search, time_ms = self._search, min(label.time_ms or 0, label.kafka_ms or 0)
        # Labels that join on a user's id share it, so one that states a later time is a new one.
        is_new = time_ms > search.until_ms and label.time_ms != label.kafka_ms and self._target.field != "id"
        if goes := not is_new and search.reaches(time_ms, label.id, label.model):
            search.note(label.id, label.model)
        return goes

    def _is_item(self, item: str | None) -> bool:
        """Return whether a label's item is one of the values. A short one must be of a field of items."""
        if item is None:
            return False
        is_of_items = leads_to_item_ids(self._target.field, bare_id=False)
        return (is_of_items and self._target.is_value(item)) or self._target.is_mentioned(item.encode())

    def _has_value(self, label: Any) -> bool:
        """Return whether a value is in the label's text, or in a member that has the field's name.

        A number elsewhere doesn't count, since a price may well equal someone's id.
        """
        target, texts = self._target, unmasked(b" ".join(split_strings(encode(label))[1::2]))
        if target.is_mentioned(texts):
            return True
        return any(map(target.is_value, target.found_in({"request": {"": label}}, anywhere=True)))


class DeadLetters(StreamKind):
    """No reader could make sense of these records, so they are searched more widely than logs."""

    folder = DEAD_LETTERS

    def __init__(self, search: Search) -> None:
        super().__init__(search)
        self._calls = {(model, call_id) for model, call_id, _ in search.calls}
        self._ids = search.ids()
        self._longer = [text.encode() for text in search.target.texts if len(text) > 3]

    @staticmethod
    def ids(file: File, data: bytes) -> Iterator[tuple[int, bytes]]:
        if letters := list(letters_in(file, data)):
            ids = (
                _fingerprint(one).encode() + b" " + ids_in(from_content(one.value) or b"") for one in letters
            )
            yield min(map(_time_of, letters)), b" ".join(ids)

    @staticmethod
    def texts(file: File, data: bytes) -> Iterator[bytes]:
        texts = bytearray()
        for letter in letters_in(file, data):
            parts, facts, body, members = _opened(letter)
            texts += b" ".join(
                [*parts, letter.detail.encode(), encode([facts, members]), body, _bare(body), b""]
            )
            if len(texts) > 2**20:
                yield bytes(texts)
                texts.clear()
        yield bytes(texts)

    def takes(self, file: File) -> bool:
        return file_origin(file.path) is not None

    def count(self, file: File, data: bytes) -> int | None:
        for letter in letters_in(file, data):
            if (key := _pair_key(letter)) and self._holds(letter):
                self._search.pairs.add(key)
        return sum(map(self._is_erased, lines_in(file, data))) or None

    def clean(self, file: File, data: bytes) -> Cleaned:
        return compressed(file, itertools.filterfalse(self._is_erased, lines_in(file, data)))

    def _is_erased(self, line: bytes) -> bool:
        letter = _decode(line)
        if is_erased := _pair_key(letter) in self._search.pairs or self._holds(letter):
            self._search.other_ids.add(_fingerprint(letter))
        return is_erased

    def _holds(self, letter: DeadLetter) -> bool:
        search, opened = self._search, _opened(letter)
        if self._is_of_a_call(opened.facts) or self._is_of_a_call(opened.members or {}):
            return True
        if search.was_erased(_fingerprint(letter)):
            return True
        return _time_of(letter) <= search.until_ms and self._has_value(opened, letter.detail)

    def _is_of_a_call(self, members: dict[str, Any]) -> bool:
        if type(call_id := members.get("id")) not in (str, int):
            return False
        by_id = self._target.field == "id" or "model" not in members  # as an example has none
        call = str(members.get("model")), str(call_id)
        return (by_id and str(call_id) in self._ids) or call in self._calls

    def _has_value(self, opened: "_Opened", detail: str) -> bool:
        target, (parts, facts, data, members) = self._target, opened
        if any(target.is_value(part.decode(errors="replace")) for part in parts):
            return True
        if any(map(target.is_mentioned, [*parts, detail.encode()])) or self._is_in(facts):
            return True
        if members is not None:
            return self._is_in(members) or any(map(target.is_mentioned, (data, encode(members))))
        bare = _bare(data)
        return target.is_mentioned(data, distinct_only=False) or any(text in bare for text in self._longer)

    def _is_in(self, members: dict[str, Any]) -> bool:
        return any(map(self._target.is_value, self._target.found_in({"request": members}, anywhere=True)))


def letters_in(file: File, data: bytes) -> Iterator[DeadLetter]:
    return map(_decode, lines_in(file, data))


class _Opened(NamedTuple):
    """A dead letter's record, decoded as far as it can be."""

    parts: list[bytes]  # its key and the values of its headers
    facts: dict[str, Any]  # what the headers of a half say about its call
    body: bytes  # its value, inflated
    members: dict[str, Any] | None  # of the body


def _headers(letter: DeadLetter) -> dict[str, bytes]:
    return {name: from_content(content) or b"" for name, content in letter.headers}


def _opened(letter: DeadLetter) -> _Opened:
    headers = _headers(letter)
    facts = _members(headers.get("ce_call", b""), {}) or {}
    data = from_content(letter.value) or b""
    with suppress(DataError):
        data = inflated(data, str(facts.get("content_encoding")), cut_off=True)
    return _Opened([from_content(letter.key) or b"", *headers.values()], facts, data, _members(data, headers))


def _bare(data: bytes) -> bytes:
    """Return binary data without its zeros, which UTF-16 has between letters, and nothing for text."""
    return b"" if is_text(data) else data.replace(b"\0", b"")


def _fingerprint(letter: DeadLetter) -> str:
    """Return what stands for a letter's id: a record that is sent again has the same key and value."""
    own = [letter.key, letter.value] if letter.value else [letter.key, letter.headers, letter.timestamp_ms]
    return hashlib.sha256(encode(own)).hexdigest()


def _time_of(letter: DeadLetter) -> int:
    """Return the earliest of the record's times: in Kafka, in its sender's spool, and by its own account."""
    times = [letter.timestamp_ms, stamped_ms(_headers(letter).get(STAMP, b"")) or letter.timestamp_ms]
    with suppress(DataError):
        if found := _OWN_TIME.search(from_content(letter.value) or b""):
            times.append(parse_time(found[1].decode()))
    return min(times)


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
