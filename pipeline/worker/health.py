"""A worker's answers to /healthz and /readyz, and the gauges that are read at each scrape.

/healthz fails when, for 120 s, an agent has made no progress or a broker has answered a partition's fetches
with errors. An idle topic or a wait for an absent store or broker doesn't count, as a restart would not help.

/readyz also fails when Kafka is unreachable, an agent is joining its group, a partition has had no good
answer for 15 s, a store call is being retried, or a commit has taken over 30 s.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from inferlog.pipeline.kafka.transport import Consumer
from inferlog.pipeline.observe.metrics import Metrics
from inferlog.pipeline.observe.server import monitoring
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.sink.budget import Budget
from inferlog.pipeline.sink.partition import PartitionSinks

STUCK_SECONDS = 120


class AgentHealth(ABC):
    """The health of any agent, as far as its reading from Kafka goes."""

    def __init__(self, kafka: Consumer, metrics: Metrics) -> None:
        self._kafka, self._metrics = kafka, metrics

    @abstractmethod
    def measure_lag(self) -> None: ...

    def stuck(self) -> list[str]:
        """Return the reasons to restart the worker. An absent store or broker is none: it would not help."""
        name, feed, now = self._kafka.name, self._kafka.feed, time.monotonic()
        idle = now - max(feed.moved_at, self._metrics.processed_at.get(name, 0))
        if name not in self._metrics.stalled and idle > STUCK_SECONDS:
            return [f"the {name} agent has not moved for {STUCK_SECONDS} s"]
        return [
            f"{key.topic}/{key.partition} has been refused for {STUCK_SECONDS} s"
            for key, stall in feed.stalls().items()
            if stall.answered and now - stall.since > STUCK_SECONDS
        ]

    def unready(self) -> list[str]:
        """Return the reasons for which the agent is not making progress now."""
        kafka, reasons = self._kafka, self.stuck()
        if not kafka.watch.broker_reachable:
            reasons.append(f"{kafka.name}: Kafka is out of reach")
        elif not kafka.membership.joined:
            reasons.append(f"{kafka.name}: joining the consumer group")
        else:
            stalls = kafka.feed.stalls().items()
            reasons += [f"{key.topic}/{key.partition} can't be read: {stall.cause}" for key, stall in stalls]
        return reasons


class SinkHealth(AgentHealth):
    """The health of an agent that writes to the store."""

    def __init__(self, kafka: Consumer, sinks: PartitionSinks, metrics: Metrics) -> None:
        super().__init__(kafka, metrics)
        self._sinks = sinks

    def unready(self) -> list[str]:
        reasons = super().unready()
        if any(partition.committer.store_failing for partition in self._sinks.partitions.values()):
            reasons.append(f"{self._kafka.name}: the store is failing")
        return reasons

    def measure_lag(self) -> None:
        metrics, feed = self._metrics, self._kafka.feed
        stalls, now = feed.stalls(), time.monotonic()
        for key, partition in self._sinks.partitions.items():
            since = stalls[key].since if key in stalls else partition.paused_at or now
            metrics.stalled_seconds.labels(*key).set(now - since)
            metrics.waiting.labels(*key).set(partition.filler.position.halves)
            if partition.offset is not None and partition.committed is not None:
                end, oldest_ms = max(feed.ends.get(key, 0), partition.offset), partition.oldest_ms
                metrics.unread.labels(*key).set(end - partition.offset)
                metrics.uncommitted.labels(*key).set(max(end - partition.committed, 0))
                metrics.oldest.labels(*key).set(
                    0 if oldest_ms is None else max(time.time() - oldest_ms / 1000, 0)
                )


def serve_health(
    settings: Settings, agents: Sequence[AgentHealth], metrics: Metrics, budget: Budget
) -> AbstractAsyncContextManager[None]:
    """Return a context manager that serves the worker's metrics and probes."""

    def stuck() -> list[str]:
        return [reason for agent in agents for reason in agent.stuck()]

    def unready() -> list[str]:
        return [reason for agent in agents for reason in agent.unready()]

    def measure() -> None:
        metrics.count_waits()
        metrics.ready.set(not unready())
        metrics.budget_bytes.set(budget.total)
        for state in ("open", "in_flight", "waiting"):
            metrics.buffer_bytes.labels(state).set(getattr(budget, state))
        lags = metrics.unread, metrics.uncommitted, metrics.oldest
        for gauge in (*lags, metrics.waiting, metrics.stalled_seconds):
            gauge.clear()  # a partition that another worker owns now must not be counted twice
        for agent in agents:
            agent.measure_lag()

    host, port = settings.http_host, settings.http_port
    return monitoring(host, port, metrics.registry, unready=unready, stuck=stuck, before_scrape=measure)
