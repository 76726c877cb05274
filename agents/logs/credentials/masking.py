"""Masks credentials in JSON, by the names of its fields and by the look of its text.

Names are found at any depth, and also in tensors, table columns, lists of headers and JSON inside strings.
Booleans, fractions, numbers below 1,000, empty values, placeholders such as ${KEY}, pseudonyms and a tool's
schema are left as they are. A line in which something is found costs about 0.1 ms more.
"""

import itertools
import re
from collections.abc import Collection

import msgspec
from msgspec import Raw

from inferlog.agents.logs.credentials.patterns import MASK, is_credential_name, is_credential_value
from inferlog.agents.logs.credentials.screening import may_hold_credential
from inferlog.agents.logs.credentials.text import masked_text
from inferlog.schemas.calls.body import (
    LIST,
    OBJECT,
    STRING,
    Members,
    decode_items,
    decode_members,
    decode_value,
    encode,
    first_byte,
    raw,
    scalar,
)
from inferlog.schemas.calls.field_path import Level, Step, Walk, spellings
from inferlog.schemas.json_text import sound_json

LABEL = "secret"  # under which the matches are counted, beside those of redaction rules
_MASKED = raw(MASK.decode())
_PIN = re.compile(rb"\d{4,}")  # a shorter number is a count or a flag
_OPTION = re.compile(rb'"--[\w.-]+"')
_PSEUDONYM = re.compile(rb"[0-9a-f]{64}")
_SCHEMA_KEYS = {"$ref", "anyOf", "oneOf", "allOf", "enum", "properties"}
_SCHEMA_TYPE = re.compile(rb'(?i)(?:\[\s*+)?"(?:str|string|int|integer|number|boolean|object|array|null)"')
# Headers come as objects with a name and a value, or as pairs in a list under one of the last keys.
_NAME_KEYS, _VALUE_KEYS = ("name", "key", "Name", "Key", "header"), frozenset({"value", "values", "Value"})
_PAIR_LISTS = ("headers", "metadata", "params")
_SHORTEST = len('"secret="')  # no value of this length holds a credential in itself
_MAX_QUOTED = 100  # values that are looked for in a call's error


class Masker:
    def __init__(self, hashed_paths: Collection[str] = ()) -> None:
        """`hashed_paths` are the model's `hmac_fields`, whose pseudonyms are no credentials."""
        self._hashed = tuple(path.casefold().rpartition(".")[2] for path in hashed_paths)

    def masked(self, text: bytes) -> tuple[bytes, int]:
        """Return valid JSON with `[secret]` for each credential, and their number."""
        if not may_hold_credential(text):
            return text, 0
        walk = _MaskingWalk(self._hashed)
        new = bytes(walk.masked(Raw(text.strip())))
        # Fewer quotes show that parsing has dropped a repeated key, which may have hidden a credential.
        return (new, walk.count) if walk.count or new.count(b'"') < text.count(b'"') else (text, 0)

    def masked_lines(self, text: bytes) -> tuple[bytes, int]:
        """Do the same for JSON lines."""
        lines, counts = zip(*map(self.masked, text[:-1].split(b"\n")), strict=True)
        return b"\n".join([*lines, b""]), sum(counts)


class _Credentials(Level):
    """Matches every field that is named like a credential. A match's label is the field's name."""

    def __init__(self) -> None:
        super().__init__(frozenset())

    def step(self, key: str) -> Step | None:
        return Step([key], frozenset()) if is_credential_name(key) else None

    def may_match(self, text: bytes) -> bool:
        return may_hold_credential(text)


_LEVEL = _Credentials()


