"""What can be set per model, and which of the `[models.NAME]` tables apply to a model."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from inferlog.agents.logs.scrub import Kind, compile_pattern
from inferlog.schemas.calls.field_path import FieldPath


def _pattern(text: str) -> str:
    compile_pattern(text)
    return text


_Path = Annotated[str, AfterValidator(FieldPath.check)]
_Pattern = Annotated[str, AfterValidator(_pattern)]
_MarkName = Annotated[str, Field(pattern=r"^[\w-]{1,40}$")]
RULES = ("drop_fields", "hmac_fields", "drop_outputs", "scrub", "scrub_patterns")


class ModelSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    layout: Literal["mly", "rows", "envelope"] | None = Field(
        default=None,
        description="The form of a log line: `envelope`, `mly` or `rows`. By default events get `mly`, "
        "and captured calls `envelope`.",
    )
    rows_from: _Path | None = Field(
        default=None, description="The path of the list that holds a batch's rows, where it isn't detected."
    )

    sample_pct: float = Field(default=100, ge=0, le=100, description="The percentage of calls to keep.")
    sample_salt: str = Field(default="", description="Another salt gives an independent sample.")
    sample_key: _Path | None = Field(
        default=None, description="Sample by this request field instead of the call's id."
    )
    keep_slower_than_us: int | None = Field(
        default=None, ge=0, description="Always keep calls that took more microseconds than this."
    )
    keep_when: dict[_Path, list[bool | int | float | str]] = Field(
        default={}, description='Always keep calls with these values, such as `{ tier = ["gold"] }`.'
    )
    keep_errors: bool = Field(default=True, description="Always keep failed calls.")

    drop_fields: list[_Path] = Field(
        default=[], description="The fields to remove, as paths such as `user.email`."
    )
    hmac_fields: list[_Path] = Field(default=[], description="The fields to replace with a keyed hash.")
    drop_outputs: list[str] = Field(default=[], description="Names of outputs to remove; `*` removes all.")
    scrub: list[Kind] = Field(
        default=[], description="What to mask in text: any of `email`, `phone`, `card` and `ip`."
    )
    scrub_patterns: dict[_MarkName, _Pattern] | list[_Pattern] = Field(
        default={}, description="Regular expressions to mask in text, as a list or by name."
    )
    inherit: bool = Field(default=True, description="Also apply the redaction rules of less specific tables.")
    keep_secrets: bool = Field(
        default=False, description="Store credentials instead of replacing them with `[secret]`."
    )
    keep_files: bool | None = Field(
        default=None,
        description="Store pictures and uploads. By default they are stored unless the model has a "
        "redaction rule.",
    )

    @model_validator(mode="before")
    @classmethod
    def _without_call_fields(cls, table: Any) -> Any:
        if isinstance(table, dict) and "call_fields" in table:
            raise ValueError(
                "remove call_fields. Since 0.3.0, lines always have "
                "an event's http_status, error, route and tags"
            )
        return table

    @property
    def redacts(self) -> bool:
        return any(getattr(self, name) for name in RULES)


def any_redacts(models: Mapping[str, ModelSettings]) -> bool:
    """Return whether dead letters must leave out their records.

    A record that is broken, or on the wrong topic, may hold what any model's rules remove.
    """
    return any(settings.redacts for settings in models.values())


def keeps_secrets(models: Mapping[str, ModelSettings], name: str) -> bool:
    """Return whether a model's credentials are stored. A record with no name may be of any model."""
    chosen = [table.keep_secrets for table in models.values() if "keep_secrets" in table.model_fields_set]
    return any(chosen) and settings_of(models, name).keep_secrets and (bool(name) or all(chosen))


def settings_of(models: Mapping[str, ModelSettings], name: str) -> ModelSettings:
    """Return a model's settings but for redaction, each from the narrowest table that has it."""
    tables = [models[key] for key in tables_of(models, name)]
    chosen = {key: getattr(table, key) for table in tables for key in table.model_fields_set - {*RULES}}
    return ModelSettings().model_copy(update=chosen)


def rules_of(models: Mapping[str, ModelSettings], name: str) -> list[ModelSettings]:
    """Return the tables whose redaction rules all apply to a model, even if its name is spelled otherwise."""
    keys = tables_of(models, name, loosely=True)
    # A table is wider than another if it matches all that the other does, and so the other's very name.
    wider = {
        other
        for key in keys
        if not models[key].inherit
        for other in tables_of(keys, key, loosely=True)
        if _narrowness(other) < _narrowness(key)
    }
    return [models[key] for key in keys if key not in wider]


def tables_of(models: Collection[str], name: str, loosely: bool = False) -> tuple[str, ...]:
    """Return the names of the tables that match a model, the widest first.

    With `loosely`, letter case and outer spaces are ignored, and `-`, `.` and `_` are the same.
    """
    fold = _folded if loosely else str
    # Only `*` is special in a table's name.
    keys = [
        key for key in models if fnmatchcase(fold(name), fold(key).replace("[", "[[]").replace("?", "[?]"))
    ]
    return tuple(sorted(keys, key=_narrowness))


def _narrowness(key: str) -> float:
    return len(key.replace("*", "")) if "*" in key else float("inf")


def _folded(name: str) -> str:
    return name.strip().casefold().replace("-", "_").replace(".", "_")
