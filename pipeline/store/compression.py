"""The codecs that log files are written with. schemas/inflate.py reads them."""

from collections.abc import Callable
from typing import BinaryIO, NamedTuple, Protocol

import zstandard
from isal import isal_zlib

_COMPRESSED_AT_ONCE = 2**22  # bytes


class Compressor(Protocol):
    def compress(self, data: bytes, /) -> bytes: ...
    def flush(self) -> bytes: ...


class Codec(NamedTuple):
    suffix: str
    start: Callable[[], Compressor]
    compress: Callable[[bytes], bytes]  # all at once
    state_bytes: int  # about what a running compressor holds


def _zstd() -> zstandard.ZstdCompressor:
    return zstandard.ZstdCompressor(1, write_checksum=True)


CODECS: dict[str, Codec | None] = {
    "none": None,
    "gzip": Codec(
        ".gz",
        lambda: isal_zlib.compressobj(1, wbits=31),
        lambda data: isal_zlib.compress(data, 1, 31),
        400_000,
    ),
    "zstd": Codec(".zst", lambda: _zstd().compressobj(), lambda data: _zstd().compress(data), 1_400_000),
}


def compress_into(output: BinaryIO, compressor: Compressor, data: bytes) -> None:
    """Feed the compressor in pieces, since it needs about twice its input for a moment."""
    for start in range(0, len(data), _COMPRESSED_AT_ONCE):
        output.write(compressor.compress(data[start : start + _COMPRESSED_AT_ONCE]))


def codec_of(path: str) -> Codec | None:
    """Return the codec that the suffix of a file's name stands for, or None for a plain file."""
    return next((codec for codec in CODECS.values() if codec and path.endswith(codec.suffix)), None)
