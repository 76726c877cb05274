"""Drops, pseudonymises and scrubs, in the body's own form, so that every layout gets the same."""

import hashlib
import itertools
import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from inferlog.agents.logs.exchange import Context, Exchange, status_name
from inferlog.agents.logs.paths import HEADERS, Scope, Walk, output_scope, scopes
from inferlog.agents.logs.pieces import Pieces
from inferlog.agents.logs.scrub import Scrubber
from inferlog.agents.logs.settings import ModelSettings
from inferlog.schemas.calls.body import (
    LIST,
    OBJECT,
    STRING,
    Body,
    decode_items,
    decode_members,
    decode_value,
    encode,
    raw,
)
from inferlog.schemas.calls.protocols.forms import REQUEST_MARKS, request_rows
from inferlog.schemas.calls.protocols.wire import REQUEST, RESPONSE, Side, digest_body
from inferlog.schemas.messages.event import Event

_ALL_OUTPUTS = "drop_output:*"
_CELL_ENDS = re.compile(rb"""[,;\t|=&"']""")
# With one of these keys a request may be a batch, a tensor or a frame.
_SIGNS_OF_FORM = REQUEST_MARKS | HEADERS | {"batch_size", "data"}
_BACKSLASH = ord("\\")
_decode_string = msgspec.json.Decoder(str).decode


def pseudonym(key: bytes, text: bytes) -> str:
    """What is stored for a string's UTF-8, or for any other value's compact JSON."""
    return keyed(key)(text)


def keyed(key: bytes) -> Callable[[bytes], str]:
    """HMAC-SHA256 with the key's two blocks hashed once, which is most of the work for a short text."""
    block = (hashlib.sha256(key).digest() if len(key) > 64 else key).ljust(64, b"\0")
    start_inner, start_outer = (hashlib.sha256(bytes(b ^ pad for b in block)).copy for pad in (0x36, 0x5C))

    def digest(text: bytes) -> str:
        inner, outer = start_inner(), start_outer()
        inner.update(text)
        outer.update(inner.digest())
        return outer.hexdigest()

    return digest


def _drops(labels: list[str]) -> bool:
    """The labels are sorted, so a field that is in both lists is dropped."""
    return labels[0].startswith("drop")


