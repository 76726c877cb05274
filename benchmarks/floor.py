"""What the worker's calls into C cost alone, and so what a compiled kernel could gain at most.

python -m benchmarks.floor [WORKLOAD ...]. It runs in one process, with no broker, and all parts take turns.
The worker's way leads from a fetched batch to closed files. The sockets and the store are left out of it,
so the gain of a whole worker would be less. Small files are measured apart, in the temporary folder.
"""

import gc
import hashlib
import itertools
import os
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import google_crc32c
import msgspec
import typer
from aiokafka import TopicPartition
from aiokafka.record.default_records import DefaultRecordBatch
from fsspec.implementations.local import LocalFileSystem
from isal import isal_zlib

from benchmarks.contenders.rules import HASHED, HMAC_KEY
from benchmarks.topics import Pool
from benchmarks.workloads import WORKLOADS, Workload
from inferlog.agents.logs.redaction import pseudonymiser
from inferlog.agents.logs.scrub import KINDS, compile_pattern
from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.shaping import LogShaper
from inferlog.agents.waiting import Waiting
from inferlog.pipeline.kafka.records import Unread, committed_batches
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.buffer import Buffer
from inferlog.pipeline.sink.writer import Writer
from inferlog.pipeline.store.layout import Source
from inferlog.pipeline.store.store import LocalStore
from inferlog.schemas.calls.body import decode_members
from inferlog.schemas.journal.commit_pb2 import Commit, File

Step = Callable[[], object]
_SOURCE = Source("events", 0)
# Python makes a call for each record. A kernel would make no objects, but must still read every byte.
_IN_PYTHON = ("records", "decoding", "HMAC", "RE2", "gzip", "SHA-256")
_IN_A_KERNEL = ("CRC", "one pass of JSON", "HMAC's blocks", "RE2", "gzip", "SHA-256")
_LINES_IN_A_SMALL_FILE, _THREADS = 8, 16


def in_turns(steps: Mapping[str, Step], turns: int) -> list[dict[str, float]]:
    """Each turn's CPU seconds, after a turn to warm up."""

    def seconds(step: Step) -> float:
        started = time.process_time()
        step()
        return time.process_time() - started

    return [{name: seconds(step) for name, step in steps.items()} for _ in range(turns + 1)][1:]


def _each(call: Callable[..., object], *arguments: Iterable[Any]) -> Step:
    """With no step in Python between the calls."""
    return lambda: deque(map(call, *arguments), 0)


def worker(pool: Pool) -> Callable[[], tuple[Commit, list[bytes]]]:
    agent = LogShaper({"*": ModelSettings(**pool.workload.rules)}, HMAC_KEY)
    settings = Settings.model_construct()  # the defaults, whatever the environment says

    def run() -> tuple[Commit, list[bytes]]:
        buffer = Buffer(_SOURCE, Commit(), settings, Waiting(2**40))
        for batch in pool.batches:
            for piece in committed_batches(TopicPartition(_SOURCE.topic, 0), batch, [], 0).slices():
                assert not isinstance(piece, Unread)
                records = piece[0]
                while records:
                    records = records[(done := agent.process(records, buffer)) :]
                    buffer.advance(0, done)
        return buffer.close()

    return run


def bare_steps(pool: Pool, calls: int, files: list[bytes]) -> dict[str, Step]:
    """The least that must be done to the same records, and to the files that the worker made of them."""
    objects = [text for _, _, headers in pool.records for name, text in headers if name == "ce_call"]
    for _, value, _ in pool.records:
        is_stream = value.startswith(b"data: ")
        objects += [event[6:] for event in value.split(b"\n\n")[:-2]] if is_stream else [value]
    lines = [isal_zlib.decompress(file, 31) for file in files]
    steps: dict[str, Step] = {
        "CRC": _each(google_crc32c.value, pool.batches),
        "records": lambda: [
            (google_crc32c.value(one), len([*DefaultRecordBatch(one)])) for one in pool.batches
        ],
        "decoding": _each(decode_members, objects),
        "one pass of JSON": partial(msgspec.json.decode, b"[%b]" % b",".join(objects), type=msgspec.Raw),
        "gzip": _each(partial(isal_zlib.compress, level=1, wbits=31), lines),
        "SHA-256": _each(hashlib.sha256, files),
    }
    if "hmac_fields" in pool.workload.rules:
        texts = [message["request"][HASHED].encode() for message in pool.workload.made(calls)]
        digests = _each(pseudonymiser(HMAC_KEY), texts)
        steps |= {"HMAC": digests, "HMAC's blocks": partial(hashlib.sha256, bytes(128 * calls))}
    if "scrub" in pool.workload.rules:
        # One pass for all kinds. It would end at a match, so the text is left none.
        text = b"".join(lines).translate(None, b"0123456789:@")
        steps["RE2"] = partial(compile_pattern("|".join(KINDS.values())).search, text)
    return steps


