"""Runs a command's event loop."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from aiokafka.errors import KafkaError

log = logging.getLogger(__name__)
R = TypeVar("R")


def report_stray_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """aiokafka leaves network failures in futures that nobody reads; they reach the user as ours, once.

    asyncio's own report of any other would show the values in the task, and so payloads.
    """
    if (error := context.get("exception")) and not isinstance(error, KafkaError | OSError):
        log.warning("a background task ended with %s", type(error).__name__)


def run(work: Coroutine[Any, Any, R]) -> R:
    with asyncio.Runner() as runner:
        runner.get_loop().set_exception_handler(report_stray_error)
        return runner.run(work)
