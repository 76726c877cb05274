"""Writes the chosen calls' requests again, from their log lines.

The table would not do: it has no nulls, no order of keys, and a double where a caller sent an integer.

Commits from before format version 3 kept no form. Their batches, and their calls to `/models/...` or
`/invocations`, can't be written again and are left out.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from inferlog.client.naming import in_path
from inferlog.pipeline.capture.grpc_calls import MODEL_INFER
from inferlog.pipeline.compare.calls import CALL_KEY, Calls
from inferlog.pipeline.compare.servers import Address
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.imports.scratch import Scratch
from inferlog.pipeline.observe.progress import progress
from inferlog.pipeline.query.fields import members_of
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.store.lines import line_blocks, line_reader
from inferlog.schemas.calls.attachments import FILES
from inferlog.schemas.calls.body import Written
from inferlog.schemas.calls.writing import write_request
from inferlog.schemas.errors import DataError
from inferlog.schemas.files.line_notes import read_notes
from inferlog.schemas.files.log_line import Row
from inferlog.schemas.journal.commit_pb2 import File

_FORMS_SINCE = 3  # the format version


class Request(NamedTuple):
    """One logged call, ready to be sent."""

    call: int
    rows: list[int]  # the number of each of its rows in the logs
    rows_at: str | None  # the path below which the request has them
    sent: list[tuple[str, Written]]  # the path and the body, for each server


class _LeftOut(Exception):
    """A call can't be sent again. The message is the cause's name."""


def write_requests(calls: Calls, addresses: list[Address]) -> Scratch[Request]:
    """Return each call's request for these servers. Calls whose request can't be written are left out."""
    workspace, model = calls.workspace, calls.selected.model
    lines = workspace.create_table(
        "lines",
        f"""SELECT DISTINCT file, line, call, id FROM (SELECT *, {CALL_KEY} AS call FROM {calls.unfiltered})
            SEMI JOIN {calls.view} USING (call)""",
    )
    paths = {path for (path,) in workspace.rows(f"SELECT DISTINCT file FROM {lines}")}
    commits = workspace.tables.index.commits_of(model, paths)
    files = {file.path: (file, commit.format_version) for file, commit in commits}
    writer, requests, left_out = _Writer(calls, addresses), Scratch[Request](), defaultdict(list)
    with progress("calls") as bar:
        task = bar.add_task("reading", total=calls.count)
        places = workspace.records(f"FROM {lines} ORDER BY file, line")
        for path, wanted in itertools.groupby(places, itemgetter("file")):
            file, version = files.get(path, (None, 0))
            for call, rows in _logged_rows(calls, file, {one["line"]: one for one in wanted}):
                try:
                    requests.append(writer.request(call, rows, version))
                except _LeftOut as cause:
                    left_out[str(cause)].append(call)
                bar.advance(task)
    for name, some in left_out.items():
        calls.leave_out_listed(name, some)
    return requests


def _logged_rows(calls: Calls, file: File | None, wanted: dict[int, Row]) -> Iterator[tuple[int, list[Row]]]:
    """Yield the calls that have these lines of a file, each with its rows, or with none if they are gone."""
    last_lines = {one["call"]: number for number, one in wanted.items()}
    if file and (found := calls.workspace.tables.catalog.content(file)):
        outputs = [one.keys[-1] for one in members_of(calls.selected.schema, ("outputs",))]
        reader, rows = line_reader(found[0], outputs), defaultdict[int, list[Row]](list)
        lines = (line for block in line_blocks(found[1], file.path) for line in block.split(b"\n")[:-1])
        numbered = zip(range(max(wanted) + 1), lines, read_notes(found[0].line_notes), strict=False)
        for number, line, note in numbered:
            if place := wanted.get(number):
                own = reader.rows(line, number, note)
                rows[call := place["call"]] += (row for row in own if str(row["id"]) == place["id"])
                if last_lines[call] == number:
                    del last_lines[call]
                    yield call, rows.pop(call)
    yield from ((call, []) for call in last_lines)


class _Writer:
    def __init__(self, calls: Calls, addresses: list[Address]) -> None:
        self._store, self._model = calls.workspace.tables.store, calls.selected.model
        self._addresses = addresses

    def request(self, call: int, rows: list[Row], format_version: int) -> Request:
        if not rows:
            raise _LeftOut("no_log")
        numbers = [row.get("row", 0) for row in rows]
        form, route = rows[0].get("form"), rows[0].get("route") or ""
        is_protocol = in_path(route)[0] or route.endswith("/invocations")
        if not form and format_version < _FORMS_SINCE and (len(rows) > 1 or is_protocol):
            raise _LeftOut("no_form")
        if len(set(numbers)) < len(rows) or (len(rows) > 1 and not form):
            raise _LeftOut("unwritable")
        if ".." in unquote(route.partition("?")[0]).replace("\\", "/").split("/"):
            raise _LeftOut("odd_route")
        form, bodies = form or {"format": "json"}, [row.get("request", {}) for row in rows]
        try:
            sent = [self._for_server(address, bodies, form, route) for address in self._addresses]
        except DataError:
            raise _LeftOut("unwritable") from None
        # Items that a ranker added to its answer were not in the request.
        return Request(
            call, numbers[: len(rows) - form.get("added", 0)], ".".join(form.get("at", ())) or None, sent
        )

    def _for_server(self, address: Address, rows: list[Row], form: Row, route: str) -> tuple[str, Written]:
        """Return the path and the body for a server, which may know the model by another name or protocol."""
        options, (in_route, version) = dict(form.get("options", {})), in_path(route)
        name = address.model or options.get("model_name") or in_route or self._model
        if address.is_grpc:
            if form.get("rows") != "tensors":
                raise SetupError(
                    f"{address.flag} is gRPC, which takes only tensors, and these calls have none"
                )
            options["model_name"] = name
            form = form if form["format"].startswith("grpc") else form | {"format": "grpc"}
        elif form["format"].startswith("grpc"):
            options.pop("model_name", None)
            form = form | {"format": "json"}
            route = f"/v2/models/{quote(name, '')}/infer" if route in (MODEL_INFER, "") else route
        elif address.model:
            renamed = [row | {"model": name} if type(row.get("model")) is str else row for row in rows]
            is_in_path = in_route and address.path_for(route) != address.path_for(f"/other{route}")
            if not (is_in_path or "model" in rows[0] or "model_name" in options):
                raise SetupError("--candidate-model does nothing, as no model's name would be sent")
            rows, options = renamed, options | ({"model_name": name} if "model_name" in options else {})
            route = _renamed(route, in_route, version, name) if in_route else route
        return address.path_for(route), write_request(rows, form | {"options": options}, self._read_file)

    def _read_file(self, link: dict[str, Any]) -> bytes:
        """Return a kept file. A caller can put any path in its request, so it must be one of the model's."""
        path = str(link["path"])
        is_own = path.startswith(f"{FILES}/{encode_name(self._model)}/") and ".." not in path.split("/")
        data = self._store.read(path) if is_own else None
        if data is None or hashlib.sha256(data).hexdigest() != link["sha256"]:
            raise DataError("the file is gone")
        return data


def _renamed(route: str, old: str, version: str | None, new: str) -> str:
    """Return a route with another model's name, and without the old one's version."""
    before, _, after = unquote(route).rpartition(f"/{old}")
    after = after.removeprefix("/versions").removeprefix(f"/{version}") if version else after
    return f"{before}/{quote(new, '')}{after}"
