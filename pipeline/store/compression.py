"""The codecs of log files, and of inputs."""

import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple, Protocol, cast

import zstandard
from isal import igzip, isal_zlib

from inferlog.schemas.errors import DataError

GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_XZ_MAGIC = b"\xfd7zXZ\0"


class Compressor(Protocol):
    def compress(self, data: bytes, /) -> bytes: ...
    def flush(self) -> bytes: ...


class Codec(NamedTuple):
    suffix: str
    start: Callable[[], Compressor]
    state_bytes: int  # about what a running compressor holds


CODECS: dict[str, Codec | None] = {
    "none": None,
    "gzip": Codec(".gz", lambda: isal_zlib.compressobj(1, wbits=31), 400_000),
    "zstd": Codec(".zst", lambda: zstandard.ZstdCompressor(1, write_checksum=True).compressobj(), 1_400_000),
}


class _ZstdFrames(io.RawIOBase):
    """zstandard's own reader ends quietly where a file is cut."""

    def __init__(self, source: BinaryIO) -> None:
        self._source, self._frame, self._ready = (
            source,
            zstandard.ZstdDecompressor().decompressobj(),
            io.BytesIO(),
        )

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        while not (count := self._ready.readinto(into)):
            data = self._frame.unused_data or self._source.read(8192)
            if self._frame.eof:
                if not data:
                    break
                self._frame = zstandard.ZstdDecompressor().decompressobj()
            elif not data:
                raise EOFError("the file ends inside a zstd frame")
            self._ready = io.BytesIO(self._frame.decompress(data))
        return count


@contextmanager
def decompressed(stream: BinaryIO, name: str) -> Iterator[io.BufferedReader]:
    """The stream's content, whatever its codec, which is told by its first bytes."""
    content = io.BufferedReader(cast(Any, stream), 2**20)
    head, codec = content.peek(6), None
    try:
        if head.startswith(GZIP_MAGIC):
            codec, content = "gzip", io.BufferedReader(cast(Any, igzip.GzipFile(fileobj=content)))
        elif head.startswith(_ZSTD_MAGIC):
            codec, content = "zstd", io.BufferedReader(_ZstdFrames(content))
        elif head.startswith(_XZ_MAGIC):
            codec, content = "xz", io.BufferedReader(cast(Any, lzma.LZMAFile(content)))  # noqa: SIM115
        yield content
    except (EOFError, igzip.BadGzipFile, isal_zlib.error, zstandard.ZstdError, lzma.LZMAError) as error:  # type: ignore[misc]
        raise DataError(f"{name}: damaged {codec}: {error}") from None
