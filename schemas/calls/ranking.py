"""Pairs the rows of a ranker's request with those of its answer, which has them in another order.

Each call is judged alone, and a few rows can be a permutation by chance, as predicted classes often are.
So a field's name must say that it identifies a row, or else the answer must look like a sorted list.

The request's items are the rows of a known form, the list that `rows_from` names, or a list with a name in
CANDIDATE_LISTS. The answer's items are the rows of a known form, a list of objects, a list of [id, score]
pairs, or parallel lists. Whether a field that both sides have pairs the rows depends on its name, as
`field_names` classifies it:

- An item's name, such as `id`, `item_id`, `sku` or `item.id`, pairs them if most of the answer's ids are in
  the request. The two sides may use different names of this kind.
- `user_id`, `request_id` and similar names pair them if each value occurs once.
- So does any other name that ends in `_id`. But two numbers below 100 may be classes, so they also need a
  list in CANDIDATE_LISTS or a sorted score.
- Any other name pairs them if each value occurs once and the answer is sorted by a number. The list must
  also be in CANDIDATE_LISTS, or the answer must have at least 5 rows.
- A prediction's name, such as `class` or `category_id`, never pairs them.

An `index` in the answer alone pairs the rows if the request has a query. It also does if the answer is sorted
by a score and the request has more than its list.

An item that occurs twice is told apart by the other fields that the answer repeats, and otherwise by its
order. An item that the answer leaves out gets no score and no rank. An answer in the request's own order gets
ranks only if `_looks_ranked` accepts it.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import (
    LIST,
    OBJECT,
    Members,
    Rows,
    as_members,
    decode_items,
    decode_value,
    encode,
    first_byte,
    without,
)
from inferlog.schemas.calls.field_names import (
    names_class,
    names_distance,
    names_id,
    names_index,
    names_item,
    names_row,
    names_score,
    names_subject,
)
from inferlog.schemas.calls.protocols.instances import CANDIDATE_LISTS, listed_rows
from inferlog.schemas.limits import MAX_ROWS

RANK = "rank"
# An answer's list can have any name. These usual ones can also begin a path into the stored rows.
ANSWER_LISTS = (*CANDIDATE_LISTS, "results", "ranking", "ranked", "ranked_items", "recommendations", "hits")
_MAX_LISTS = 4  # of one body, that are tried
_MAX_FIELDS = 8  # that both sides have, and that are compared
# With so many rows, a classifier's answer looks like a sorted permutation in only 1 of 80,000 calls.
_NO_CHANCE = 5
_QUERIES = frozenset({"query", "queries", "question", "q"})


def id_text(value: Any) -> str | None:
    """Return an id as text, which is "7" for each of 7, 7.0 and "7". Return None for what is no id."""
    if type(value) is Raw and first_byte(value) not in (OBJECT, LIST):
        with suppress(msgspec.ValidationError):  # an integer of thousands of digits
            value = decode_value(value)
    if type(value) is float and value.is_integer():
        return str(int(value))
    return str(value) if type(value) in (str, int) else None


class Parts(NamedTuple):
    """One side of a call, with all that may hold its rows."""

    splits: list[Rows]  # as a known form has them
    members: Members  # of the body, or its tensors by name
    has_any_lists: bool = True  # if not, only the keys in CANDIDATE_LISTS are looked at
    form: Mapping[str, Any] | None = None  # of tensors, whose shapes say how they hold the items
    is_declared: bool = False  # its split is the list that the setting `rows_from` names


class Source(NamedTuple):
    """Where one side's rows are: in a known form, or in the list under `key`."""

    size: int
    key: str | None = None

    def rows(self, parts: Parts) -> Rows:
        """Return these rows, also from a body of which redaction has dropped some or all."""
        members = parts.members
        if self.key is None:
            return next((one for one in parts.splits if one.count == self.size), Rows(self.size, members))
        if (value := members.get(self.key)) and first_byte(value) == LIST:
            listed = listed_rows(self.key, value, without(members, self.key))
            if listed.records and listed.count == self.size:
                return listed
        rows, wrapped = Rows(self.size), []  # of parallel lists
        for name, value in members.items():
            if len(items := decode_items(value) if first_byte(value) == LIST else [value]) == self.size:
                rows.columns[name] = items
            elif len(items) == 1 and first_byte(value) == LIST and first_byte(items[0]) != OBJECT:
                rows.shared[name] = items[0]
                wrapped.append(name)
            else:
                rows.shared[name] = value
        lists = [name for name in rows.columns if first_byte(members[name]) == LIST]
        rows.form = parts.form or {"lists": lists, "wrapped": wrapped}
        return rows


