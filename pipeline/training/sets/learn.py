"""Decides what each field and the label become, from the train split alone."""

import re
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.observe.counts import counted, listed
from inferlog.pipeline.query.fields import Field, field_at, fields_of, find_field, members_of
from inferlog.pipeline.query.sql import near_twins, number_of
from inferlog.pipeline.tables.columns import GROWING
from inferlog.pipeline.training.sets.features import Feature, Features
from inferlog.pipeline.training.sets.rows import Recipe, SetRows
from inferlog.schemas.errors import DataError

MAX_VOCABULARY = 256
MAX_CLASSES = 10_000
# A request's field with one of these names keeps its prefix, or it would clash with a column of the set.
_TAKEN_NAMES = (*GROWING, "id", "row", "time", "weight", "label", "file", "line")
_USUAL = 0.9  # the share of a field's lists that must have one length for it to be a vector
_FEW = 20
_LONGEST_CATEGORY = 4096  # characters; a longer text is a document, or a picture in base64


@dataclass(frozen=True)
class Candidate:
    """A field that is to become a feature, if its values allow."""

    field: Field
    is_named: bool = False  # by the user, and not just as a member of an object that was named
    kind: str | None = None  # number or category, if the user said which

    @property
    def name(self) -> str:
        return str(self.field).removeprefix("" if self.field.names[1].lower() in _TAKEN_NAMES else "request.")


class Unfit(Exception):
    """A field can't be a feature. The text ends the sentence "it …"."""


class FreeText(Unfit):
    """The field can't be a feature, but a Parquet set holds it as text."""


def candidates_of(schema: Any, recipe: Recipe) -> list[Candidate]:
    """Return the fields that the recipe asks for, in its order. An object's members are sorted by key."""
    found: dict[tuple[str, ...], Candidate] = {}
    if recipe.features:
        members = {root: {one.keys[1] for one in members_of(schema, (root,))} for root in GROWING}
        paths = (
            (one.path[0], *one.keys_in(members.get(one.path[0], ()))) for one in recipe.features.features
        )
        return [Candidate(field_at(schema, path)) for path in paths]
    for text in recipe.fields or ["request"] * ("request" in schema.names):
        path, kind = re.fullmatch(r"(?s)(.*?)(?::(number|category))?", text).groups()  # type: ignore[union-attr]
        field = find_field(schema, path, ("request",))
        if field.names[0] not in GROWING:
            raise SetupError(f"{field} can't be a feature; those come from request, tags and outputs")
        if pa.types.is_struct(field.type):
            for member in sorted(fields_of(field.type, field), key=lambda member: member.keys):
                if not pa.types.is_struct(member.type):
                    found.setdefault(member.keys, Candidate(member, False, kind))
        else:
            found[field.keys] = Candidate(field, True, kind)
    return list(found.values())


def learn(
    rows: SetRows, candidates: list[Candidate], recipe: Recipe, has_labels: bool, has_files: bool
) -> tuple[Features, list[Field], list[Candidate]]:
    """Return the features, the field of each, and the fields of free text, which only Parquet can hold."""
    features, fields, texts, unfit = [], [], [], dict[str, list[str]]()
    for one in candidates:
        try:
            features.append(_feature(rows, one))
            fields.append(one.field)
        except Unfit as cause:
            if one.is_named:
                raise DataError(f"{one.field} can't be a feature: it {cause}") from None
            unfit.setdefault(str(cause), []).append(one.name)
            texts += [one] * isinstance(cause, FreeText)
    for reason, names in unfit.items():
        rows.note(f"No feature, as it {reason}: {listed(names, 10)}.")
    if not (features or has_files or (texts and recipe.form == "parquet")):
        advice = "" if "request" in rows.schema.names else '; layout = "envelope" finds more'
        raise DataError(f"the requests have no field that can be a feature{advice}")
    if features:
        named = [
            one.name if one.kind == "number" else f"{one.name} ({counted(one.width, 'column')})"
            for one in features
        ]
        rows.note(f"Features: {listed(named, 30)}.")
    classes, width = _learn_label(rows, recipe) if has_labels else (None, 0)
    learnt = Features(
        value_type=recipe.value_type or "float32",
        features=features,
        classes=classes,
        label_width=width,
        rows_from=recipe.rows_from,
    )
    return learnt, fields, texts


