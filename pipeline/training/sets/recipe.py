"""The options of a training set, other than which rows it takes."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.training.sets.features import Features, FloatType

Format = Literal["recordio", "parquet", "chat"]
_SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Splitting:
    """The option --split, such as key:user_id:80/20."""

    text: str
    key: str | None  # None to split by time
    shares: tuple[float, ...]  # in percent

    @classmethod
    def parse(cls, text: str) -> "Splitting":
        share = r"[0-9]+(?:\.[0-9]+)?"
        found = re.fullmatch(rf"(?:time|key:(.+)):({share}(?:/{share}){{0,2}})", text)
        shares = tuple(map(float, found[2].split("/"))) if found else ()
        if not found or not math.isclose(sum(shares), 100) or 0 in shares:
            raise SetupError("--split is time:80/20 or key:FIELD:80/20, with 1 to 3 shares that make 100")
        return cls(text, found[1], shares)

    @property
    def names(self) -> tuple[str, ...]:
        return _SPLITS[: len(self.shares)]


@dataclass(frozen=True)
class Recipe:
    """How the selected rows become a training set. Options that contradict each other are refused."""

    form: Format
    splitting: Splitting
    shard_bytes: int
    rows_from: str | None = None  # the model's setting, which a server needs to find a batch's rows
    fields: tuple[str, ...] = ()  # all of the request, if empty
    features: Features | None = None  # an earlier run's, to use in place of learning them
    label_type: Literal["number", "classes"] | None = None
    value_type: FloatType | None = None
    no_labels: bool = False
    split_batches: bool = False

    def __post_init__(self) -> None:
        learning = {
            "--features": self.fields,
            "--label-type": self.label_type,
            "--value-type": self.value_type,
        }
        for flag, value in (learning | {"--features-from": self.features}).items():
            if value and self.form == "chat":
                raise SetupError(f"{flag} does nothing with --format chat")
            if value and self.features and flag in learning:
                raise SetupError(f"{flag} does nothing with --features-from, which settles it")
        if self.label_type and self.no_labels:
            raise SetupError("--label-type does nothing with --no-labels")
        if self.split_batches and not self.splitting.key:
            raise SetupError("--split-batches does nothing in a split by time")