def _names(rows: Rows) -> list[str]:
    return [*(as_members(rows.records[0]) if rows.records else ()), *rows.columns]


class _Side:
    """One way to read a side as rows. Nothing but the first row is decoded until a field is needed."""

    def __init__(self, source: Source, rows: Rows, is_declared: bool = False) -> None:
        self.source, self.rows, self.is_declared = source, rows, is_declared
        self.has_candidates = source.key in CANDIDATE_LISTS
        self._parents = _nested_items(rows)
        self.names = [*(name for name in _names(rows) if name not in self._parents.values()), *self._parents]
        self._ids: dict[str, list[str | None]] = {}

    def is_item(self, name: str) -> bool:
        """Return whether a field holds what is ranked. The bare values of a declared list may."""
        return names_item(name) or (self.is_declared and self.rows.is_nameless and not names_subject(name))

    def holder(self, place: int, name: str) -> dict[str, Any]:
        """Return the object in which a row has this field. A change to it is a change to the row."""
        row = self.own[place]
        if (parent := self._parents.get(name)) is None:
            return row
        if _is_object(row.get(parent)):
            row[parent] = as_members(row[parent])
        return inner if type(inner := row.get(parent)) is dict else {}

    @functools.cached_property
    def own(self) -> list[dict[str, Any]]:
        """Each row, without what all rows share."""
        rows = self.rows
        return list(map(as_members, Rows(rows.count, {}, rows.columns, rows.records).each()))

    def ids(self, name: str) -> list[str | None]:
        """Return each row's value of a field as `id_text` gives it."""
        if name not in self._ids:
            values = self._column(name)
            try:
                self._ids[name] = list(map(str, _decode_ids(encode(values))))
            except msgspec.ValidationError:
                self._ids[name] = list(map(id_text, values))
        return self._ids[name]

    def _column(self, name: str) -> Sequence[Any]:
        if not self.rows.records and name in self.rows.columns:
            return self.rows.columns[name]
        if name in self._parents:
            return [self.holder(place, name).get(name) for place in range(self.rows.count)]
        return [row.get(name) for row in self.own]

    def numbers(self, key: str) -> Iterator[tuple[str, list[float]]]:
        """Yield the name and the values of each field but `key` that is a number in every row."""
        for name in [one for one in self.names if one != key][: 4 * _MAX_FIELDS]:
            with suppress(msgspec.ValidationError):
                yield name, _decode_numbers(encode(self._column(name)))

    def is_sorted(self, key: str) -> bool:
        """Return whether the rows are in the order of any number but `key`, either way."""
        return any(values in (ordered := sorted(values), ordered[::-1]) for _, values in self.numbers(key))

    def is_best_first(self, key: str) -> bool:
        """Return whether the rows are sorted by their score or, if none is named so, by a falling number."""
        has_score = self.has_score()
        return any(
            values == sorted(values, reverse=not names_distance(name))
            for name, values in self.numbers(key)
            if (names_score(name) if has_score else len(values) == 1 or len(set(values)) > 1)
        )

    def has_score(self) -> bool:
        return any(map(names_score, self.names))


def _is_object(value: Any) -> bool:
    return type(value) is Raw and first_byte(value) == OBJECT


def _nested_items(rows: Rows) -> dict[str, str]:
    """Return the ids that are one level down, as in {"item": {"id": 7}}, each with the key above it."""
    first = as_members(rows.records[0]) if rows.records else {}
    parents = [name for name, value in first.items() if _is_object(value) and names_item(name)]
    return {
        name: parent
        for parent in parents[:2]
        for name in as_members(first[parent])
        if names_item(name) and name not in first
    }