def _feature(rows: SetRows, candidate: Candidate) -> Feature:
    field, path = candidate.field, list(candidate.field.keys)
    if pa.types.is_struct(field.item):
        raise Unfit("holds lists of objects")
    if not candidate.is_named and (field in rows.keys or path == ["request", "batch_size"]):
        raise Unfit("is a key of the join or the split, or a batch's size")
    if field.depth and (width := _width(rows, field)) > 1:
        if not field.holds_numbers or candidate.kind == "category":
            raise Unfit("holds lists, and only numbers make a vector")
        return Feature(candidate.name, path, "vector", width)
    # A column has the type of its first value, which may be the odd one out.
    rescued = f"""count(*) FILTER (WHERE regexp_matches({field.rescued}, '^[-0-9tf]')),
        count(*) FILTER (WHERE starts_with({field.rescued}, '"') AND {field.number} IS NULL)"""
    own, as_numbers, others = rows.workspace.row(
        f"SELECT count({field.sql}), {rescued if field.may_be_rescued else '0, 0'} FROM {rows.train}"
    )
    numbers, texts = (own + as_numbers, others) if field.holds_numbers else (as_numbers, own)
    if not numbers + texts:
        raise Unfit("has no value in the train split")
    if (candidate.kind or ("number" if numbers >= texts else "category")) == "number":
        return Feature(candidate.name, path, "number", 1)
    vocabulary = _vocabulary(rows, candidate, numbers + texts)
    return Feature(candidate.name, path, "category", len(vocabulary), list(vocabulary))


def _width(rows: SetRows, field: Field) -> int:
    lengths = f"SELECT len({field.items}) AS width FROM {rows.train} AND {field.sql} IS NOT NULL"
    usual = f"SELECT width, count(*) / sum(count(*)) OVER () AS share FROM ({lengths}) GROUP BY 1"
    width, share = rows.workspace.row(f"{usual} ORDER BY share DESC, width LIMIT 1") or (1, 1)
    if share < _USUAL or not width:
        raise Unfit("holds lists of many lengths")
    return int(width)


def _vocabulary(rows: SetRows, candidate: Candidate, count: int) -> list[str]:
    values = f"SELECT {candidate.field.text} AS value FROM {rows.train}"
    common = f"SELECT value FROM ({values}) WHERE value NOTNULL GROUP BY 1 ORDER BY count(*) DESC, value"
    found = [value for (value,) in rows.workspace.rows(f"{common} LIMIT {MAX_VOCABULARY + 1}")]
    if all(re.fullmatch("[0-9a-f]{64}", value) for value in found):
        if not candidate.is_named:
            raise FreeText("looks hashed, and a server sees the value before that")
        rows.note(f"Warning: {candidate.name} looks hashed; hash it likewise before `apply`.")
    is_open = len(found) > MAX_VOCABULARY or len(found) > max(count / 2, _FEW)
    is_open = is_open or max(map(len, found)) > _LONGEST_CATEGORY
    if is_open and not (candidate.is_named or candidate.kind):
        raise FreeText("has as many values as an id or free text (--features takes it all the same)")
    if len(found) > MAX_VOCABULARY:
        rows.note(f"Only the {MAX_VOCABULARY} commonest values of {candidate.name} get a column.")
    return sorted(found[:MAX_VOCABULARY])


def _learn_label(rows: SetRows, recipe: Recipe) -> tuple[list[str | None] | None, int]:
    """Return the label's classes, or None if labels are numbers, and how many values a label has."""
    is_text = "number_of(truth) IS NULL"
    text, width = rows.workspace.row(
        f"""SELECT min(truth) FILTER (WHERE {is_text}),
            min(len(try_cast(truth AS DOUBLE[]))) FILTER (WHERE starts_with(truth, '['))
            FROM (SELECT DISTINCT truth FROM {rows.train})""",
    )
    if text and text[0] in "[{":
        fits = f"coalesce(starts_with(truth, '[') AND len(try_cast(truth AS DOUBLE[])) = {width or 0}, false)"
        if (
            recipe.label_type == "classes"
            or not rows.workspace.row(f"SELECT bool_and({fits}) FROM {rows.train}")[0]
        ):
            raise DataError(
                "some labels are objects, or lists that are not all numbers of one length. --label-field "
                "takes a member of an object; a list goes to a batch's rows only if the call was split"
            )
        return None, width
    if recipe.label_type == "number" or (text is None and not recipe.label_type):
        return None, 1
    counted = f"SELECT truth, count(*) FROM {rows.train} GROUP BY 1 LIMIT {MAX_CLASSES + 1}"
    counts: dict[str, int] = dict(rows.workspace.rows(counted))
    classes = sorted(counts, key=lambda name: (number_of(name) is None, number_of(name) or 0, name))
    if not recipe.label_type and (doubt := _doubt(counts, text)):
        raise DataError(f"{doubt}. --label-type classes makes a class of each label all the same")
    if len(classes) > MAX_CLASSES:
        raise DataError(f"the labels have more than {MAX_CLASSES:,} classes")
    return list(classes), 1


def _doubt(counts: dict[str, int], text: str) -> str | None:
    """Return why labels that include text may not be meant as classes, or None if they seem to be."""
    numbers = {name: count for name, count in counts.items() if number_of(name) is not None}
    total = sum(counts.values())
    if sum(numbers.values()) > total / 2 or len(numbers) > _FEW:
        return f"the labels are numbers, but one is {text[:40]!r}; --label-type number leaves out such rows"
    if twins := near_twins(counts, counts):
        return f"the labels {twins[0][:40]!r} and {twins[1][:40]!r} differ only by case or outer spaces"
    if len(counts) > max(total / 2, _FEW):
        return f"hardly any label is repeated, and they are text, such as {text[:40]!r}"
    return None
