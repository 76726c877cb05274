"""Replaces what looks like personal data in text. RE2 takes linear time, whatever the pattern.

Versions such as lodash@4.17.21 and decimal numbers are not matches. `scrub_patterns` given as a list have no
names, so their matches become [redacted].
"""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec
import re2
from msgspec import Raw

from inferlog.agents.logs.signs import ESCAPED_ASCII, Signs
from inferlog.schemas.calls.body import decode_items, encode
from inferlog.schemas.json_text import PastLimit, quote_positions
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
# Each match of a kind holds a match of its sign, and has no line break, quote or backslash. So RE2 only reads
# the text around the signs, which Hyperscan finds. A kind's pattern and its sign must be changed together.
_SIGNS: dict[Kind, bytes] = {
    "email": rb"@",
    "card": rb"[2-6]\d{3}[ -]?\d{4}[ -]?\d\d",
    "ip": rb"\d\.\d\d?\d?\.\d|:[0-9a-fA-F]{0,4}:[0-9a-fA-F]",
    "phone": rb"\+[1-9]|\d{3}[ .-]\d{4}|\d[ /]\d{3}|\d[ .]\d\d[ .]\d",
}
_signs, _MAX_SIGNS = Signs([*map(_SIGNS.__getitem__, KINDS), ESCAPED_ASCII]), 1024
# All strings are searched as one text. No pattern matches a byte that isn't UTF-8, so no match spans two
# of them, and the line breaks let ^ and $ find their ends.
_BETWEEN, _BETWEEN_LINES = b"\n\xff\n", b"\n\xfd\n"
# In text that was itself escaped, such as cut JSON, the n of \n would pass for a part of the next word. So
# another byte that isn't UTF-8 is put after it while our own patterns are searched.
_ESCAPED_BREAK, _BREAK = re.compile(rb"\\[nrt]"), b"\xfe"
_MAX_DEPTH = 2  # of JSON in strings
# Keys whose strings are bytes in disguise, which a replacement would only damage.
_ENCODED = (b"base64", b"b64", b"embedding", b"sha256")
_BASE64 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/=-_"
_DATA_URL, _LONG = re.compile(rb"data:[\w.+/-]{1,100};base64,"), 2**12
# A string with no such escape is written again as it was, and a match in it lies between its escapes.
_find_unusual_escape = re.compile(rb"\\[u/\\]").search
# This is in a string, since true, false and null have no such letter, and that is no pseudonym or base64.
_find_prose = re.compile(rb"[b-dg-km-qv-z][ @]").search
_BACKSLASH = ord("\\")
_Span = tuple[int, int]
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
    confirms: Callable[[bytes], bool]


def _rule(name: str, mark: str, text: str) -> _Rule:
    return _Rule(f"scrub:{name}", compile_pattern(text), f"[{mark}]".encode(), _CHECKS.get(text, bool))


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
        own_kinds = {at: (kind, kind, KINDS[kind]) for at, kind in enumerate(KINDS) if kind in kinds}
        self._patterns = [_rule(*one) for one in dict.fromkeys(named) if one not in own_kinds.values()]
        self._kinds = {at: _rule(*one) for at, one in own_kinds.items()}  # by the index of their sign
        self.labels = list(dict.fromkeys(rule.label for rule in (*self._patterns, *self._kinds.values())))

    def scrubbed(
        self, text: bytes, spared: Container[bytes], matches: list[str], depth: int = 0
    ) -> bytes | None:
        """Return JSON with its strings and keys scrubbed, or None if nothing matched.

        Strings in `spared` are left alone. The label of each match's rule is added to `matches`.
        """
        signs = None if self._patterns or len(text) > MAX_SCRUBBED_BYTES else _signs.find(text, _MAX_SIGNS)
        if signs == []:
            return None
        spans = (signs and _prose_around(text, signs)) or _spans_to_scrub(text, spared, signs)
        strings = [text[start:end] for start, end in spans]
        if sum(map(len, strings)) > MAX_SCRUBBED_BYTES:
            raise PastLimit(f"the text to scrub is past the limit of {MAX_SCRUBBED_BYTES} bytes")
        before, inner = len(matches), {}
        if _BACKSLASH in (joined := _BETWEEN.join(strings)):
            strings = list(map(str.encode, _decode_strings(b'["%b"]' % b'","'.join(strings))))
            inner = self._inner_json(strings, spared, matches, depth)
            joined = _BETWEEN.join([inner.get(one, one) for one in strings] if inner else strings)
        joined = self._replaced(joined, matches)
        if len(matches) == before:
            return None
        parts, at = list[bytes](), 0
        for (start, end), old, new in zip(spans, strings, joined.split(_BETWEEN), strict=False):
            if new != old:
                parts += text[at:start], encode(new.decode())[1:-1]
                at = end
        return b"".join([*parts, text[at:]])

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
        """Apply the user's patterns to all of a text, and then the kinds to its lines that have a sign."""
        text, left = _applied(self._patterns, text, matches, MAX_REPLACEMENTS)
        if not self._kinds:
            return text
        signs = _signs.find(text, _MAX_SIGNS)
        seen = self._kinds if signs is None else {index for _, index in signs}
        if not (rules := [rule for index, rule in self._kinds.items() if index in seen]):
            return text
        parts = _cut_at_lines(signs, text) if signs else [b"", text]
        lines = _ESCAPED_BREAK.sub(_with_break, _BETWEEN_LINES.join(parts[1::2]))
        lines, _ = _applied(rules, lines, matches, left)
        parts[1::2] = lines.replace(_BREAK, b"").split(_BETWEEN_LINES)
        return b"".join(parts)


