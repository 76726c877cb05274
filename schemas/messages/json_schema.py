"""Writes the JSON Schemas of both messages: python -m inferlog.schemas.messages.json_schema FOLDER."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec

from inferlog.schemas.messages.event import Event, Outputs
from inferlog.schemas.messages.example import Example

_ObjectText = Annotated[
    str, msgspec.Meta(pattern=r"^\s*\{[\s\S]*\}\s*$", description="A JSON object as text.")
]
# The worker keeps these two fields as text; a schema says what the text holds.
_SpelledOut = msgspec.defstruct(
    "Event",
    [("request", dict[str, Any] | _ObjectText), ("outputs", Outputs)],
    bases=(Event,),
    namespace={"__doc__": Event.__doc__},
)
# One type holds every form of features that is an object, so it can't require this itself.
_NEEDS_VALUES = {"anyOf": [{"required": ["dtype", "base64"]}, {"required": ["values"]}]}


def write_schemas(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, kind in (("inference-event", _SpelledOut), ("training-example", Example)):
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(kind)}
        if kind is Example:
            schema["$defs"]["Structured"] |= _NEEDS_VALUES
        (folder / f"{name}.schema.json").write_text(json.dumps(schema, indent=2) + "\n")


if __name__ == "__main__":
    write_schemas(Path(sys.argv[1]))
