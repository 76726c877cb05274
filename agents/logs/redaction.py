"""Drops, hashes and scrubs a call's fields. It works on the bodies' own form, before any layout sees them."""

import functools
import hmac
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from inferlog.agents.logs.credentials.masking import LABEL, Masker
from inferlog.agents.logs.echoes import Echoes
from inferlog.agents.logs.scrub import Scrubber
from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.stream_texts import StreamTexts, has_stream
from inferlog.schemas.calls.body import (
    LIST,
    OBJECT,
    REQUEST,
    RESPONSE,
    STRING,
    Body,
    Members,
    Side,
    decode_items,
    decode_members,
    decode_value,
    encode,
    raw,
    scalar,
)
from inferlog.schemas.calls.call import Call, status_name
from inferlog.schemas.calls.decoding import Outcome
from inferlog.schemas.calls.field_path import HEADERS, FieldSearch, Level, Scope, Walk
from inferlog.schemas.calls.protocols import digest_of, splits
from inferlog.schemas.calls.protocols.llm import ANSWER_KEYS, TOKEN_LISTS
from inferlog.schemas.calls.rows import (
    SIGNS_OF_ROWS,
    has_candidates,
    keep_pairing,
    pairing_of,
    unpack_tensors,
)
from inferlog.schemas.calls.text import is_text

_ALL_OUTPUTS = "drop_output:*"
# With one of these keys a request may be a batch, a tensor or a table.
_SIGNS_OF_FORM = SIGNS_OF_ROWS | HEADERS | {"data"}
_MAX_REMEMBERED_BYTES = 8192
_EXTRA = Scope([("extra", "")], [RESPONSE.nameless])
_TOKEN_LISTS = Scope([(f"extra.**.{name.lower()}", "") for name in TOKEN_LISTS], [RESPONSE.nameless])
_HAS_TOKEN_LIST = re.compile(b'"(?:%b)":' % "|".join(TOKEN_LISTS).encode())
# Ollama's request has the earlier conversation as token ids, in which no rule could find anything.
_IS_TOKEN_LIST, _TOKENS = re.compile(rb"\[\s*+[0-9]"), Raw(b'"[tokens]"')
_BACKSLASH = ord("\\")
_Step = tuple[str, list[str], bool]


def pseudonymiser(key: bytes) -> Callable[[bytes], str]:
    """Return the function that makes a pseudonym of a string's UTF-8, or of another value's compact JSON."""
    start = hmac.new(key, digestmod="sha256").copy

    def pseudonym(text: bytes) -> str:
        digest = start()
        digest.update(text)
        return digest.hexdigest()

    return pseudonym


