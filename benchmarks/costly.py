"""`python -m benchmarks.costly`: what the costliest records that we know of take in an agent.

Each is as large as the limits allow, or past them. It is processed in a process of its own, under each
layout, with and without rules.
"""

import base64
import gc
import gzip
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any

import psutil
import typer

from inferlog.agents.contract import Route
from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.shaping import LogShaper
from inferlog.agents.record import PlainRecord
from inferlog.agents.training.examples import ExampleEncoder
from inferlog.client.halves import half
from inferlog.pipeline.local.offline import StreamSink
from inferlog.schemas.limits import MAX_CELLS, MAX_MESSAGE_BYTES, MAX_PARTS, MAX_ROWS, MAX_VALUES

MAX_SECONDS, MAX_MIB = 1.0, 384
_BYTES, _PARTS, _VALUES = MAX_MESSAGE_BYTES - 999, MAX_PARTS - 99, MAX_VALUES - 99
_RULES = {"drop_fields": ["**.a"], "hmac_fields": ["q"], "scrub": ["email", "phone", "card", "ip"]}
_SAMPLING = {"sample_pct": 99.99, "sample_key": "q", "keep_when": {"q": ["x"]}}
SETTINGS: dict[str, dict[str, Any]] = {layout: {"layout": layout} for layout in ("mly", "rows", "envelope")}
SETTINGS |= {f"{layout}, rules": own | _RULES | _SAMPLING for layout, own in SETTINGS.items()}


