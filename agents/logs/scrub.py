"""Replaces what looks like personal data in text. RE2 takes linear time, whatever the pattern."""

import itertools
import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec
import re2
from msgspec import Raw

from inferlog.schemas.calls.body import decode_items, encode
from inferlog.schemas.json_text import PastLimit, split_strings, unmasked
from inferlog.schemas.limits import MAX_REPLACEMENTS, MAX_SCRUBBED_BYTES

Kind = Literal["email", "phone", "card", "ip"]
_LETTER = (
    r"\w\x{c0}-\x{24f}\x{370}-\x{52f}"  # Latin, Greek and Cyrillic; other scripts have no spaces to end on
)
_OCTET, _GROUP = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)", r"[0-9a-fA-F]{1,4}"
# In the order in which they are tried, as a phone number's pattern is the loosest.
KINDS: dict[Kind, str] = {
    "email": rf"[{_LETTER}][{_LETTER}.%+'-]*@(?:[{_LETTER}-]+\.)+[{_LETTER}]{{2,}}",
    "card": r"\b[2-6]\d{3}(?:\d{9,15}|(?:[ -]\d{4}){3}|[ -]\d{6}[ -]\d{4,5})\b",
    "ip": rf"\b(?:(?:{_OCTET}\.){{3}}{_OCTET}|(?:{_GROUP}:){{7}}{_GROUP}|(?:{_GROUP}:)+(?::{_GROUP})+)\b",
    "phone": r"\+[1-9](?:[ .()-]{0,2}\d){7,14}\b|(?:\(\d{3}\) ?|\b\d{3}[ .-])\d{3}[ .-]\d{4}\b"
    r"|\b0\d{1,4}[ /]\d{3,4} ?\d{3,4}\b|\b0\d(?:[ .]\d\d){4}\b",
}
# All strings are searched as one text. No pattern matches a byte that isn't UTF-8, so no match spans two
# of them, and the line breaks let ^ and $ find their ends.
_BETWEEN = b"\n\xff\n"
# In text that was itself escaped, such as cut JSON, the n of \n would pass for a part of the next word. So
# another byte that isn't UTF-8 is put after it while our own patterns are searched.
_ESCAPED_BREAK, _BREAK = re.compile(rb"\\[nrt]"), b"\xfe"
_MAX_DEPTH = 2  # of JSON in strings
# Keys whose strings are bytes in disguise, which a replacement would only damage.
_ENCODED = (b"base64", b"b64", b"embedding", b"sha256")
_BASE64 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/=-_"
_DATA_URL, _LONG = re.compile(rb"data:[\w.+/-]{1,100};base64,"), 2**12
_decode_strings = msgspec.json.Decoder(list[str]).decode


def compile_pattern(text: str) -> Any:
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        pattern = re2.compile(f"(?m){text}".encode(), options)
    except re2.error as error:
        raise ValueError(f"not a pattern in RE2's syntax: {error.args[0].decode()}") from None
    if pattern.search(b""):
        raise ValueError("the pattern matches empty text")
    return pattern


class _Rule(NamedTuple):
    label: str
    pattern: Any
    mark: bytes
    confirms: Callable[[bytes], bool] = bool


