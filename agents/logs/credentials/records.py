"""Tells whether a rejected Kafka record or an uploaded file holds a credential, and so must not be stored."""

from contextlib import suppress

import filetype
import msgspec

from inferlog.agents.logs.credentials.masking import Masker
from inferlog.agents.logs.credentials.patterns import KEY_FORMS, NAME, compiled, is_credential_name
from inferlog.agents.logs.credentials.screening import may_hold_credential
from inferlog.agents.record import KafkaRecord
from inferlog.schemas.calls.body import REQUEST, encode
from inferlog.schemas.calls.protocols import read_text
from inferlog.schemas.calls.text import is_text, quoted
from inferlog.schemas.errors import DataError
from inferlog.schemas.inflate import inflated
from inferlog.schemas.json_text import PastLimit, split_strings, unmasked
from inferlog.schemas.limits import MAX_PARTS

# Binary formats put any byte before and after a text, and nothing tells a name from its value.
_IN_BINARY = compiled(rb"%b[^a-z]|%b|(?i:bearer) \S{8}|PRIVATE KEY|://[^\s/]*:[^\s/]+@" % (NAME, KEY_FORMS))
_IN_FILE = compiled(rb"(%b)|%b|(?i:bearer) [\w.-]+" % (NAME, KEY_FORMS))
_ENCODING = compiled(rb'"content_encoding": *"([^"]*)"')
_FLAG = compiled(rb"\s*:\s*(?:true|false|null)")
_GZIP_TRAILER = 8  # bytes; without them, a wrong checksum hides nothing


def holds_credential(record: KafkaRecord) -> bool:
    """Return whether the record's key, headers or value hold one, or can't be searched, as past a limit."""
    headers = {name.lower(): value or b"" for name, value in record.headers}
    stated = _ENCODING.search(headers.get("ce_call", b""))
    encoding = (stated[1] if stated else headers.get("content-encoding", b"")).decode(errors="replace")
    try:
        named = [{name: (text or b"").decode(errors="replace")} for name, text in record.headers]
        around = encode([(record.key or b"").decode(errors="replace"), named])
        return _is_in(around) or _is_in_value(_content(record.value or b"", encoding))
    except Exception:  # no record may stop the worker
        return True


def file_holds_credential(data: bytes) -> bool:
    """Return whether an uploaded file has one in plain text. Pictures, sound and video are not searched."""
    if str(filetype.guess_mime(data[:8192])).startswith(("image/", "audio/", "video/")):
        return False
    try:
        if is_text(data):
            return _is_in_value(data)
    except Exception:  # no file may stop the worker
        return True
    # Megabytes of numbers have any shorter match by chance.
    found = _IN_FILE.finditer(data.replace(b"\0", b""))
    return any(len(one[0]) >= (7 if one[1] else 20) for one in found)


def _content(value: bytes, encoding: str) -> bytes:
    for data in (value, value[:-_GZIP_TRAILER]):
        try:
            return inflated(data, encoding, cut_off=True)
        except PastLimit:
            raise
        except DataError:
            continue
    return value


def _is_in_value(value: bytes) -> bool:
    if not is_text(value):
        bare = value.replace(b"\0", b"")  # UTF-16 has zeros between its letters
        return _IN_BINARY.search(bare) is not None
    if value.startswith(b"{") and not may_hold_credential(value):
        return False
    with suppress(DataError, msgspec.DecodeError, RecursionError):
        body = read_text(value, REQUEST)
        if not body.is_garbled:  # both, as a reader may leave out a part or join a key's pieces
            return _is_in(encode([body.members, quoted(value)]))
    # In broken JSON nothing tells whose value is where, so a credential's name as a whole string is enough.
    pieces = split_strings(value)[:MAX_PARTS]
    strings = [_decoded(unmasked(one)) for one in pieces[1::2]]
    return _is_in(encode([quoted(value), strings])) or any(
        is_credential_name(string) and " " not in string and not _FLAG.match(after)
        for string, after in zip(strings, pieces[2::2], strict=False)
    )


def _decoded(string: bytes) -> str:
    try:
        return msgspec.json.decode(b'"%b"' % string, type=str)
    except msgspec.DecodeError:
        return string.decode()


def _is_in(text: bytes) -> bool:
    return Masker().masked(text)[0] is not text
