"""Runs an agent on the lines of a file, with no broker and no store."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import BinaryIO, Protocol

from inferlog.agents.contract import MixedRun, Records, Route, Run, Sink
from inferlog.agents.record import PlainRecord
from inferlog.agents.waiting import Waiting
from inferlog.schemas.errors import Reason
from inferlog.schemas.journal.commit_pb2 import Loss


class Agent(Protocol):
    def process(self, records: Records, sink: Sink) -> int: ...


class StreamSink:
    topic, partition, shares_files = "file", 0, False

    def __init__(self, output: BinaryIO, on_reject: Callable[[str], None]) -> None:
        self._output, self._on_reject = output, on_reject
        self.clock: Callable[[], float] = time.monotonic
        self.deadline = math.inf
        self.waiting, self.rejected = Waiting(1), 0

    def write(self, route: Route, run: Run) -> None:
        self._output.writelines(run.parts)

    def write_mixed(self, hour: int, run: MixedRun) -> None:
        self._output.writelines(run.parts)

    def count(self, name: str, *, sampled_out: int = 0, non_finite: int = 0) -> None:
        """There is no journal to keep these in."""

    def redacted(self, name: str, matches: Mapping[str, int]) -> None:
        """Nor these."""

    def count_halves(self, read: int, outcomes: Mapping[tuple[str, str], int]) -> None:
        """A file has no halves."""

    def count_pieces(self, count: int) -> None:
        """Nor pieces."""

    def file_path(self, route: Route, offset: int, suffix: str) -> str:
        raise NotImplementedError("only a captured call has files")

    def write_file(self, route: Route, path: str, data: bytes, time_ms: int) -> None:
        raise NotImplementedError("only a captured call has files")

    def lose(self, loss: Loss) -> None:
        """Nor can it lose one."""

    def reject(self, records: Records, name: str, reason: Reason, detail: str, redact: bool) -> None:
        self.rejected += 1
        self._on_reject(f"line {records[0].offset}: {reason}: {detail}")


def run_offline(
    agent: Agent, lines: Iterable[tuple[int, bytes]], output: BinaryIO, on_reject: Callable[[str], None]
) -> int:
    """Write an agent's output for the lines, in their order, and return the number of rejects.

    A line's number stands for its offset.
    """
    sink = StreamSink(output, on_reject)
    for number, line in lines:
        agent.process([PlainRecord(number, time.time_ns() // 1_000_000, line)], sink)
    return sink.rejected
