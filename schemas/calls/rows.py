"""Splits a call into rows. Every layout, every table and every training set gets its rows from here."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from inferlog.schemas.calls.body import (
    ANY_COUNT,
    LIST,
    OBJECT,
    REQUEST,
    RESPONSE,
    Body,
    Members,
    Rows,
    decode_items,
    decode_members,
    encode,
    first_byte,
    holds_object,
    raw,
    scalar,
)
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.field_names import names_item
from inferlog.schemas.calls.protocols import MARKS, splits
from inferlog.schemas.calls.protocols.instances import CANDIDATE_LISTS, listed_rows, rows_at
from inferlog.schemas.calls.protocols.open_inference import read_tensors
from inferlog.schemas.calls.ranking import Pairing, Parts, find_pairing, may_pair
from inferlog.schemas.calls.tensors import Allowance, array_text
from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_OUTPUT_ROWS, MAX_ROWS, MAX_ROWS_LAYOUT_BYTES
from inferlog.schemas.messages.form import Form

# Finds the start of every list that has one value, and of some others.
_find_single = re.compile(rb'\[(?![^\[\]{",]*+,)').search
_decode_singles = msgspec.json.Decoder(list[tuple[Raw]]).decode
_MAX_REPEATED_FORM_BYTES = 512
SIGNS_OF_ROWS = MARKS[REQUEST] | {"batch_size"}  # a request with none of these keys is one row
_PARTS_OF_A_FORM = MARKS[REQUEST].difference(CANDIDATE_LISTS) | {"data", "index", "outputs"}


class CallRows(NamedTuple):
    """The rows of a call. Its two sides have the same number of them."""

    requests: Rows
    outputs: Rows
    batch_size: int | None  # None for a single call; as the event states it for a batch that stays one row

    def check_size(self, line_bytes: int, limit: int = MAX_ROWS_LAYOUT_BYTES) -> None:
        """Raise PastLimit if the rows repeat too much. `line_bytes` is what a line adds to each row."""
        if (count := self.requests.count) > 1:
            each = line_bytes + self.requests.repeated_bytes() + self.outputs.repeated_bytes()
            if count * each > limit:
                raise PastLimit(f"the batch's lines are past the limit of {limit} bytes")


def rows(call: Call) -> CallRows:
    """Return the rows on which the request and the outputs agree. If there are none, the call is one row.

    A ranking is tried first, then a stated batch size, and then each way to split the request. Raises
    DataError for a damaged tensor and past the limits.
    """
    if not call.has_response:
        unpack_tensors(call.outputs)
    asked, answered = _request_splits(call), _response_splits(call)
    found = _by_item(call, asked, answered)
    found = found or (_by_stated_size(call, asked, answered) if call.states_batch_size else None)
    found = found or _by_form(call, asked, answered)
    if not (found.batch_size or call.is_captured) and 1 < (call.batch_size or 0) <= MAX_ROWS:
        is_own = call.batch_size == scalar(call.request.members.get("batch_size"))
        found = found if is_own else found._replace(batch_size=call.batch_size)  # so that it takes no label
    if found.requests.count > MAX_ROWS:
        raise PastLimit(f"the call is past the limit of {MAX_ROWS} rows")
    if call.first_token_us is not None and call.outputs.members:
        found.outputs.shared = found.outputs.shared | {"first_token_us": call.first_token_us}
    return found


def forms_of(call: Call, requests: Rows) -> tuple[Raw | None, Raw | None]:
    """Return the `form` of the call's first row, and of its others. A long one is not repeated in those.

    A request that is one JSON object and one row has none.
    """
    if not (requests.form or call.request.form):
        return None, None
    fields: dict[str, Any] = {"format": "json", **call.request.form, **requests.form}
    if requests.form and requests.shared:
        fields["shared"] = list(requests.shared)
    form = raw(Form(**fields))
    return form, form if len(form) <= _MAX_REPEATED_FORM_BYTES else None


def pairing_of(call: Call) -> Pairing | None:
    """Return how a ranker's answer belongs to its request, or None. The call is not changed."""
    if SIGNS_OF_ROWS.isdisjoint(call.request.members) and not (call.batch_size or call.rows_from):
        return None
    with suppress(DataError):  # whoever needs the call's rows is told
        answered = _response_splits(call := _unpacked(call))
        # The answer is the shorter side, and it alone rules out most calls.
        if may_pair([], answered, call.outputs.members):
            return _pairing(call, _request_splits(call), answered)
    return None


def has_candidates(call: Call) -> bool:
    """Return whether a call may be a ranker's.

    It stays one row if its answer names no items, but a field path must reach into its candidates even then.
    """
    return not call.request.members.keys().isdisjoint(CANDIDATE_LISTS)


def keep_pairing(call: Call, pairing: Pairing) -> None:
    """Store the paired rows in a call, if redaction has changed the fields by which `pairing` was found."""
    if pairing_of(call) != pairing:
        plain = _unpacked(call)
        parts = _parts(plain, _request_splits(plain), _response_splits(plain), is_ranking=True)
        call.request.rows, call.outputs.rows = pairing.rows(*parts)


