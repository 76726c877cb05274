"""From a failure to its one message and exit status."""

from collections.abc import Iterator
from contextlib import contextmanager

from aiokafka.errors import KafkaError

from inferlog.pipeline.errors import SetupError, Stop
from inferlog.schemas.errors import DataError

EXPECTED = (SetupError, Stop, DataError, KafkaError, OSError)


def exit_status(error: BaseException) -> int:
    return 1 if isinstance(error, Stop | DataError) else 2


@contextmanager
def restored_interrupts() -> Iterator[None]:
    """Raise the KeyboardInterrupt that DuckDB replaces with an error of its own during a query."""
    try:
        yield
    except RuntimeError as error:
        if str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        raise
