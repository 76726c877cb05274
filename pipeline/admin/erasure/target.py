"""What is to be erased, and how it is recognised."""

import functools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote_plus

import msgspec

from inferlog.agents.logs.redaction import pseudonym
from inferlog.pipeline.admin.erasure.words import Words
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.tables.columns import GROWING, plain_name
from inferlog.schemas.calls.protocols.forms import REQUEST_HOLDERS, RESPONSE_HOLDERS
from inferlog.schemas.files.log_line import Row

_FEW = 32  # values that are worth searching for one by one
_DISTINCT = 6  # a shorter value turns up by chance
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?")
_PLAIN_KEY = re.compile(r"[^\W\d][\w -]{0,63}")
_decode = msgspec.json.Decoder(float_hook=float).decode


@functools.lru_cache(maxsize=4096)
def _spellings(key: str) -> set[str]:
    return {key.casefold(), plain_name(key).casefold()}


def opened(node: Any) -> Any:
    """Gateways and tool calls send JSON inside text."""
    if type(node) is str and node.lstrip()[:1] in ("{", "["):
        with suppress(msgspec.DecodeError, RecursionError):
            return _decode(node)
    return node


def values_at(node: Any, path: str, holders: Collection[str] = ()) -> Iterator[Any]:
    """The path is in lower case, and has keys or their columns' names. Each item of a list counts."""
    waiting = [(node, path, holders)]  # callers choose how deep it is, so no recursion
    while waiting:
        node, path, holders = waiting.pop()
        if type(node) is list:
            waiting += ((item, path, holders) for item in node)
        elif not path:
            yield node
        elif (inner := opened(node)) is not node:
            waiting.append((inner, path, holders))
        elif type(node) is dict:
            for key, member in _named_members(node):
                for name in _spellings(key):
                    if path == name or path.startswith(name + "."):
                        waiting.append((member, path[len(name) + 1 :], ()))
                if key in holders:
                    waiting.append((member, path, holders))


def _named_members(node: Row) -> Iterator[tuple[str, Any]]:
    """Also a tensor under its name, and a data frame's columns."""
    yield from node.items()
    data, names = node.get("data"), node.get("columns")
    if type(node.get("name")) is str and data is not None:
        yield node["name"], data
    if type(names) is list and type(data) is list:
        for row in data:
            if type(row) is list:
                yield from ((str(name), cell) for name, cell in zip(names, row, strict=False))


def _folded(text: str) -> str:
    return text.strip().casefold()


def _spelled(texts: Iterable[str]) -> Words:
    """Also as JSON and a URL escape them."""
    return Words(one for text in texts for one in (text, json.dumps(text)[1:-1], quote_plus(text)))


class Target:
    """Rows whose field has one of the values, or the HMAC of one."""

    def __init__(
        self, field: str, values: Iterable[str], hmac_key: bytes, holders: Iterable[str] = ()
    ) -> None:
        self.field, self.values, self.has_key = field, set(values), bool(hmac_key)
        self.root, _, self.path = field.casefold().partition(".")
        if field != "id" and not (self.root in GROWING and self.path):
            raise SetupError("the field must be id, or begin with request., outputs. or tags.")
        if not self.values or "" in self.values:
            raise SetupError("there is no value to erase, or an empty one")
        if any(re.search("[\ud800-\udfff]", value) for value in self.values):
            raise SetupError("a value is not text in UTF-8")
        # A line can keep a body whole, with its rows below such keys.
        paths = (*REQUEST_HOLDERS, *RESPONSE_HOLDERS, *holders)
        self._holders = {step for path in paths for step in path.split(".")}
        # Each value as it was given, by the forms that it can have in a row.
        self._given: dict[Any, str] = {pseudonym(hmac_key, v.encode()): v for v in self.values if hmac_key}
        self._given |= {value: value for value in self.values}
        self.texts: set[str] = set(self._given)
        self._given |= {_decode(value): value for value in self.values if _NUMBER.fullmatch(value)}
        self.unseen = set(self.values)  # that `is_value` has not met
        # 42.0 may be spelled 42, and 1.50 as 1.5.
        stems = {
            text.rstrip("0").rstrip(".") if _NUMBER.fullmatch(text) and "." in text else text
            for text in self.texts
        }
        self.needles = [stem.encode() for stem in stems] if len(stems) <= _FEW else None
        # Bytes change their case only in ASCII.
        cased = {
            one.encode().lower() for stem in stems for one in (stem, stem.lower(), stem.upper(), stem.title())
        }
        self._cased_needles = list(cased) if self.needles else None
        self._folded = {_folded(value) for value in self.values}
        self._as_names = {plain_name(text).casefold() for text in self.texts}
        plain = all(re.fullmatch(r'[^"\\/\x00-\x1f]*', text) for text in self.texts)
        self.escape = b"\\u" if plain else b"\\"
        self._stems = Words(one.decode() for one in cased)
        self._words = _spelled(self.texts)
        self._distinct_words = _spelled(text for text in self.texts if len(text) >= _DISTINCT)

    def may_be_in(self, text: bytes) -> bool:
        """Spares the parsing of nearly all lines."""
        if self.escape in text:
            return True
        text, needles = text.lower(), self._cased_needles
        return any(needle in text for needle in needles) if needles else self._stems.may_be_in(text)

    def is_near(self, value: Any) -> bool:
        return type(value) is str and _folded(value) in self._folded

    def is_value(self, value: Any) -> bool:
        value = str(value).lower() if type(value) is bool else value
        if type(value) not in (str, int, float) or value not in self._given:
            return False
        self.unseen.discard(self._given[value])
        return True

    def found_in(self, row: Row) -> list[Any]:
        """What the row has in the field."""
        return list(values_at(row.get(self.root), self.path, self._holders))

    def matches(self, row: Row) -> bool:
        return any(map(self.is_value, self.found_in(row)))

    def mentioning_fields(self, row: Row) -> Iterator[str]:
        """The paths that mention a value. A path ends above a key that may be someone's data."""
        waiting: list[tuple[Any, str]] = [(member, key) for key, member in row.items()]
        while waiting:
            node, path = waiting.pop()
            if not self.is_mentioned(msgspec.json.encode(node)):
                continue
            if type(node) is list:
                waiting += ((item, path) for item in node)
            elif type(node) is dict:
                for key, member in node.items():
                    if not self.is_mentioned(msgspec.json.encode([key, member])):
                        continue
                    if self._is_plain(key):
                        waiting.append((member, f"{path}.{key}"))
                    else:
                        yield path
            else:
                yield path

    def _is_plain(self, key: str) -> bool:
        name = plain_name(key).casefold()
        return bool(_PLAIN_KEY.fullmatch(key)) and not any(one in name for one in self._as_names)

    def is_mentioned(self, text: bytes, distinct_only: bool = True) -> bool:
        """As a whole word, wherever it stands."""
        return (self._distinct_words if distinct_only else self._words).are_in(text)
