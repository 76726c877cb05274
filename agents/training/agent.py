"""The training agent: examples in, recordIO-protobuf records out."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import faust

from inferlog.agents.contract import Sinks
from inferlog.agents.logs.settings import ModelSettings, any_redacts
from inferlog.agents.training.examples import ExampleEncoder
from inferlog.agents.training.settings import DatasetSettings


class TrainingRules(Protocol):
    @property
    def datasets(self) -> Mapping[str, DatasetSettings]: ...
    @property
    def models(self) -> Mapping[str, ModelSettings]: ...


def add_agent(app: faust.App, topics: Sequence[str], rules: TrainingRules, sinks: Sinks) -> None:
    encoder = ExampleEncoder(rules.datasets, any_redacts(rules.models))

    @app.agent(app.topic(*topics, acks=False))
    async def training(batches: faust.StreamT[Any]) -> None:
        async for batch in batches:
            await sinks.fill(batch, encoder.process)
