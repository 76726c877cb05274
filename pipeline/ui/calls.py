"""The table of a model's calls, the same rows as CSV, and the search for an id."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import msgspec
import pyarrow as pa

from inferlog.pipeline.evaluation.rule import predictions_of
from inferlog.pipeline.query.fields import Field, fields_of, narrowed
from inferlog.pipeline.query.paging import Page, Pager, Position, order
from inferlog.pipeline.query.show import why_absent
from inferlog.pipeline.query.sql import ALL_TIMES, quoted
from inferlog.pipeline.query.statement import run_query
from inferlog.pipeline.query.tables import NoTable
from inferlog.pipeline.report.formatting import dollars, duration
from inferlog.pipeline.tables.columns import GROWING
from inferlog.pipeline.ui.address import Address
from inferlog.pipeline.ui.conditions import Conditions, commands, offered_fields
from inferlog.pipeline.ui.models import MadeReport, Reports, check_model
from inferlog.pipeline.ui.reader import Reading, Refusal
from inferlog.pipeline.ui.templating import render_page
from inferlog.schemas.calls.call import FAILED

PAGE_ROWS = 50
MAX_CSV_ROWS = 1_000_000  # about what a spreadsheet opens
_MAX_OUTPUTS, _MAX_INPUTS, _CELL_LENGTH = 4, 10, 120
_CSV_STEP = 20_000
_CSV_COLUMNS = (
    *("id", "row", "time", "model_version", "http_status", "error", "eval_duration_us", "route"),
    *("response_id", "weight", "cost"),
)
_QUESTION = "list_filter(messages, lambda one: one.role = 'user')[-1].text"
_TOKENS = ("prompt_tokens", "completion_tokens")


class Column(NamedTuple):
    title: str
    sql: str  # for a cell's text


@dataclass(frozen=True)
class Found:
    """The rows that an address asks for."""

    pager: Pager
    conditions: Conditions
    judging: MadeReport | None  # the report that says which answers are wrong, if one is at hand

    def page(self, address: Address) -> Page:
        return self.pager.page(PAGE_ROWS, address.position(), newer=bool(address.newer) and not address.older)

    @property
    def is_wrong(self) -> str:
        """SQL for whether a row's answer is wrong, which is null where that is not known."""
        return (self.judging and self.judging.is_wrong) or "NULL"


@contextmanager
def found_rows(reading: Reading, reports: Reports, address: Address) -> Iterator[Found]:
    """Yield the rows that an address asks for, in a workspace that is open during the block."""
    tables, times = reading.tables, address.times()
    check_model(address.model, tables.models())
    needs_rule = address.answers in ("wrong", "right")
    judging = reports.judging(tables, address, needs_rule)
    is_wrong = judging.is_wrong if judging else None
    if needs_rule and not is_wrong:
        cause = "No output of this model is compared with labels. Its report says why."
        if judging and judging.output:
            cause = f"{judging.output} is an amount or a rank, and not a class. Filter by its value instead."
        raise Refusal(422, "No answer is known to be right or wrong", cause)
    with reading.workspace(address.model) as workspace:
        conditions = Conditions.of(address, workspace, is_wrong)
        pager = Pager(
            workspace,
            address.model,
            address.labels(reading.reader.settings),
            times,
            where=" AND ".join(conditions.of_calls) or "true",
            label_where=" AND ".join(conditions.of_labels) or None,
            needed_label=conditions.needed_label,
            needed_id=address.id or None,
        )
        yield Found(pager, conditions, judging)


def page_links(address: Address, page: Page, path: str) -> dict[str, str]:
    """Return the URLs of the `first`, `newer` and `older` page, for those that there are."""
    first, is_newer = address.first_page, bool(address.newer) and not address.older
    links = {"first": first.url(path)} if address.older or (is_newer and page.has_more) else {}
    if not page.positions:
        return {"first": first.url(path)} if address.position() else {}
    top, bottom = (msgspec.json.encode(page.positions[end]).decode() for end in (0, -1))
    links |= {"newer": first.url(path, newer=top)} if links else {}
    return links | ({"older": first.url(path, older=bottom)} if is_newer or page.has_more else {})


