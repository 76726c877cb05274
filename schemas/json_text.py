"""What msgspec leaves unchecked in the JSON that it skips, and the tokens that it refuses."""

import re

import numpy as np

from inferlog.schemas.errors import DataError
from inferlog.schemas.limits import MAX_DEPTH, MAX_MESSAGE_BYTES

# The closing quote is optional so that an unclosed string is scanned once, not once per quote in it.
_STRING = rb'"(?:[^"\\]++|\\.)*+"?'
_STRINGS = re.compile(_STRING, re.DOTALL)
_STRING_OR_NON_FINITE = re.compile(_STRING + rb"|(NaN|-?Infinity)", re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def check_text(text: bytes) -> None:
    """Refuse text that is too long, nested too deeply or not UTF-8."""
    size = len(text)
    if size > MAX_MESSAGE_BYTES:
        raise DataError(f"the message has {size} bytes; the limit is {MAX_MESSAGE_BYTES}")
    # Deleting runs at memchr's speed, several times faster than bytes.count.
    if size - len(text.replace(b"[", b"").replace(b"{", b"")) > MAX_DEPTH and _depth(text) > MAX_DEPTH:
        raise DataError(f"the JSON is nested more than {MAX_DEPTH} deep")
    if not text.isascii():
        try:
            text.decode()
        except UnicodeDecodeError as error:
            raise DataError(f"the text is not UTF-8 (byte {error.start})") from None


def _depth(text: bytes) -> int:
    steps = _STRINGS.sub(b"", text).translate(_STEPS, _NOT_BRACKETS)
    return int(np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0))


def has_non_finite(text: bytes) -> bool:
    return b"NaN" in text or b"Infinity" in text


def null_non_finite(text: bytes) -> tuple[bytes, int]:
    """Replace bare NaN and Infinity tokens by null, and count them."""
    count = 0

    def replace(match: re.Match[bytes]) -> bytes:
        nonlocal count
        if match[1] is None:
            return match[0]
        count += 1
        return b"null"

    return _STRING_OR_NON_FINITE.sub(replace, text), count
