"""Decides what each field and the label become, from the train split alone."""

import re
from dataclasses import dataclass

import pyarrow as pa

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.evaluation.join import one_row
from inferlog.pipeline.query.fields import Field, fields_of, find_field
from inferlog.pipeline.query.tables import Calls
from inferlog.pipeline.query.values import near_twins, number_of
from inferlog.pipeline.tables.columns import GROWING
from inferlog.pipeline.training.sets.features import Feature, Features
from inferlog.pipeline.training.sets.recipe import Recipe
from inferlog.pipeline.training.sets.rows import Rows
from inferlog.schemas.errors import DataError

MAX_VOCABULARY = 256
MAX_CLASSES = 10_000
_TRAIN = "sided WHERE side = 0"
_USUAL = 0.9  # the share of a field's lists that must have one length for it to be a vector
_FEW = 20


@dataclass(frozen=True)
class Wanted:
    field: Field
    is_named: bool = False  # itself, and not as a member of something named
    kind: str | None = None

    @property
    def name(self) -> str:
        is_clear = self.field.names[1].lower() not in (
            *GROWING,
            "id",
            "row",
            "time",
            "weight",
            "label",
            "file",
            "line",
        )
        return str(self.field).removeprefix("request." if is_clear else "")


class Unfit(Exception):
    """A field can't be a feature. The text ends the sentence "it …"."""

    is_text = False


class FreeText(Unfit):
    is_text = True


def wanted_fields(calls: Calls, recipe: Recipe) -> list[Wanted]:
    """In the order asked for. An object's members are sorted, whichever of them was logged first."""
    schema, found = calls.schema, dict[tuple[str, ...], Wanted]()
    if recipe.features:
        stored = {field.keys: field for field in fields_of(schema) if not pa.types.is_struct(field.item)}
        paths = [tuple(feature.path) for feature in recipe.features.features]
        return [Wanted(stored.get(path) or Field(path, path, pa.null())) for path in paths]
    for text in recipe.fields or ["request"] * ("request" in schema.names):
        path, kind = re.fullmatch(r"(?s)(.*?)(?::(number|category))?", text).groups()  # type: ignore[union-attr]
        field = find_field(schema, path, ("request",))
        if field.names[0] not in GROWING:
            raise SetupError(f"{field} can't be a feature; those come from request, tags and outputs")
        if pa.types.is_struct(field.type):
            for member in sorted(fields_of(field.type, field), key=lambda member: member.keys):
                if not pa.types.is_struct(member.type):
                    found.setdefault(member.keys, Wanted(member, False, kind))
        else:
            found[field.keys] = Wanted(field, True, kind)
    return list(found.values())


def learn(
    rows: Rows, wanted: list[Wanted], recipe: Recipe, has_labels: bool, rows_from: str | None
) -> tuple[Features, list[Field], list[Wanted]]:
    """Also each feature's field, and the text that only Parquet can hold."""
    features, fields, texts, unfit = [], [], [], dict[str, list[str]]()
    for one in wanted:
        try:
            features.append(_feature(rows, one))
            fields.append(one.field)
        except Unfit as cause:
            if one.is_named:
                raise DataError(f"{one.field} can't be a feature: it {cause}") from None
            unfit.setdefault(str(cause), []).append(one.name)
            texts += [one] * cause.is_text
    for reason, names in unfit.items():
        rows.note(f"No feature, as it {reason}: {_some(names, 10)}.")
    if not features and not (texts and recipe.form == "parquet"):
        raise DataError('the requests have no field that can be a feature; layout = "envelope" finds more')
    if features:
        named = [one.name if one.kind == "number" else f"{one.name} ({one.width})" for one in features]
        rows.note(f"Features: {_some(named, 30)}.")
    classes, width = _target(rows, recipe) if has_labels else (None, 0)
    learnt = Features(
        value_type=recipe.value_type or "float32",
        features=features,
        classes=classes,
        label_width=width,
        rows_from=rows_from,
    )
    return learnt, fields, texts


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _feature(rows: Rows, wanted: Wanted) -> Feature:
    field, path = wanted.field, list(wanted.field.keys)
    if pa.types.is_struct(field.item):
        raise Unfit("holds lists of objects")
    if not wanted.is_named and (field in rows.keys or path == ["request", "batch_size"]):
        raise Unfit("is a key of the join or the split, or a batch's size")
    if field.depth and (width := _width(rows, field)) > 1:
        if not field.holds_numbers or wanted.kind == "category":
            raise Unfit("holds lists, and only numbers make a vector")
        return Feature(wanted.name, path, "vector", width)
    # A column has the type of its first value, which may be the odd one out.
    rescued = f"""count(*) FILTER (WHERE regexp_matches({field.rescued}, '^[-0-9tf]')),
        count(*) FILTER (WHERE starts_with({field.rescued}, '"') AND {field.number} IS NULL)"""
    own, as_numbers, others = one_row(
        rows.tables, f"SELECT count({field.sql}), {rescued if field.may_be_rescued else '0, 0'} FROM {_TRAIN}"
    )
    numbers, texts = (own + as_numbers, others) if field.holds_numbers else (as_numbers, own)
    if not numbers + texts:
        raise Unfit("has no value in the train split")
    if (wanted.kind or ("number" if numbers >= texts else "category")) == "number":
        return Feature(wanted.name, path, "number", 1)
    vocabulary = _vocabulary(rows, wanted, numbers + texts)
    return Feature(wanted.name, path, "category", len(vocabulary), list(vocabulary))


