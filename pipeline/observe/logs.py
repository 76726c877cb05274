"""The worker's own log: plain or JSON, and quiet while all is well."""

import logging
import sys

from pythonjsonlogger.json import JsonFormatter


def quiet_libraries() -> None:
    """Silence libraries' logs, which repeat and may hold payloads. We report their errors ourselves."""
    # They take no logger of ours, so this can only be said for the whole process.
    for name in ("aiokafka", "faust", "mode", "aiohttp", "jgo"):
        logger = logging.getLogger(name)
        logger.propagate = False
        logger.addHandler(logging.NullHandler())


def start_logging(log_format: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    if log_format == "json":
        handler.setFormatter(
            JsonFormatter("%(levelname)s %(message)s", rename_fields={"levelname": "level"}, timestamp=True)
        )
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)  # a bare line would break a reader of JSON
    for name in ("inferlog", "inferlog_client"):
        logging.getLogger(name).setLevel(logging.INFO)
