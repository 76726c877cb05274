"""What a page's URL asks for: a model, a time range, a filter, and how answers are judged.

A URL holds names and values only. `conditions.py` looks each name up, and quotes each value.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlencode

import msgspec
from multidict import MultiMapping

from inferlog.agents.logs.settings import settings_of
from inferlog.pipeline.evaluation.file import label_of
from inferlog.pipeline.evaluation.rule import OutputHints, Task
from inferlog.pipeline.query.labels import LabelSource
from inferlog.pipeline.query.paging import Position
from inferlog.pipeline.query.sql import ALL_TIMES
from inferlog.pipeline.report.row_choice import FieldTest
from inferlog.pipeline.settings import Settings
from inferlog.pipeline.ui.reader import Refusal
from inferlog.schemas.calls.times import parse_time
from inferlog.schemas.errors import DataError

MAX_TESTS = 100
_TEST_PARTS = ("field", "op", "value")
# These mean what the flags of the same names mean for `report`. The first four say where labels belong.
LABEL_OPTIONS = ("join_on", "label_field", "item", "missing_label")
JUDGING = (*LABEL_OPTIONS, "output", "task", "positive", "threshold", "classes")
_Time = Annotated[int, msgspec.Meta(ge=0, lt=ALL_TIMES.stop)]


def bad_request(message: str) -> Refusal:
    return Refusal(400, "This address can't be used", message)


@dataclass(frozen=True)
class Address:
    """A URL's parameters, each under its own name, except that `tests` has `field`, `op` and `value`."""

    model: str = ""
    since: str = ""
    until: str = ""
    id: str = ""
    version: str = ""
    failed: Literal["", "yes", "no"] = ""
    answers: Literal["", "wrong", "right", "labelled", "unlabelled"] = ""
    label: str = ""
    tests: tuple[FieldTest, ...] = ()
    show: str = ""  # a column to put first
    join_on: str = ""
    label_field: str = ""
    item: str = ""
    missing_label: str = ""
    output: str = ""
    task: Task | Literal[""] = ""
    classes: str = ""
    positive: str = ""
    threshold: Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)] | None = None
    # The time range of the report whose rule tells right answers from wrong ones.
    judged_since: str = ""
    judged_until: str = ""
    time: _Time | None = None  # of one call, in milliseconds
    sha256: str = ""  # of one of its files
    older: str = ""  # a position, beyond which the page begins
    newer: str = ""
    count: bool = False

    @classmethod
    def parse(cls, query: MultiMapping[str]) -> Self:
        """Return what a query asks for. A misspelt parameter is refused, since it would select other rows."""
        names = {one.name for one in fields(cls)} - {"tests"}
        if unknown := [name for name in query if name not in {*names, *_TEST_PARTS}]:
            raise bad_request(f"There is no parameter {unknown[0]!r}.")
        if repeated := [name for name in names if len(query.getall(name, ())) > 1]:
            raise bad_request(f"The parameter {repeated[0]!r} is given twice.")
        parts = [query.getall(name, []) for name in _TEST_PARTS]
        if len(set(map(len, parts))) > 1 or len(parts[0]) > MAX_TESTS:
            raise bad_request(f"Each field needs an op and a value, and at most {MAX_TESTS} can be compared.")
        values: dict[str, Any] = {name: query[name] for name in names if query.get(name)}
        values["tests"] = [test for test in zip(*parts, strict=True) if test[0].strip()]
        try:
            msgspec.json.encode(values)  # which refuses text that is not Unicode
            return msgspec.convert(values, cls, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise bad_request(f"{error}.".replace("`$.", "`")) from None

    def url(self, path: str, **changes: Any) -> str:
        """Return the URL of a page with these parameters, some of them changed."""
        query = urlencode(list(replace(self, **changes).parameters()), safe=":")
        return f"{path}?{query}" if query else path

    def parameters(self) -> Iterator[tuple[str, str]]:
        """Yield the name and value of each parameter that is set."""
        for one in fields(self):
            if one.name == "tests":
                yield from (pair for test in self.tests for pair in zip(_TEST_PARTS, test, strict=True))
            elif (value := getattr(self, one.name)) != one.default:
                yield one.name, str(value).lower() if value is True else str(value)

    def only(self, *names: str) -> Self:
        """Return the address with nothing but these parameters."""
        return type(self)(**{name: getattr(self, name) for name in names})

    @property
    def of_model(self) -> Self:
        """The model and how its answers are judged, which every link among its pages keeps."""
        return self.only("model", *JUDGING)

    @property
    def unfiltered(self) -> Self:
        """All of the model's calls, judged by the same rule."""
        return self.only("model", "judged_since", "judged_until", *JUDGING)

    @property
    def judging_report(self) -> Self:
        return replace(self.of_model, since=self.judged_since, until=self.judged_until)

    @property
    def of_report(self) -> Self:
        return self.only("model", "since", "until", *JUDGING)

    @property
    def first_page(self) -> Self:
        return replace(self, older="", newer="", count=False)

    def times(self) -> range:
        """Return the time range in milliseconds, with an age counted back from now."""
        if self.time is not None:
            return range(self.time, self.time + 1)
        now = round(time.time() * 1000)
        try:
            since, until = (
                parse_time(text.strip(), now_ms=now) if text.strip() else end
                for text, end in ((self.since, ALL_TIMES.start), (self.until, ALL_TIMES.stop))
            )
        except DataError:
            raise bad_request(
                "Write a time as 2026-01-31, as 2026-01-31 14:00, or as an age such as 7d."
            ) from None
        if since >= until:
            raise bad_request("The time range ends before it begins. Its end is not a part of it.")
        return range(since, until)

    def position(self) -> Position | None:
        """Return the place beyond which the page begins, or None for the first page."""
        if not (text := self.older or self.newer):
            return None
        try:
            position = msgspec.json.decode(text, type=Position)
        except (msgspec.DecodeError, RecursionError):
            position = None
        if position is None or position.us // 1000 not in ALL_TIMES:
            raise bad_request("The link to this page is damaged. Go back to the first page.")
        return position

    def labels(self, settings: Settings) -> LabelSource:
        missing = self.missing_label.strip()
        return LabelSource(
            join_on=self.join_on or None,
            member=self.label_field or None,
            sample_salt=settings_of(settings.models, self.model).sample_salt,
            item=self.item or None,
            missing=label_of(missing, None, ",") if missing else None,
        )

    def hints(self) -> OutputHints:
        classes = tuple(filter(None, map(str.strip, self.classes.split(","))))
        return OutputHints(
            self.output or None, self.task or None, self.positive or None, self.threshold, classes
        )
