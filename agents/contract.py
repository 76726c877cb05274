"""The contract between an agent and its sink."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from inferlog.agents.record import KafkaRecord as KafkaRecord
from inferlog.agents.waiting import Waiting
from inferlog.schemas.errors import DataError, Reason, Rejected
from inferlog.schemas.files.line_notes import Note
from inferlog.schemas.journal.commit_pb2 import Loss
from inferlog.schemas.limits import MAX_NAME_BYTES

# What bad input is known to raise. Their messages describe a record without quoting it.
BAD_INPUT = (DataError, msgspec.MsgspecError)

# An agent returns once it has produced this much, so that the sink can apply its limits on memory.
SLICE_BYTES = 4 * 2**20
Records = Sequence[KafkaRecord]


class Route(NamedTuple):
    """Identifies the open file of a partition that takes a record."""

    kind: str  # the stream's name
    name: str
    hour: int = 0  # since the epoch
    split: str = ""


class Run(msgspec.Struct, gc=False):
    """What one batch adds to one file: the bytes and the event time of each Kafka record."""

    first_offset: int  # the lowest
    parts: list[bytes] = []
    times: list[int] = []
    extra_rows: int = 0  # lines beyond one per part
    extra_records: int = 0  # records beyond one per part: the halves of a call make one part
    # For lines that can't be read by the order of their members: the first one's number in the run, how many.
    notes: list[tuple[int, int, Note]] = []


class MixedRun(msgspec.Struct, gc=False):
    """What one batch adds to one shared file: the model, the lines and the event time of each call."""

    first_offset: int  # the lowest
    models: list[str] = []
    parts: list[bytes] = []
    times: list[int] = []
    # For calls of several rows or halves: the model, and its lines and its records beyond one per part.
    extras: list[tuple[str, int, int]] = []


class Sink(Protocol):
    """Receives an agent's output. Each record is written, counted or rejected once. No call blocks."""

    topic: str
    partition: int
    # An agent also returns once `clock()` is past `deadline`, so that the event loop can send heartbeats.
    clock: Callable[[], float]
    deadline: float
    waiting: Waiting  # an agent that is called with no records ends the halves that are overdue
    shares_files: bool  # whether all models' log lines go to one file

    def write(self, route: Route, run: Run) -> None: ...
    def write_mixed(self, hour: int, run: MixedRun) -> None:
        """Write log lines of many models at once. Only a sink that shares files takes them so."""

    def file_path(self, route: Route, offset: int, suffix: str) -> str:
        """Return where in the store a file of the call at this offset will be."""

    def write_file(self, route: Route, path: str, data: bytes, time_ms: int) -> None:
        """Store a file that a line names, in the same commit as that line."""

    def count_pieces(self, count: int) -> None:
        """Count pieces of large records that have stopped waiting. They are in no model's counts."""

    def count(self, name: str, *, sampled_out: int = 0, non_finite: int = 0) -> None: ...
    def redacted(self, name: str, matches: Mapping[str, int]) -> None:
        """Count how often each of a model's rules matched. A rule that was tried in vain has 0."""

    def count_halves(self, read: int, outcomes: Mapping[tuple[str, str], int]) -> None:
        """Count halves by model and outcome: "paired", "unpaired" or "sampled_out"."""

    def lose(self, loss: Loss) -> None:
        """Put on record that calls are missing."""

    def reject(self, records: Records, name: str, reason: Reason, detail: str, redact: bool) -> None:
        """Write dead letters for one record, or both halves of a call. `redact` leaves out their content."""


# Hands a slice of the records to the sink and returns its length. It ends at SLICE_BYTES or the deadline.
Process = Callable[[Records, Sink], int]


class Sinks(Protocol):
    async def fill(self, batch: Any, process: Process) -> None:
        """Have a batch processed into its partition's sink, slice by slice. Waits while memory is spent."""


def check_name(name: str, what: str) -> None:
    if len(name.encode()) > MAX_NAME_BYTES:
        raise DataError(f"the {what} is longer than {MAX_NAME_BYTES} bytes")


def explain(error: Exception, usual: Reason) -> tuple[Reason, str]:
    """Return a dead letter's reason and detail. An unforeseen error is only named: it may quote data."""
    reason = error.reason if isinstance(error, Rejected) else usual
    return reason, str(error)[:300] if isinstance(error, BAD_INPUT) else f"unexpected {type(error).__name__}"