def _with_named_pairs(rows: Rows) -> Rows:
    """Return an answer's rows with an `item` and a `score`, if each is a bare pair such as [7, 0.9]."""
    if rows.records or len(rows.columns) != 1:
        return rows
    [values] = rows.columns.values()
    if not (type(values[0]) is Raw and first_byte(values[0]) == LIST):
        return rows
    with suppress(msgspec.ValidationError):
        items, scores = zip(*_decode_pairs(encode(values)), strict=True)
        if float in map(type, scores):
            return Rows(rows.count, rows.shared, {"item": items, "score": scores})
    return rows


_decode_ids = msgspec.json.Decoder(list[str | int]).decode
_decode_pairs = msgspec.json.Decoder(list[tuple[str | int, int | float]]).decode
_decode_numbers = msgspec.json.Decoder(list[float]).decode


class _Shared(NamedTuple):
    """A field that both sides have: its name and its ids in the request, and the same in the answer."""

    asked: str
    asked_ids: list[str | None]
    answered: str
    answered_ids: list[str | None]


class Pairing(NamedTuple):
    """Which row of the answer belongs to which row of the request."""

    request: Source
    answer: Source
    places: list[int | None]  # for each row of the answer, its row of the request, if it has one
    fields: list[_Shared]  # in which the answer repeats the request
    has_ranks: bool = True  # False if the answer's order says nothing, as it is just the request's

    def rows(self, request: Parts, answer: Parts) -> tuple[Rows, Rows]:
        """Return both sides in the request's order. Items that only the answer has come last."""
        requests = self.request.rows(request)
        asked = _Side(self.request, requests)
        answered = _Side(self.answer, _with_named_pairs(self.answer.rows(answer)))
        self._copy_redaction(asked, answered)
        outputs: list[dict[str, Any]] = [{} for _ in range(requests.count)]
        for rank, (place, row) in enumerate(zip(self.places, answered.own, strict=True), 1):
            if self.has_ranks and RANK not in row:  # a server's own rank stays
                row = row | {RANK: rank}
            if place is None:
                outputs.append(row)
            else:
                outputs[place] = row
        if added := len(outputs) - requests.count:
            form = {**requests.form, "added": added}
            requests = Rows(len(outputs), requests.shared, records=[*asked.own, *[{}] * added], form=form)
        return requests, Rows(len(outputs), answered.rows.shared, records=outputs, is_paired=True)

    def _copy_redaction(self, asked: _Side, answered: _Side) -> None:
        """An id that a rule has hashed or dropped in the request must not stand beside it in the answer."""
        for field in self.fields:
            if asked.ids(field.asked) == field.asked_ids:
                continue
            for at, place in enumerate(self.places):
                if answered.ids(field.answered)[at] == field.answered_ids[at]:  # no rule has changed it
                    row = answered.holder(at, field.answered)
                    if place is not None and field.asked in (own := asked.holder(place, field.asked)):
                        row[field.answered] = own[field.asked]
                    else:
                        row.pop(field.answered, None)


def may_pair(asked: list[Rows], answered: list[Rows], outputs: Members) -> bool:
    """Return False if the answer's names rule a pairing out, which spares most calls `find_pairing`."""
    if any(map(_holds_pairs if answered else _holds_rows, outputs.values())):
        return True
    names = [name for rows in answered for name in _names(rows)] if answered else outputs
    if any(map(names_row, names)):
        return True
    return len(names) > 1 and (not asked or any(not set(_names(rows)).isdisjoint(names) for rows in asked))


def tensors_may_pair(asked: Mapping[str, Any], answered: Mapping[str, Any]) -> bool:
    """Return what `may_pair` does for tensors by name on both sides."""
    return _has_row_name(*answered) or (len(answered) > 1 and not asked.keys().isdisjoint(answered))


@functools.lru_cache(maxsize=256)
def _has_row_name(*names: str) -> bool:
    return any(map(names_row, names))


