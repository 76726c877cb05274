"""What can be set per dataset."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from inferlog.schemas.messages.example import Example
from inferlog.schemas.tensor import ValueType

SplitName = Literal["train", "validation", "test"]


class DatasetSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    features_field: str = Field(default="features", pattern=r'^[^"\\\x00-\x1f]+$')
    label_field: str = Field(default="label", pattern=r'^[^"\\\x00-\x1f]+$')
    value_type: ValueType | None = None
    width: int | None = Field(default=None, ge=0)
    kind: Literal["dense", "sparse"] | None = None
    label_required: bool = False
    split_pct: dict[SplitName, Annotated[float, Field(ge=0)]] = {}
    split_salt: str = ""
    xgboost_empty_rows: bool = False

    @model_validator(mode="after")
    def _agree(self) -> Self:
        renamed = {self.features_field, self.label_field}
        if len(renamed) < 2 or renamed & (set(Example.__struct_fields__) - {"features", "label"}):
            raise ValueError("features_field and label_field must differ from the example's other fields")
        if self.split_pct and not math.isclose(sum(self.split_pct.values()), 100):
            raise ValueError("split_pct must add up to 100")
        if self.xgboost_empty_rows and self.value_type == "int32":
            raise ValueError("xgboost_empty_rows writes a NaN, which int32 can't hold")
        return self
