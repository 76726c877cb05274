"""The labels agent: labels in, lines out."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import faust

from inferlog.agents.contract import Sinks
from inferlog.agents.labels.labels import LabelChecker
from inferlog.agents.logs.settings import ModelSettings


class LabelRules(Protocol):
    @property
    def models(self) -> Mapping[str, ModelSettings]: ...


def add_agent(app: faust.App, topics: Sequence[str], rules: LabelRules, sinks: Sinks) -> None:
    checker = LabelChecker(rules.models)

    @app.agent(app.topic(*topics, acks=False))
    async def labels(batches: faust.StreamT[Any]) -> None:
        async for batch in batches:
            await sinks.fill(batch, checker.process)
