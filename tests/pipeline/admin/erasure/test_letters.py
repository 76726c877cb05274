"""Which dead letters go."""

import base64
import gzip
import json
import zlib

import brotli
import pytest

from inferlog.client.halves import half
from inferlog.pipeline.admin.erasure.labels_and_letters import DeadLetters
from inferlog.pipeline.admin.erasure.search import Search
from inferlog.pipeline.admin.erasure.target import Target
from inferlog.schemas.journal.commit_pb2 import File
from tests.agents.logs.test_wire import CASES, halves

FILE = File(path="x.jsonl")


def letter(value, headers=()):
    place = {"topic": "t", "partition": 0, "offset": 0, "timestamp_ms": 0, "key": None}
    content = {"value": {"base64": base64.b64encode(value).decode()}}
    content["headers"] = [(name, one.decode()) for name, one in headers]
    return json.dumps({"reason": "bad_event", "detail": ""} | place | content).encode() + b"\n"


def captured(is_response, key, body, content_type="text/plain", **facts):
    facts |= {"model": "m", "id": "i", "time_us": 0}
    return letter(*half(is_response, key, facts, (content_type or "").encode(), body)[1:])


def kept(letters, field, *values, calls=()):
    kind = DeadLetters(Search(Target(field, values, b""), [], {}.get, calls=set(calls)))
    count, cleaned = kind.count(FILE, b"".join(letters)), kind.clean(FILE, b"".join(letters))
    assert (count or 0) + cleaned.rows == len(letters)
    return cleaned.data.splitlines(True)


@pytest.mark.parametrize("others", [0, 100])
def test_every_shape(others):
    rows = b'[{"user": "4242"}]'
    go = [
        letter(b'{"request": "{\\"user\\": 4242}"}'),
        letter(b'{"request": {"user": 4242,'),
        letter(b'{"request": {"user": "zo\\u00eb@example.org",'),
        letter('{"request": {"text": "Hello\\nzoë@example.org."}}'.encode()),
        letter(b"\x0a\x044242R\xff"),
        letter(rows.decode().encode("utf-16")),
        letter(b"\0\0\0\0\1" + rows),
        letter(b'{"dataset": "d", "id": "call"}'),
        letter(b'{"model": "m", "id": "call"}'),
        captured(True, b"k1", b"an answer"),
        captured(False, b"k1", gzip.compress(rows)),
        captured(False, b"k2", brotli.compress(rows * 9), content_encoding="br"),
        captured(False, b"k3", zlib.compress(rows), content_encoding="deflate"),
        captured(False, b"k4", b"age,user\n1,4242\n", "text/csv"),
        captured(False, b"k5", b"age=1&user=zo%C3%AB%40example.org"),
        captured(False, b"k6", b"", tags={"user": "4242"}),
    ]
    stay = [
        letter(b'{"request": {"age": 4242}}'),
        letter(b'{"model": "other", "id": "call"}'),
        letter(b"user 42425"),
        captured(True, b"k7", b"an answer"),
        captured(False, b"k8", b"age,user\n4242,1\n", "text/csv"),
    ]
    values = ["4242", "zoë@example.org", *(f"other-{n}" for n in range(others))]
    assert kept(go + stay, "request.user", *values, calls=[("m", "call", 0)]) == stay


def test_the_calls_of_real_servers_go_by_any_field():
    tried = 0
    for case in CASES:
        request, response = halves(case)
        if not (request and response):
            continue
        letters = [
            captured(side, b"k", one.data, one.content_type, content_encoding=one.content_encoding)
            for side, one in ((True, response), (False, request))
        ]
        for name, values in case["expect"]["inputs"].items():
            if name and values and type(values[-1]) in (str, int) and values[-1] not in ("", "-Infinity"):
                assert kept(letters, f"request.{name}", str(values[-1])) == [], (case["case"], name)
                assert kept(letters, f"request.{name}", "nobody") == letters
                tried += 1
    assert tried > 50