def _applied(rules: list[_Rule], text: bytes, matches: list[str], left: int) -> tuple[bytes, int]:
    """Return the text after the rules, and how many of the `left` matches that are allowed still are."""
    for label, pattern, mark, confirms in rules:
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
    return text, left


def _with_break(escape: re.Match[bytes]) -> bytes:
    return escape[0] + _BREAK


def _prose_around(text: bytes, signs: list[tuple[int, int]]) -> list[_Span]:
    """Return the text around each sign if all of it is prose, which spares finding the JSON's strings."""
    spans: list[_Span] = []
    end = 0
    for sign_end, _ in signs:
        if sign_end > end:
            start, end = text.rfind(b'"', 0, sign_end) + 1, text.find(b'"', sign_end)
            start, end = _between_escapes(text, start, max(end, sign_end), sign_end)
            if not _find_prose(text, start, end):
                return []
            spans.append((start, end))
    return [] if _find_unusual_escape(text) else spans


def _spans_to_scrub(
    text: bytes, spared: Container[bytes], signs: list[tuple[int, int]] | None
) -> list[_Span]:
    """Return where the JSON's strings start and end. With `signs`, return only the text around those."""
    quotes, spans = quote_positions(text), list[_Span]()
    ends_by_string: dict[int, list[int]] = defaultdict(list)  # by the index of its opening quote
    for end, _ in signs or ():
        if (after := bisect.bisect_left(quotes, end)) % 2:
            ends_by_string[after - 1].append(end)
    for at in ends_by_string if signs else range(0, len(quotes), 2):
        string = text[(start := quotes[at] + 1) : (end := quotes[at + 1])]
        if (
            string in spared
            or (
                at and text[quotes[at - 2] + 1 : quotes[at - 1]] in _ENCODED and _is_encoded(text, quotes, at)
            )
            or (len(string) > _LONG and _is_long_base64(string))
        ):
            continue
        if signs and _BACKSLASH in string and not _find_unusual_escape(string):
            spans += dict.fromkeys(_between_escapes(text, start, end, one) for one in ends_by_string[at])
        else:
            spans.append((start, end))
    return spans


def _between_escapes(text: bytes, start: int, end: int, sign_end: int) -> _Span:
    """Return the part of a string around a sign that has no escape."""
    before, after = text.rfind(_BACKSLASH, start, sign_end), text.find(_BACKSLASH, sign_end, end)
    return start if before < 0 else before + 2, end if after < 0 else after


def _cut_at_lines(signs: list[tuple[int, int]], text: bytes) -> list[bytes]:
    """Return the text in parts, of which every second is a line with a sign."""
    parts: list[bytes] = []
    at = 0
    for end, _ in signs:
        if end > at:
            start = text.rfind(b"\n", at, end) + 1
            stop = len(text) if (stop := text.find(b"\n", end)) < 0 else stop
            parts += text[at:start], text[start:stop]
            at = stop
    return [*parts, text[at:]]


def _is_json(text: bytes) -> bool:
    with suppress(msgspec.DecodeError, RecursionError):
        return text[:1] in b"{[" and bool(msgspec.json.decode(text, type=Raw))
    return False


def _is_encoded(text: bytes, quotes: list[int], at: int) -> bool:
    """Return whether the string that opens at this quote is a member's value, and is in base64."""
    between, string = (text[quotes[one] + 1 : quotes[one + 1]] for one in (at - 1, at))
    return between.strip() == b":" and not string.translate(None, _BASE64)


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
