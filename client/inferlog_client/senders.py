"""A client's senders in this process: started on first use, left behind by a fork, flushed at exit."""

import atexit
import multiprocessing.util
import os
import time
from typing import Any

from .outbox import REASONS, Outbox, Stats
from .sender import Sender

_STOP_SECONDS = 1.0
_Key = tuple[int, int, str]  # the process id, the count of forks and the topic
# The process id alone could come round again. The count alone misses a fork made in C, as uWSGI's is.
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


class Senders:
    """Holds a sender for each topic, so that trouble with one topic never holds up another.

    A forked child never touches its parent's senders, whose locks may be held and whose messages the parent
    will send. It does keep them, since collecting them would close connections that the parent is using.
    """

    def __init__(self, options: dict[str, Any], max_queue_bytes: int, exit_timeout: float) -> None:
        self._options, self.max_queue_bytes, self.exit_timeout = options, max_queue_bytes, exit_timeout
        self._senders: dict[_Key, Sender] = {}
        self._closed_in: tuple[int, int] | None = None

    def get(self, topic: str) -> Sender:
        """Return this process's sender for the topic, and start it if it is new."""
        key = (os.getpid(), _forks, topic)
        return self._senders.get(key) or self._start(key)

    @property
    def closed(self) -> bool:
        return self._closed_in is not None and self._closed_in == (os.getpid(), _forks)

    def _start(self, key: _Key) -> Sender:
        new = Sender(key[2], self._options, Outbox(self.max_queue_bytes))
        # setdefault picks one winner among threads, with no lock that a fork could find held.
        sender = self._senders.setdefault(key, new)
        if sender is new and not self.closed:
            atexit.register(self._at_exit)
            # A process that multiprocessing forked runs these, and no atexit handlers.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
            try:
                sender.start()
            except RuntimeError as error:
                sender.log.report_trouble(f"the sending thread did not start, and will not: {error}")
        return sender

    def _ours(self) -> list[Sender]:
        process = (os.getpid(), _forks)
        return [sender for key, sender in self._senders.copy().items() if key[:2] == process]

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        goals = [(sender, sender.outbox.accepted) for sender in self._ours()]
        return all(sender.flush(accepted, deadline) for sender, accepted in goals)

    def close(self, timeout: float) -> bool:
        self._closed_in = (os.getpid(), _forks)
        self.flush(timeout)
        senders, deadline = self._ours(), time.monotonic() + _STOP_SECONDS
        for sender in senders:
            sender.stop()
        for sender in senders:
            sender.finish(deadline)
        return not self.stats().dropped["unsent"]

    def _at_exit(self) -> None:
        if not self.closed:
            self.close(self.exit_timeout)

    def stats(self) -> Stats:
        parts = [sender.outbox.stats() for sender in self._ours()]
        return Stats(
            sent=sum(part.sent for part in parts),
            sampled_out=sum(part.sampled_out for part in parts),
            queued=sum(part.queued for part in parts),
            queued_bytes=sum(part.queued_bytes for part in parts),
            dropped={reason: sum(part.dropped[reason] for part in parts) for reason in REASONS},
        )
