"""Warnings of drops and of trouble with Kafka, at a limited rate and with no payload."""

import logging
import math
import threading
import time
from collections.abc import Callable

from .outbox import Outbox

_log = logging.getLogger("inferlog_client")
_INTERVAL_SECONDS = 60
_EXPLANATIONS = {
    "queue_full": "Kafka is away or too slow for max_queue_bytes",
    "closed": "the client is closed",
    "unsent": "Kafka had not confirmed them when the client closed",
}
_this_thread = threading.local()


class Notices:
    def __init__(self, topic: str, outbox: Outbox, clock: Callable[[], float] = time.monotonic) -> None:
        self._topic, self._outbox, self._clock = topic, outbox, clock
        self._warned_at: dict[str, float] = {}
        self._reported: dict[str, int] = {}
        # aiokafka raises only "Unable to bootstrap"; the cause, such as a wrong CA, goes to its log.
        self.cause = ""

    def capture_aiokafka(self) -> None:
        """From now on, what aiokafka logs in this thread only sets `cause`."""
        _this_thread.notices = self

    def report_drops(self, *, final: bool = False) -> None:
        for reason, total in self._outbox.stats().dropped.items():
            new = total - self._reported.get(reason, 0)
            if new > 0 and (final or self._is_due(reason)):
                self._reported[reason] = total
                why = self._outbox.details.get(reason) or _EXPLANATIONS.get(reason)
                if reason in ("queue_full", "unsent") and self.cause:
                    why = f"{why} ({self.cause})"
                _log.warning("dropped %d message(s) for %s as %s: %s", new, self._topic, reason, why)

    def report_trouble(self, fallback: str) -> None:
        self.cause = self.cause or fallback
        if self._is_due("trouble"):
            _log.warning("can't send to %s, and will keep trying: %s", self._topic, self.cause)

    def _is_due(self, subject: str) -> bool:
        now = self._clock()
        if now - self._warned_at.get(subject, -math.inf) < _INTERVAL_SECONDS:
            return False
        self._warned_at[subject] = now
        return True


def _outside_our_threads(record: logging.LogRecord) -> bool:
    """aiokafka logs an error for every retry, and whole requests at debug level."""
    notices: Notices | None = getattr(_this_thread, "notices", None)
    if notices is None:
        return True
    if record.levelno >= logging.WARNING and not str(record.msg).startswith(_CONSEQUENCES):
        notices.cause = record.getMessage()
    return False


# These follow the message that names the cause.
_CONSEQUENCES = ("Unable to update metadata", "Got error produce response: ", "Cannot send")
for _name in ("", ".conn", ".cluster", ".producer.producer", ".producer.sender"):
    logging.getLogger(f"aiokafka{_name}").addFilter(_outside_our_threads)