def _width(rows: Rows, field: Field) -> int:
    lengths = f"SELECT len({field.items}) AS width FROM {_TRAIN} AND {field.sql} IS NOT NULL"
    usual = f"SELECT width, count(*) / sum(count(*)) OVER () AS share FROM ({lengths}) GROUP BY 1"
    width, share = one_row(rows.tables, f"{usual} ORDER BY share DESC, width LIMIT 1") or (1, 1)
    if share < _USUAL or not width:
        raise Unfit("holds lists of many lengths")
    return int(width)


def _vocabulary(rows: Rows, wanted: Wanted, count: int) -> list[str]:
    values = f"SELECT {wanted.field.text} AS value FROM {_TRAIN}"
    common = f"SELECT value FROM ({values}) WHERE value NOTNULL GROUP BY 1 ORDER BY count(*) DESC, value"
    found = [value for (value,) in rows.tables.db.execute(f"{common} LIMIT {MAX_VOCABULARY + 1}").fetchall()]
    if all(re.fullmatch("[0-9a-f]{64}", value) for value in found):
        if not wanted.is_named:
            raise FreeText("looks hashed, and a server sees the value before that")
        rows.note(f"Warning: {wanted.name} looks hashed; hash it likewise before `apply`.")
    is_open = len(found) > MAX_VOCABULARY or len(found) > max(count / 2, _FEW)
    if is_open and not (wanted.is_named or wanted.kind):
        raise FreeText("has as many values as an id or free text (--features takes it all the same)")
    if len(found) > MAX_VOCABULARY:
        rows.note(f"Only the {MAX_VOCABULARY} commonest values of {wanted.name} get a column.")
    return sorted(found[:MAX_VOCABULARY])


def _target(rows: Rows, recipe: Recipe) -> tuple[list[str | None] | None, int]:
    """The classes, or else how many numbers a label has."""
    is_text = "number_of(truth) IS NULL"
    text, width = one_row(
        rows.tables,
        f"""SELECT min(truth) FILTER (WHERE {is_text}),
            min(len(try_cast(truth AS DOUBLE[]))) FILTER (WHERE starts_with(truth, '['))
            FROM (SELECT DISTINCT truth FROM {_TRAIN})""",
    )
    if text and text[0] in "[{":
        fits = f"coalesce(starts_with(truth, '[') AND len(try_cast(truth AS DOUBLE[])) = {width or 0}, false)"
        if (
            recipe.label_type == "classes"
            or not one_row(rows.tables, f"SELECT bool_and({fits}) FROM {_TRAIN}")[0]
        ):
            raise DataError(
                "some labels are objects, or lists that are not all numbers of one length. --label-field "
                "takes a member of an object; a list goes to a batch's rows only if the call gave batch_size"
            )
        return None, width
    if recipe.label_type == "number" or (text is None and not recipe.label_type):
        return None, 1
    counted = f"SELECT truth, count(*) FROM {_TRAIN} GROUP BY 1 LIMIT {MAX_CLASSES + 1}"
    counts: dict[str, int] = dict(rows.tables.db.execute(counted).fetchall())
    classes = sorted(counts, key=lambda name: (number_of(name) is None, number_of(name) or 0, name))
    if not recipe.label_type and (doubt := _doubt(counts, text)):
        raise DataError(f"{doubt}. --label-type classes makes a class of each label all the same")
    if len(classes) > MAX_CLASSES:
        raise DataError(f"the labels have more than {MAX_CLASSES:,} classes")
    return list(classes), 1


def _doubt(counts: dict[str, int], text: str) -> str | None:
    """Why labels among which there is text may not be meant as classes."""
    numbers = {name: count for name, count in counts.items() if number_of(name) is not None}
    total = sum(counts.values())
    if sum(numbers.values()) > total / 2 or len(numbers) > _FEW:
        return f"the labels are numbers, but one is {text[:40]!r}; --label-type number leaves out such rows"
    if twins := near_twins(counts, counts):
        return f"the labels {twins[0][:40]!r} and {twins[1][:40]!r} differ only by case or outer spaces"
    if len(counts) > max(total / 2, _FEW):
        return f"hardly any label is repeated, and they are text, such as {text[:40]!r}"
    return None
