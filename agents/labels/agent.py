"""The labels agent: labels in, lines out."""

from collections.abc import Sequence
from typing import Any

import faust

from inferlog.agents.contract import Sinks
from inferlog.agents.labels.labels import LabelChecker
from inferlog.agents.logs.agent import LogRules


def add_agent(app: faust.App, topics: Sequence[str], rules: LogRules, sinks: Sinks) -> None:
    checker = LabelChecker(rules.models, rules.read_hmac_key())

    @app.agent(app.topic(*topics, acks=False))
    async def labels(batches: faust.StreamT[Any]) -> None:
        async for batch in batches:
            await sinks.fill(batch, checker.process)