def floor_row(workload: Workload, turns: int, size: int = 2**20) -> list[str]:
    pool = Pool(workload, size)
    calls, run = len(pool.batches) * pool.per_batch, worker(pool)
    commit, files = run()
    if sum(file.rows for file in commit.files if file.kind == "logs") != pool.kept_before(calls):
        raise SystemExit(f"the worker did not write a line for each row of {workload.name}")
    times = in_turns({"worker": run, **bare_steps(pool, calls, files)}, turns)

    def micros(*names: str) -> str:
        return f"{statistics.median(_sum(turn, names) for turn in times) / calls * 1e6:.1f}"

    each = [micros(name) if name in times[0] else "" for name in ("worker", *_IN_PYTHON)]
    floors = (_IN_PYTHON, _IN_A_KERNEL)
    return [workload.title, *each, *(f"{micros(*names)}: {_gain(times, names)}" for names in floors)]


def _sum(turn: Mapping[str, float], names: Iterable[str]) -> float:
    return sum(turn.get(name, 0) for name in names)


def _gain(times: list[dict[str, float]], names: Iterable[str]) -> str:
    ratios = [turn["worker"] / _sum(turn, names) for turn in times]
    return f"{statistics.median(ratios):.1f} times ({min(ratios):.1f} to {max(ratios):.1f})"


def file_rows(folder: Path, count: int, turns: int) -> list[list[str]]:
    """A commit of small files, each in a folder of its own, as with many models."""
    lines = b"\n".join(WORKLOADS["single"].messages(_LINES_IN_A_SMALL_FILE))
    content, numbers = isal_zlib.compress(lines, 1, 31), itertools.count()
    writer = Writer(LocalStore(LocalFileSystem(), str(folder)), _SOURCE, lambda step, *given: step(*given))

    def commit() -> None:
        files = [File(path=f"{model}/{next(numbers)}") for model in range(count)]
        writer.commit(Commit(files=files), [content] * count)

    def bare(sync: Callable[[int], object], models: range) -> None:
        for model in models:
            staged, home = f"{folder}/{(name := f'bare{next(numbers)}')}", f"{folder}/{model}"
            os.write(file := os.open(staged, os.O_WRONLY | os.O_CREAT), content)
            sync(file)
            os.close(file)
            os.link(staged, f"{home}/{name}")
            sync(file := os.open(home, os.O_RDONLY))
            os.close(file)
            os.unlink(staged)

    shares = [range(first, count, _THREADS) for first in range(_THREADS)]
    with ThreadPoolExecutor(_THREADS) as threads:
        steps: dict[str, Step] = {
            "the worker's commit": commit,
            "its system calls alone": lambda: list(threads.map(partial(bare, os.fsync), shares)),
            "those without fsync, on one thread": partial(bare, bool, range(count)),
            "gzip": _each(partial(isal_zlib.compress, level=1, wbits=31), [lines] * count),
        }
        times = in_turns(steps, turns)
    return [[name, f"{statistics.median(turn[name] for turn in times) / count * 1e6:.0f}"] for name in steps]


def _print_table(head: list[str], rows: Iterable[list[str]]) -> None:
    for row in itertools.chain([head, ["---"] * len(head)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Workloads of logs, or files.")] = None,
    turns: Annotated[int, typer.Option(min=1)] = 9,
) -> None:
    """Print what the worker costs, beside its calls into C alone."""
    known = [name for name, workload in WORKLOADS.items() if workload.agent == "logs"]
    names = names or [*known, "files"]
    if unknown := set(names) - {*known, "files"}:
        raise typer.BadParameter(f"{', '.join(sorted(unknown))} is none of {', '.join(known)} and files")
    gc.freeze()  # as in the worker
    gc.set_threshold(50_000)
    if chosen := [WORKLOADS[name] for name in names if name != "files"]:
        head = ["µs of CPU per call", "worker", *_IN_PYTHON, "their sum: gain", "a kernel's least: gain"]
        _print_table(head, (floor_row(workload, turns) for workload in chosen))
    if "files" in names:
        with tempfile.TemporaryDirectory() as folder:
            head = [f"a file of {_LINES_IN_A_SMALL_FILE} lines", "µs of CPU"]
            _print_table(head, file_rows(Path(folder), 500, turns))


if __name__ == "__main__":
    typer.run(main)
