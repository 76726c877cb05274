"""Decompresses files, as streams, and messages, which are never inflated past their limit."""

import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

import brotli
import cramjam
import zstandard
from isal import igzip, isal_zlib

from inferlog.schemas.errors import DataError
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_MESSAGE_BYTES, MAX_ROWS

_GZIP, _ZSTD, _XZ = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\0"
_ZLIB = b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"  # one for each level of compression
_DAMAGE: Any = (EOFError, igzip.BadGzipFile, isal_zlib.error, zstandard.ZstdError, lzma.LZMAError)
_ROOM = MAX_MESSAGE_BYTES + 1
_PIECE = 2**14


class PieceStream(io.RawIOBase):
    """A readable stream of the bytes that an iterator yields."""

    def __init__(self, pieces: Iterator[Any]) -> None:
        self._pieces, self._ready = pieces, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        while not (count := self._ready.readinto(into)):
            if (piece := next(self._pieces, None)) is None:
                break
            self._ready = io.BytesIO(piece)
        return count


def _zstd_pieces(source: BinaryIO) -> Iterator[bytes]:
    """Decompress frame by frame, because zstandard's own reader ends quietly where a file is cut."""
    frame = zstandard.ZstdDecompressor().decompressobj()
    while data := frame.unused_data or source.read(8192):
        if frame.eof:
            frame = zstandard.ZstdDecompressor().decompressobj()
        yield frame.decompress(data)
    if not frame.eof:
        raise EOFError("the file ends inside a zstd frame")


_FILE_CODECS: dict[bytes, tuple[str, Callable[[Any], Any]]] = {
    _GZIP: ("gzip", lambda source: igzip.GzipFile(fileobj=source)),
    _ZSTD: ("zstd", lambda source: PieceStream(_zstd_pieces(source))),
    _XZ: ("xz", lzma.LZMAFile),
}


@contextmanager
def decompressed(stream: BinaryIO, name: str) -> Iterator[io.BufferedReader]:
    """Yield a file's content, be it plain, gzip, zstd or xz. Damage raises a DataError that has `name`."""
    content, codec = io.BufferedReader(cast(Any, stream), 2**20), None
    if magic := next(filter(content.peek(6)[:6].startswith, _FILE_CODECS), None):
        codec, reader = _FILE_CODECS[magic]
        content = io.BufferedReader(reader(content))
    try:
        yield content
    except _DAMAGE as error:
        raise DataError(f"{name}: damaged {codec}: {error}") from None


def member_pieces(source: BinaryIO, name: str) -> Iterator[tuple[bytes, bytes, bool]]:
    """Yield a gzip or zstd file in pieces: as stored, decompressed, and whether a member ends with it."""
    zstd, member, rest = zstandard.ZstdDecompressor(), cast(Any, None), b""
    try:
        while data := rest or source.read(_PIECE):
            if member is None:
                member = zstd.decompressobj() if data[0] == _ZSTD[0] else isal_zlib.decompressobj(31)
            text, rest = member.decompress(data), member.unused_data
            yield data[: len(data) - len(rest)], text, member.eof
            member = None if member.eof else member
    except _DAMAGE as error:
        raise DataError(f"{name}: a member is damaged: {error}") from None
    if member is not None:
        raise DataError(f"{name}: the file ends inside a member")


def inflated(data: bytes, encoding: str | None = None, cut_off: bool = False) -> bytes:
    """Return a message or a body decompressed, or as it is. Raises DataError for damage, and PastLimit.

    gzip, zstd and deflate are told by their first bytes, since KServe's logger passes on no `encoding`.
    Brotli and deflate without its header need one. With `cut_off`, the data may end early.
    """
    encoding = (encoding or "").strip().lower()
    try:
        if data.startswith(_GZIP):
            data = _deflated(data, 31, cut_off)
        elif data.startswith(_ZSTD):
            data = _zstd(data, cut_off)
        elif encoding == "deflate" and data[:1] not in b"{[":
            has_header = data[0] & 15 == 8 and int.from_bytes(data[:2]) % 31 == 0
            data = _deflated(data, 15 if has_header else -15, cut_off)
        elif encoding == "br":
            data = _brotli(data, cut_off)
        elif data.startswith(_ZLIB):
            with suppress(*_DAMAGE):  # other data can begin so, such as the text x^2
                data = _deflated(data, 15, cut_off=False)
    except _DAMAGE as error:
        raise DataError(f"the compressed data is damaged: {error}") from None
    if len(data) > MAX_MESSAGE_BYTES:
        raise PastLimit(f"once inflated, it is past the limit of {MAX_MESSAGE_BYTES} bytes")
    return data


def _deflated(data: bytes, wbits: int, cut_off: bool) -> bytes:
    """Inflate in pieces, so that the rest of the data isn't copied at the end of each gzip member."""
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
        raise EOFError("it ends early")
    return output.getvalue()


def _zstd(data: bytes, cut_off: bool) -> bytes:
    """zstandard can stop at a size, but ends quietly where the data is cut. cramjam does the opposite."""
    output = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read(_ROOM)
    if not cut_off and len(output) < _ROOM:
        try:
            cramjam.zstd.decompress(data)
        except cramjam.DecompressionError:
            raise EOFError("it ends early") from None
    return output


def _brotli(data: bytes, cut_off: bool) -> bytes:
    stream = brotli.Decompressor()
    try:
        output: bytes = stream.process(data, output_buffer_limit=_ROOM)
    except brotli.error:
        return data  # the header outlived the compression, as it does behind some proxies
    return output if stream.is_finished() or cut_off or len(output) >= _ROOM else data
