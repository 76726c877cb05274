"""The page of one call, and the files that came with it."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import filetype
import pybase64

from inferlog.pipeline.query.join import AMBIGUOUS
from inferlog.pipeline.query.labels import labels_of
from inferlog.pipeline.query.paging import order
from inferlog.pipeline.query.show import call_fields, logged_row, split_chat, to_json
from inferlog.pipeline.report.formatting import dollars, duration
from inferlog.pipeline.ui.address import Address
from inferlog.pipeline.ui.calls import PAGE_ROWS, found_rows, page_links
from inferlog.pipeline.ui.models import Reports
from inferlog.pipeline.ui.reader import Reading, Refusal
from inferlog.pipeline.ui.templating import render_page
from inferlog.schemas.calls.attachments import FILES, UNKNOWN_TYPE, linked_files
from inferlog.schemas.calls.call import FAILED
from inferlog.schemas.calls.protocols.llm.answer import inside
from inferlog.schemas.calls.times import iso_time, moment_of

# What a browser shows and can't run. SVG can hold a script, so it is no picture here.
PICTURES = ("image/png", "image/apng", "image/jpeg", "image/gif", "image/webp", "image/avif", "image/bmp")
MAX_TEXT, MAX_MEMBERS = 20_000, 500
_TOKENS = ("prompt", "cached", "completion", "reasoning")
_GONE = "It may have been erased, or have expired."


class Value(NamedTuple):
    """A value as the page shows it: as text, as a picture, or as a link to a file."""

    text: str
    picture: str | None = None  # a URL
    file: str | None = None


@dataclass
class Values:
    """Prepares the values of a call for its page."""

    address: Address

    def of(self, value: Any) -> Value:
        if _is_file(value):
            return self._file(value)
        if type(value) is str and (picture := _picture_in(value)):
            return Value("A picture", picture)
        text = value if type(value) is str else to_json(value)
        if len(text) > MAX_TEXT:
            text = f"{text[:MAX_TEXT]}… [{len(text):,} characters, which `inferlog show --json` prints]"
        return Value(text)

    def members(self, members: dict[str, Any]) -> list[tuple[str, Value]]:
        """Return each value below these members with its path, such as `address.town`."""
        flat = [pair for key, value in members.items() for pair in _flattened(key, value)]
        shown = [(name, self.of(value)) for name, value in flat[:MAX_MEMBERS]]
        rest = f"{len(flat) - MAX_MEMBERS:,} more, which `inferlog show --json` prints"
        return shown + [("…", Value(rest))] * (len(flat) > MAX_MEMBERS)

    def parts(self, message: dict[str, Any]) -> Iterator[Value]:
        """Yield what a message says. A picture on another server is only named, since we load nothing."""
        content = message["content"]
        for part in [{"text": content}] if type(content) is str else content or ():
            url = inside(part, "image_url").get("url")
            if "text" in part or (type(url) is str and _picture_in(url)):
                yield self.of(part.get("text", url))
            else:
                yield self.of(f"[{str(url).partition(',')[0] if url else part['type']}]")

    def _file(self, file: dict[str, Any]) -> Value:
        text = f"{file.get('type', 'A file')}, {file['bytes']:,} bytes"
        if "path" not in file:
            return Value(f"{text}, which was not kept. Its SHA-256 is {file['sha256']}.")
        url = self.address.url("/file", sha256=file["sha256"])
        return Value(text, url if file.get("type") in PICTURES else None, url)


def _is_file(value: Any) -> bool:
    is_digest = type(value) is dict and (type(value.get("bytes")), type(value.get("sha256"))) == (int, str)
    return is_digest and value.keys() <= {"bytes", "sha256", "type", "path"}


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the members of objects one by one, and likewise the items of a list of objects or pictures."""
    if type(value) is dict and value and not _is_file(value):
        for key, member in value.items():
            yield from _flattened(f"{name}.{key}", member)
    elif type(value) is list and any(type(one) is dict or _picture_in(one) for one in value[:MAX_MEMBERS]):
        for at, item in enumerate(value):
            yield from _flattened(f"{name}[{at}]", item)
    else:
        yield name, value