def _list(item: bytes, count: int) -> bytes:
    return b"[%b]" % b",".join([item] * min(count, _BYTES // (len(item) + 1)))


def _keys(count: int) -> bytes:
    return b"{%b}" % b",".join(b'"k%d":0' % number for number in range(count))


def _event(request: bytes = b"{}", outputs: bytes = b"{}", rows: int | None = None) -> bytes:
    batch = b"" if rows is None else b'"batch_size":%d,' % rows
    return b'{"model":"m","id":"a",%b"request":%b,"outputs":%b}' % (batch, request, outputs)


def _packed(count: int) -> bytes:
    data = base64.b64encode(b"\1\2\3\x3e" * count)
    return b'{"dtype":"float32","shape":[1,%d],"base64":"%b"}' % (count, data)


def _tensor(rows: int, width: int) -> bytes:
    data = _list(b"0.5", rows * width)
    return b'[{"name":"q","datatype":"FP32","shape":[%d,%d],"data":%b}]' % (rows, width, data)


VALUES: dict[str, Callable[[], bytes]] = {
    "an image": lambda: _list(_list(_list(b"0.12345678", 3), 224), 224),
    "32 MiB of empty lists": lambda: _list(b"[]", _BYTES),
    "32 MiB of zeros": lambda: _list(b"0", _BYTES),
    "empty lists": lambda: _list(b"[]", _PARTS),
    "lists of one": lambda: _list(b"[0.5]", _PARTS),
    "lists of four": lambda: _list(b"[0.5,0.5,0.5,0.5]", _PARTS),
    "fractions": lambda: _list(b"0.1234567890123", _VALUES),
    "NaN": lambda: _list(b"NaN", _VALUES),
    "1e999": lambda: _list(b"1e999", _VALUES),
    "strings": lambda: _list(b'"a@b.co"', _PARTS),
    "objects": lambda: _list(b'{"a":1}', _PARTS // 2),
    "keys": lambda: _keys(_PARTS),
    "deep text": lambda: b"[" * 120 + b'"%b"' % (b"a" * _BYTES) + b"]" * 120,
    "escapes": lambda: b'"%b\\ud83d\\ude00"' % (b'\\"' * (_BYTES // 2)),
    "digits as text": lambda: b'"%b"' % (b"123 4567 " * (_BYTES // 20)),
    "packed": lambda: _packed(_VALUES),
}
EVENTS: dict[str, Callable[[], bytes]] = {
    "rows of 520 bytes": lambda: _event(b'{"x":"%b"}' % (b"x" * 520), rows=MAX_ROWS),
    "rows": lambda: _event(
        b'{"q":%b}' % _list(b"1", MAX_ROWS), b'{"y":%b}' % _list(b"[1,2]", MAX_ROWS), MAX_ROWS
    ),
    "wide rows": lambda: _event(
        b"{%b}" % b",".join(b'"%d":%b' % (n, _list(b"1", MAX_ROWS)) for n in range(31)), rows=MAX_ROWS
    ),
    "keys of the request": lambda: _event(_keys(_PARTS), rows=2),
    "keys of the outputs": lambda: _event(outputs=_keys(_PARTS)),
    "tensors": lambda: _event(b'{"inputs":%b}' % _tensor(MAX_ROWS, 15), _tensor(MAX_ROWS, 15), MAX_ROWS),
    "a gzip bomb": lambda: gzip.compress(b" " * 300_000_000, 1),
}
BODIES: dict[str, Callable[[], bytes]] = {
    "instances": lambda: b'{"instances":%b,"p":1}' % _list(b'{"q":1,"b":2,"c":3}', MAX_ROWS),
    "a list of rows": lambda: _list(b'{"b":2,"c":3}', MAX_ROWS - 1),
    "wide instances": lambda: b'{"instances":%b}' % _list(_list(b"0.123456789", 31), MAX_ROWS),
    "tensors": lambda: b'{"inputs":%b}' % _tensor(MAX_ROWS, 31),
    "one tensor": lambda: b'{"inputs":%b}' % _tensor(1, _VALUES),
    "a frame": lambda: (
        b'{"columns":%b,"data":%b}'
        % (b"[%b]" % b",".join(b'"%d"' % n for n in range(31)), _list(_list(b"1", 31), MAX_ROWS))
    ),
    "CSV": lambda: b"q,a,b,c\n" + b"1,2,x,4\n" * (MAX_CELLS // 4 - 9),
    "a stream": lambda: b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n' * 65_000,
    "lines": lambda: b'{"q":1}\n' * (_PARTS // 2),
    "text": lambda: b'"a" b\n' * (_BYTES // 6),
    "keys": lambda: _keys(_PARTS),
    "fractions": VALUES["fractions"],
}


def _cases() -> Iterator[tuple[str, str]]:
    yield from ((place, name) for place in ("request", "output", "features") for name in VALUES)
    yield from (("event", name) for name in EVENTS)
    yield from (("call", name) for name in BODIES)


def _record(place: str, name: str) -> bytes:
    if place in ("event", "call"):
        return (EVENTS if place == "event" else BODIES)[name]()
    if place == "features":
        return b'{"dataset":"d","features":%b}' % VALUES[name]()
    members = b'{"q":%b}' % VALUES[name]()
    return _event(members) if place == "request" else _event(outputs=members, rows=1)


class _Sink(StreamSink):
    """Also takes the file that a captured body past a limit becomes, and discards it."""

    def file_path(self, route: Route, offset: int, suffix: str) -> str:
        return f"files/{offset}{suffix}"

    def write_file(self, route: Route, path: str, data: bytes, time_ms: int) -> None:
        pass


def _measure(place: str, value: bytes, settings: dict[str, Any]) -> tuple[float, float, bool]:
    """CPU seconds, MiB beyond the record itself, and whether it was kept."""
    shaper, records = LogShaper({"*": ModelSettings(**settings)}, b"key"), [PlainRecord(0, 0, value)]
    if place == "call":
        halves = [
            half(side, b"k", {"model": "m", "id": 0, "time_us": 0}, None, value) for side in (False, True)
        ]
        records = [PlainRecord(n, 0, one.value, one.key, one.headers) for n, one in enumerate(halves)]
    gc.freeze()  # as in a worker
    gc.set_threshold(50_000)
    with open("/dev/null", "wb") as nowhere:
        sink = _Sink(nowhere, lambda _: None)
        before, start = psutil.Process().memory_info().rss, time.process_time()
        (ExampleEncoder({}) if place == "features" else shaper).process(records, sink)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return time.process_time() - start, (peak - before) / 2**20, not sink.rejected


def main(only: Annotated[str, typer.Option(help="Text that a case's name must have.")] = "") -> None:
    """Exits with 1 if a record takes a second, or more memory than a worker has beside its budget."""
    print("| record | bytes | kept | worst CPU s | under | worst MiB |", "| --- " * 6 + "|", sep="\n")
    missed = False
    for place, name in _cases():
        if only not in f"{place}: {name}":
            continue
        value, taken = _record(place, name), {}
        for label, settings in ({"": {}} if place == "features" else SETTINGS).items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                taken[label] = child.submit(_measure, place, value, settings).result()
        slowest = max(taken, key=lambda label: taken[label][0])
        seconds, mib = taken[slowest][0], max(mib for _, mib, _ in taken.values())
        kept = f"{sum(kept for *_, kept in taken.values())} of {len(taken)}"
        print(
            f"| {place}: {name} | {len(value):,} | {kept} | {seconds:.2f} | {slowest} | {mib:.0f} |",
            flush=True,
        )
        missed |= seconds >= MAX_SECONDS or mib > MAX_MIB
    raise typer.Exit(missed)


if __name__ == "__main__":
    typer.run(main)
