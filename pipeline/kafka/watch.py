"""Notices a topic that was replaced or is gone, and a cluster that is out of reach."""

import logging
from collections.abc import Callable, Mapping

from inferlog.pipeline.catalog.generations import TopicGone, TopicReplaced
from inferlog.pipeline.kafka.cluster import UNREACHABLE, Cluster
from inferlog.pipeline.kafka.protocol import TopicState
from inferlog.pipeline.store.layout import Source

log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 8


class Watch:
    def __init__(
        self, name: str, cluster: Cluster, topic_ids: Mapping[str, str], source: Callable[[str, int], Source]
    ) -> None:
        self._name, self._cluster, self._topic_ids, self._source = name, cluster, topic_ids, source
        self.broker_reachable = True
        self._failures = self._misses = 0

    def same_topics(self, states: Mapping[str, TopicState]) -> bool:
        """Raise if a topic was replaced. Return False while one is missing or closed to this user."""
        for name, state in states.items():
            if state.id and self._topic_ids[name] not in ("", state.id):
                raise TopicReplaced(self._source(name, 0), "it was deleted and made again")
        return not any(state.problem for state in states.values())

    async def look(self) -> None:
        """Refresh the metadata and check it. This is called once a second."""
        try:
            await self._cluster.refresh()
        except UNREACHABLE as error:
            self._failures += 1
            # One time-out proves nothing in a process that was paused.
            if self.broker_reachable and self._failures > 2:
                log.warning("%s: Kafka is out of reach (%s); waiting", self._name, type(error).__name__)
                self.broker_reachable = False
            return
        self.broker_reachable, self._failures = True, 0
        self._misses = 0 if self.same_topics(self._cluster.topics) else self._misses + 1
        if self._misses > _PATIENCE_SECONDS:
            name, state = next(item for item in self._cluster.topics.items() if item[1].problem)
            raise TopicGone(
                f"the topic {name} {state.problem} any more. "
                + ("Make it again" if state.problem == "does not exist" else "Grant Read on it again")
                + ", and start the worker."
            )
