"""The records on the input and output topics of MLServer's Kafka server."""

from collections.abc import Mapping
from typing import Any

from inferlog.agents.intake.cloudevents import pairing_key
from inferlog.client import naming
from inferlog.client.halves import Body, Keyed, half


def as_half(
    key: bytes | None, headers: Mapping[str, str], body: Body, time_us: int, position: str, service: str
) -> Keyed:
    """Return one of MLServer's records as a half. `service` is the model of a record that names none.

    A request with no id gets its `position` in Kafka as one. No response will match, since MLServer makes up
    another.
    """
    is_response = "mlserver-model" not in headers and headers.get("ce-type", "").endswith(".response")
    model = naming.first_model(headers.get("ce-modelid" if is_response else "mlserver-model")) or service
    # MLServer answers under the record's key, and only without one under the body's id.
    call_id = key.decode(errors="replace") if key else body.names(want_model=False)[0]
    call = pairing_key("mlserver", model, str(call_id or position))
    id = naming.first_id(call_id, position, call.decode())
    facts: dict[str, Any] = {"model": model, "id": id, "time_us": time_us}
    if version := naming.first_model(headers.get("mlserver-version")):
        facts["model_version"] = version
    value = body.take(facts)
    return half(is_response, call, facts, b"application/json", value)
