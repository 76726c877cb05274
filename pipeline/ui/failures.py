"""From an error to the page that explains it."""

import logging
import traceback

from inferlog.pipeline.errors import SetupError, Stop
from inferlog.pipeline.ui.reader import Refusal
from inferlog.schemas.errors import DataError

log = logging.getLogger(__name__)


def refusal_for(error: Exception) -> Refusal:
    """Return what to tell the reader of an error. An unexpected one is logged too."""
    if isinstance(error, Refusal):
        return error
    text = str(error)
    sentence = text[:1].upper() + text[1:].removesuffix(".") + "."
    if isinstance(error, OSError):
        return Refusal(503, "The store can't be read", sentence)
    if isinstance(error, SetupError | DataError | Stop):
        return Refusal(422, "This can't be shown", sentence)
    # Without the error's own text, which may quote a row.
    log.error(
        "A page failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return Refusal(500, "Something went wrong", f"The page failed with {type(error).__name__}. Try it again.")
