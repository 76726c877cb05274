"""The quick way to an example. A property test holds it to `decode_as`."""

import os

import msgspec
import pybase64

from inferlog.schemas.json_text import check_text
from inferlog.schemas.limits import MAX_MESSAGE_BYTES
from inferlog.schemas.messages.example import Example, Structured

_KEY = b'"base64"'
_KEY_WITHIN = 512  # searching all of a long list of numbers would cost more than it saves
_WORTHWHILE = 1024
# No producer can know these bytes, so where they come out is where they were put in.
_MARK = os.urandom(18)
_MARK_TEXT = pybase64.b64encode(_MARK)


class ExampleDecoder:
    def __init__(self, kind: type[Example]) -> None:
        self._decode = msgspec.json.Decoder(kind).decode

    def decode(self, text: bytes) -> Example | None:
        """None for text that is within the limits and needs `decode_as`, if only to say what is wrong."""
        if _WORTHWHILE < len(text) <= MAX_MESSAGE_BYTES and (example := self._packed(text)):
            return example
        check_text(text)
        try:
            return self._decode(text)
        except msgspec.DecodeError:
            return None

    def _packed(self, text: bytes) -> Example | None:
        """Packed features go past the JSON parser, to a base64 decoder that is ten times as fast."""
        key = text.find(_KEY, 0, _KEY_WITHIN)
        if key < 0:
            return None
        start = text.find(b'"', key + len(_KEY)) + 1
        stop = text.find(b'"', start)
        if stop - start < _WORTHWHILE:
            return None
        rest = text[:start] + _MARK_TEXT + text[stop:]
        try:
            check_text(rest)
            example = self._decode(rest)
            features = example.features
            if type(features) is Structured and features.base64 == _MARK:
                features.base64 = pybase64.b64decode(text[start:stop], None, True)
                return example
        except ValueError:  # as for an escaped slash
            pass
        return None
