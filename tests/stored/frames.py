"""The events in version-2-frames/. Its models `mly` and `rows` got the same ones, in those layouts."""

NOON = 1_769_860_800_000  # of 2026-01-31


def events(prefix):
    """Four calls of two rows each, with ids that begin with the prefix. A row's `risk` is its `age` / 100."""

    def people(age):
        return [{"age": age + n, "user": f"{prefix}-user-{age + n}"} for n in range(2)]

    def frame(age):
        return {"columns": ["age", "user"], "data": [list(one.values()) for one in people(age)]}

    calls = [
        (10, {"dataframe_split": frame(10)}, None),
        (20, {"dataframe_split": frame(20)}, 2),
        (30, {"instances": people(30)}, None),
        (40, {"instances": people(40)}, 2),
    ]
    return [
        {"id": f"{prefix}{age}", "time_ms": NOON + age, "request": request, "batch_size": size}
        | {"outputs": {"risk": [age / 100, (age + 1) / 100]}}
        for age, request, size in calls
    ]
