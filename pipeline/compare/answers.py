"""A model's answers to the chosen calls, typed as a table's rows are, so that the same SQL reads both."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.parquet

from inferlog.agents.logs.credentials.masking import Masker
from inferlog.pipeline.compare.calls import Calls
from inferlog.pipeline.compare.replay import Replayed, cause_of
from inferlog.pipeline.compare.requests import Request
from inferlog.pipeline.imports.scratch import Scratch
from inferlog.pipeline.query.cost import with_cost
from inferlog.pipeline.query.fields import members_of
from inferlog.pipeline.query.selection import SelectedRows
from inferlog.pipeline.query.workspace import Workspace
from inferlog.pipeline.tables.columns import FIXED, Columns
from inferlog.pipeline.tables.rows import typed_rows
from inferlog.schemas.calls.body import encode
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.decoding import call_of_halves
from inferlog.schemas.calls.ranking import RANK
from inferlog.schemas.calls.rows import CallRows, rows
from inferlog.schemas.calls.times import EPOCH
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.log_line import Row, decode_line
from inferlog.schemas.limits import MAX_ERROR_BYTES
from inferlog.schemas.messages.half import Half

_BLOCK_ROWS, _BLOCK_BYTES = 16_384, 2**23
_OF_AN_ANSWER = ("rescued", "error", "http_status", "eval_duration_us", "model_version")
_UNREADABLE, _OTHER_ROWS = "an answer that can't be read", "another number of rows than the request has"
_NO_ERROR = (b"null", b"false", b'""', b"0")
_MASKER = Masker()


@dataclass
class Answers:
    """Collects rows that have an envelope's members, and makes a view of them."""

    workspace: Workspace
    columns: Columns = field(default_factory=lambda: Columns(FIXED, lambda path: False))
    _paths: list[str] = field(default_factory=list)
    _waiting: list[tuple[int, Row]] = field(default_factory=list)
    _waiting_bytes: int = 0

    def add(self, row: Row, size: int = 0) -> None:
        """Add a row, which came from about `size` bytes."""
        self._waiting.append((0, {"time": EPOCH} | row))
        self._waiting_bytes += size
        if len(self._waiting) >= _BLOCK_ROWS or self._waiting_bytes >= _BLOCK_BYTES:
            self._write()

    def view(self) -> str:
        self._write()
        return self.workspace.read_parquet(self._paths, self.columns.schema())

    def beside(self, calls: Calls, joined: str) -> SelectedRows:
        """Return the calls with these answers in place of the logged ones.

        `joined` is a FROM clause that puts each row of `calls` beside its row of `answers`.
        """
        logged, own = calls.selected.schema, self.columns.schema()
        outputs = [one for one in own if one.name == "outputs"]
        schema = pa.schema([*(one for one in logged if one.name != "outputs"), *outputs])
        replaced = [*_OF_AN_ANSWER, "cost", *["outputs"] * ("outputs" in logged.names)]
        taken = (f"answers.{name}" for name in (*_OF_AN_ANSWER, *(one.name for one in outputs)))
        query = f"SELECT calls.* EXCLUDE ({', '.join(replaced)}), {', '.join(taken)} FROM {joined}"
        view = with_cost(
            self.workspace, self.workspace.create_view("answered", query), schema, calls.selected.model
        )
        return replace(calls.selected, view=view, schema=schema, join=None)

    def _write(self) -> None:
        for table in typed_rows(self._waiting, self.columns):
            self._paths.append(str(self.workspace.scratch / f"{self.workspace.new_name('answers')}.parquet"))
            pyarrow.parquet.write_table(table, self._paths[-1])
        self._waiting, self._waiting_bytes = [], 0


class AnswerReader:
    """Reads the servers' answers to the requests as a worker would log them."""

    def __init__(self, calls: Calls, requests: Scratch[Request], rows_from: str | None) -> None:
        self._calls, self._requests, self._rows_from = calls, requests, rows_from
        self._logged = {one.keys[-1] for one in members_of(calls.selected.schema, ("outputs",))}

    def beside_calls(self, replayed: Replayed, server: int) -> SelectedRows:
        """Return the calls with the answers of the server of this number, and fill in `replayed.failed`.

        A failed call has an `error`: our cause, and after a colon any words of the server's.
        """
        calls, answers = self._calls, Answers(self._calls.workspace)
        for index, answer in replayed.answers:
            request = self._requests[index]
            of_call, outputs = self._read(request, server, answer)
            if "error" in of_call:
                replayed.failed.add(index)
                of_call["error"] = replayed.address.without_logins(of_call["error"])
            elif replayed.address.model:
                of_call["model_version"] = of_call["model_version"] or replayed.address.model  # for its price
            size = len(answer.body) // len(request.rows)
            for number, own in zip(request.rows, outputs or [{}] * len(request.rows), strict=False):
                answers.add(of_call | {"id": str(request.call), "row": number, "outputs": own}, size)
        same_row = "calls.call = answers.id::UBIGINT AND calls.row = answers.row"
        return answers.beside(calls, f"{calls.view} calls JOIN {answers.view()} answers ON {same_row}")

    def count_failed(self, replayed: Replayed) -> int:
        """Return how many of the candidate's answers are failures."""
        return sum(
            "error" in self._read(self._requests[at], -1, answer)[0] for at, answer in replayed.answers
        )

    def _read(self, request: Request, server: int, answer: Half) -> tuple[Row, list[Row]]:
        """Return what the rows of a call share, and each row's outputs."""
        sent = request.sent[server][1]
        asked = Half("", 0, 0, content_type=sent.headers.get("content-type"), body=sent.data)
        failure = {"http_status": answer.status}
        try:
            for call, found in _splits(request, asked, answer, self._rows_from):
                if cause := self._failure(call, answer):
                    return failure | {"error": cause}, []
                if found.requests.count - found.requests.form.get("added", 0) == len(request.rows):
                    version = None if call.model_version is None else str(call.model_version)
                    outputs = decode_line(_MASKER.masked(encode({"": list(found.outputs.each())}))[0])[""]
                    if RANK in self._logged and not any(RANK in one for one in outputs):
                        # An answer in the order of its request needs no pairing, and so has got no rank.
                        outputs = [one | {RANK: place} for place, one in enumerate(outputs, 1)]
                    return {"eval_duration_us": answer.duration_us, "model_version": version}, outputs
        except DataError:
            return failure | {"error": _UNREADABLE}, []
        return failure | {"error": _OTHER_ROWS}, []

    def _failure(self, call: Call, answer: Half) -> str | None:
        """Return why a call has failed. A gateway may well answer 200 with an error."""
        if call.failed:
            return cause_of(answer) + (f": {call.error}" if call.error_may_quote else "")
        members = call.outputs.members
        if self._logged.isdisjoint(members) and call.outputs.files:
            return _UNREADABLE
        if self._logged.isdisjoint(members) and bytes(members.get("error", b"null")) not in _NO_ERROR:
            return f"{cause_of(answer)}: {bytes(members['error'])[:MAX_ERROR_BYTES].decode(errors='ignore')}"
        return None


def _splits(
    request: Request, asked: Half, answer: Half, rows_from: str | None
) -> Iterator[tuple[Call, CallRows]]:
    """Yield the call and its rows: as a proxy's, and then with what only its event or a setting had said."""
    for path, size in ((rows_from, None), (request.rows_at, None), (None, len(request.rows))):
        call = call_of_halves(asked, answer)
        call.rows_from, call.batch_size = path, size
        yield call, rows(call)
