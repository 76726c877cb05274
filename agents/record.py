"""What an agent knows of a Kafka record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


class KafkaRecord(Protocol):
    @property
    def offset(self) -> int: ...
    @property
    def timestamp(self) -> int: ...
    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def headers(self) -> Sequence[tuple[str, bytes | None]]: ...


@dataclass(slots=True)
class PlainRecord:
    """A KafkaRecord that doesn't come from aiokafka's decoder."""

    offset: int
    timestamp: int
    value: bytes | None = None
    key: bytes | None = None
    headers: Sequence[tuple[str, bytes | None]] = ()
    pieces: Sequence[int] = ()  # the offsets of those from which its value was put together
