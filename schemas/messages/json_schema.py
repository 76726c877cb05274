"""Writes the JSON Schemas of messages and lines: python -m inferlog.schemas.messages.json_schema FOLDER."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import msgspec

from inferlog.schemas.messages.envelope import Envelope
from inferlog.schemas.messages.event import INTEGER_FIELDS, INTEGER_TEXT, Event
from inferlog.schemas.messages.example import Example
from inferlog.schemas.messages.label import Label

_Object, _List = dict[str, Any], list[Any]
_Digits = Annotated[str, msgspec.Meta(pattern=f"^{INTEGER_TEXT}$")]
_TimeText = Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,15}|[0-9]{4}-.*([Zz]|[+-][0-9:]{2,5}))$")]
_TYPES = get_type_hints(Event, include_extras=True)


def _ignored_unless(what: str) -> Any:
    return Annotated[Any, msgspec.Meta(description=f"Ignored unless it is {what}.")]


# The worker keeps some fields as text and takes others in several forms; a schema says what they hold.
_EventSchema = msgspec.defstruct(
    "Event",
    [
        ("request", _Object | _List | Annotated[str, msgspec.Meta(min_length=1)] | int | float | bool),
        ("outputs", _Object | _List | str | int | float | bool | None, None),
        *(
            (name, _TYPES[name] | (_TimeText if name == "time_ms" else _Digits), None)
            for name in INTEGER_FIELDS
        ),
        ("model_version", str | int | float | None, None),
        ("http_status", _ignored_unless("an integer from 100 to 999"), None),
        ("error", _ignored_unless("text, an object or a list of messages, or true"), None),
        ("route", _ignored_unless("text"), None),
        ("tags", _ignored_unless("an object"), None),
    ],
    bases=(Event,),
    namespace={"__doc__": Event.__doc__},
)
_SAYS_OUTCOME = {
    "anyOf": [
        {"required": ["outputs"], "properties": {"outputs": {"not": {"type": "null"}}}},
        {"required": ["error"], "properties": {"error": {"type": "string", "minLength": 1}}},
        {"required": ["http_status"], "properties": {"http_status": {"type": "integer", "minimum": 400}}},
    ]
}
# One type holds every form of features that is an object, so it can't require this itself.
_NEEDS_VALUES = {"anyOf": [{"required": ["dtype", "base64"]}, {"required": ["values"]}]}


def write_schemas(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, kind in (
        ("inference-event", _EventSchema),
        ("training-example", Example),
        ("label", Label),
        ("envelope", Envelope),
    ):
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(kind)}
        if kind is Example:
            schema["$defs"]["Structured"] |= _NEEDS_VALUES
        if kind is _EventSchema:
            schema["$defs"]["Event"] |= _SAYS_OUTCOME
        (folder / f"{name}.schema.json").write_text(json.dumps(schema, indent=2) + "\n")


if __name__ == "__main__":
    write_schemas(Path(sys.argv[1]))
