"""The intake agent, which reads a model server's own topics and writes halves to the events topic.

Workers read an intake's topics in step by time, so that a request and its response arrive close together.
If the intake is renamed, or Kafka forgets its group's offsets, it continues after the last record that the
store has. Copies that no worker had committed are then made again. They count as `repeated` as long as
`logs.pair_partitions` is unchanged.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import faust

from inferlog.agents.contract import KafkaRecord
from inferlog.agents.intake.rekeying import Format, Rekeyed, rekeyed

Rekey = Callable[[KafkaRecord, str], Rekeyed]


class Outlet(Protocol):
    async def forward(self, batch: Any, rekey: Rekey) -> None:
        """Write each record of a batch as `rekey` converts it, and the next offset, in one transaction."""


def add_agent(app: faust.App, name: str, topics: Sequence[str], format: Format, outlet: Outlet) -> None:
    rekey = partial(rekeyed, name, format)

    # No acks: a record counts as done when its transaction is committed.
    @app.agent(app.topic(*topics, acks=False))
    async def intake(batches: faust.StreamT[Any]) -> None:
        async for batch in batches:
            await outlet.forward(batch, rekey)
