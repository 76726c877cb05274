"""`inferlog collect`: takes CloudEvents over HTTP, and answers 2xx only once Kafka has them."""

import asyncio
import hmac
import logging
import time
from collections import Counter
from collections.abc import Iterator

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.core import Metric

from inferlog.agents.intake import cloudevents
from inferlog.client.halves import Body, Keyed
from inferlog.client.messages import label_key
from inferlog.pipeline.capture.source import CaptureSource, by_label
from inferlog.pipeline.kafka.send import ANSWER_SECONDS
from inferlog.pipeline.observe.server import binding
from inferlog.schemas.errors import DataError
from inferlog.schemas.messages.label import decode_labels, encode_label

log = logging.getLogger(__name__)
_READ_SECONDS = 60
_WARN_SECONDS = 60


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
        self._max_body_bytes = min(max_body_bytes, source.producer.max_queue_bytes // 4)
        self._max_request_bytes = max_request_bytes
        self._answers: Counter[int] = Counter()
        self._warned_at: dict[int, float] = {}
        self._bodies_left_out = 0

    async def run(self, host: str, port: int) -> None:
        runner = web.AppRunner(
            self.app(),
            access_log=None,
            auto_decompress=False,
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
        app = web.Application(middlewares=[self._guard], client_max_size=self._max_request_bytes + 1)
        app.router.add_post("/labels", self._labels)
        app.router.add_post("/{path:.*}", self._events)
        return app

    async def _deliver(self, topic: str, records: list[Keyed]) -> web.Response:
        """Return 200 once Kafka has all the records, and otherwise raise 413 or 503."""
        reason = await self._source.producer.deliver(topic, records)
        if reason == "too_large":
            raise web.HTTPRequestEntityTooLarge(0, 0, text=f"too large for the topic {topic}\n")
        if reason:
            text = f"Kafka has not taken it ({reason}); try again\n"
            raise web.HTTPServiceUnavailable(text=text, headers={"Retry-After": "1"})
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

    async def _events(self, request: web.Request) -> web.Response:
        kind = cloudevents.media_type(request.headers.get("Content-Type", ""))
        if kind in (cloudevents.STRUCTURED, cloudevents.BATCH):
            events = cloudevents.structured(
                await request.read(), kind == cloudevents.BATCH, self._max_body_bytes
            )
        else:
            headers = {
                name.decode("latin-1").lower(): value.decode(errors="replace")
                for name, value in request.raw_headers
            }
            events = [cloudevents.binary(headers, data := Body(self._max_body_bytes))]
            async for chunk in request.content.iter_any():
                data.add(chunk)
                self._check_size(data.size)
        return await self._deliver(self._source.topic, [self._record(event) for event in events])

    async def _labels(self, request: web.Request) -> web.Response:
        if any(name.lower().startswith("ce-") for name in request.headers):  # a logger's URL can be any
            return await self._events(request)
        labels = decode_labels(await request.read())
        records = [Keyed(label_key(label.id), encode_label(label)[:-1], []) for label in labels]
        return await self._deliver(self._source.labels_topic, records)

    def _record(self, event: cloudevents.CloudEvent) -> Keyed:
        if event.side:
            self._bodies_left_out += event.data.size > event.data.limit
            return cloudevents.as_half(event, time.time_ns() // 1000, self._model)
        return cloudevents.as_event(event)

    def _metrics(self) -> Iterator[Metric]:
        yield by_label("responses", "Responses given to callers.", "status", self._answers.items())
        yield self._source.bodies_left_out(self._bodies_left_out)
