"""`inferlog collect`: takes CloudEvents over HTTP, and answers 2xx only once Kafka has them.

It reads the binary, structured and batch modes, plain or gzip. An unreadable event gets 400 with the cause.
An event that got 503 stays in the spool, unless that is full, so it may still be stored.

Collectors use only the topic's first `logs.pair_partitions` partitions, so that the two halves of a call
still meet when partitions are added.
"""

import asyncio
import hmac
import logging
import time
import uuid
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.core import Metric

from inferlog.agents.intake import cloudevents
from inferlog.client.bodies import Room, SpillingBody
from inferlog.client.halves import Body, Keyed, partition_of
from inferlog.client.messages import label_key
from inferlog.pipeline.capture.source import CaptureSource, by_label
from inferlog.pipeline.kafka.send import ANSWER_SECONDS, Outgoing
from inferlog.pipeline.observe.server import binding
from inferlog.schemas.errors import DataError
from inferlog.schemas.messages.label import decode_labels, encode_label
from inferlog.schemas.messages.losses import name_of

log = logging.getLogger(__name__)
_READ_SECONDS = 60
_WARN_SECONDS = 60
_RETRY = {"Retry-After": "1"}
# The rest of the spool is kept for responses, so that a full one refuses whole calls.
_REQUESTS_SHARE = 0.9
_MAX_REFUSED = 50_000
# KServe's logger puts all the headers and annotations that it passes on into one header.
_MAX_HEADER_BYTES = 2**17