def calls_page(reading: Reading, reports: Reports, address: Address) -> str:
    """Return a page of the calls that fit a filter, the newest first."""
    with found_rows(reading, reports, address) as found:
        pager, page = found.pager, found.page(address)
        workspace, schema = pager.workspace, pager.table.schema
        is_chat = bool(workspace.row(f"SELECT 1 FROM {page.view} WHERE messages NOTNULL LIMIT 1"))
        columns, left_out = _columns(pager, page, address, is_chat)
        cells = ", ".join(_shortened(one.sql) for one in columns)
        query = f"""
            SELECT id, row, batch_size, time, epoch_ms(time) AS ms, weight, model_version, http_status, cost,
                   eval_duration_us, {FAILED} AS failed, {_shortened("error")} AS error,
                   {_shortened("scalar_of(label)")} AS label, {found.is_wrong} AS is_wrong, [{cells}] AS cells
            FROM {page.view} ORDER BY {order()}
        """
        rows, links = list(workspace.records(query)), page_links(address, page, "/calls")
        needs = ("--format", "chat") if is_chat else () if pager.has_labels else ("--no-labels",)
        judged = address
        if found.judging and len(predictions_of(schema)) > 1:  # `compare` would ask which one
            judged = replace(address, output=address.output or found.judging.output or "")
        lines = list(commands(reading.reader.command_words, judged, pager.times, found.conditions, needs))
        return render_page(
            "calls",
            address=address,
            rows=rows,
            columns=[one.title for one in columns],
            left_out=left_out,
            links=links,
            total=len(page.positions) if not links else pager.count() if address.count else None,
            fields=list(map(str, offered_fields(schema))),
            has_labels=pager.has_labels,
            judging=found.judging,
            # A control character could act on the terminal that a command is pasted into.
            commands=lines if all(line.isprintable() for line in lines) else [],
            notes=dict.fromkeys(reading.notes),
            call_url=partial(_call_url, address.unfiltered),
            duration=duration,
            dollars=dollars,
        )


def _call_url(address: Address, row: dict[str, Any]) -> str:
    """Return the URL of a row on its call's page, which in a large batch is not the first page."""
    first = row["row"] // PAGE_ROWS * PAGE_ROWS
    before = msgspec.json.encode(Position(row["ms"] * 1000, row["id"], first - 1, "", 0)).decode()
    url = address.url("/call", id=row["id"], time=row["ms"], older=before if first else "")
    return url + (f"#row-{row['row']}" if row["row"] else "")


def _columns(pager: Pager, page: Page, address: Address, is_chat: bool) -> tuple[list[Column], bool]:
    """Return the columns to show beside the fixed ones, and whether the page's rows have more fields."""
    workspace = pager.workspace
    fields = _own_fields(pager.table.schema)
    counts = workspace.row(f"SELECT 0, {''.join(f'count({one.sql}), ' for one in fields)} FROM {page.view}")
    filled = [
        one
        for one, count in zip(narrowed(workspace, page.view, fields), counts[1:], strict=True)
        if count or one.may_be_rescued
    ]
    of_files = {one.names for one in fields_of(pager.table.schema) if one.holds_files}
    filled = [one for one in filled if one.names[:-1] not in of_files or one.names[-1] in ("type", "bytes")]
    names = {address.show, *(test.field for test in address.tests)}
    named = [one for one in fields if {str(one), ".".join(one.names[1:])} & names]
    outputs = [one for one in filled if one.names[0] == "outputs"]
    inputs = [one for one in filled if one.names[0] != "outputs"]
    chat = []
    if is_chat:
        texts = defaultdict(lambda: "NULL::VARCHAR", {one.names[1]: one.shown for one in outputs})
        tool = f"'calls ' || (try_cast({texts['tool_calls']} AS JSON) ->> '$[0].function.name')"
        chat = [Column("last question", _QUESTION), Column("reply", f"coalesce({texts['content']}, {tool})")]
        outputs, inputs = [one for one in outputs if one.names[1] in _TOKENS], []
    shown = {str(one): one for one in (*named, *outputs[:_MAX_OUTPUTS], *inputs[:_MAX_INPUTS])}
    columns = [Column(name, one.shown) for name, one in shown.items()]
    left_out = any(str(one) not in shown for one in filled)
    return chat + columns, left_out


