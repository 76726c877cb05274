"""Sends the requests to the servers: a few at a time, no faster than they allow, and while it helps."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import uvloop

from inferlog.pipeline.compare.requests import Request
from inferlog.pipeline.compare.servers import TOO_LARGE, Address, Send, connected, is_logged
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.imports.scratch import Scratch
from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.observe.progress import progress
from inferlog.pipeline.query.sql import number_of
from inferlog.schemas.calls.body import Written
from inferlog.schemas.calls.call import has_failed, status_name
from inferlog.schemas.messages.half import Half

# Statuses with which a request doesn't reach a model, each with advice.
_NOT_REACHED = dict.fromkeys((501, 502, 503, 504), "")
_NOT_REACHED |= dict.fromkeys((401, 403), " --header gives it a login.")
_NOT_REACHED |= dict.fromkeys(
    (404, 405),
    " --candidate-model gives the model another name. Over HTTP, a path in the URL replaces the logged "
    "route, or goes before it if it ends in a slash.",
)
# So many calls in a row that don't reach the model mean that it is down: before its first answer, and after.
_DOWN_AT_FIRST, _DOWN_LATER = 9, 20
MAX_AGAIN = _DOWN_AT_FIRST - 1  # failed calls that are sent a second time
_REPLAYING = "replaying"
_HOPELESS = 50  # failed calls, with none that succeeded
_FIRST_PAUSE, _LONGEST_PAUSE, _MAX_PAUSES = 0.25, 60, 8  # seconds; in a row


@dataclass(frozen=True)
class Pace:
    concurrency: int
    rate: float | None  # calls a second, to each server
    timeout: float  # seconds


@dataclass
class Replayed:
    """One server's answers, each with the index of its request."""

    address: Address
    answers: Scratch[tuple[int, Half]] = field(default_factory=Scratch)
    failed: set[int] = field(default_factory=set)  # the indexes, once the answers have been read


def cause_of(answer: Half) -> str:
    """Return why a call failed, in our own words, since a server's may quote the request."""
    if answer.status and has_failed(answer.status):
        return f"{answer.status} {status_name(answer.status)}"
    return answer.error or "an error inside the answer"


def replay(
    requests: Scratch[Request], addresses: list[Address], pace: Pace, again: list[int] | None = None
) -> list[Replayed]:
    """Return each server's answers. The candidate comes last. Raise SetupError if a server can't be used.

    With `again`, only the requests that have these indexes are sent, and only to the candidate.
    """
    # Mixed, so that a bad hour in the logs doesn't look like a server that has gone down.
    order = again or random.Random(0).sample(range(len(requests)), len(requests))

    async def work(servers: list[_Server], indexes: Iterator[int]) -> None:
        for index in itertools.takewhile(lambda _: not any(one.is_hopeless for one in servers), indexes):
            for server, sent in zip(servers, requests[index].sent[-len(servers) :], strict=True):
                await server.ask(index, *sent)
            bar.advance(task)

    def say(text: str) -> None:
        bar.update(task, description=text)

    async def run() -> list[Replayed]:
        async with AsyncExitStack() as stack:
            servers = [
                _Server(one, await stack.enter_async_context(connected(one, pace.timeout)), pace.rate, say)
                for one in (addresses[-1:] if again else addresses)
            ]
            # The first call goes alone, so that only one can enter the logs.
            await work(servers, itertools.islice(indexes := iter(order), 1))
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(pace.concurrency):
                        group.create_task(work(servers, indexes))
            except* SetupError as errors:
                raise errors.exceptions[0] from None
        for server in () if again else servers:
            server.check_reached(len(requests))
        return [server.replayed for server in servers]

    with progress(f"of {counted(len(order), 'call')}") as bar:
        task = bar.add_task(_REPLAYING, total=len(order))
        return uvloop.run(run())


class _Server:
    """Paces the calls to one server, and watches how they end."""

    def __init__(self, address: Address, send: Send, rate: float | None, say: Callable[[str], None]) -> None:
        """`say` is told what the server is doing, for the progress bar."""
        self.replayed, self._send, self._say = Replayed(address), send, say
        self._interval = 1 / rate if rate else 0
        self._name = f"{address.origin} ({address.flag})"
        self._next_turn = self._paused_until = 0.0
        self._pauses = self._succeeded = 0
        self._not_reached, self._problem = 0, ""  # the calls in a row, and what became of the last

    @property
    def is_hopeless(self) -> bool:
        return not self._succeeded and len(self.replayed.answers) >= _HOPELESS

    async def ask(self, index: int, path: str, request: Written) -> None:
        """Send a request, and keep its answer."""
        answer = await self._exchange(path, request)
        self.replayed.answers.append((index, answer))
        self._succeeded += not has_failed(answer.status, answer.error)
        is_reached = answer.error in (None, TOO_LARGE) and answer.status not in _NOT_REACHED
        self._not_reached = 0 if is_reached else self._not_reached + 1
        if not is_reached:
            advice = _NOT_REACHED.get(answer.status or 0, "")
            if (answer.status or 0) // 100 == 3:
                advice = " Redirects are not followed; give the URL that it leads to."
            self._problem = f"{cause_of(answer)}, at {path.partition('?')[0][:200]}.{advice}"
            self.check_reached(_DOWN_LATER if self._succeeded else _DOWN_AT_FIRST)

    def check_reached(self, limit: int) -> None:
        """Raise SetupError if the last `limit` calls did not reach the model."""
        if self._not_reached >= limit:
            after = f" after {counted(self._succeeded, 'answer')}" if self._succeeded else ""
            raise SetupError(
                f"stopped{after}, as {counted(self._not_reached, 'call')} in a row did not reach "
                f"a model at {self._name}: {self._problem}"
            )

    async def _exchange(self, path: str, request: Written) -> Half:
        """Return the first answer that is no 429."""
        while True:
            while (wait := max(self._next_turn, self._paused_until) - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            sent_at = time.monotonic()
            # Counted from the last turn if that is near, or each sleep's delay would lower the rate.
            is_on_time = sent_at - self._next_turn < self._interval / 2
            self._next_turn = (self._next_turn if is_on_time else sent_at) + self._interval
            answer, headers = await self._send(path, request)
            if is_logged(headers):
                raise SetupError(
                    f"stopped, as {self._name} answered with x-inferlog-id, so the replay would enter the "
                    "logs. This call has. Give the address of the server itself, with no proxy before it."
                )
            if answer.status != 429:
                if self._pauses:
                    self._say(_REPLAYING)
                self._pauses = 0
                return answer
            if sent_at >= self._paused_until:  # or else another call has begun the pause
                self._pause(number_of(headers.get("retry-after")))

    def _pause(self, asked_for: float | None) -> None:
        """Hold back all calls, for as long as the server asks, or else for twice as long as the last time."""
        if self._pauses == _MAX_PAUSES:
            raise SetupError(
                f"stopped, as {self._name} keeps answering 429; try later, or with a lower --rate"
            )
        self._say("waiting after a 429")
        seconds = _FIRST_PAUSE * 2**self._pauses if asked_for is None else asked_for
        self._pauses, self._paused_until = self._pauses + 1, time.monotonic() + min(seconds, _LONGEST_PAUSE)
