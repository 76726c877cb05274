import base64
import json
import random

import msgspec
import pytest

from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import check_text
from inferlog.schemas.messages import example_decoder
from inferlog.schemas.messages.example import Example, decode_as
from inferlog.schemas.messages.example_decoder import ExampleDecoder
from tests.schemas.records import mutated


def packed(size):
    data = random.Random(size).randbytes(size)
    return {"dtype": "uint8", "shape": [size], "base64": base64.b64encode(data).decode()}


def message(**fields):
    return json.dumps({"dataset": "d"} | fields).encode()


def plainly(text):
    check_text(text)
    try:
        return msgspec.json.decode(text, type=Example)
    except msgspec.DecodeError:
        return None


def outcome(decode, text):
    try:
        return decode(text)
    except DataError as error:
        return str(error)


@pytest.mark.parametrize("size", [900, 901, 902])
def test_packed_features_are_not_shown_to_the_json_parser(size, monkeypatch):
    text, checked = message(features=packed(size), label=1), []
    monkeypatch.setattr(example_decoder, "check_text", checked.append)
    assert ExampleDecoder(Example).decode(text) == decode_as(Example, text)
    assert [len(rest) < 200 for rest in checked] == [True]


def test_the_quick_way_equals_the_plain_one():
    rng, decode, large, small = random.Random(9), ExampleDecoder(Example).decode, packed(800), packed(2)
    seeds = [
        message(features=large, label=1, id="a"),
        message(features=packed(801)),
        message(features=large).replace(b"/", b"\\/"),
        message(label=large, features=small),
        message(provenance=large, features=small),
        message(provenance=json.dumps(large), features=small),
        message(features={"shape": [999], "indices": large, "values": large}),
        message(features=large)[:-1] + b',"features":[1]}',
        message(features=large)[:-2] + b',"base64":"AAAA"}}',
        message(features=large, unknown=json.loads("[" * 128 + "]" * 128)),
    ]
    pieces = [*b'" \\ = == A AAAA - _ \xff \0 \\n \\u0041 { } [ , :'.split(), b" ", b"\n"]
    texts = list(seeds)
    for _ in range(20_000):
        text = rng.choice(seeds)
        # Mostly near the string's ends, where the two ways could part.
        at = rng.choice(
            [rng.randrange(len(text)), rng.randrange(90), text.find(b'"', 200) - rng.randrange(6)]
        )
        texts.append(text[:at] + mutated(rng, text[at : at + 4], pieces) + text[at + 4 :])
    found = [outcome(decode, text) for text in texts]
    assert [text for text, one in zip(texts, found, strict=True) if one != outcome(plainly, text)] == []
    assert 1000 < sum(isinstance(one, Example) for one in found) < 19_000
