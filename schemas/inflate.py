"""Compressed bodies, which are never inflated past the limit of a message."""

import io

import brotli
import zstandard
from isal import isal_zlib

from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_MESSAGE_BYTES, MAX_ROWS

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_ROOM = MAX_MESSAGE_BYTES + 1
_PIECE = 2**14


def inflated(data: bytes, encoding: str | None = None, cut_off: bool = False) -> bytes:
    """gzip and zstd are told by their first bytes. `encoding` counts for those that have no such mark."""
    encoding = (encoding or "").strip().lower()
    try:
        if data.startswith(_GZIP):
            data = _deflated(data, 31, cut_off)
        elif data.startswith(_ZSTD):
            data = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read(_ROOM)
        elif encoding == "deflate" and data[:1] not in b"{[":
            has_header = data[0] & 15 == 8 and int.from_bytes(data[:2]) % 31 == 0
            data = _deflated(data, 15 if has_header else -15, cut_off)
        elif encoding == "br":
            data = _brotli(data, cut_off)
    except (isal_zlib.error, zstandard.ZstdError) as error:  # type: ignore[misc]
        raise DataError(f"the compressed data is damaged: {error}") from None
    if len(data) > MAX_MESSAGE_BYTES:
        raise PastLimit(f"once inflated, it is past the limit of {MAX_MESSAGE_BYTES} bytes")
    return data


def _deflated(data: bytes, wbits: int, cut_off: bool) -> bytes:
    """Fed in pieces, so that what follows each member of a gzip stream isn't copied whole."""
    source, output = io.BytesIO(data), io.BytesIO()
    stream, rest, members = isal_zlib.decompressobj(wbits), b"", 1
    while output.tell() < _ROOM and (piece := rest or source.read(_PIECE)):
        if stream.eof:
            stream, members = isal_zlib.decompressobj(wbits), members + 1
            if members > MAX_ROWS // 16:
                raise PastLimit(f"the compressed data is past the limit of {MAX_ROWS // 16} members")
        output.write(stream.decompress(piece, _ROOM - output.tell()))
        rest = stream.unused_data
    if not (stream.eof or cut_off or output.tell() >= _ROOM):
        raise DataError("the compressed data ends early")
    return output.getvalue()


def _brotli(data: bytes, cut_off: bool) -> bytes:
    stream = brotli.Decompressor()
    try:
        output: bytes = stream.process(data, output_buffer_limit=_ROOM)
    except brotli.error:
        return data  # the header outlived the compression, as it does behind some proxies
    return output if stream.is_finished() or cut_off or len(output) >= _ROOM else data
