"""Finds a request's sampling key where the worker's FieldPath does, as a property test checks.

The client is installed without the worker's code, so it has this small version for decoded JSON.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

# The keys below which a row's own fields begin.
HOLDERS = {"dataframe_records", "dataframe_split", "instances", "inputs", "input", "examples"}
_HEADERS = ("columns", "names", "fields", "feature_names", "column_names")
_CELLS = ("data", "ndarray", "values", "rows")
_FENCED_JSON = re.compile(r"```(?i:json)?\s*([\[{].*?)(?:\n```|\Z)", re.DOTALL)


def sample_key(request: Any, path: str, is_batch: bool) -> str | int | None:
    """Return the string or integer that all rows have at the path, or None if there is no such value."""
    request = request if type(request) is dict else {"input": request}
    if type(key := request.get(path)) in (str, int):
        return key  # type: ignore[no-any-return]
    path, is_batch = path.casefold().removeprefix("request."), is_batch or "batch_size" in request
    tops = [
        own for key, own in request.items() if _spellings(key) & HOLDERS or (is_batch and type(own) is list)
    ]
    values = list(_values([request, *tops], path))
    is_key = values and type(values[0]) in (str, int) and values.count(values[0]) == len(values)
    return values[0] if is_key else None


def _values(node: Any, path: str) -> Iterator[Any]:
    if type(node) is list:
        for item in node:
            yield from _values(item, path)
    elif not path:
        yield node
    elif type(node) is str:
        for text in [node] if node.lstrip().startswith(("{", "[")) else _FENCED_JSON.findall(node):
            with suppress(ValueError):
                yield from _values(json.loads(text), path)
    elif type(node) is dict:
        for key, member in _named_members(node):
            for name in _spellings(key):
                if f"{path}.".startswith(f"{name}."):
                    yield from _values(member, path[len(name) + 1 :])


def _named_members(node: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield an object's members; a tensor's data under its name; and a table's cells under their columns'."""
    if type(node.get("name")) is str and "data" in node and ("datatype" in node or "shape" in node):
        yield node["name"], node["data"]
        return
    yield from node.items()
    for names in (node[key] for key in _HEADERS if type(node.get(key)) is list):
        for cells in (node[key] for key in _CELLS if type(node.get(key)) is list):
            for row in cells if cells and type(cells[0]) is list else [cells]:
                if type(row) is list and len(row) == len(names):
                    yield from zip(map(str, names), row, strict=True)


@lru_cache(1024)
def _spellings(key: str) -> set[str]:
    """A path may have a key, or its column's name in a table, in any case."""
    column = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", key))
    dotted = key.replace("[]", "").replace("[", ".").replace("]", "")
    return {key.casefold(), (column if column == key else column.strip("_")).casefold(), dotted.casefold()}
