"""The logs agent: inference events and halves of calls in, log lines out."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import faust

from inferlog.agents.contract import Sinks
from inferlog.agents.logs.events import EventShaper
from inferlog.agents.logs.pairing import Pairing
from inferlog.agents.logs.settings import ModelSettings


class LogRules(Protocol):
    @property
    def models(self) -> Mapping[str, ModelSettings]: ...
    def read_hmac_key(self) -> bytes: ...


def add_agent(app: faust.App, topics: Sequence[str], rules: LogRules, sinks: Sinks) -> None:
    shaper = EventShaper(rules.models, rules.read_hmac_key())
    pairing = Pairing(shaper)

    # No acks: a record counts as done when the journal says so.
    @app.agent(app.topic(*topics, acks=False))
    async def logs(batches: faust.StreamT[Any]) -> None:
        try:
            async for batch in batches:
                await sinks.fill(batch, pairing.process)
        finally:
            shaper.models.warn_of_idle_rules()
