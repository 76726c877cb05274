"""One dataset's way from an example to a record and a split."""

import math
from hashlib import sha256
from typing import get_args

import msgspec

from inferlog.agents.contract import check_name
from inferlog.agents.training.features import encode_features, encode_label
from inferlog.agents.training.settings import DatasetSettings, SplitName
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.record import RawTensor, Row, encode_row, encode_values
from inferlog.schemas.files.varint import varint
from inferlog.schemas.messages.example import Example, example_type
from inferlog.schemas.messages.example_decoder import ExampleDecoder


class Dataset:
    def __init__(self, settings: DatasetSettings) -> None:
        self.example_type = example_type(settings.features_field, settings.label_field)
        self.decode = ExampleDecoder(self.example_type).decode
        # Copied out, because a pydantic model's fields are slow to read once per record.
        self._value_type, self._width, self._kind = settings.value_type, settings.width, settings.kind
        self._label_required, self._mark_empty = settings.label_required, settings.xgboost_empty_rows
        self._shares, self._salt = settings.split_pct, settings.split_salt

    def encode(self, example: Example) -> bytes:
        value_type = example.value_type or self._value_type or "float32"
        if self._value_type not in (None, value_type):
            raise DataError(f"the dataset holds {self._value_type} values, not {value_type}")
        features, width, sparse = encode_features(example.features, value_type)
        if self._width not in (None, width):
            raise DataError(f"the dataset is {self._width} wide, and the example {width}")
        if self._kind == ("dense" if sparse else "sparse"):
            raise DataError(f"the dataset is {self._kind}, and the example is not")
        if self._mark_empty and sparse and width and not features.values:
            features = mark_missing(features)
        label = None
        if example.label is not None:
            label = encode_label(example.label, example.label_type or value_type)
        if self._label_required and not (label and label.values):
            raise DataError("the dataset needs a label")
        provenance = example.provenance
        if isinstance(provenance, dict):
            provenance = msgspec.json.encode(provenance).decode()
        return encode_row(Row(features, label, None if example.id is None else str(example.id), provenance))

    def split(self, example: Example) -> str:
        if example.split is not None:
            check_name(example.split, "split's name")
            return example.split
        shares = self._shares
        if not shares:
            return "train"
        if example.id is None:
            raise DataError("the dataset is split by id, and the example has neither an id nor a split")
        # Not MD5, which samples the logs: a 1% sample must not lie wholly in one split.
        digest = sha256(f"{self._salt}:{example.id}".encode()).digest()
        point = int.from_bytes(digest[:4]) / 2**32 * 100
        names: list[SplitName] = [name for name in get_args(SplitName) if shares.get(name)]
        for name in names[:-1]:
            point -= shares[name]
            if point < 0:
                return name
        return names[-1]


def mark_missing(empty: RawTensor) -> RawTensor:
    """XGBoost's container crashes on a sparse row with no entry. A NaN at key 0 still counts as missing."""
    return RawTensor(empty.value_type, encode_values([math.nan], empty.value_type), varint(0), empty.shape)
