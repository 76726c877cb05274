"""The kinds of finding, each with how serious its slightest case is."""

KINDS = {
    "accuracy": 6.0,
    "errors": 5.0,
    "type": 4.0,
    "nulls": 3.5,
    "volume": 2.5,
    "shift": 2.0,
    "category": 2.0,
    "latency": 2.0,
    "version": 1.0,
}
