"""A timed call, and how a call went."""

from collections.abc import Callable, Mapping
from time import perf_counter_ns
from typing import Any, Self

# The worker's limit.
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