class Collector:
    def __init__(
        self,
        source: CaptureSource,
        *,
        model: str | None,
        token: bytes,
        max_body_bytes: int,
        max_request_bytes: int,
    ) -> None:
        self._source, self._model, self._token = source, model, token
        self._max_body_bytes = min(max_body_bytes, source.producer.max_body_bytes)
        self._max_request_bytes = max_request_bytes
        self._room = Room(source.producer.max_queue_bytes)
        self._answers: Counter[int] = Counter()
        self._warned_at: dict[int, float] = {}
        self._bodies_left_out = 0
        self._refused: OrderedDict[bytes, None] = OrderedDict()  # the keys of requests that found no room

    async def run(self, host: str, port: int) -> None:
        runner = web.AppRunner(
            self.app(),
            access_log=None,
            auto_decompress=False,
            max_field_size=_MAX_HEADER_BYTES,
            shutdown_timeout=self._source.drain_seconds / 2,
        )
        await runner.setup()
        async with self._source.opened(self._metrics):
            try:
                with binding(host, port, "--port"):
                    await web.TCPSite(runner, host, port, backlog=2048).start()
                log.info("collecting CloudEvents on %s:%d, for %s", host, port, self._source.topic)
                await self._source.stopping.wait()
            finally:
                await runner.cleanup()

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.router.add_post("/labels", self._labels)
        app.router.add_post("/{path:.*}", self._events)
        return app

    async def _deliver(self, topic: str, answers: list[asyncio.Future[str | None]]) -> web.Response:
        """Return 200 once Kafka has all the records, and otherwise raise 413 or 503."""
        reason = await self._source.producer.confirmed(topic, answers)
        if reason == "too_large":
            raise web.HTTPRequestEntityTooLarge(0, 0, text=f"too large for the topic {topic}\n")
        if reason:
            text = f"Kafka has not taken it ({reason}); try again\n"
            raise web.HTTPServiceUnavailable(text=text, headers=_RETRY)
        return web.Response()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            scheme, _, token = request.headers.get("Authorization", "").partition(" ")
            sent_token = token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
            if self._token and not hmac.compare_digest(sent_token, self._token):
                raise web.HTTPUnauthorized(
                    text="wrong bearer token\n", headers={"WWW-Authenticate": "Bearer"}
                )
            self._check_size(request.content_length or 0)
            try:
                async with asyncio.timeout(_READ_SECONDS + ANSWER_SECONDS):
                    response = await handler(request)
            except DataError as error:
                raise web.HTTPBadRequest(text=f"{error}\n") from None
            except TimeoutError:
                raise web.HTTPRequestTimeout from None
        except web.HTTPException as refusal:
            self._answers[refusal.status] += 1
            self._warn(refusal)
            raise
        self._answers[response.status] += 1
        return response

    def _warn(self, refusal: web.HTTPException) -> None:
        """Log a refusal once a minute, since KServe's logger doesn't retry and its log is seldom read."""
        if time.monotonic() >= self._warned_at.get(refusal.status, -_WARN_SECONDS) + _WARN_SECONDS:
            self._warned_at[refusal.status] = time.monotonic()
            log.warning("answered %d: %s", refusal.status, (refusal.text or "").strip())

    def _check_size(self, size: int) -> None:
        if size > (limit := self._max_request_bytes):
            raise web.HTTPRequestEntityTooLarge(
                limit, size, text=f"the limit is {limit} bytes (--max-request)\n"
            )

    @asynccontextmanager
    async def _body(self, request: web.Request, limit: int) -> AsyncIterator[Body]:
        """Read a request's body, which waits in the spool while memory is short."""
        backlog = self._source.producer.get(self._source.topic).outbox.backlog
        body = SpillingBody(limit, self._room, backlog, uuid.uuid4().hex)
        try:
            async for chunk in request.content.iter_any():
                body.add(chunk)
                self._check_size(body.size)
            if body.is_left_out and body.size <= limit:
                raise web.HTTPServiceUnavailable(text="no room for it; try again\n", headers=_RETRY)
            yield body
        finally:
            body.discard()

    async def _events(self, request: web.Request) -> web.Response:
        kind = cloudevents.media_type(request.headers.get("Content-Type", ""))
        if kind in (cloudevents.STRUCTURED, cloudevents.BATCH):
            async with self._body(request, self._max_request_bytes) as body:
                is_batch = kind == cloudevents.BATCH
                answers = self._queue(cloudevents.structured(body.kept(), is_batch, self._max_body_bytes))
        else:
            headers = {
                name.decode("latin-1").lower(): value.decode(errors="replace")
                for name, value in request.raw_headers
            }
            async with self._body(request, self._max_body_bytes) as body:
                answers = self._queue([cloudevents.binary(headers, body)])
        return await self._deliver(self._source.topic, answers)

    async def _labels(self, request: web.Request) -> web.Response:
        if any(name.lower().startswith("ce-") for name in request.headers):  # a logger's URL can be any
            return await self._events(request)
        async with self._body(request, self._max_request_bytes) as body:
            labels = decode_labels(body.kept())
        producer, topic = self._source.producer, self._source.labels_topic
        records = (
            Outgoing(Keyed(label_key(one.id), encode_label(one)[:-1], []), one.model) for one in labels
        )
        return await self._deliver(topic, [producer.queue(topic, record) for record in records])

    def _queue(self, events: list[cloudevents.CloudEvent]) -> list[asyncio.Future[str | None]]:
        """Queue the events, or none if one can't be read, and return the futures of their answers."""
        source, answers = self._source, []
        for event, record in zip(events, [self._record(event) for event in events], strict=True):
            if event.side == "response" and record.key in self._refused:
                # Alone it would be a failed call. Its request's loss is on record.
                answers.append(answer := asyncio.Future[str | None]())
                answer.set_result("queue_full")
                continue
            # Every collector sends both halves of a call, and each repeat of them, to one partition.
            partition = partition_of(record.key, source.settings.logs.pair_partitions)
            share = 1 if event.side == "response" else _REQUESTS_SHARE
            outgoing = Outgoing(record, name_of(record.headers, record.value), partition, share)
            answers.append(answer := source.producer.queue(source.topic, outgoing))
            self._refused.pop(record.key, None)
            if event.side == "request" and answer.done() and answer.result():
                self._refused[record.key] = None
                if len(self._refused) > _MAX_REFUSED:
                    self._refused.popitem(last=False)
        return answers

    def _record(self, event: cloudevents.CloudEvent) -> Keyed:
        if event.side:
            self._bodies_left_out += event.data.is_left_out
            return cloudevents.as_half(event, time.time_ns() // 1000, self._model)
        return cloudevents.as_event(event)

    def _metrics(self) -> Iterator[Metric]:
        yield by_label("responses", "Responses given to callers.", "status", self._answers.items())
        yield self._source.bodies_left_out(self._bodies_left_out)
