"""Simulated customers of a subscription service, with two planted changes, and their calls and labels."""

import csv
import itertools
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np

from inferlog.pipeline.local.demo.model import Classifier, Model, Row, predict
from inferlog.pipeline.local.demo.server import Body

DAYS, CALLS_A_DAY = 14, 500
# In days before today.
BROKEN_APP, NEW_PLAN_SINCE = 8, 4
NEW_PLAN = "trial"
_PLANS = {"basic": 0.5, "plus": 0.0, "family": -1.0}  # what each adds to the odds of leaving
_NUMBERS = ("age", "tenure", "logins", "tickets")


@dataclass(frozen=True)
class Customer:
    call_id: str
    row: Row
    leaves: bool


class Customers:
    """Makes the same customers in every run."""

    def __init__(self) -> None:
        self._random, self._numbers = random.Random(1), itertools.count(1)

    def of_day(self, days_ago: int) -> list[Customer]:
        on_new_plan = 0.3 if days_ago <= NEW_PLAN_SINCE else 0
        broken = 0.15 if days_ago == BROKEN_APP else 0.01
        count = round(CALLS_A_DAY * self._random.uniform(0.9, 1.1))
        return [self._one(on_new_plan, broken) for _ in range(count)]

    def _one(self, on_new_plan: float, broken: float) -> Customer:
        draw, number = self._random, next(self._numbers)
        plan = NEW_PLAN if draw.random() < on_new_plan else draw.choice(list(_PLANS))
        age, tenure = round(draw.triangular(18, 80, 32)), round(draw.gammavariate(2, 12))
        logins, tickets = round(draw.gammavariate(4, 3)), int(draw.expovariate(0.7))
        odds = 2.5 - 0.12 * tenure - 0.4 * logins + 1.3 * tickets + _PLANS.get(plan, 7.0)
        row = {
            "email": f"customer{number}@example.com",
            "plan": plan,
            "age": None if draw.random() < broken else age,
            "tenure": tenure,
            "logins": logins,
            "tickets": tickets,
        }
        return Customer(f"call-{number}", row, draw.random() < 1 / (1 + math.exp(-odds)))


def first_model(customers: Customers) -> Model:
    """Return a model that was trained before there was a new plan."""

    def encode(row: Row) -> list[float]:
        return [*(row[name] for name in _NUMBERS), *(row["plan"] == plan for plan in _PLANS)]

    known = [one for day in range(DAYS, 2 * DAYS) for one in customers.of_day(day) if one.row["age"]]
    model = Classifier(np.array([encode(one.row) for one in known]), np.array([one.leaves for one in known]))
    return lambda row: float(model.scores(np.array([encode(row)]))[0, 1])


def requests_about(customers: Iterable[Customer]) -> dict[str, Body]:
    """Return a request about each customer, by the id of its call."""
    return {one.call_id: Body.of_json({"instances": [one.row]}) for one in customers}


def backdated(model: Model, customers: Iterable[Customer], time: datetime) -> Iterator[Row]:
    """Yield events with the server's own answers. They have no duration, since no HTTP call was made."""
    for one in customers:
        request = {"instances": [one.row]}
        status, answer = predict(model, request)
        yield {
            "model": "churn",
            "model_version": "1",
            "id": one.call_id,
            "time_ms": time.isoformat(timespec="seconds"),
            "request": request,
            "http_status": status,
            **({"outputs": answer} if status == 200 else answer),
        }


def write_labels(path: Path, customers: Iterable[Customer]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "label"), *((one.call_id, one.leaves) for one in customers)])
