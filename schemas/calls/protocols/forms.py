"""Where a body keeps its rows. Each function gives the ways to read it, the likeliest first."""

from typing import Any

from msgspec import Raw

from inferlog.schemas.calls.body import OBJECT, Body, Members, Rows, decode_members, opener, without
from inferlog.schemas.calls.protocols import openai
from inferlog.schemas.calls.protocols.frames import SPLIT, column_names, frame_rows
from inferlog.schemas.calls.protocols.instances import keyed_rows, rows_at
from inferlog.schemas.calls.protocols.open_inference import (
    beside_tensors,
    is_tensor_list,
    tensor_rows,
    usual_row,
)

_REQUEST_KEYS = ("dataframe_records", "instances", "inputs")
_RESPONSE_KEYS = ("predictions", "outputs")
_NO_TENSORS, _NO_COLUMNS = Raw(b"[]"), Raw(b"{}")
# The paths below which a row's own fields begin.
REQUEST_HOLDERS = (*_REQUEST_KEYS, SPLIT, "input", "examples")
RESPONSE_HOLDERS = (*_RESPONSE_KEYS, SPLIT, "output", *openai.HOLDERS)
# An object with none of these keys is one row as it stands.
REQUEST_MARKS = frozenset({*_REQUEST_KEYS, SPLIT, "columns", "input", "prompt"})
RESPONSE_MARKS = frozenset({*_RESPONSE_KEYS, SPLIT, "columns", "choices", "object"})


def request_rows(body: Body, rows_from: str | None, is_openai: bool) -> list[Rows]:
    members = body.members
    if found := _rows(body, rows_from, _REQUEST_KEYS):
        return found
    return openai.prompt_rows(members) if is_openai or "model" in members else []


def response_rows(body: Body, rows_from: str | None, request: Members) -> list[Rows]:
    if openai.is_answer(body.members):
        return openai.answer_rows(body.members, request)
    return _rows(body, rows_from, _RESPONSE_KEYS)


def beside_lost_rows(body: Body) -> dict[str, Any] | None:
    """What is left of a body from which rules have dropped every column. None for any other."""
    members = body.members
    if not body.has_lost_fields:
        return None
    if SPLIT in members and opener(members[SPLIT]) == OBJECT:
        return without(members, SPLIT) if column_names(decode_members(members[SPLIT])) == [] else None
    for key in filter(members.__contains__, (*_REQUEST_KEYS, *_RESPONSE_KEYS)):
        if members[key] == _NO_TENSORS and key in ("inputs", "outputs"):
            return beside_tensors(members, key)
        return without(members, key) if members[key] == _NO_COLUMNS else None
    return without(members, "columns", "data", "index") if column_names(members) == [] else None


def _rows(body: Body, rows_from: str | None, keys: tuple[str, ...]) -> list[Rows]:
    members = body.members
    if rows_from and (found := rows_at(members, rows_from)):
        return found
    if SPLIT in members and opener(members[SPLIT]) == OBJECT:
        return frame_rows(decode_members(members[SPLIT]), without(members, SPLIT), is_split=True)
    for key in members if body.is_list else filter(members.__contains__, keys):
        if found := usual_row(members, key):
            return found
        return tensor_rows(members, key) if is_tensor_list(members[key]) else keyed_rows(members, key)
    return frame_rows(members, {})
