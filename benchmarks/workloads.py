"""Seeded messages for the benchmarks. Ids and numbers never repeat, so that gzip has real work to do."""

import base64
import itertools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from random import Random
from typing import Any

import numpy as np

from benchmarks.calls import Call, as_json, halves, plain_call, streamed_call, tensor_call
from benchmarks.contenders.job import Work
from benchmarks.contenders.rules import DROPPED, HASHED, passes_luhn
from inferlog.client.halves import Keyed

Message = dict[str, Any]
START_MS = 1_769_853_600_000  # 2026-01-31 10:00 UTC

_COUNTRIES = ("US", "US", "US", "DE", "GB", "BR", "IN", "JP", "FR", "CA", "MX", "ES")
_DEVICES = ("phone", "phone", "phone", "desktop", "tablet", "tv")
_SYSTEMS = ("android 14", "android 15", "ios 18.2", "ios 17.6", "windows 11", "macos 15", "linux")
_LETTERS = (
    "eeeeeeeeeeeetttttttttaaaaaaaaooooooooiiiiiiinnnnnnnsssssshhhhhhrrrrrrddddllllcccuuummwwffggyyppbvk"
)
_MARKS = (" ",) * 60 + (", ",) * 4 + (". ",) * 4 + (".\n\n", '" ', "’s ")  # noqa: RUF001


