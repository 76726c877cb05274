"""Why a message can't be built or sent. These never reach the caller, and hold none of its data."""


class Unloggable(Exception):
    reason = "invalid"


class TooLarge(Unloggable):
    reason = "too_large"


class Refused(Exception):
    """Kafka will not take these messages, however often they are sent."""


def describe(error: BaseException) -> str:
    name, text = type(error).__name__, str(error)
    return text if name in text or isinstance(error, Refused) else f"{name}: {text}"
