"""What can be set per model."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from inferlog.agents.logs.scrub import Kind, compile_pattern


def _plain_path(path: str) -> str:
    # A path in another tool's syntax would match nothing, and the field would be stored after all.
    names = f".{path}".replace(".**.", ".")[1:]
    if not names or path.startswith("$.") or "[" in path or "*" in names:
        raise ValueError(
            "a path is field names joined by dots, such as items.email; "
            "lists need no mark, and **.email is at any depth"
        )
    return path


def _pattern(text: str) -> str:
    compile_pattern(text)
    return text


FieldPath = Annotated[str, AfterValidator(_plain_path)]
_Pattern = Annotated[str, AfterValidator(_pattern)]
_MarkName = Annotated[str, Field(pattern=r"^[\w-]{1,40}$")]
Layout = Literal["mly", "rows", "envelope"]
RULE_LISTS = ("drop_fields", "hmac_fields", "drop_outputs", "scrub", "scrub_patterns")


class ModelSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    layout: Layout | None = None  # mly for events, envelope for captured calls
    rows_from: FieldPath | None = None
    call_fields: bool = False
    sample_pct: float = Field(default=100, ge=0, le=100)
    sample_salt: str = ""
    sample_key: FieldPath | None = None
    keep_slower_than_us: int | None = Field(default=None, ge=0)
    keep_when: dict[FieldPath, list[bool | int | float | str]] = {}
    keep_errors: bool = True
    drop_fields: list[FieldPath] = []
    hmac_fields: list[FieldPath] = []
    drop_outputs: list[str] = []
    scrub: list[Kind] = []
    scrub_patterns: dict[_MarkName, _Pattern] | list[_Pattern] = {}

    @property
    def redacts(self) -> bool:
        return any(getattr(self, name) for name in RULE_LISTS)


def tables_of(models: Collection[str], name: str) -> tuple[str, ...]:
    """Those that apply to a model, the widest first: patterns by how many letters they have, then its own."""
    patterns = [key for key in models if "*" in key and key != name and _matches(key, name)]
    patterns.sort(key=lambda key: len(key.replace("*", "")))
    return (*patterns, name) if name in models else tuple(patterns)


def _matches(pattern: str, name: str) -> bool:
    """Only `*` is special."""
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))


def settings_of(models: Mapping[str, ModelSettings], name: str) -> ModelSettings:
    """Each setting is that of the narrowest table that has it."""
    tables = [models[key] for key in tables_of(models, name)]
    given = {setting: getattr(table, setting) for table in tables for setting in table.model_fields_set}
    return ModelSettings().model_copy(update=given)
