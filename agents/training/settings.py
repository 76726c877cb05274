"""What can be set per dataset."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from inferlog.schemas.messages.example import Example
from inferlog.schemas.tensor import ValueType

SplitName = Literal["train", "validation", "test"]


class DatasetSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    features_field: str = Field(
        default="features", pattern=r'^[^"\\\x00-\x1f]+$', description="The field that holds the features."
    )
    label_field: str = Field(
        default="label", pattern=r'^[^"\\\x00-\x1f]+$', description="The field that holds the label."
    )
    value_type: ValueType | None = Field(
        default=None,
        description="Require `float32`, `float64` or `int32`. Otherwise examples that name no type get "
        "`float32`.",
    )
    width: int | None = Field(default=None, ge=0, description="Require this number of features.")
    kind: Literal["dense", "sparse"] | None = Field(
        default=None, description="Require `dense` or `sparse` features."
    )
    label_required: bool = Field(default=False, description="Require a label.")
    split_pct: dict[SplitName, Annotated[float, Field(ge=0)]] = Field(
        default={},
        description="The percentages for `train`, `validation` and `test`. By default everything goes to "
        "`train`.",
    )
    split_salt: str = Field(default="", description="Another salt gives another split.")
    xgboost_empty_rows: bool = Field(
        default=False,
        description="Write a NaN at key 0 of all-zero sparse rows, which would crash SageMaker's XGBoost.",
    )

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
