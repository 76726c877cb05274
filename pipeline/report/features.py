"""What is measured of each column of a table."""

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
_MAX_ITEMS = 64  # a list of numbers up to this length is a feature for each place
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
    column: str  # such as request.age or request.input[3]
    form: Literal["number", "text", "id"]  # of an id, only whether it is there is read
    sql: str
    keys: tuple[str, ...] = ()  # where `rescued` has its misfits; none if another feature tells of its nulls
    aspect: str = ""  # what is measured, if not the value
    is_prose: bool = False

    @property
    def name(self) -> str:
        """In a sentence, where the request's members need no prefix."""
        name = self.column.removeprefix("request.")
        return f"the {self.aspect} of {name}" if self.aspect else name


def is_personal(*texts: str) -> bool:
    """Whether a scrubbing rule would match one of them."""
    return _PERSONAL.scrubbed(orjson.dumps(texts), (), []) is not None


def features_of(parts: list[SelectedRows]) -> list[Feature]:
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
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", field.names[-1]).lower()
    value = f"({field.items})[1]" if field.depth else field.sql
    own = Feature(str(field), "number", f"{value}::DOUBLE", field.keys)
    if size > 1 or pa.types.is_struct(field.item):
        own = replace(own, sql=f"len({field.items})::DOUBLE", aspect="size")
        if not field.holds_numbers or _IDENTIFIES.search(words):
            return [own]
        items = f"({field.items})::DOUBLE[]"
        if size <= _MAX_ITEMS and has_room:
            return [own, *(Feature(f"{field}[{n}]", "number", f"({items})[{n + 1}]") for n in range(size))]
        whole = f"list_filter({items}, lambda x: x IS NOT NULL)"
        norm = Feature(str(field), "number", f"sqrt(list_dot_product({whole}, {whole}))", aspect="norm")
        return [own, norm, Feature(str(field), "number", f"list_avg({items})", aspect="mean")]
    if field.item == pa.bool_():
        return [replace(own, form="text", sql=f"{value}::VARCHAR")]
    if _IDENTIFIES.search(words):
        return [replace(own, form="id", sql=f"CASE WHEN {value} IS NOT NULL THEN true END")]
    if field.holds_numbers:
        return [own]
    if _IS_PROSE.search(words):
        return [replace(own, sql=f"length({value})::DOUBLE", aspect="length", is_prose=True)]
    return [replace(own, form="text", sql=value)]


def type_of(field: Field) -> str:
    if field.depth or pa.types.is_struct(field.type):
        return "a list" if field.depth else "an object"
    return "a boolean" if field.item == pa.bool_() else "a number" if field.holds_numbers else "text"