def find_pairing(request: Parts, answer: Parts) -> Pairing | None:
    """Return how the answer's rows belong to the request's, or None if no field says so."""
    for asked in _sides(request, _request_lists(request)):
        for answered in _sides(answer, _answer_lists(answer, asked), _with_named_pairs):
            if found := _by_index(asked, answered, request) or _by_field(asked, answered):
                return found
    return None


def _request_lists(request: Parts) -> Iterator[str]:
    for name, value in request.members.items():
        if first_byte(value) == LIST and (
            name in CANDIDATE_LISTS or (request.has_any_lists and names_item(name))
        ):
            yield name


def _answer_lists(answer: Parts, asked: _Side) -> Iterator[str]:
    for name, value in answer.members.items():
        if first_byte(value) == LIST:
            if _holds_rows(value) or names_row(name) or name in asked.names[:256]:
                yield name
        # An event's list of one id is that id by now. But one chosen `item_id` is no ranking.
        elif names_item(name) and (name.endswith("s") or asked.source.size == 1):
            yield name


_PAIR = rb'\[\s*+(?:"[^"]*+"|\d++)\s*+,[^,\[\]]*+\]'
_holds_pairs = re.compile(rb"\[\s*+" + _PAIR).match
_holds_rows = re.compile(rb"\[\s*+(?:\{|%b)" % _PAIR).match


def _sides(
    parts: Parts, keys: Iterator[str], named: Callable[[Rows], Rows] = lambda rows: rows
) -> Iterator[_Side]:
    for rows in parts.splits:
        if 0 < rows.count <= MAX_ROWS and not (rows.is_guess and rows.records):
            yield _Side(Source(rows.count), named(rows), parts.is_declared)
    for key in itertools.islice(keys, _MAX_LISTS):
        value = parts.members[key]
        if 0 < (size := len(decode_items(value)) if first_byte(value) == LIST else 1) <= MAX_ROWS:
            yield _Side(source := Source(size, key), named(source.rows(parts)))


def _by_index(asked: _Side, answered: _Side, request: Parts) -> Pairing | None:
    """Pair the results of a rerank API, which takes a query and gives each document's place in the list."""
    name = next(filter(names_index, answered.names), None)
    if name is None or name in asked.names:
        return None
    # A classifier's `index` is a class. It takes `texts`, or a list with nothing beside it to rank for.
    is_list = asked.is_declared or (asked.has_candidates and asked.source.key != "texts")
    if _QUERIES.isdisjoint(request.members) and not (
        is_list and asked.rows.shared and answered.has_score() and answered.is_best_first(name)
    ):
        return None
    numbers = {str(place): place for place in range(asked.source.size)}
    places = [numbers.get(text or "") for text in answered.ids(name)]
    if None in places or len(set(places)) < len(places):
        return None
    return Pairing(asked.source, answered.source, places, _echoes(asked, answered, places))


def _echoes(asked: _Side, answered: _Side, places: list[int | None]) -> list[_Shared]:
    """Return the fields in which each row of the answer repeats its row of the request."""
    return [
        field
        for field in _shared_fields(asked, answered)
        if all(
            at is None or field.asked_ids[at] == id for at, id in zip(places, field.answered_ids, strict=True)
        )
    ]


def _shared_fields(asked: _Side, answered: _Side) -> list[_Shared]:
    """Return the fields that have one name on both sides, or an item's name on each. Items come first."""
    own = set(asked.names)
    names = [(name, name) for name in answered.names if name in own]
    if items := list(filter(names_item, answered.names))[:2]:
        names += itertools.product(list(filter(asked.is_item, asked.names))[:2], items)
    names = sorted(dict.fromkeys(names), key=lambda two: (not asked.is_item(two[0]), not names_id(two[0])))
    fields = (_Shared(one, asked.ids(one), other, answered.ids(other)) for one, other in names[:_MAX_FIELDS])
    return [
        field for field in fields if not set(field.asked_ids).isdisjoint(set(field.answered_ids) - {None})
    ]


