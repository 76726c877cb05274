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


class SenderLog:
    """Logs each kind of warning about one topic at most once a minute."""

    def __init__(self, topic: str, outbox: Outbox, clock: Callable[[], float] = time.monotonic) -> None:
        self._topic, self._outbox, self._clock = topic, outbox, clock
        self._warned_at: dict[str, float] = {}
        self._reported: dict[str, int] = {}
        # What last went wrong, until a message gets through.
        self.cause = ""
        self._has_warned = False

    def note(self, cause: str) -> None:
        """Remember what went wrong, for the next warning."""
        self.cause = cause

    def note_success(self) -> None:
        self.cause = ""
        if self._has_warned:  # else the log's last word would be that nothing gets through
            self._has_warned = False
            _log.info("sending to %s works again", self._topic)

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
            self._has_warned = True
            _log.warning("can't send to %s, and will keep trying: %s", self._topic, self.cause)

    def _is_due(self, subject: str) -> bool:
        now = self._clock()
        if now - self._warned_at.get(subject, -math.inf) < _INTERVAL_SECONDS:
            return False
        self._warned_at[subject] = now
        return True


def quiet_aiokafka() -> None:
    """Silence aiokafka in this thread. It logs an error for every retry, and payloads at debug level."""
    _this_thread.is_ours = True
    # There is no local means: a producer takes no logger, and writes to those of aiokafka's modules.
    for name in ("", ".conn", ".cluster", ".producer.producer", ".producer.sender"):
        logging.getLogger(f"aiokafka{name}").addFilter(_outside_our_threads)


def _outside_our_threads(_: logging.LogRecord) -> bool:
    return not hasattr(_this_thread, "is_ours")