@cache
def _vocabulary() -> tuple[list[str], list[float]]:
    """Made-up words with Zipf's frequencies; the common ones are short."""
    rng, ranks = Random(0), range(1, 20_001)
    words = ["".join(rng.choices(_LETTERS, k=rank.bit_length() // 2 + rng.randint(1, 3))) for rank in ranks]
    return words, list(itertools.accumulate(1 / rank for rank in ranks))


def _words(rng: Random, count: int) -> list[str]:
    words, weights = _vocabulary()
    return rng.choices(words, cum_weights=weights, k=count)


def _prose(rng: Random, words: int) -> str:
    return "".join(map(str.__add__, _words(rng, words), rng.choices(_MARKS, k=words))).strip()


def _id(rng: Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def _floats(rng: Random, *shape: int) -> Any:
    return np.random.default_rng(rng.getrandbits(64)).random(shape, np.float32)


def _event(rng: Random, number: int, model: str, request: Message, outputs: Message) -> Message:
    return {
        "model": model,
        "id": _id(rng),
        "time_ms": START_MS + number // 10,
        "eval_duration_us": int(rng.lognormvariate(7, 0.6)),
        "dict_hash": 4_611_686_018_427_387_847,
        "request": request,
        "outputs": outputs,
    }


def single_call(rng: Random, number: int, models: int = 1) -> Message:
    request = {
        "user_id": f"u{rng.getrandbits(48):012x}",
        "site": f"{_words(rng, 1)[0]}.example",
        "query": " ".join(_words(rng, rng.randint(2, 6))),
        "country": rng.choice(_COUNTRIES),
        "device": rng.choice(_DEVICES),
        "os": rng.choice(_SYSTEMS),
        "campaign": rng.randrange(50_000),
        "position": rng.randint(1, 12),
        "returning": rng.random() < 0.6,
        "bid": round(rng.lognormvariate(0, 1), 4),
        "segments": [rng.randrange(10_000) for _ in range(rng.randint(2, 8))],
        "history": _floats(rng, 6),
    }
    model = "ctr" if models == 1 else f"ctr-{rng.randrange(models):03d}"
    outputs = {"score": _floats(rng, 1, 1), "label": [[rng.choice(("click", "skip"))]]}
    return _event(rng, number, model, request, outputs)


def batch_call(rng: Random, number: int) -> Message:
    request = {
        "batch_size": 32,
        "user_id": f"u{rng.getrandbits(48):012x}",
        "item_id": [rng.randrange(10_000_000) for _ in range(32)],
        "category": _words(rng, 32),
    }
    return _event(rng, number, "ranker", request, {"scores": _floats(rng, 32, 10)})


def rows_call(rng: Random, number: int) -> Message:
    """The batch as the envelope takes it, with a field to drop."""
    event = batch_call(rng, number)
    event["batch_size"] = event["request"].pop("batch_size")
    event["request"][DROPPED] = " ".join(_words(rng, rng.randint(2, 6)))
    return event


def chat_call(rng: Random, number: int) -> Message:
    roles = ("system", *("user", "assistant") * 4, "user")
    request = {
        "messages": [{"role": role, "content": _prose(rng, rng.randint(130, 530))} for role in roles],
        "temperature": rng.choice((0.0, 0.2, 0.7, 1.0)),
        "max_tokens": rng.choice((256, 1024, 4096)),
        "user": f"u{rng.getrandbits(48):012x}",
    }
    outputs = {"text": [[_prose(rng, rng.randint(40, 240))]], "tokens": [[rng.randint(50, 320)]]}
    return _event(rng, number, "chat", request, outputs)


def personal_chat_call(rng: Random, number: int) -> Message:
    """With one of each kind of personal data in the request, and an address in the answer."""
    event = chat_call(rng, number)
    name, digits = _words(rng, 1)[0], f"4{rng.randrange(10**14):014d}"
    card = next(text for last in range(10) if passes_luhn((text := f"{digits}{last}").encode()))
    email, phone = f"{name}@example.org", f"+1 202 555 01{rng.randrange(100):02d}"
    asked = [message for message in event["request"]["messages"] if message["role"] == "user"]
    for message, personal in zip(asked, (email, phone, card, f"192.0.2.{number % 256}"), strict=False):
        message["content"] += f" {personal} {name}"
    event["outputs"]["text"][0][0] += f" {email}"
    return event


def _example(rng: Random, dataset: str, features: Any) -> Message:
    return {"dataset": dataset, "features": features, "label": rng.randrange(10)}


def packed_example(rng: Random, number: int) -> Message:
    data = base64.b64encode(_floats(rng, 784).astype("<f4").tobytes()).decode()
    return _example(rng, "images", {"dtype": "float32", "shape": [784], "base64": data})


def dense_example(rng: Random, number: int, width: int) -> Message:
    return _example(rng, f"dense-{width}", _floats(rng, width))


def sparse_example(rng: Random, number: int) -> Message:
    indices = sorted(rng.sample(range(1_000_000), 50))
    return _example(rng, "hashed", {"shape": [1_000_000], "indices": indices, "values": _floats(rng, 50)})


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    work: Work
    make: Callable[[Random, int], Message]
    partitions: int = 4
    sample_pct: float = 100
    capture: Callable[[Message], Call] | None = None  # for work on halves
    settings: tuple[str, ...] = ()  # more lines for inferlog.toml

    @property
    def agent(self) -> str:
        return "training" if self.work == "shards" else "logs"

    @property
    def rules(self) -> dict[str, Any]:
        """inferlog's settings for every model."""
        return _RULES.get(self.work, {}) | ({"sample_pct": self.sample_pct} if self.sample_pct < 100 else {})

    def made(self, count: int) -> list[Message]:
        rng = Random(0)
        return [self.make(rng, number) for number in range(count)]

    def messages(self, count: int) -> list[bytes]:
        """As events or examples."""
        return list(map(as_json, self.made(count)))

    def records(self, made: Sequence[Message]) -> list[Keyed]:
        if self.capture:
            return list(halves([self.capture(message) for message in made]))
        return [Keyed(b"", as_json(message), []) for message in made]


_RULES: dict[Work, dict[str, Any]] = {
    "envelope": {"layout": "envelope"},
    "redacted": {"layout": "envelope", "drop_fields": [DROPPED], "hmac_fields": [HASHED]},
    "scrubbed": {"scrub": ["email", "phone", "card", "ip"]},
}
_ALL = (
    Workload("single", "single calls, 500 B", "mly", single_call),
    Workload("envelope", "single calls, envelope", "envelope", single_call),
    Workload("redacted", "single calls, envelope, redacted", "redacted", single_call),
    Workload("sampled", "single calls, 10% sampled", "mly", single_call, sample_pct=10),
    Workload("paired", "paired halves, plain JSON", "paired", single_call, capture=plain_call),
    Workload("tensors", "paired halves, Open Inference Protocol", "paired", single_call, capture=tensor_call),
    Workload("batch", "batches of 32 x 10 floats", "mly", batch_call),
    Workload("batch-envelope", "batches, envelope", "envelope", rows_call),
    Workload("batch-redacted", "batches, envelope, redacted", "redacted", rows_call),
    Workload("chat", "chat requests, 20 kB", "mly", chat_call),
    Workload("streamed", "streamed chat, scrubbed", "scrubbed", personal_chat_call, capture=streamed_call),
    Workload("models", "100 models, 32 partitions", "mly", partial(single_call, models=100), 32),
    Workload("wide", "1,000 models, 64 partitions", "mly", partial(single_call, models=1000), 64),
    Workload(
        "wide-shared",
        "1,000 models, 64 partitions, shared files",
        "envelope",
        partial(single_call, models=1000),
        64,
        settings=("logs.shared_files = true",),
    ),
    Workload("packed784", "784 values, packed", "shards", packed_example),
    Workload("list784", "784 values, JSON list", "shards", partial(dense_example, width=784)),
    Workload("dense32", "32 values, JSON list", "shards", partial(dense_example, width=32)),
    Workload("sparse", "50 non-zeros of a million", "shards", sparse_example),
)
WORKLOADS = {workload.name: workload for workload in _ALL}
