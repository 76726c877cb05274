"""The customers' calls, live or backdated, and their labels."""

import csv
import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import datetime
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from inferlog.pipeline.errors import Stop
from inferlog.pipeline.local.demo.customers import Customer
from inferlog.pipeline.local.demo.server import Model, Row, predict, route


def call(port: int, version: str, customers: Iterable[Customer]) -> list[int]:
    """Returns the status of each call."""
    statuses = []
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        for one in customers:
            headers = {"Content-Type": "application/json", "X-Request-Id": one.call_id}
            try:
                connection.request("POST", route(version), json.dumps({"instances": [one.row]}), headers)
                answer = connection.getresponse()
                answer.read()
            except HTTPException as error:
                raise Stop(f"the proxy did not answer the demo's call: {error!r}") from None
            statuses.append(answer.status)
    return statuses


def backdated(model: Model, customers: Iterable[Customer], time: datetime) -> Iterator[Row]:
    """Events with the server's own answers. They have no duration, since no HTTP call was made."""
    for one in customers:
        request = {"instances": [one.row]}
        status, answer = predict(model, request)
        yield {
            "model": "churn",
            "model_version": "1",
            "id": one.call_id,
            "time_ms": time.isoformat(timespec="seconds"),
            "request": request,
            "http_status": status,
            **({"outputs": answer} if status == 200 else answer),
        }


def write_labels(path: Path, customers: Iterable[Customer]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "label"), *((one.call_id, one.leaves) for one in customers)])


def write_jsonl(path: Path, values: Iterable[Row]) -> None:
    path.write_text("".join(json.dumps(value, separators=(",", ":")) + "\n" for value in values))