def _own_fields(schema: Any) -> list[Field]:
    """Return the fields of the request, the outputs and the tags that hold values, in that order."""
    fields = (
        one for one in fields_of(schema) if one.names[0] in GROWING and not pa.types.is_struct(one.type)
    )
    return sorted(fields, key=lambda one: ("request", "outputs", "tags").index(one.names[0]))


def _shortened(text: str) -> str:
    return f"[if(length(x) > {_CELL_LENGTH}, x[:{_CELL_LENGTH}] || '…', x) FOR x IN [{text}]][1]"


def calls_csv(reading: Reading, reports: Reports, address: Address) -> BinaryIO:
    """Return an open file, which has no name any more, with all the rows that fit a filter."""
    with found_rows(reading, reports, address) as found:
        pager, workspace = found.pager, found.pager.workspace
        too_many = Refusal(
            422,
            "Too many rows for a download",
            f"A download has at most {MAX_CSV_ROWS:,} rows. Narrow the filter, or use `inferlog query -o`.",
        )
        if not pager.label_where and pager.count() > MAX_CSV_ROWS:
            raise too_many
        rows, count = replace(pager, times=range(0)).page(0).view, 0
        for step in pager.steps(_CSV_STEP):
            count += workspace.row(f"INSERT INTO {rows} FROM {step} ORDER BY {order()}")[0]
            workspace.db.execute(f"DROP TABLE {step}")
            if count > MAX_CSV_ROWS:
                raise too_many
        fields = narrowed(workspace, rows, _own_fields(pager.table.schema))
        columns = [
            *_CSV_COLUMNS,
            "scalar_of(label) AS label",
            *([f"{found.is_wrong} AS is_wrong"] if found.judging else []),
            *(f"{one.shown} AS {quoted(str(one))}" for one in fields),
            "rescued",
        ]
        run_query(
            workspace, f"SELECT {', '.join(columns)} FROM {rows}", "csv", path := workspace.scratch / "csv"
        )
        return path.open("rb")


def find_id(reading: Reading, reports: Reports, address: Address) -> list[tuple[str, str]]:
    """Return each model that has a call with this id, with the URL of its call or calls."""
    tables, found = reading.tables, []
    if not address.id.strip():
        raise Refusal(400, "Nothing to look for", "Type a call's id into the search box.")
    for model in tables.models():
        own = Address(model, id=address.id)
        try:
            with found_rows(reading, reports, own) as rows:
                query = f"SELECT DISTINCT id, epoch_ms(time) FROM {rows.pager.unlabelled_rows()} LIMIT 2"
                calls = rows.pager.workspace.rows(query)
        except NoTable as error:
            reading.notes.append(f"Left out: {error}.")
            continue
        if len(calls) == 1:
            found.append((model, own.url("/call", id=calls[0][0], time=calls[0][1])))
        elif calls:
            found.append((model, own.url("/calls")))
    if not found and address.id != address.id.strip():  # as when it was copied with a space
        return find_id(reading, reports, replace(address, id=address.id.strip()))
    if not found:
        causes = why_absent(tables, tables.models(), ALL_TIMES)
        raise Refusal(404, "No call has this id", " ".join([f"I{causes[1:]}.", *reading.notes]))
    return found
