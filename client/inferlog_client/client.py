"""What a model server calls. Nothing on the serving path waits for Kafka or raises."""

import os
import re
import ssl
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter_ns, time_ns
from typing import Any, Self

import numpy as np
from orjson import Fragment

from .connection import producer_options
from .json_text import TooLarge, Unloggable, dumps
from .messages import features_field, is_whole_float, label_field, label_record, outputs_field, request_field
from .naming import MAX_BODY_BYTES
from .outbox import Stats
from .pieces import MAX_WHOLE_BYTES
from .sampling import Sample, Sampler, rate_fields
from .sender import Sender, Senders
from .spool import DEFAULT_MAX_BYTES, Folder, SpoolSettings, spool_root
from .spooling import ANY_PARTITION, BY_KEY, SpoolingOutbox
from .tokens import Login

Id = str | int
Event = dict[str, Any]
_Sender = Sender[SpoolingOutbox]
_MIN_QUEUE_BYTES = 64
# The worker's limits.
_MAX_ERROR_BYTES = 1000


class Call:
    """A call that is being timed. It is logged when its block ends, as a failed call if the block raises."""

    __slots__ = ("_end", "_start", "batch_size", "error", "http_status", "id", "outputs", "route", "tags")

    def __init__(
        self,
        id: str | int,
        batch_size: int | None,
        route: str | None,
        tags: Any,
        end: Callable[["Call", int, BaseException | None], None] | None,
    ) -> None:
        self.id, self.batch_size, self.route, self._end = id, batch_size, route, end
        self.outputs: Any = {}
        self.tags: dict[str, Any] = {} if tags is None else tags
        self.http_status: int | None = None
        self.error: str | BaseException | None = None

    def __enter__(self) -> Self:
        self._start = perf_counter_ns()
        return self

    def __exit__(self, _kind: object, raised: BaseException | None, *_: object) -> None:
        duration_us = (perf_counter_ns() - self._start) // 1000
        end, self._end = self._end, None
        if end:
            end(self, duration_us, raised)


def outcome_fields(
    http_status: int | None,
    error: str | BaseException | None,
    route: str | None,
    tags: Mapping[str, Any] | None,
) -> tuple[dict[str, Any], bool]:
    """Return the event's fields for those that were given, and whether the call failed."""
    if http_status is None and error is None and route is None and not tags:
        return {}, False
    if http_status is None and isinstance(error, BaseException):
        # As on the exceptions of Starlette, FastAPI and OpenAI.
        status = getattr(error, "status_code", None)
        http_status = status if isinstance(status, int) else None
    http_status = None if http_status is None else int(http_status)
    text = None if error is None else _error_text(error)
    fields = {"http_status": http_status, "error": text, "route": route, "tags": tags}
    return {name: value for name, value in fields.items() if value}, bool(text) or (http_status or 0) >= 400


def _error_text(error: object) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    if isinstance(error, BaseException):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text[:_MAX_ERROR_BYTES].encode(errors="replace")[:_MAX_ERROR_BYTES].decode(errors="ignore")


