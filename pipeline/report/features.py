"""Decides what is measured of each column: its value, its length, its items or only whether it is null."""

import re
from dataclasses import dataclass, replace
from typing import Literal, get_args

import orjson
import pyarrow as pa

from inferlog.agents.logs.scrub import Kind, Scrubber
from inferlog.pipeline.query.fields import Field, fields_of
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.tables.columns import GROWING

MAX_VALUE_LENGTH = 40  # longer text is never a category
_MAX_ITEMS = 64  # a list of numbers up to this length has a feature for each item
_MAX_FEATURES = 2000
_IDENTIFIES = re.compile(
    r"(^|_)(id|ids|uid|uuid|guid|e_?mail|phone|mobile_number|address|ip"
    r"|ssn|iban|card_number|token|key|secret|password|passwd|pwd?|apikey|authorization|cookie"
    r"|(user|first|last|full|sur|customer)_?name)$"
    r"|^(name|user|customer|account|patient|session)$"
)
_IS_PROSE = re.compile(r"(^|_)(content|prompt|text|message|query|question|comment|notes?|description)$")
_PERSONAL = Scrubber(get_args(Kind), [])


@dataclass(frozen=True)
class Feature:
    """One thing that is measured in every row. A column of lists has several."""

    column: str  # such as request.age or request.input[3]
    form: Literal["number", "text", "id"]  # of an id, only whether it is there is read
    sql: str
    keys: tuple[str, ...] = ()  # its path in `rescued`; empty if another feature reports the column's nulls
    aspect: str = ""  # what is measured, if not the value: size, length, norm or mean
    is_prose: bool = False

    @property
    def name(self) -> str:
        """What a sentence calls it, such as `age` or `the size of messages`."""
        name = self.column.removeprefix("request.")
        return f"the {self.aspect} of {name}" if self.aspect else name


def is_personal(*texts: str) -> bool:
    """Return whether a scrubbing rule would match one of the texts."""
    return _PERSONAL.scrubbed(orjson.dumps(texts), (), []) is not None


def features_of(parts: list[SelectedRows]) -> list[Feature]:
    """Return the features of all columns of the request, the outputs and the tags."""
    fields = [
        f for f in fields_of(parts[0].schema) if f.names[0] in GROWING and not pa.types.is_struct(f.type)
    ]
    fields = [field for field in fields if not is_personal(*field.keys)]
    lists = [field for field in fields if field.depth]
    longest = ", ".join(f"coalesce(max(len({field.items})), 0)" for field in lists)
    rows = " UNION ALL ".join(f"FROM {part.view}" for part in parts)
    sizes = parts[0].workspace.row(f"SELECT {longest} FROM ({rows})") if lists else ()
    size_of = {field.names: size for field, size in zip(lists, sizes, strict=True)}
    features: list[Feature] = []
    for field in fields:
        features += _of_field(field, size_of.get(field.names, 1), len(features) < _MAX_FEATURES)
    return features


def _of_field(field: Field, size: int, has_room: bool) -> list[Feature]:
    snake_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", field.names[-1]).lower()
    value = f"({field.items})[1]" if field.depth else field.sql
    own = Feature(str(field), "number", f"{value}::DOUBLE", field.keys)
    if size > 1 or pa.types.is_struct(field.item):
        own = replace(own, sql=f"len({field.items})::DOUBLE", aspect="size")
        if not field.holds_numbers or _IDENTIFIES.search(snake_name):
            return [own]
        items = f"({field.items})::DOUBLE[]"
        if size <= _MAX_ITEMS and has_room:
            return [own, *(Feature(f"{field}[{n}]", "number", f"({items})[{n + 1}]") for n in range(size))]
        whole = f"list_filter({items}, lambda x: x IS NOT NULL)"
        norm = Feature(str(field), "number", f"sqrt(list_dot_product({whole}, {whole}))", aspect="norm")
        return [own, norm, Feature(str(field), "number", f"list_avg({items})", aspect="mean")]
    if field.item == pa.bool_():
        return [replace(own, form="text", sql=f"{value}::VARCHAR")]
    if _IDENTIFIES.search(snake_name):
        return [replace(own, form="id", sql=f"CASE WHEN {value} IS NOT NULL THEN true END")]
    if field.holds_numbers:
        return [own]
    if _IS_PROSE.search(snake_name):
        return [replace(own, sql=f"length({value})::DOUBLE", aspect="length", is_prose=True)]
    return [replace(own, form="text", sql=value)]


def type_of(field: Field) -> str:
    """Return the field's type as a sentence names it, such as "a number"."""
    if field.depth or pa.types.is_struct(field.type):
        return "a list" if field.depth else "an object"
    return "a boolean" if field.item == pa.bool_() else "a number" if field.holds_numbers else "text"
