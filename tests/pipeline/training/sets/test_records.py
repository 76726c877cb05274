import numpy as np
import pytest

from inferlog.schemas.files.record_block import Form, Ragged, encode_alike, encode_block


@pytest.mark.parametrize("kind", ["float32", "float64"])
@pytest.mark.parametrize("label_width", [0, 1, 3])
def test_records_of_one_size_are_those_of_the_plain_encoder(kind, label_width):
    random = np.random.default_rng(1)
    for width, length, note in zip([1, 2, 31, 32, 5000], [0, 1, 2, 3, 130], [None, "a"] * 3, strict=False):
        values = random.normal(size=(4, width)).astype(kind)
        values[0, 0] = np.nan
        labels = random.integers(9, size=(4, label_width)) if label_width else None
        uids = [f"{'x' * length}é{n}" for n in range(4)]
        form = Form(kind, width, False, kind if label_width else None, label_width)
        fixed = np.frombuffer("".join(uids).encode(), np.uint8).reshape(4, -1)
        plain = encode_block(form, Ragged.of(values), None, labels, uids, note)
        assert encode_alike(form, values, labels, fixed, note).tobytes() == plain