class Client:
    """One for the whole server: it is safe across threads, on an event loop and across a fork.

    It connects in the background on first use, or at once to send what a dead process left in the spool.
    Wrong settings raise ValueError here.
    """

    def __init__(
        self,
        broker: str,
        *,
        events_topic: str = "inference-events",
        examples_topic: str = "training-examples",
        labels_topic: str = "inference-labels",
        sampling: Mapping[str, Sample] | None = None,
        spool: Folder | bool | None = True,
        max_spool_bytes: int = DEFAULT_MAX_BYTES,
        max_queue_bytes: int = 32 * 2**20,
        max_message_bytes: int | None = None,
        compression: str | None = "gzip",
        tls: ssl.SSLContext | bool = False,
        username: str | None = None,
        password: str | None = None,
        sasl_mechanism: str = "PLAIN",
        oauth: Login | None = None,
        exit_timeout: float = 5.0,
    ) -> None:
        options = producer_options(broker, compression, tls, username, password, sasl_mechanism, oauth)
        topics = events_topic, examples_topic, labels_topic
        if not all(re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic) for topic in topics):
            raise ValueError("a topic's name is 1 to 249 letters, digits, dots, dashes and underscores")
        if min(max_queue_bytes, max_spool_bytes) <= _MIN_QUEUE_BYTES:
            raise ValueError(f"max_queue_bytes and max_spool_bytes must be above {_MIN_QUEUE_BYTES}")
        if not isinstance(spool, str | os.PathLike | bool | None) or spool == "":
            raise ValueError("spool is a folder, True for the usual one, or False for none")
        if max_message_bytes is not None and not 0 < max_message_bytes <= MAX_BODY_BYTES:
            raise ValueError(f"max_message_bytes is from 1 to {MAX_BODY_BYTES}")
        if not all(isinstance(sample, Sample) for sample in (sampling or {}).values()):
            raise ValueError('sampling maps a model\'s name, or "*", to a Sample')
        self._events_topic, self._examples_topic, self._labels_topic = topics
        self._max_body_bytes = max_message_bytes or MAX_BODY_BYTES
        self._max_bytes = min(self._max_body_bytes, max_queue_bytes - _MIN_QUEUE_BYTES)
        # Only calls go in pieces, so an example or a label must fit its topic.
        self._max_whole_bytes = min(max_message_bytes or MAX_WHOLE_BYTES, self._max_bytes)
        self._samplers = {
            model: Sampler(sample) if sample.pct < 100 else None for model, sample in (sampling or {}).items()
        }
        self._default_sampler = self._samplers.get("*")
        spooling = SpoolSettings(spool_root(spool), max_spool_bytes)
        self._senders = Senders(
            options, max_queue_bytes, float(exit_timeout), spooling, events_topic=events_topic
        )
        for topic in set(topics):
            self._senders.resume(topic)

    def log_inference(
        self,
        model: str,
        request: Any,
        outputs: Any = None,
        *,
        id: Id | None = None,
        eval_duration_us: float | None = None,
        batch_size: int | None = None,
        model_version: str | int | None = None,
        dict_hash: int | None = None,
        time_ms: int | None = None,
        http_status: int | None = None,
        error: str | BaseException | None = None,
        route: str | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> Id:
        """Queue one call of a model, as its values are now. Returns its id, even if it was not queued."""
        sender = self._senders.get(self._events_topic)
        id = _id(id, sender)
        try:
            outcome, failed = outcome_fields(http_status, error, route, tags)
            sampler = self._samplers.get(model, self._default_sampler)
            if (rate := rate_fields(sampler, id, request, failed, batch_size is not None)) is None:
                sender.outbox.sample_out()
            else:
                event = self._begin(model, request, id, model_version, dict_hash, time_ms) | rate | outcome
                self._end(sender, event, outputs, failed, eval_duration_us, batch_size)
        except Exception as problem:
            _drop(sender, model, problem)
        return id

    def timed(
        self,
        model: str,
        request: Any,
        *,
        id: Id | None = None,
        batch_size: int | None = None,
        model_version: str | int | None = None,
        dict_hash: int | None = None,
        route: str | None = None,
        tags: Mapping[str, Any] | None = None,
        log_errors: bool = True,
    ) -> Call:
        """Read the request now, and return a `Call` to use as a `with` block around the model."""
        sender = self._senders.get(self._events_topic)
        id, end = _id(id, sender), None
        try:
            tags = None if tags is None else dict(tags)
            sampler = self._samplers.get(model, self._default_sampler)
            rate = rate_fields(sampler, id, request, False, batch_size is not None)
            # A call outside the sample is read only if it may yet be kept as a failure.
            keep_errors = bool(log_errors and sampler and sampler.keep_errors)
            if rate is None and not keep_errors:
                sender.outbox.sample_out()
            else:
                event = self._begin(model, request, id, model_version, dict_hash, None)
                event["request"] = Fragment(dumps(event["request"], self._max_bytes))
                end = partial(self._end_block, event, rate, log_errors, keep_errors)
        except Exception as error:
            _drop(sender, model, error)
        return Call(id, batch_size, route, tags, end)

    def log_example(
        self,
        dataset: str,
        features: Any,
        label: Any = None,
        *,
        id: Id | None = None,
        split: str | None = None,
        provenance: str | Mapping[str, Any] | None = None,
    ) -> Id:
        """Queue one row of training data, as its values are now. Returns its id."""
        sender = self._senders.get(self._examples_topic)
        id = _id(id, sender)
        try:
            example = {
                "dataset": dataset,
                "id": id,
                "features": features_field(features, self._max_whole_bytes),
            }
            if label is not None:
                example["label"] = label_field(label, self._max_whole_bytes)
            if split is not None:
                example["split"] = split
            if provenance is not None:
                example["provenance"] = provenance
            self._put(sender, dataset, dumps(example, self._max_whole_bytes))
        except Exception as error:
            _drop(sender, dataset, error)
        return id

    def log_label(
        self,
        model: str,
        id: Id,
        label: Any,
        *,
        row: int | None = None,
        item: Id | None = None,
        time_ms: int | None = None,
    ) -> None:
        """Queue the right answer to a call, or to its row or item. The latest counts; None withdraws it."""
        sender = self._senders.get(self._labels_topic)
        try:
            record = label_record(model, id, label, row, item, time_ms, self._max_whole_bytes)
            self._put(sender, model, record.value, record.key)
        except Exception as error:
            _drop(sender, model, error)

    def flush(self, timeout: float = 10.0) -> bool:
        """Block until nothing logged before this call is still queued. False if the time ran out."""
        return self._senders.flush(timeout)

    def close(self, timeout: float = 10.0) -> bool:
        """Flush, then disconnect, which takes up to a second more. False if messages were left unsent."""
        return self._senders.close(timeout)

    def stats(self) -> Stats:
        return self._senders.stats()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(
        self,
        model: str,
        request: Any,
        id: Id,
        model_version: str | int | None,
        dict_hash: int | None,
        time_ms: int | None,
    ) -> Event:
        """Return the fields of the event that are known before the model runs."""
        event = {
            "model": model,
            "id": id,
            "time_ms": time_ns() // 1_000_000 if time_ms is None else time_ms,
            "request": request_field(request, self._max_bytes),
        }
        if model_version is not None:
            event["model_version"] = model_version
        if dict_hash is not None:
            event["dict_hash"] = dict_hash
        return event

    def _end_block(
        self,
        event: Event,
        rate: Event | None,
        log_errors: bool,
        keep_errors: bool,
        call: Call,
        duration_us: int,
        raised: BaseException | None,
    ) -> None:
        if raised is not None and not log_errors:
            return
        sender = self._senders.get(self._events_topic)
        try:
            cause = raised if call.error is None else call.error
            outcome, failed = outcome_fields(call.http_status, cause, call.route, call.tags)
            if (rate := {} if failed and keep_errors else rate) is None:
                sender.outbox.sample_out()
            else:
                self._end(sender, event | rate | outcome, call.outputs, failed, duration_us, call.batch_size)
        except Exception as error:
            _drop(sender, event["model"], error)

    def _end(
        self,
        sender: _Sender,
        event: Event,
        outputs: Any,
        failed: bool,
        duration_us: float | None,
        batch_size: int | None,
    ) -> None:
        event["outputs"], rows = outputs_field({} if failed and outputs is None else outputs, self._max_bytes)
        if duration_us is not None:
            event["eval_duration_us"] = duration_us
        if batch_size is not None:
            event["batch_size"] = batch_size
        elif rows > 1:
            event["batch_size"] = rows
        self._put(sender, event["model"], dumps(event, self._max_bytes))

    def _put(self, sender: _Sender, name: str, message: bytes, key: bytes | None = None) -> None:
        if len(message) > self._max_bytes:
            raise TooLarge(f"a message has {len(message)} bytes, and the limit is {self._max_bytes}")
        partition = ANY_PARTITION if key is None else BY_KEY
        if not sender.outbox.put(name, [(key, message, [])], partition) and self._senders.closed:
            sender.log.report_drops()  # the thread that would warn has ended


def _drop(sender: _Sender, name: str, error: Exception) -> None:
    if isinstance(error, Unloggable):
        sender.outbox.drop(name, error.reason, str(error))
    else:
        # Its text may quote the payload.
        sender.outbox.drop(name, "invalid", f"{type(error).__name__} while reading the values")


def _id(id: Any, sender: _Sender) -> Id:
    if type(id) is str or type(id) is int:
        return id
    if id is not None:
        try:
            if isinstance(id, int | np.integer) or is_whole_float(id):
                return int(id)
            return str.__str__(id) if isinstance(id, str) else str(id)
        except Exception:
            pass
    return sender.random.getrandbits(128).to_bytes(16).hex()
