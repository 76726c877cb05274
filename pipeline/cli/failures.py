"""From a failure to its one message and exit status."""

from aiokafka.errors import KafkaError

from inferlog.pipeline.errors import SetupError, Stop
from inferlog.schemas.errors import DataError

EXPECTED = (SetupError, Stop, DataError, KafkaError, OSError)


def exit_status(error: BaseException) -> int:
    return 1 if isinstance(error, Stop | DataError) else 2
