"""What msgspec leaves unchecked in the JSON that it skips, and the tokens that it refuses."""

import codecs
import re

import msgspec
import numpy as np

from inferlog.schemas.errors import DataError
from inferlog.schemas.limits import MAX_DEPTH, MAX_MESSAGE_BYTES, MAX_PARTS, MAX_REPLACEMENTS, MAX_VALUES

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]},"'))
_HIGH, _LOW = rb"\\u[dD][89abAB]\w\w", rb"\\u[dD][c-fC-F]\w\w"
_LONE_SURROGATE = re.compile(rb"\\u[dD](?:[89abAB]\w\w(?!%b)|[c-fC-F]\w\w(?<!%b.{6}))" % (_LOW, _HIGH))
_PIECE = 2**20
_CHECKED_TOGETHER, _SHORT_BYTES = 8, 2**14
_QUOTE, _BACKSLASH = b'"\\'
_validate = msgspec.json.Decoder(msgspec.Raw).decode


class PastLimit(DataError):
    """Input that may be sound, but would cost too much."""


def check_text(text: bytes) -> None:
    """Refuse text that is too long, holds too many values, is nested too deeply or is not UTF-8."""
    size = len(text)
    if size > MAX_MESSAGE_BYTES:
        raise PastLimit(f"the message has {size} bytes; the limit is {MAX_MESSAGE_BYTES}")
    # Deleting runs at memchr's speed, several times faster than bytes.count.
    if size > MAX_PARTS or size - len(text.replace(b"[", b"").replace(b"{", b"")) > MAX_DEPTH:
        _check_structure(text)
    if not text.isascii() and (at := first_bad_byte(text)) is not None:
        raise DataError(f"the text is not UTF-8 (byte {at})")


def check_texts(texts: list[bytes]) -> None:
    """Do `check_text` for each. A few short texts usually pass its quick tests even when they are joined."""
    for start in range(0, len(texts), _CHECKED_TOGETHER):
        size = len(joined := b"".join(some := texts[start : start + _CHECKED_TOGETHER]))
        is_short_ascii = size < _SHORT_BYTES and joined.isascii()
        if not is_short_ascii or size - len(joined.replace(b"[", b"").replace(b"{", b"")) > MAX_DEPTH:
            for text in some:
                check_text(text)


def _check_structure(text: bytes) -> None:
    """Counts without building: parsed JSON takes up to a hundred times its text."""
    marks = _masked(text).translate(None, _NOT_STRUCTURE)
    parts = marks.count(b'"') // 2
    if parts <= MAX_PARTS:
        marks = b"".join(marks.split(b'"')[::2])
        if b"[" * (MAX_DEPTH + 1) in marks[:_PIECE]:
            raise PastLimit(f"the JSON is nested more than {MAX_DEPTH} deep")
        parts += marks.count(b"[") + marks.count(b"{")
    if parts > MAX_PARTS:
        raise PastLimit(f"the JSON is past the limit of {MAX_PARTS} lists, objects and strings")
    if marks.count(b",") >= MAX_VALUES:
        raise PastLimit(f"the JSON is past the limit of {MAX_VALUES} values")
    steps = marks.translate(_STEPS, b",")[: 2 * MAX_PARTS]  # any more brackets than that are unmatched
    if np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise PastLimit(f"the JSON is nested more than {MAX_DEPTH} deep")


def first_bad_byte(text: bytes) -> int | None:
    """Piece by piece, since one emoji makes a Python string four bytes a letter."""
    at = 0
    try:
        while at < len(text):
            at += codecs.utf_8_decode(text[at : at + _PIECE], None, at + _PIECE >= len(text))[1]
    except UnicodeDecodeError as error:
        return at + error.start
    return None


def _masked(text: bytes) -> bytes:
    """Every quote that is left bounds a string. No valid JSON has the bytes that stand in."""
    return text.replace(b"\\\\", b"\0\0").replace(b'\\"', b"\0\1") if b"\\" in text else text


def unmasked(text: bytes) -> bytes:
    """Byte for byte, since one byte is found many times faster than two."""
    return text.replace(b"\0", b"\\").replace(b"\1", b'"')


def split_strings(text: bytes) -> list[bytes]:
    """By turns what lies between strings and what is in them, to be read through `unmasked`."""
    return _masked(text).split(b'"')


def quote_positions(text: bytes) -> list[int]:
    """Return the position of each quote that opens or closes a string in valid JSON."""
    quotes, at = [], -1
    while (at := text.find(_QUOTE, at + 1)) >= 0:
        if text[at - 1] != _BACKSLASH:
            quotes.append(at)
        elif text[at - 2] == _BACKSLASH:  # the backslash may itself be escaped
            return quote_positions(_masked(text))
    return quotes


def has_non_finite(text: bytes) -> bool:
    return b"NaN" in text or b"Infinity" in text


def null_non_finite(text: bytes) -> tuple[bytes, int]:
    """Replace bare NaN and Infinity tokens by null, and count them."""
    pieces = split_strings(text)
    bare = b'"'.join(pieces[::2])
    count = bare.count(b"NaN") + bare.count(b"Infinity")
    if not count or count > MAX_VALUES:  # so many have no commas between them
        return text, 0
    for token in (b"NaN", b"-Infinity", b"Infinity"):
        bare = bare.replace(token, b"null")
    pieces[::2] = bare.split(b'"')
    return unmasked(b'"'.join(pieces)), count


def mended(text: bytes) -> tuple[bytes, int]:
    """Checked text, less what other JSON writers allow themselves, and the count of non-finite values."""
    text = text.removeprefix(codecs.BOM_UTF8)
    if b"\0" in text or b"\1" in text:
        return text, 0
    if b"\\ud" in text or b"\\uD" in text:
        # Half an emoji is what is left when JavaScript or Java cuts a string short.
        text, halves = _LONE_SURROGATE.subn(rb"\\ufffd", _masked(text), MAX_REPLACEMENTS + 1)
        if halves > MAX_REPLACEMENTS:
            raise PastLimit(f"the text is past the limit of {MAX_REPLACEMENTS} halves of surrogate pairs")
        text = unmasked(text)
    return null_non_finite(text) if has_non_finite(text) else (text, 0)


def sound_json(text: bytes) -> tuple[bytes, int]:
    """Strict JSON within the limits, and the count of values that became null. Raises if it is no JSON."""
    check_text(text)
    non_finite = 0
    try:
        _validate(text)
    except msgspec.DecodeError:
        text, non_finite = mended(text)
        _validate(text)
    return text.strip(), non_finite


def on_one_line(text: bytes) -> bytes:
    """In valid JSON a line break can only lie between tokens."""
    return text.replace(b"\n", b" ").replace(b"\r", b" ")
