"""Drops or pseudonymises request fields. What no rule names keeps its spelling."""

import hmac
from collections import defaultdict
from typing import Any, Literal

import msgspec
from msgspec import Raw

from inferlog.agents.logs.line import encode
from inferlog.agents.logs.outputs import Rows
from inferlog.agents.logs.request import Members, decode_items, decode_members, opener
from inferlog.agents.logs.settings import ModelSettings

Action = Literal["drop", "hmac"]


class _Rules:
    """What happens to the members of one object, and to the objects below it."""

    def __init__(self, paths: dict[str, Action]) -> None:
        self.actions = paths
        below: dict[str, dict[str, Action]] = defaultdict(dict)
        for path, action in paths.items():
            # A key can have dots in it, so any dot of a path could be the step down.
            for at in (at for at, letter in enumerate(path) if letter == "."):
                below[path[:at]][path[at + 1 :]] = action
        self.below = {key: _Rules(rest) for key, rest in below.items()}


class Redactor:
    def __init__(self, settings: ModelSettings, key: bytes) -> None:
        self._key = key
        self._outputs = set(settings.drop_outputs)
        paths: dict[str, Action] = dict.fromkeys(settings.hmac_fields, "hmac")
        paths.update(dict.fromkeys(settings.drop_fields, "drop"))
        self._rules = _Rules(paths)

    def request(self, text: bytes, members: Members) -> tuple[bytes, Members]:
        if not self._rules.actions:
            return text, members
        # Written anew even where nothing matched: the text could hide a field behind a repeated key.
        members = self._object(members, self._rules)
        return encode(members), members

    def outputs(self, outputs: dict[str, Rows]) -> dict[str, Rows]:
        if "*" in self._outputs:
            return {}
        return {name: rows for name, rows in outputs.items() if name not in self._outputs}

    def _object(self, members: Members, rules: _Rules) -> Members:
        kept = dict(members)
        for key in members.keys() & rules.below.keys():
            kept[key] = Raw(encode(self._descend(members[key], rules.below[key])))
        for key in members.keys() & rules.actions.keys():
            if rules.actions[key] == "drop":
                del kept[key]
            else:
                kept[key] = Raw(encode(self._digest(kept[key])))
        return kept

    def _descend(self, value: Raw, rules: _Rules) -> Any:
        first = opener(value)
        if first == b"{":
            return self._object(decode_members(value), rules)
        if first == b"[":
            return [self._descend(item, rules) for item in decode_items(value)]
        return value

    def _digest(self, value: Raw) -> Any:
        """A list is taken item by item, so that a user has one pseudonym in single and batched calls."""
        if opener(value) == b"[":
            return [self._digest(item) for item in decode_items(value)]
        text = bytes(value)
        if text == b"null":
            return None
        if text.startswith(b'"'):
            text = msgspec.json.decode(text, type=str).encode()
        elif text.startswith(b"{"):
            text = msgspec.json.format(text, indent=-1)
        return hmac.digest(self._key, text, "sha256").hex()
