"""Tells a file's kind from its first bytes, so that an error can say what the file is instead."""

import codecs
import re
from enum import StrEnum

from inferlog.schemas.files import libsvm
from inferlog.schemas.files.recordio import MAGIC_BYTES


class Kind(StrEnum):
    """Each value ends the sentence "the file is …"."""

    EMPTY = "empty"
    JSONL = "JSONL"
    SHARD = "a recordIO shard"
    SEGMENT = "a journal segment or another TFRecord file"
    MANIFEST = "a manifest"
    IDX = "an IDX file"
    JSON = "JSON, but not one JSON object a line (try jq -c . or jq -c '.[]')"
    CR_LINES = "JSONL that ends its lines with CR alone (save it with LF or CRLF)"
    UTF16 = "UTF-16 or UTF-32 text (save it as UTF-8)"
    PARQUET = "a Parquet file"
    AVRO = "an Avro file"
    NUMPY = "a NumPy array"
    HDF5 = "an HDF5 file"
    PICKLE = "a pickle"
    ZIP = "a zip archive, such as .xlsx or .npz"
    TAR = "a tar archive (unpack it)"
    BZIP2 = "compressed with bzip2 (unpack it)"
    TWICE = "compressed twice (unpack it once)"
    IMAGE = "an image"
    MARKUP = "a web page or XML"
    LFS = "a Git LFS pointer (run git lfs pull)"
    LIBSVM = "a libsvm file"
    CSV = "CSV or other delimited text"
    BINARY = "binary data of an unknown kind"
    TEXT = "plain text"


_LATER_OBJECT = rb'.*\n\{"(?!")'  # a broken first line doesn't make a file another kind
_STARTS = [  # the first match counts
    (Kind.EMPTY, rb"\s*\Z"),
    (Kind.SHARD, re.escape(MAGIC_BYTES)),
    (Kind.IDX, rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x7f]"),
    (Kind.TAR, rb".{257}ustar[\0 ]"),
    (Kind.PICKLE, rb"\x80[\x04\x05]\x95[^\0]\0{7}"),  # a short one has zeros where a segment has them
    (Kind.SEGMENT, rb".{4}\0{4}"),  # the high bytes of a TFRecord's length
    (Kind.UTF16, rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|\0?([\t-~]\0){3}|(\0\0\0[\t-~]){2}|([\t-~]\0\0\0){2}"),
    (Kind.PARQUET, rb"PAR1"),
    (Kind.AVRO, rb"Obj\x01"),
    (Kind.NUMPY, rb"\x93NUMPY"),
    (Kind.HDF5, rb"\x89HDF"),
    (Kind.ZIP, rb"PK\x03\x04"),
    (Kind.BZIP2, rb"BZh[1-9]1AY&SY"),
    (Kind.TWICE, rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ"),
    (Kind.IMAGE, rb"\x89PNG|\xff\xd8\xff|GIF8[79]a"),
    (Kind.PICKLE, rb"\x80[\x02-\x05][^\0]"),
    (Kind.BINARY, rb"[^\0]{0,3}\0"),
    (Kind.MANIFEST, rb'\s*\[\s*\{\s*"prefix"'),
    (Kind.JSON, rb'\s*(\[[ \r]*\n\s+[\[{"]|\{[ \r]*\n\s*"|\[\s*\{[^\n]*\},\s*\n)'),
    (Kind.CR_LINES, rb"\s*\{[^\n]*\}\r+\{"),
    (Kind.JSONL, rb'\s*"?\{'),
    (Kind.MARKUP, rb"\s*<[!?A-Za-z]"),
    (Kind.BINARY, rb".*[\0-\x08]"),
    (Kind.JSONL, _LATER_OBJECT),
    (Kind.JSON, rb'\s*\[\s*[\[{"0-9\]-]'),
    (Kind.LFS, rb"version https://git-lfs"),
    (Kind.LIBSVM, libsvm.START),
    (Kind.CSV, rb"([^\n]*\n){0,3}[^\n,;\t]*[,;\t][^\n]*\n[^\n,;\t]*[,;\t]"),
]
_HEAD_BYTES = 2**13


def kind_of(head: bytes) -> Kind:
    """Return the kind of file whose decompressed content starts with `head`."""
    head = head[:_HEAD_BYTES].removeprefix(codecs.BOM_UTF8)
    return next((kind for kind, start in _STARTS if re.match(start, head, re.DOTALL)), Kind.TEXT)