def _picture_in(text: Any) -> str | None:
    """Return a data URL if the text is a picture in base64, with the type that its first bytes tell."""
    if type(text) is not str or len(text) < 40:
        return None
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    with suppress(ValueError):
        data = pybase64.b64decode(
            "".join(encoded.split()), altchars="-_" if "_" in encoded else None, validate=True
        )
        if data and (kind := filetype.guess_mime(data[:8192])) in PICTURES:
            return f"data:{kind};base64,{pybase64.b64encode_as_string(data)}"
    return None


def _one_call(address: Address) -> Address:
    if not address.id or address.time is None:
        raise Refusal(400, "Which call?", "The address of a call has its `model`, its `id` and its `time`.")
    return address.only("id", "time", "older", "newer", *dict(address.unfiltered.parameters()))


def call_page(reading: Reading, reports: Reports, address: Address) -> str:
    """Return the page of the rows that have one id and time: those of a call, and of any shadow calls."""
    address = _one_call(address)
    values, calls = Values(address.first_page), list[dict[str, Any]]()
    with found_rows(reading, reports, address) as found:
        workspace, page = found.pager.workspace, found.page(address)
        judged = f"scalar_of(label) AS label, {found.is_wrong} AS is_wrong, {FAILED} AS failed"
        query = f"SELECT * EXCLUDE (label), {judged} FROM {page.view} ORDER BY model_version, {order()}"
        for stored in workspace.records(query):
            row = logged_row(stored, found.pager.table.schema)
            messages, request, outputs = split_chat(row)
            if not calls or (calls[-1]["fields"] | {"cost": 0}) != (call_fields(row) | {"cost": 0}):
                tiles = list(_tiles(row, outputs))
                calls.append(
                    {"fields": call_fields(row), "tiles": tiles, "failed": stored["failed"], "rows": []}
                )
            own = {"messages": messages, "request": request, "outputs": outputs}
            calls[-1]["rows"].append(row | own | {name: stored[name] for name in ("label", "is_wrong")})
        if not calls:
            raise Refusal(404, "No such call", _GONE)
        ids = {
            call["fields"][key] for call in calls for key in ("id", "response_id") if key in call["fields"]
        }
        labels = [] if address.join_on else labels_of(workspace, {address.model}, *ids)
        return render_page(
            "call",
            address=address,
            calls=calls,
            values=values,
            labels=[
                (one, iso_time(moment_of(one.time_ms or 0)), to_json(one.label))
                for one in labels[-PAGE_ROWS:]
            ],
            ambiguous=AMBIGUOUS,
            links=page_links(address, page, "/call"),
            notes=dict.fromkeys(reading.notes),
        )


def _tiles(row: dict[str, Any], outputs: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the figures that head a call's page, each with its name."""
    for name, microseconds in (
        ("latency", row.get("eval_duration_us")),
        ("first token", outputs.get("first_token_us")),
    ):
        if type(microseconds) is int:
            yield duration(microseconds), name
    for kind in _TOKENS:
        if type(count := outputs.get(f"{kind}_tokens")) is int and count:
            yield f"{count:,}", f"{kind} tokens"
    if "cost" in row:
        yield dollars(row["cost"]), "cost"


def stored_file(reading: Reading, reports: Reports, address: Address) -> tuple[bytes, str]:
    """Return a file that one of a call's rows names, with the media type that it is safe to serve it as."""
    with found_rows(reading, reports, _one_call(address)) as found:
        workspace, schema = found.pager.workspace, found.pager.table.schema
        rows = (row for step in found.pager.steps(PAGE_ROWS) for row in workspace.records(f"FROM {step}"))
        links = (link for row in rows for link in linked_files(logged_row(row, schema)))
        # A caller can put any path in its request. So it must be one of our files, and have this content.
        for path in dict.fromkeys(path for path, sha256 in links if sha256 == address.sha256):
            parts = PurePosixPath(path).parts
            if parts[:1] == (FILES,) and ".." not in parts and path.isprintable():
                with suppress(OSError):
                    data = reading.reader.store.read(path)
                    if data and hashlib.sha256(data).hexdigest() == address.sha256:
                        kind = filetype.guess_mime(data[:8192])
                        return data, kind if kind in PICTURES else UNKNOWN_TYPE
    raise Refusal(404, "No such file", _GONE)
