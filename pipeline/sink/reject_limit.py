"""Stops the worker when so much is rejected that a producer must be broken."""

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.sink.tally import Tally

WINDOW = 1000


class RejectLimit:
    def __init__(self, max_pct: float | None) -> None:
        self._max_pct = max_pct
        self._read = self._rejected = 0

    def note(self, topic: str, read: int, tally: Tally) -> None:
        if self._max_pct is None:
            return
        self._read += read
        self._rejected += tally.rejected
        if self._read >= WINDOW:
            if 100 * self._rejected > self._max_pct * self._read:
                raise Stop(
                    f"{self._rejected} of the last {self._read} records, the latest from {topic}, "
                    f"were rejected, which is over max_reject_pct = {self._max_pct:g}. "
                    "What is not committed stays in Kafka. "
                    "Mend the producer, then start without the limit to get past these records."
                )
            self._read = self._rejected = 0
