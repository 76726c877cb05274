"""The logs agent: inference events and halves of calls in, log lines out."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import faust

from inferlog.agents.contract import Sinks
from inferlog.agents.logs.settings import ModelSettings
from inferlog.agents.logs.shaping import LogShaper


class LogRules(Protocol):
    """The part of the settings that this agent and the labels agent read."""

    @property
    def models(self) -> Mapping[str, ModelSettings]: ...
    def read_hmac_key(self) -> bytes: ...


def add_agent(app: faust.App, topics: Sequence[str], rules: LogRules, sinks: Sinks) -> None:
    shaper = LogShaper(rules.models, rules.read_hmac_key())

    # No acks: a record counts as done when the journal says so.
    @app.agent(app.topic(*topics, acks=False))
    async def logs(batches: faust.StreamT[Any]) -> None:
        try:
            async for batch in batches:
                await sinks.fill(batch, shaper.process)
        finally:
            shaper.models.warn_of_idle_rules()