def _by_field(asked: _Side, answered: _Side) -> Pairing | None:
    fields = [field for field in _shared_fields(asked, answered) if not names_class(field.asked)]
    size = asked.source.size
    for field in fields:
        # A row of its own for each user, in the same order: the item in the answer is a prediction.
        is_per_row = len(set(field.asked_ids)) == size > 1 and field.asked_ids == field.answered_ids
        if is_per_row and names_subject(field.asked):
            fields = [one for one in fields if one.asked_ids == one.answered_ids]
    for field in fields:
        has_ranks = field.asked_ids != field.answered_ids or _looks_ranked(field, asked, answered)
        # Rows in a known form need no pairing to stay in their order. Candidates need it to be rows at all.
        if not (has_ranks or (asked.has_candidates and any(answered.numbers(field.answered)))):
            continue
        keys = _keys(field, fields)
        if _is_convincing(keys, places := _places(keys), asked, answered):
            return Pairing(asked.source, answered.source, places, _echoes(asked, answered, places), has_ranks)
    return None


def _keys(field: _Shared, fields: list[_Shared]) -> list[_Shared]:
    """Return the field, and others that tell its repeats apart, as one item can be there for two stores."""
    keys = [field]
    for other in fields:
        if not _has_repeats(keys):
            break
        if _places([*keys, other]).count(None) == _places(keys).count(None):
            keys.append(other)
    return keys


def _has_repeats(keys: list[_Shared]) -> bool:
    return len(set(zip(*(one.asked_ids for one in keys), strict=True))) < len(keys[0].asked_ids)


def _places(keys: list[_Shared]) -> list[int | None]:
    """Return the request's row for each of the answer's. Rows that have one id are paired in their order."""
    free: dict[tuple[str | None, ...], list[int]] = defaultdict(list)
    for place, key in reversed(list(enumerate(zip(*(one.asked_ids for one in keys), strict=True)))):
        free[key].append(place)
    answers = zip(*(one.answered_ids for one in keys), strict=True)
    return [free[key].pop() if free[key] else None for key in answers]


def _is_convincing(keys: list[_Shared], places: list[int | None], asked: _Side, answered: _Side) -> bool:
    """Return whether the keys identify the rows, and are not a prediction that has an input's name."""
    field, unknown = keys[0], places.count(None)
    if asked.is_item(field.asked):
        return not unknown or _may_add_items(field, places, asked, answered)
    if unknown or _has_repeats(keys):
        return False
    if names_subject(field.asked):
        return True
    is_sorted = answered.is_sorted(field.answered)
    if not names_id(field.asked):
        return is_sorted and (asked.has_candidates or len(places) >= _NO_CHANCE)
    may_be_classes = len(places) < 3 and all(_is_small_number(id or "") for id in field.asked_ids)
    return not may_be_classes or asked.has_candidates or (is_sorted and answered.has_score())


_is_small_number = re.compile(r"\d\d?").fullmatch


def _may_add_items(field: _Shared, places: list[int | None], asked: _Side, answered: _Side) -> bool:
    """Return whether the rows that only the answer has are a ranker's own, such as a promotion."""
    known = set(field.asked_ids)
    added = [id for id, place in zip(field.answered_ids, places, strict=True) if place is None]
    # A forecast has several rows for each item, as the entities that a model finds have for each document.
    if len(places) != asked.source.size and 4 * sum(id in known for id in added) > len(places):
        return False
    if asked.has_candidates:
        return 2 * len(added) <= len(places)
    return 2 * len(added) < len(places) and answered.is_sorted(field.answered)


def _looks_ranked(field: _Shared, asked: _Side, answered: _Side) -> bool:
    """Return whether an answer in the request's order is a ranking, and not just repeats each row's id.

    One or two rows are often sorted by chance, so the names must say more for those.
    """
    if asked.has_candidates:
        return len(answered.names) == 1 or answered.is_best_first(field.answered)
    is_item = asked.is_item(field.asked) and field.asked.lower() not in ("id", "ids")
    signs = is_item + answered.has_score() + (asked.source.size > 2)
    return signs > 1 and not names_subject(field.asked) and answered.is_best_first(field.answered)