class _MaskingWalk(Walk):
    """Redaction's walk, which knows tensors, tables and JSON in strings, extended to pairs and to any text.

    It never refuses a call. Past the limit of steps, a value that may hold one is masked whole.
    """

    def __init__(self, hashed_names: tuple[str, ...]) -> None:
        super().__init__(lambda labels, value: self._hidden(labels[0], value))
        self._hashed_names = hashed_names
        self._masks = self._depth = 0
        self._values: list[str] = []  # of the fields that were masked

    @property
    def count(self) -> int:
        return self._masks + len(self.unreadable)

    def masked(self, value: Raw) -> Raw:
        value = self._inside(value, _LEVEL)
        if not (self._values and first_byte(value) == OBJECT and b'"error"' in bytes(value)):
            return value
        members = decode_members(value)
        if "error" in members and first_byte(members["error"]) == STRING:  # it may quote what was refused
            error = decode_value(members["error"])
            for quoted in sorted(self._values[:_MAX_QUOTED], key=len, reverse=True):
                error = error.replace(quoted, MASK.decode()) if len(quoted) > 3 else error
            members["error"] = raw(error)
        return raw(members)

    def spend(self, steps: int) -> None:
        self._steps_left -= steps

    def _mask(self) -> Raw:
        self._masks += 1
        return _MASKED

    def _hidden(self, name: str, value: Raw) -> Raw:
        """Mask a credential's value. Lists and objects keep their shape, so that a batch keeps its rows."""
        self.spend(2)
        if (first := first_byte(value)) in (LIST, OBJECT):
            if self._steps_left < 0:
                return self._mask()
            before = self._masks
            if first == LIST:
                new = raw([self._hidden(name, item) for item in decode_items(value)])
            elif not _is_schema(members := decode_members(value)):
                new = raw({key: self._hidden(name, member) for key, member in members.items()})
            return new if self._masks > before else value
        text = decode_value(value).encode() if first == STRING else bytes(value)
        if not (is_credential_value(name, text) and (first == STRING or _PIN.fullmatch(text))):
            return value
        if _PSEUDONYM.fullmatch(text) and any(one.endswith(self._hashed_names) for one in spellings(name)):
            return value
        self._values.append(text.decode())
        return self._mask()

    def _inside(self, value: Raw, level: Level, is_split: bool = False) -> Raw:
        text = bytes(value)
        if (first := text[0]) not in b'{["' or not may_hold_credential(text):
            return value
        self.spend(12 + len(text) // 1024)
        # The first objects are a line's own frame, such as its `request`, which must stay objects.
        if self._steps_left < 0 and (first != OBJECT or self._depth > 1):
            return self._mask()
        self._depth += 1
        try:
            if first == OBJECT:
                return raw(self._masked_members(decode_members(value)))
            if first == STRING:
                return self._masked_string(value)
            return raw([self._inside(item, level) for item in self._masked_options(decode_items(value))])
        except Exception:  # such as a number of 5,000 digits; the line is finished, and must not be lost
            if first != OBJECT:
                return self._mask()
            members = decode_members(value)
            for key, member in members.items():
                if first_byte(member) == LIST or may_hold_credential(encode({key: member})):
                    members[key] = self._mask()
            return raw(members)
        finally:
            self._depth -= 1

    def _masked_members(self, members: Members) -> Members:
        for key in filter(is_credential_name, members):  # first, which spares a search of their text
            members[key] = self._hidden(key, members[key])
        for key in _VALUE_KEYS.intersection(members):
            names = (scalar(members.get(one)) for one in _NAME_KEYS)
            if name := next((one for one in names if type(one) is str and is_credential_name(one)), None):
                members[key] = self._hidden(name, members[key])
        # Azure OpenAI's data sources have {"type": "api_key", "key": …}.
        if "key" in members and scalar(members.get("type")) == "api_key":
            members["key"] = self._hidden("key", members["key"])
        self._columns(members, _LEVEL)
        for key, value in members.items():
            if len(value) > _SHORTEST:
                members[key] = value = self._inside(value, _LEVEL)
                if key.lower().endswith(_PAIR_LISTS) and first_byte(value) == LIST:
                    members[key] = self._masked_pairs(value)
        keys = encode(" ~ ".join([*members, ""]))
        return self._masked_keys(members) if may_hold_credential(keys) else members

    def _masked_keys(self, members: Members) -> Members:
        """A key can itself be a credential, as in usage by API key. Keys that become equal get a number."""
        renamed: Members = {}
        for key, value in members.items():
            new, count = masked_text(key.encode())
            key, self._masks = new.decode(), self._masks + count
            renamed[f"{key} {len(renamed)}" if key in renamed else key] = value
        return renamed

    def _masked_pairs(self, value: Raw) -> Raw:
        """Mask headers that are listed as [name, value], or as names and values in turns."""
        if not may_hold_credential(bytes(value)):
            return value
        items = decode_items(value)
        for at, item in enumerate(items):
            if first_byte(item) == LIST:
                items[at] = self._masked_pairs(item)
            elif at % 2 and type(name := scalar(items[at - 1])) is str and is_credential_name(name):
                items[at] = self._hidden(name, item)
        return raw(items)

    def _masked_options(self, items: list[Raw]) -> list[Raw]:
        """Mask what follows an option such as "--password" in a list of a command's arguments."""
        for at, (option, value) in enumerate(itertools.pairwise(items), 1):
            if _OPTION.fullmatch(option) and is_credential_name(name := decode_value(option)):
                items[at] = value if _OPTION.fullmatch(value) else self._hidden(name, value)
        return items

    def _masked_string(self, value: Raw) -> Raw:
        before = self.count
        inner = self._inside_text(value, _LEVEL)
        value = inner if self.count > before else value
        if _is_json(text := decode_value(value).encode()):
            return value
        self.spend(20 + len(text) // 16)
        text, count = masked_text(text)
        self._masks += count
        return raw(text.decode()) if count else value


def _is_schema(members: Members) -> bool:
    """Return whether an object describes a field, as a tool's parameters do, and holds no value of it."""
    is_typed = "type" in members and _SCHEMA_TYPE.match(members["type"])
    is_described = members.keys() <= {"title", "description"} or not _SCHEMA_KEYS.isdisjoint(members)
    return "value" not in members and bool(is_typed or is_described)


def _is_json(text: bytes) -> bool:
    try:
        return text.startswith((b"{", b"[")) and bool(sound_json(text))
    except msgspec.DecodeError:
        return False