def unpack_tensors(outputs: Body) -> None:
    """Turn an event's packed tensors, or its list of Open Inference tensors, into JSON lists by name."""
    allowance = Allowance()
    try:
        if outputs.is_list and RESPONSE.tensors in outputs.members:
            tensors = read_tensors(outputs.members[RESPONSE.tensors], allowance)
            outputs.members = {name: raw(tensor) for name, tensor in tensors.items()}
        for name, value in outputs.members.items():
            if first_byte(value) == OBJECT and (array := allowance.unpacked(value)) is not None:
                outputs.members[name] = Raw(array_text(array))
    except msgspec.ValidationError as error:
        raise DataError(f"in an output: {error}") from None
    outputs.is_list = False
    outputs.non_finite += allowance.non_finite


def only_row(tensor: Raw) -> Raw:
    """Return an event's output as a single call has it: [[0.5]] is 0.5, and [[0.1, 0.9]] is [0.1, 0.9]."""
    items = decode_items(tensor) if first_byte(tensor) == LIST else []
    if len(items) == 1 and first_byte(items[0]) != OBJECT:  # a list of objects is no tensor
        return _row(items[0])
    return raw(_rows(tensor, items)) if items and first_byte(items[0]) == LIST else tensor


def _response_splits(call: Call) -> list[Rows]:
    """Return the ways to split the outputs, if they are a server's response in a known form."""
    outputs = call.outputs
    if call.has_response:
        return splits(outputs, RESPONSE, call.request, call.rows_from)
    # An event's outputs are tensors by name, unless they hold objects in a known form and no tensor besides.
    if MARKS[RESPONSE].isdisjoint(outputs.members) and not call.rows_from:
        return []
    if not any(map(holds_object, outputs.members.values())):
        return []
    response = Body(outputs.members, is_list=outputs.members.keys() == {RESPONSE.nameless})
    found = splits(response, RESPONSE, call.request, call.rows_from)
    if (
        not found
        or found[0].is_nameless
        or (not call.rows_from and any(map(_is_list, found[0].shared.values())))
    ):
        return []
    return found


def _by_item(call: Call, asked: list[Rows], answered: list[Rows]) -> CallRows | None:
    if call.request.rows and call.outputs.rows:  # by `keep_pairing`
        requests, outputs = call.request.rows, call.outputs.rows
    elif pairing := _pairing(call, asked, answered):
        requests, outputs = pairing.rows(*_parts(call, asked, answered, is_ranking=True))
    else:
        return None
    return CallRows(requests, outputs, requests.count if requests.count > 1 else None)


def _pairing(call: Call, asked: list[Rows], answered: list[Rows]) -> Pairing | None:
    has_lists = asked or call.states_batch_size or has_candidates(call)
    # Outputs that a line has as rows were paired, or not, when it was written.
    if (
        has_lists
        and not (call.outputs.rows or call.outputs.is_answer)
        and may_pair(asked, answered, call.outputs.members)
    ):
        return find_pairing(*_parts(call, asked, answered, is_ranking=False))
    return None


def _unpacked(call: Call) -> Call:
    """Return the call with its tensors unpacked, and leave the one that was given as it is."""
    if not call.is_captured:
        call = replace(call, outputs=replace(call.outputs, members=dict(call.outputs.members)))
        unpack_tensors(call.outputs)
    return call


def _request_splits(call: Call) -> list[Rows]:
    return splits(call.request, REQUEST, call.outputs, call.rows_from)


def _parts(call: Call, asked: list[Rows], answered: list[Rows], is_ranking: bool) -> tuple[Parts, Parts]:
    """Return where each side may have its items.

    `is_ranking` says that the call is known to be a ranker's, even if redaction has dropped its items' ids.
    """
    outputs = call.outputs.members
    if not call.is_captured:
        outputs = {name: only_row(value) for name, value in outputs.items()}
    is_declared = bool(call.rows_from and rows_at(call.request.members, call.rows_from))
    request = Parts(asked, call.request.members, call.states_batch_size, is_declared=is_declared)
    return (
        _item_tensors(asked, is_ranking) or request,
        _item_tensors(answered, is_ranking) or Parts(answered, outputs),
    )


def _item_tensors(found: list[Rows], is_ranking: bool) -> Parts | None:
    """Return tensors by name if their first dimension doesn't count the items, as with the shape [1, n]."""
    if not (found and found[0].are_tensors and found[0].count <= 1):
        return None
    if not (is_ranking or any(map(names_item, found[0].columns))):
        return None
    tensors = {name: only_row(raw(tensor)) for name, tensor in found[0].columns.items()}
    return Parts(found, tensors | decode_members(encode(found[0].shared)), form=found[0].form)


