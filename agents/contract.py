"""The contract between an agent and its sink."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from inferlog.agents.record import KafkaRecord as KafkaRecord
from inferlog.agents.waiting import Waiting
from inferlog.schemas.errors import DataError, Reason, Rejected
from inferlog.schemas.files.line_notes import Note
from inferlog.schemas.limits import MAX_NAME_BYTES

# What bad input is known to raise. Their messages describe a record without quoting it.
BAD_INPUT = (DataError, msgspec.MsgspecError)

# An agent returns once it has produced this much, so that the sink can apply its limits on memory.
SLICE_BYTES = 4 * 2**20


class Route(NamedTuple):
    """Which of a partition's open files takes a record."""

    kind: str  # the stream's name
    name: str
    hour: int = 0  # since the epoch
    split: str = ""


class Run(msgspec.Struct, gc=False):
    """The output of a batch for one file: per Kafka record, its bytes and its event time."""

    first_offset: int  # the lowest
    parts: list[bytes] = []
    times: list[int] = []
    extra_rows: int = 0  # lines beyond one per part
    extra_records: int = 0  # records beyond one per part: the halves of a call make one part
    # For lines that can't be read by the order of their members: the first one's number in the run, how many.
    notes: list[tuple[int, int, Note]] = []


class Sink(Protocol):
    """Takes every record of a batch exactly once. No call blocks."""

    topic: str
    partition: int
    # An agent also returns once `clock()` is past `deadline`, so that the event loop can send heartbeats.
    clock: Callable[[], float]
    deadline: float

    def write(self, route: Route, run: Run) -> None: ...
    def count(self, name: str, *, sampled_out: int = 0, non_finite: int = 0) -> None: ...
    def redacted(self, name: str, matches: Mapping[str, int]) -> None:
        """How often each of a model's rules matched. A rule that was tried in vain has 0."""

    def reject(self, record: KafkaRecord, name: str, reason: Reason, detail: str, redact: bool) -> None:
        """With `redact`, the dead letter says where the record was and why, and holds none of it."""


class HoldingSink(Sink, Protocol):
    """Also keeps records that can't end yet. Given no records, an agent ends those whose wait is over."""

    waiting: Waiting

    def count_halves(self, read: int, outcomes: Mapping[tuple[str, str], int]) -> None:
        """`outcomes` is by model, and by "paired", "unpaired", "repeated" or "sampled_out"."""

    def reject_together(
        self, records: Sequence[KafkaRecord], name: str, reason: Reason, detail: str, redact: bool
    ) -> None: ...


# Hands records to the sink, and returns how many: fewer than all when that took much memory or time.
Process = Callable[[Sequence[KafkaRecord], HoldingSink], int]


class Sinks(Protocol):
    async def fill(self, batch: Any, process: Process) -> None:
        """Have a batch processed into its partition's sink, slice by slice. Waits while memory is spent."""


def check_name(name: str, what: str) -> None:
    if len(name.encode()) > MAX_NAME_BYTES:
        raise DataError(f"the {what} is longer than {MAX_NAME_BYTES} bytes")


def explain(error: Exception, usual: Reason) -> tuple[Reason, str]:
    """A dead letter's reason and detail. An unforeseen error's own message could quote the record."""
    reason = error.reason if isinstance(error, Rejected) else usual
    return reason, str(error)[:300] if isinstance(error, BAD_INPUT) else f"unexpected {type(error).__name__}"
