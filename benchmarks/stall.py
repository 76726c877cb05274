"""Freezes the store under a busy worker, until the worker's metrics show that it has long stood still."""

import time
from contextlib import closing
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from inferlog.pipeline.local.broker import free_port
from tests.servers import S3Server


class Stall:
    def __init__(self, store: S3Server, after_records: int, seconds: float) -> None:
        self.port = free_port()  # for the worker's metrics
        self.held_back = False
        self._store, self._after, self._seconds = store, after_records, seconds
        self._frozen = self._over = False
        self._read = 0.0
        self._asked_at = self._moved_at = time.monotonic()

    def step(self) -> None:
        now = time.monotonic()
        if self._over or now < self._asked_at + 0.2:
            return
        self._asked_at = now
        if (totals := self._totals()) is None:
            return
        read, unread = totals
        if read != self._read:
            self._read, self._moved_at = read, now
        if not self._frozen and read >= self._after:
            self._store.freeze()
            self._frozen = True
        elif self._frozen and now > self._moved_at + self._seconds:
            self._store.thaw()
            self._over, self.held_back = True, unread > 0

    def _totals(self) -> tuple[float, float] | None:
        """Records read and unread, once the worker answers."""
        try:
            with closing(HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection:
                connection.request("GET", "/metrics")
                text = connection.getresponse().read().decode()
        except OSError:
            return None
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        read, unread = (
            sum(sample.value for sample in samples if sample.name == name)
            for name in ("inferlog_records_read_total", "inferlog_lag_unread_offsets")
        )
        return read, unread
