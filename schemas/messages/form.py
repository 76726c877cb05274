"""The envelope's `form`: what is needed, beside a call's rows, to write its request again."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

_Names = list[str]


class TensorForm(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A tensor's name, datatype, shape with -1 for the number of rows, and the codec that MLServer reads."""

    name: str  # not a key, since what stands under a key such as `password` is masked
    datatype: str
    shape: list[int]
    content_type: str | None = None


class Form(msgspec.Struct, omit_defaults=True, gc=False):
    """How a request was written. One JSON object that is one row has no form."""

    format: Literal[
        "json", "json_lines", "event_stream", "csv", "url_form", "multipart", "text", "file",
        "binary_tensors", "grpc", "grpc_raw",
    ]  # fmt: skip
    content_type: Annotated[str | None, Meta(description="Of text or CSV, as the caller stated it.")] = None
    separator: Annotated[str | None, Meta(description="Of CSV.")] = None
    bare: Annotated[bool, Meta(description="The body is only the value of `input`.")] = False
    rows: Annotated[
        Literal["records", "object", "columns", "blocks", "frame", "tensors"] | None,
        Meta(description="How the rows were laid out, if not in `lists` alone."),
    ] = None
    at: Annotated[_Names, Meta(description="The keys that lead to the rows.")] = []
    shared: Annotated[_Names, Meta(description="Members that the body had once, for all rows.")] = []
    wrapped: Annotated[_Names, Meta(description="Those of them that were a list of one item.")] = []
    lists: Annotated[_Names, Meta(description="Members that were a list with an item for each row.")] = []
    columns: Annotated[_Names, Meta(description="Of a data frame, in order.")] = []
    in_frame: Annotated[
        _Names, Meta(description="Other members that a data frame had, such as `index`.")
    ] = []
    unnamed: Annotated[bool, Meta(description="A data frame had no column names.")] = False
    numbered: Annotated[bool, Meta(description="Its column names were integers, as pandas' are unasked.")] = (
        False
    )
    block: Annotated[int, Meta(ge=0, description="The number of rows in each of the blocks.")] = 0
    added: Annotated[int, Meta(ge=0, description="So many last rows are items that only the answer had.")] = 0
    tensors: list[TensorForm] = []
    options: Annotated[dict[str, Any], Meta(description="What else the tensors' protocol was told.")] = {}