class _Redaction(Walk):
    def __init__(self, digest: Callable[[bytes], str]) -> None:
        self._digest = digest
        self.matches: list[str] = []
        self.pseudonyms: set[bytes] = set()

    def matched(self, labels: list[str], value: Raw) -> Raw | None:
        self.matches += labels
        return None if _drops(labels) else self._hashed(value)

    def _hashed(self, value: Raw) -> Raw:
        """A list is taken item by item, so that a user has one pseudonym in single and batched calls."""
        self.spend(3 + len(value) // 256)
        text = bytes(value)
        if text[0] == STRING:
            text = _decode_string(text).encode() if b"\\" in text else text[1:-1]
        elif text[0] == LIST:
            del text
            items = decode_items(value)
            self.spend(len(items))
            return raw(list(map(self._hashed, items)))
        elif text[0] == OBJECT:
            text = msgspec.json.format(text, indent=-1)
        elif text == b"null":
            return value
        digest = self._digest(text).encode()
        self.pseudonyms.add(digest)
        return Raw(b'"%b"' % digest)


class Redactor:
    def __init__(self, settings: ModelSettings, key: bytes) -> None:
        self._digest = keyed(key)
        rules = [(path, f"drop:{path}") for path in settings.drop_fields]
        rules += [(path, f"hmac:{path}") for path in settings.hmac_fields]
        named = [(name, f"drop_output:{name}") for name in settings.drop_outputs if name != "*"]
        request, outputs, tags = scopes(rules, settings.rows_from)
        if named:
            outputs = output_scope([*outputs.own, *named], settings.rows_from)
        self._request, self._outputs, self._tags = request or None, outputs or None, tags or None
        self._drops_outputs = "*" in settings.drop_outputs
        self._rows_from = settings.rows_from
        scrubs = settings.scrub or settings.scrub_patterns
        self._scrubber = Scrubber(settings.scrub, settings.scrub_patterns) if scrubs else None
        # A rule of these that never matches is likely a mistake. Text may just have nothing to scrub.
        self.path_labels = [label for _, label in rules + named]
        self.labels = self.path_labels + [_ALL_OUTPUTS] * self._drops_outputs
        self.labels += self._scrubber.labels if self._scrubber else []
        top = request.top
        # Its rules can touch nothing but the request's named fields.
        self.may_be_flat = not (outputs or tags or top.anywhere or self._drops_outputs or scrubs)
        self._watched = _SIGNS_OF_FORM | top.keys
        self._flat_ends = {
            key: (labels, _drops(labels))
            for key, labels in top.ends.items()
            if key not in top.below and key not in _SIGNS_OF_FORM
        }

    def redact_flat(self, event: Event, context: Context | None) -> tuple[dict[str, Any] | None, list[str]]:
        """The fast path, for a short single call in whose request all that the rules name stands at the top.

        Returns the request's members and the matches, or no members for any other call. Only for rules
        that `may_be_flat`. A property test holds it to `redact`.
        """
        if event.batch_size is not None:
            return None, []
        try:
            members: dict[str, Any] = decode_members(event.request)
        except msgspec.DecodeError:
            return None, []
        matches = []
        for key in self._watched.intersection(members):
            if key not in self._flat_ends:
                return None, []
            labels, drops = self._flat_ends[key]
            matches += labels
            if drops:
                del members[key]
            elif (text := encode(members[key]))[0] in b"[{n" or _BACKSLASH in text:
                return None, []
            else:
                members[key] = self._digest(text.strip(b'"'))
        if context:
            _hide_input(context)
        return members, matches

    def redact(self, exchange: Exchange) -> list[str]:
        """Changes the exchange, and returns the label of a rule for each match."""
        walk, context = _Redaction(self._digest), exchange.context
        # JSON lines that answer a batch are its rows.
        in_pieces = exchange.outputs.is_stream and not (
            exchange.outputs.is_list and request_rows(exchange.request, self._rows_from, False)
        )
        if self._request:
            exchange.request = _walked(walk, exchange.request, self._request, REQUEST, exchange.is_batch)
        if self._drops_outputs:
            walk.matches += [_ALL_OUTPUTS] * bool(exchange.outputs.members)
            exchange.outputs = Body({})
        elif self._outputs:
            are_rows = exchange.is_batch or self._rows_from is not None
            if in_pieces:
                _join_json(Pieces(exchange.outputs), self._outputs)
            exchange.outputs = _walked(walk, exchange.outputs, self._outputs, RESPONSE, are_rows)
        if context:
            _hide_input(context)
            if self._tags and context.tags:
                context.tags = walk.body(context.tags, self._tags, lists_are_rows=False)
        if self._scrubber:
            _scrub(exchange, self._scrubber, walk)
            if in_pieces:
                _scrub_across(Pieces(exchange.outputs), self._scrubber, walk)
        return walk.matches


def _hide_input(context: Context) -> None:
    if context.may_quote:  # servers quote the input in their errors
        context.error = status_name(context.http_status)
    if context.route:
        context.route = context.route.partition("?")[0]


def _walked(walk: _Redaction, body: Body, scope: Scope, side: Side, lists_are_rows: bool) -> Body:
    if body.prose and (
        body.is_garbled or _begins_with_names(body.prose, scope) or _has_label(body.prose, scope)
    ):
        return digest_body(body.prose, side)  # it may have a named field that no path can find
    before = len(walk.matches)
    body.members, body.text = walk.body(body.members, scope, lists_are_rows), None
    body.has_lost_fields = len(walk.matches) > before
    return body


def _begins_with_names(text: bytes, scope: Scope) -> bool:
    """As a table or a form does, perhaps below a title."""
    lines = text[: 2**16].lstrip().split(b"\n", 9)[:9]
    cells = _CELL_ENDS.split(lines[0])
    for above, line in itertools.pairwise(lines):
        if _CELL_ENDS.search(above.strip().rstrip(b",;")):
            break
        cells += _CELL_ENDS.split(line)
    return not set(map(bytes.strip, cells)).isdisjoint(scope.top.names)


def _has_label(text: bytes, scope: Scope) -> bool:
    """As XML, YAML, a form or a part of one names its fields."""
    if not (found := [re.escape(name) for name in scope.top.names if name in text]):
        return False
    label = rb"""<(?:\w++:)?NAME[\s/>]|(?:["'\[]|%5[Bb])NAME(?:["'\]]|%5[Dd])|(?<!\w)NAME *+[=:]"""
    return re.search(label.replace(b"NAME", b"(?:%b)" % b"|".join(found)), text) is not None


def _join_json(pieces: Pieces, scope: Scope) -> None:
    """A tool's arguments come in pieces that no path could follow."""
    texts = [
        None if all(one[:1] + one[-1:] == "{}" for one in own) else "".join(own) for _, own in pieces.texts()
    ]
    pieces.replace([text if text and scope.top.may_match_in(text) else None for text in texts])


def _scrub_across(pieces: Pieces, scrubber: Scrubber, walk: _Redaction) -> None:
    """After each piece has been scrubbed alone, lest two whole matches run into one."""
    texts = [
        {key: "".join(own) if walk.pseudonyms.isdisjoint(map(str.encode, own)) else None}
        for key, own in pieces.texts()
    ]
    if scrubbed := scrubber.scrubbed(encode(texts), walk.pseudonyms, walk.matches):
        pairs = zip(texts, decode_value(scrubbed), strict=True)
        pieces.replace([None if new == old else new.popitem()[1] for old, new in pairs])


def _scrub(exchange: Exchange, scrubber: Scrubber, walk: _Redaction) -> None:
    for body in (exchange.request, exchange.outputs):
        if body.members and (text := scrubber.scrubbed(encode(body.members), walk.pseudonyms, walk.matches)):
            body.members = decode_members(text)
        body.text = None  # which could hide a string behind a repeated key
    context = exchange.context
    if context and (context.route or context.tags):
        text = scrubber.scrubbed(encode((context.route, context.tags)), walk.pseudonyms, walk.matches)
        if text:
            context.route, context.tags = msgspec.json.decode(
                text, type=tuple[str | None, dict[str, Raw] | None]
            )
