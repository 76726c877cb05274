"""The flat line, with the request's members and then ours; and the rows layout, which has one per row."""

from collections.abc import Iterable
from typing import Any

from inferlog.agents.logs.layouts.lines import HOLE, Lines, filled, row_numbers, template
from inferlog.schemas.calls.body import REQUEST, RESPONSE, as_members, encode
from inferlog.schemas.calls.call import Call, tag_texts
from inferlog.schemas.calls.protocols import MARKS
from inferlog.schemas.calls.rows import forms_of, rows
from inferlog.schemas.calls.times import TimeWriter
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.line_notes import NO_HINTS, NOTED_ROLES, OUTCOME_KEYS, OUTPUT, ROLES, Hints, Note
from inferlog.schemas.json_text import PastLimit, on_one_line
from inferlog.schemas.limits import MAX_PARTS, MAX_TENSORS, MAX_UNDERSCORES

TIMESTAMPS = TimeWriter(" ", "+00")


def flat_line(
    call: Call,
    request: dict[str, Any],
    outputs: dict[str, Any],
    batch_size: int | None,
    hints: Hints = NO_HINTS,
    row: Any = None,
) -> tuple[bytes, Note | None]:
    """Return a line, and a note if the line alone would not give the call back.

    A member of ours whose key is taken gets underscores until it is free.
    """
    if len(outputs) > MAX_TENSORS:
        raise PastLimit(f"there are more outputs than the limit of {MAX_TENSORS}")
    before = _present(
        eval_duration=call.eval_duration_us,
        timestamp=None if "timestamp" in request else TIMESTAMPS.text(call.time_ms),
        dict_hash=call.dict_hash,
    )
    after = _present(
        row=row,
        batch_size=None if "batch_size" in request else batch_size,
        event_id=call.id,
        model_version=call.model_version,
        response_id=call.response_id,
        sample_pct=call.sample_pct if call.sample_pct < 100 else None,
        http_status=call.http_status,
        error=call.error,
        route=call.route or None,
        tags=tag_texts(call.tags) if call.tags else None,
    )
    ours: dict[str, Any] = {}
    for name, value in (*before.items(), *outputs.items(), *after.items()):
        key = name
        while key in request or key in ours:
            key += "_"
            if len(key) - len(name) > MAX_UNDERSCORES:
                raise DataError(f"a key is still taken after the limit of {MAX_UNDERSCORES} underscores")
        ours[key] = value
    # The request keeps its original text where it can, and our members are spliced in before its last brace.
    text = encode(call.request.text or request if request is call.request.members else request)
    comma = b"," if request and ours else b""
    line = on_one_line(b"".join((memoryview(text)[:-1], comma, memoryview(encode(ours))[1:]))) + b"\n"
    if (
        hints == NO_HINTS
        and call.response_id is None
        and not ("timestamp" in request or "eval_duration" in request)
        and not any(name.rstrip("_") in ROLES for name in outputs)
        # Straight after the outputs, `error` and its like could be outputs too.
        and next(iter(after), "") not in OUTCOME_KEYS
    ):
        return line, None
    roles = [
        *map(ROLES.__getitem__, before),
        OUTPUT * len(outputs),
        *map(NOTED_ROLES.__getitem__, after),
    ]
    return line, Note("".join(roles), call.time_ms, hints=hints)


def _present(**members: Any) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value is not None}


def row_lines(call: Call) -> Lines:
    """Write any call in the rows layout."""
    found = requests, outputs, batch_size = rows(call)
    count, (first_form, other_form) = requests.count, forms_of(call, requests)
    if count > 1:
        found.check_size(len(flat_line(call, {}, {}, batch_size, row=0)[0]))
    if count == 1 or requests.records or outputs.records:  # records can differ in their keys
        check_cells(count * (8 + len(outputs.columns) + len(outputs.shared)))
        pairs = zip(map(as_members, requests.each()), map(as_members, outputs.each()), strict=True)
        return joined(
            row_line(call, *pair, batch_size, row, other_form if row else first_form)
            for row, pair in enumerate(pairs)
        )
    (request, inputs), (output, results) = template(requests), template(outputs)
    line, note = row_line(call, request, output, batch_size, HOLE, other_form)
    first = (
        note if first_form is other_form else row_line(call, request, output, batch_size, 0, first_form)[1]
    )
    return Lines(
        filled(line, count, [*inputs, *results, row_numbers(count)]), count, [first, *[note] * (count - 1)]
    )


def row_line(
    call: Call, request: dict[str, Any], outputs: dict[str, Any], batch_size: int | None, row: Any, form: Any
) -> tuple[bytes, Note | None]:
    """Return the line of one row, and its note if it needs one."""
    hints = Hints(is_split=True, form=encode(form).decode()) if form else NO_HINTS
    if "batch_size" in request and encode(request["batch_size"]) != b"%d" % (batch_size or 0):
        hints = Hints(is_split=True, batch_size=batch_size, form=hints.form)
    elif not (MARKS[REQUEST].isdisjoint(request) and MARKS[RESPONSE].isdisjoint(outputs)):
        hints = Hints(is_split=True, form=hints.form)
    return flat_line(call, request, outputs, batch_size, hints, row)


def joined(lines: Iterable[tuple[bytes, Note | None]]) -> Lines:
    texts, notes = zip(*lines, strict=True)
    return Lines(b"".join(texts), len(texts), notes)


def check_cells(count: int) -> None:
    """Refuse a call for whose lines too many members would be handled one by one."""
    if count > MAX_PARTS:
        raise PastLimit(f"the call's rows are past this layout's limit of {MAX_PARTS} members")