def _by_stated_size(call: Call, asked: list[Rows], answered: list[Rows]) -> CallRows | None:
    own = scalar(call.request.members.get("batch_size"))
    size = own if call.batch_size is None else call.batch_size
    if type(size) is not int or size < 1:
        return None
    outputs = _output_rows(call, answered, size, is_stated=True)
    if (outputs := outputs or (_whole_outputs(call, answered) if size == 1 else None)) is None:
        return None
    if split := next((one for one in asked if one.count in (size, ANY_COUNT)), None):
        requests = _dealt(split, size)
    elif not asked:
        requests = _dealt(Rows(size, call.request.members), size)
    else:
        whole = decode_members(encode(next(_whole_request(call, asked).each())))
        is_in_a_form = any(not (one.is_nameless or one.is_guess) for one in asked)
        requests = _dealt(Rows(size, whole), size, _PARTS_OF_A_FORM if is_in_a_form else frozenset())
    # A request's own batch_size can mean anything, as can a huge one, so the lists must bear it out.
    evidence = outputs if call.outputs.members else requests
    if (size > MAX_ROWS or size == own > 1) and not (evidence.columns or evidence.records):
        return None
    return CallRows(requests, outputs, size)


def _by_form(call: Call, asked: list[Rows], answered: list[Rows]) -> CallRows:
    if call.is_captured and answered and not call.request.members:  # a response whose request never came
        asked = [Rows(ANY_COUNT)]
    # An event's `predictions` is read as a tensor, but its name still says that it has a value for each row.
    known = answered or (
        splits(call.outputs, RESPONSE, call.request) if asked and not call.is_captured else []
    )
    for requests in asked:
        if requests.count == ANY_COUNT:
            requests.count = max(known[0].count, 1) if known else 1
        may_fit = requests.count and (known or not requests.is_guess)
        if may_fit and (outputs := _output_rows(call, answered, requests.count, is_stated=False)):
            return CallRows(requests, outputs, requests.count if requests.count > 1 else None)
    return CallRows(_whole_request(call, asked), _whole_outputs(call, answered), None)


def _output_rows(call: Call, answered: list[Rows], count: int, is_stated: bool) -> Rows | None:
    """Return the outputs as so many rows, or None if they have another number of them."""
    if answered:
        if split := next((one for one in answered if one.count in (count, ANY_COUNT)), None):
            split.count = count
        return split
    members, outputs, disagrees = call.outputs.members, Rows(count), False
    for name, value in members.items():
        items = decode_items(value) if first_byte(value) == LIST else []
        if len(items) == count:
            outputs.columns[name] = items if call.is_captured else _rows(value, items)
            if count * len(outputs.columns) > MAX_OUTPUT_ROWS:
                raise PastLimit(f"the outputs are past the limit of {MAX_OUTPUT_ROWS} rows together")
        else:
            outputs.shared[name] = value if call.is_captured else only_row(value)
            disagrees = disagrees or len(items) > 1
    if call.rows_from and len(outputs.columns) == 1:
        [name] = outputs.columns
        if (listed := listed_rows(name, members[name], outputs.shared)).records:
            return listed
    fits = outputs.columns or not members or (is_stated and not disagrees)
    return outputs if fits else None


def _dealt(split: Rows, size: int, kept_whole: frozenset[str] = frozenset()) -> Rows:
    """Give each row its item of a shared list of the batch's length. A list of one item is for all rows."""
    if len(split.shared) > MAX_ROWS:
        raise PastLimit(f"a batch's request is past the limit of {MAX_ROWS} members")
    lists, wrapped = [*split.form.get("lists", ())], list[str]()
    dealt = Rows(
        size, {}, dict(split.columns), split.records, form={**split.form, "lists": lists, "wrapped": wrapped}
    )
    for name, value in split.shared.items():
        items = decode_items(value) if _is_list(value) and name not in kept_whole else []
        if len(items) == size and name not in dealt.columns:
            dealt.columns[name] = items
            lists.append(name)
        else:
            dealt.shared[name] = items[0] if len(items) == 1 else value
            wrapped += [name] * (len(items) == 1)
    return dealt


def _whole_request(call: Call, asked: list[Rows]) -> Rows:
    return next((one for one in asked if one.count == 1), None) or _whole(call.request.members, asked)


def _whole_outputs(call: Call, answered: list[Rows]) -> Rows:
    members = call.outputs.members
    if answered:
        return _output_rows(call, answered, 1, is_stated=False) or _whole(members, answered)
    return Rows(1, members if call.is_captured else {name: only_row(members[name]) for name in members})


def _whole(members: Members, found: list[Rows]) -> Rows:
    """Return a body as one row. Tensors are still named, which says more than their list does."""
    if found and found[0].are_tensors:
        return Rows(1, found[0].shared, records=[found[0].columns], form=found[0].form)
    return Rows(1, members)


def _is_list(value: Any) -> bool:
    return type(value) is Raw and first_byte(value) == LIST


def _row(row: Raw) -> Raw:
    """A tensor's row with one value is that value."""
    if first_byte(row) == LIST and len(values := decode_items(row)) == 1 and first_byte(values[0]) != OBJECT:
        return values[0]
    return row


def _rows(tensor: Raw, items: list[Raw]) -> list[Raw]:
    """Return `_row` of each of a tensor's items, without a loop in Python for the usual kinds."""
    if not _find_single(tensor, 1):
        return items
    if OBJECT not in bytes(tensor):
        with suppress(msgspec.ValidationError):
            return [value for (value,) in _decode_singles(tensor)]
    return list(map(_row, items))
