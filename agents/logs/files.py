"""Decides which of a call's files are stored, and gives each its path."""

from typing import NamedTuple

from inferlog.agents.contract import Route, Sink
from inferlog.agents.logs.credentials.patterns import is_credential_name
from inferlog.agents.logs.credentials.records import file_holds_credential
from inferlog.agents.logs.redaction import Redactor
from inferlog.schemas.calls.attachments import FILES, link_files
from inferlog.schemas.calls.body import Attachment
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.times import HOUR_MS


class KeptFile(NamedTuple):
    route: Route
    path: str
    data: bytes


def kept_files(
    call: Call, offset: int, sink: Sink, keeps_secrets: bool, redactor: Redactor | None
) -> list[KeptFile]:
    """Put the paths of the call's files into its bodies, and return those files. Nothing is written yet.

    `offset` is that of the call's first record. A file is not kept if a rule has dropped its field, or
    would have changed what it holds.
    """
    route, kept = Route(FILES, call.model, call.time_ms // HOUR_MS), list[KeptFile]()

    def store(file: Attachment) -> str | None:
        if not keeps_secrets and file_holds_credential(file.data):
            return None
        if redactor and redactor.may_be_named_in(file.data):
            return None
        kept.append(KeptFile(route, sink.file_path(route, offset, f".{len(kept)}.{file.suffix}"), file.data))
        return kept[-1].path

    for body in (call.request, call.outputs):
        if body.files and not (redactor and body.is_garbled):
            link_files(
                body, (key for key in body.members if keeps_secrets or not is_credential_name(key)), store
            )
    return kept