class Scrubber:
    def __init__(self, kinds: Collection[Kind], patterns: Iterable[Mapping[str, str] | list[str]]) -> None:
        """`patterns` has the `scrub_patterns` of each table: a list, or patterns by their names."""
        named: list[tuple[str, str, str]] = []
        numbers = itertools.count(1)
        for own in patterns:
            if isinstance(own, list):
                named += [(f"pattern {next(numbers)}", "redacted", text) for text in own]
            else:
                named += [(name, name, text) for name, text in own.items()]
        named += [(kind, kind, text) for kind, text in KINDS.items() if kind in kinds]
        self._rules = [
            _Rule(f"scrub:{name}", compile_pattern(text), f"[{mark}]".encode(), _CHECKS.get(text, bool))
            for name, mark, text in dict.fromkeys(named)
        ]
        self._first_kind = next((f"scrub:{kind}" for kind in KINDS if kind in kinds), None)
        self.labels = list(dict.fromkeys(rule.label for rule in self._rules))

    def scrubbed(
        self, text: bytes, spared: Container[bytes], matches: list[str], depth: int = 0
    ) -> bytes | None:
        """Return JSON with its strings and keys scrubbed, or None if nothing matched.

        Strings in `spared` are left alone. The label of each match's rule is added to `matches`.
        """
        pieces = split_strings(text)
        places = [
            at
            for at in range(1, len(pieces), 2)
            if pieces[at] not in spared
            and not (pieces[at - 2] in _ENCODED and _is_encoded(pieces, at))
            and not (len(pieces[at]) > _LONG and _is_long_base64(pieces[at]))
        ]
        strings = [pieces[at] for at in places]
        if sum(map(len, strings)) > MAX_SCRUBBED_BYTES:
            raise PastLimit(f"the text to scrub is past the limit of {MAX_SCRUBBED_BYTES} bytes")
        before, inner = len(matches), {}
        if b"\\" in text:
            strings = list(map(str.encode, _decode_strings(unmasked(b'["%b"]' % b'","'.join(strings)))))
            inner = self._inner_json(strings, spared, matches, depth)
        joined = _BETWEEN.join([inner.get(one, one) for one in strings] if inner else strings)
        joined = self._replaced(joined, matches)
        if len(matches) == before:
            return None
        for at, old, new in zip(places, strings, joined.split(_BETWEEN), strict=False):
            if new != old:
                pieces[at] = encode(new.decode())[1:-1]
        return unmasked(b'"'.join(pieces))

    def _inner_json(
        self, strings: list[bytes], spared: Container[bytes], matches: list[str], depth: int
    ) -> dict[bytes, bytes]:
        """Scrub the strings that are JSON with escapes of its own, as a tool's arguments are."""
        found = [one for one in strings if b"\\" in one and _is_json(one)] if depth < _MAX_DEPTH else []
        if not (found and (text := self.scrubbed(b"[%b]" % b",".join(found), spared, matches, depth + 1))):
            return {}
        return {
            old: bytes(new)
            for old, new in zip(found, decode_items(text), strict=True)
            if new != Raw(old.strip())
        }

    def _replaced(self, text: bytes, matches: list[str]) -> bytes:
        left = MAX_REPLACEMENTS
        for label, pattern, mark, confirms in self._rules:
            if label == self._first_kind:
                text = _ESCAPED_BREAK.sub(rb"\g<0>" + _BREAK, text)
            kept: list[bytes] = []
            at = 0
            for found in pattern.finditer(text):
                left -= 1
                if left < 0:
                    raise PastLimit(f"the text to scrub is past the limit of {MAX_REPLACEMENTS} matches")
                start, end = found.span()
                start += text[start - 1 : start] == b"\xff"
                end -= text[end : end + 1] == b"\xff"
                if start < end and confirms(text[start:end]):
                    kept += text[at:start], mark
                    at = end
                    matches.append(label)
            if kept:
                text = b"".join([*kept, text[at:]])
        return text.replace(_BREAK, b"")


def _is_json(text: bytes) -> bool:
    with suppress(msgspec.DecodeError, RecursionError):
        return text[:1] in b"{[" and bool(msgspec.json.decode(text, type=Raw))
    return False


def _is_encoded(pieces: list[bytes], at: int) -> bool:
    return pieces[at - 1].strip() == b":" and not pieces[at].translate(None, _BASE64)


def _is_long_base64(string: bytes) -> bool:
    """Return whether a string is a file in base64, such as a chat's picture, perhaps as a data URL."""
    start = _DATA_URL.match(string)
    return not string[start.end() if start else 0 :].translate(None, _BASE64)


def _passes_luhn(number: bytes) -> bool:
    digits = [digit - 48 for digit in number.translate(None, b" -")]
    return (sum(digits[-1::-2]) + sum(2 * digit - 9 * (digit > 4) for digit in digits[-2::-2])) % 10 == 0


_VERSION_OR_PICTURE = re.compile(
    rb".*@(?:v?\d+(?:\.(?:\d+|x)){1,2}(?:-[\w.-]+|[a-z]+\d+)?|\dx\.(?:png|jpe?g|gif|webp|svg))"
)
_DECIMAL = re.compile(rb"\+\d+\.(?:\d{5}|\d+$)")
_DOTTED_PHONE = re.compile(rb"\+[17]\.\d{10}|\+[2-9]\d{1,2}\.\d{9,11}")  # as domain registries write one
# The blocks of IPv6 that are in use: global, translated, private, local and multicast.
_IPV6_START = re.compile(rb"(?i)(?:[23]...|64|f[cd]..|fe[89c]0|ff\d.):")

# What a match must pass besides its pattern, so that lodash@4.17.21, +12.345678 and Add::Face stay.
_CHECKS: dict[str, Callable[[bytes], bool]] = {
    KINDS["email"]: lambda text: not _VERSION_OR_PICTURE.fullmatch(text),
    KINDS["card"]: _passes_luhn,
    KINDS["ip"]: lambda text: b"::" not in text or bool(_IPV6_START.match(text)),
    KINDS["phone"]: lambda text: not _DECIMAL.match(text) or bool(_DOTTED_PHONE.fullmatch(text)),
}
