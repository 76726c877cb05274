import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import check_text, null_non_finite
from inferlog.schemas.limits import MAX_DEPTH

TEXTS = st.lists(st.sampled_from([*'[]{}"\\é', "NaN", "-Infinity"]), max_size=6).map("".join)
VALUES = st.recursive(
    TEXTS | st.sampled_from([1, math.nan, math.inf, -math.inf]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=10,
)


def depth(value):
    if not isinstance(value, (list, dict)):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@given(VALUES)
def test_depth_is_exact_whatever_strings_hold(value):
    room = MAX_DEPTH - depth(value)
    text = b"[" * room + json.dumps(value).encode() + b"]" * room
    check_text(text)
    with pytest.raises(DataError, match="nested"):
        check_text(b"[" + text + b"]")


@given(VALUES)
def test_only_bare_tokens_become_null(value):
    tokens = []
    expected = json.loads(json.dumps(value), parse_constant=tokens.append)
    text, count = null_non_finite(json.dumps(value).encode())
    assert (json.loads(text, parse_constant=pytest.fail), count) == (expected, len(tokens))


@pytest.mark.parametrize("text", [b'"\xff"', b'"\xc3"', b'"\xed\xa0\x80"', b'"\xc0\x80"'])
def test_text_that_is_not_utf8(text):
    with pytest.raises(DataError, match=r"not UTF-8 \(byte 1\)"):
        check_text(text)


@pytest.mark.timeout(60)
def test_an_unclosed_string_full_of_quotes_does_not_hang():
    text = b'"' + b'\\"[NaN' * 500_000
    check_text(text)
    assert null_non_finite(text) == (text, 0)