class _Changes:
    """What the rules do to one call or label, and the label of a rule for each match."""

    def __init__(self, pseudonym: Callable[[bytes], str]) -> None:
        self._pseudonym = pseudonym
        self.matches: list[str] = []
        self.taken: list[tuple[list[str], Raw]] = []  # each match's labels, and its value as it was
        self.pseudonyms: set[bytes] = set()  # which scrubbing must leave alone
        self.walk = Walk(self._change)

    def _change(self, labels: list[str], value: Raw) -> Raw | None:
        self.matches += labels
        self.taken.append((labels, value))
        return self.changed(labels, value)

    def changed(self, labels: list[str], value: Raw) -> Raw | None:
        """Return what the rules with these labels make of a value, which is None if one drops it."""
        return None if _drops(labels) else self._hashed(value)

    def _hashed(self, value: Raw) -> Raw:
        """A list is hashed item by item, so that a user has one pseudonym in single calls and in batches."""
        self.walk.spend(3 + len(value) // 256)
        text = bytes(value)
        if text[0] == STRING:
            text = decode_value(text).encode() if _BACKSLASH in text else text[1:-1]
        elif text[0] == LIST:
            del text
            items = decode_items(value)
            self.walk.spend(len(items))
            return raw(list(map(self._hashed, items)))
        elif text[0] == OBJECT:
            text = msgspec.json.format(text, indent=-1)
        elif text == b"null":
            return value
        digest = self._pseudonym(text).encode()
        self.pseudonyms.add(digest)
        return Raw(b'"%b"' % digest)


def _drops(labels: list[str]) -> bool:
    """The labels are sorted, so a field that one rule drops and another hashes is dropped."""
    return labels[0].startswith("drop")


class Redactor:
    """Applies the rules of all the given tables. A rule's label, such as `drop:email`, names it in counts."""

    def __init__(
        self,
        tables: Sequence[ModelSettings],
        rows_from: str | None,
        hmac_key: bytes,
        masker: Masker | None = None,
    ) -> None:
        self._pseudonym, self._masker = pseudonymiser(hmac_key), masker
        paths = {f"drop:{path}": path for table in tables for path in table.drop_fields}
        paths |= {f"hmac:{path}": path for table in tables for path in table.hmac_fields}
        self._echoes = Echoes(paths)
        dropped = [name for table in tables for name in table.drop_outputs]
        paths |= {f"drop_output:{name}": f"outputs.{name}" for name in dropped if name != "*"}
        holders = [rows_from, *(table.rows_from for table in tables)]
        self._fields = FieldSearch([(path, label) for label, path in paths.items()], holders)
        self._drops_outputs, self._has_rows_from = "*" in dropped, any(holders)
        kinds = [kind for table in tables for kind in table.scrub]
        scrubber = Scrubber(kinds, [table.scrub_patterns for table in tables])
        self._scrubber = scrubber if scrubber.labels else None
        # One of these that never matches is likely a mistake, whereas text may just have nothing to scrub.
        self.path_labels = list(paths)
        self.labels = [*paths, *[_ALL_OUTPUTS] * self._drops_outputs, *scrubber.labels]
        self.scrubs = bool(self._scrubber)
        self._remembered_plan = functools.lru_cache(maxsize=256)(self._plan)
        self.has_fast_path = not (self._fields.outputs or self._fields.tags or dropped or self._scrubber)

    def redact(self, call: Call) -> list[str]:
        """Change the call in place, and return the label of a rule for each match."""
        changes, fields = _Changes(self._pseudonym), self._fields
        copies = _copied_fields(call) if call.is_captured else []
        batch_size = call.request.members.get("batch_size")
        pairing = pairing_of(call)  # now, as a rule may hide the field that pairs a ranker's rows
        is_stream = has_stream(call)
        is_ranking = pairing is not None or has_candidates(call)
        is_batch = call.states_batch_size or is_ranking
        if call.outputs.is_answer and _IS_TOKEN_LIST.match(call.request.members.get("context", b"")):
            call.request.members["context"], call.request.text = _TOKENS, None
        if fields.request:
            call.request = _redacted(call.request, REQUEST, fields.request, changes.walk, is_batch)
        taken = changes.taken.copy()
        if self._drops_outputs:
            changes.matches += [_ALL_OUTPUTS] * bool(call.outputs.members)
            call.outputs = Body({})
        elif call.outputs.is_answer and fields.answer:
            call.outputs.members = _redacted_answer(call.outputs.members, fields.answer, changes.walk)
        elif fields.outputs:
            if is_stream:
                _join_json(StreamTexts(call.outputs), fields.outputs.top)
            has_rows = is_batch or self._has_rows_from or bool(splits(call.request, REQUEST, call.outputs))
            call.outputs = _redacted(call.outputs, RESPONSE, fields.outputs, changes.walk, has_rows)
        if taken and not call.outputs.is_answer:
            if not call.has_response:
                unpack_tensors(call.outputs)
            members = self._echoes.redacted(call.outputs.members, taken, changes.changed, is_ranking)
            if members is not None:
                call.outputs.members, call.outputs.text = members, None
        if fields.tags and call.tags:
            call.tags = changes.walk.replace(call.tags, fields.tags)
        if call.error_may_quote:
            call.error = status_name(call.http_status)
        call.route = _without_query(call.route)
        if self._scrubber:
            _scrub(call, scrubbed := functools.partial(self._scrubbed, changes))
            if is_stream:  # its pieces were scrubbed first, so that two matches don't run into one
                StreamTexts(call.outputs).rewrite(scrubbed, {one.decode() for one in changes.pseudonyms})

        for side, name, before in copies:
            members = (call.request if side is REQUEST else call.outputs).members
            # Dropping every output is no reason to lose the id.
            if members.get(name) != before and (side is REQUEST or members):
                setattr(call, name, scalar(members.get(name)))
        if batch_size != call.request.members.get("batch_size") and type(size := scalar(batch_size)) is int:
            call.batch_size = max(size, 0) if call.batch_size is None else call.batch_size  # it stays a batch
        if pairing:
            keep_pairing(call, pairing)
        return changes.matches

    def may_be_named_in(self, file: bytes) -> bool:
        """Return whether a file is text, such as JSON or CSV, that may have a field which a path names."""
        scopes = filter(None, (self._fields.request, self._fields.outputs))
        return is_text(file) and any(scope.top.is_named_in(file) for scope in scopes)

    def redact_label(self, label: Any) -> tuple[Any, list[str]]:
        """Return a label, scrubbed and without the fields that `**.` paths name, and each match's label."""
        changes, text = _Changes(self._pseudonym), encode(label)
        if self._fields.request and (anywhere := self._fields.request.top.anywhere):
            text = encode(changes.walk.replace({"": Raw(text)}, Scope(anywhere)).get("", label))
        if self._scrubber:
            text = self._scrubbed(changes, text) or text
        return Raw(text), changes.matches

    def _scrubbed(self, changes: _Changes, text: bytes) -> bytes | None:
        """Credentials are masked first: scrubbing could change a part of one, and so hide the rest."""
        assert self._scrubber
        text, count = self._masker.masked(text) if self._masker else (text, 0)
        changes.matches += [LABEL] * count
        return self._scrubber.scrubbed(text, changes.pseudonyms, changes.matches) or (text if count else None)

    def redact_top_level(self, request: Raw, outputs: Members) -> tuple[Members | None, list[str]]:
        """Return the members of a single call's redacted request, and each match's label.

        This is the fast path, which a property test holds to `redact`. It is for rules that `has_fast_path`
        allows, and returns no members unless all that they match is a plain value at the request's top.
        """
        if not ANSWER_KEYS.isdisjoint(outputs):
            return None, []
        try:
            members: dict[str, Any] = decode_members(request)
        except msgspec.DecodeError:
            return None, []
        plan = self._remembered_plan if len(request) < _MAX_REMEMBERED_BYTES else self._plan
        if (steps := plan(tuple(members))) is None:
            return None, []
        matches = self._redact_members(members, steps, self._echoes.may_be_in(outputs))
        return (None, []) if matches is None else (members, matches)

    def redact_top_levels(self, requests: list[dict[str, Any]], outputs: Members) -> list[list[str] | None]:
        """Do the same to many requests in place, and return each one's labels, or None if it is unusual.

        `outputs` has a list of the values that each output has in these calls.
        """
        keys = tuple(set[str]().union(*requests))
        steps = self._plan(keys) if ANSWER_KEYS.isdisjoint(outputs) else None
        if steps is None:
            return [None] * len(requests)
        may_echo = self._echoes.may_be_in(outputs)
        return [self._redact_members(members, steps, may_echo) for members in requests]

    def _redact_members(
        self, members: dict[str, Any], steps: list[_Step], may_echo: bool
    ) -> list[str] | None:
        matches: list[str] = []
        for key, labels, drops in steps:
            if key not in members:
                continue
            if may_echo and any(self._echoes.possible(labels, members[key])):
                return None
            matches += labels
            if drops:
                del members[key]
            elif (text := encode(members[key]))[0] in b"[{n" or _BACKSLASH in text:
                return None
            else:
                members[key] = self._pseudonym(text.strip(b'"'))
        return matches

    def _plan(self, keys: tuple[str, ...]) -> list[_Step] | None:
        """Return each matching key, its rules' labels and whether it is dropped, or None if unusual."""
        assert self._fields.request
        steps = {key: step for key in keys if (step := self._fields.request.top.step(key))}
        if not _SIGNS_OF_FORM.isdisjoint(keys) or any(step.below for step in steps.values()):
            return None
        return [(key, step.labels, _drops(step.labels)) for key, step in steps.items()]


def redacted_outcome(outcome: Outcome) -> Outcome:
    """Return how an event went, without what may quote its request. This is for the fast paths."""
    status, error, route, tags = outcome
    return status, error and status_name(status), _without_query(route), tags


def _without_query(route: str | None) -> str | None:
    return route and route.partition("?")[0]


def _copied_fields(call: Call) -> list[tuple[Side, str, Raw]]:
    """Find the fields that a captured call's id and version were copied from. Rules must reach both."""
    return [
        (side, name, body.members[name])
        for side, body in ((RESPONSE, call.outputs), (REQUEST, call.request))
        for name in ("id", "model_version")
        if (value := scalar(body.members.get(name))) is not None and str(value) == str(getattr(call, name))
    ]


def _redacted(body: Body, side: Side, scope: Scope, walk: Walk, lists_are_rows: bool) -> Body:
    text = body.prose
    if text and (body.is_garbled or scope.top.is_named_in(text)):
        return digest_of(text, side)  # it may have a named field that no path can find
    # The original text goes even if nothing matched, since it could hide a field behind a repeated key.
    body.members, body.text = walk.replace(body.members, scope, b"[" * lists_are_rows), None
    return body


def _redacted_answer(members: Members, scope: Scope, walk: Walk) -> Members:
    """If a rule takes the text itself, `extra` goes too: citations and transcripts quote that text."""
    members = walk.replace(members, scope)
    return _without(members, _EXTRA) if (step := scope.top.step("content")) and step.labels else members


def has_token_lists(answer: Body) -> bool:
    return answer.is_answer and any(map(_HAS_TOKEN_LIST.search, answer.members.values()))


def drop_token_lists(answer: Body) -> None:
    """Remove what spells out an LLM's text a token at a time, and so would keep what the text loses."""
    answer.members = _without(answer.members, _TOKEN_LISTS)


def _without(members: Members, scope: Scope) -> Members:
    return Walk(lambda labels, value: None, math.inf).replace(members, scope)


def _join_json(stream: StreamTexts, level: Level) -> None:
    """A tool's arguments come in pieces, which no path could follow."""
    texts = [
        None if all(one[:1] + one[-1:] == "{}" for one in own) else "".join(own) for _, own in stream.pieces()
    ]
    stream.replace([text if text and level.may_match_in(text) else None for text in texts])


def _scrub(call: Call, scrubbed: Callable[[bytes], bytes | None]) -> None:
    for body in (call.request, call.outputs):
        if body.members and (text := scrubbed(encode(body.members))):
            body.members = decode_members(text)
        body.text = None  # which could hide a string behind a repeated key
    if (call.route or call.tags) and (text := scrubbed(encode((call.route, call.tags)))):
        call.route, call.tags = msgspec.json.decode(text, type=tuple[str | None, dict[str, Raw] | None])
