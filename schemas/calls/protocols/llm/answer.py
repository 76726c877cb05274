"""The one form of an LLM's answer, and the helpers with which each provider's reader fills it.

A reader takes what it understands out of the decoded answer. What is left becomes `outputs.extra`.
"""

from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from inferlog.schemas.calls.body import Members, encode

Json = dict[str, Any]
# A stream may repeat these in every piece, and they are never cut in two.
_NAMES = frozenset({"id", "type", "role", "name", "format"})
LISTS_OF_CHOICES = ("choices", "candidates")  # whose items a stream's events continue, by their `index`
_SCALARS = frozenset({str, int, float, bool})


class Answer(NamedTuple):
    rows: list[Json]  # one for each prompt, with `content`, `tool_calls` and the like
    tokens: dict[str, int | None]  # of the whole call, under the names that a row has
    id: Any = None
    model: Any = None


class Provider(NamedTuple):
    """What one module knows of a provider's API."""

    # Takes a whole answer and the request. It returns None, and changes nothing, for another API's answer.
    read: Callable[[Json, Members], Answer | None]
    is_event: Callable[[Json], bool]
    # Puts a stream's events together into the answer that the same call would have had unstreamed.
    join: Callable[[list[Json]], Json]


def take(holder: Json, key: str, kind: type) -> Any:
    """Remove a member of this type and return it. One of another type stays, and gives None."""
    return holder.pop(key) if type(holder.get(key)) is kind else None


def inside(holder: Json, key: str) -> Json:
    """Return the member if it is an object, and else an empty one."""
    return member if type(member := holder.get(key)) is dict else {}


def objects(value: Any) -> list[Json]:
    """Return the objects in a list. Any other value has none."""
    return [item for item in value if type(item) is dict] if type(value) is list else []


def in_order(items: list[Json]) -> list[Json]:
    return sorted(items, key=_index)


def _index(item: Json) -> int:
    return index if type(index := item.get("index")) is int else 0


def total(*counts: int | None) -> int | None:
    """Return the sum of the counts that are known, or None if none is."""
    return sum(filter(None, counts)) if any(count is not None for count in counts) else None


def as_text(value: Any) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if type(value) is str else encode(value).decode()


def tool_call(call_id: Any, name: Any, arguments: Any) -> Json:
    """Return a call of a tool in OpenAI's form, whose arguments are JSON text."""
    function = {"name": name, "arguments": "{}" if arguments is None else as_text(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def reply(texts: list[str | None], thoughts: list[str | None], calls: list[Json], reason: Any) -> Json:
    """Return a row from the pieces of its visible text and of its thinking, and its finish reason."""
    said = [text for text in texts if text is not None]
    others = {
        "reasoning": "".join(filter(None, thoughts)),
        "tool_calls": calls,
        "finish_reason": "tool_calls" if calls and reason == "stop" else reason,
    }
    return {"content": "".join(said) if said else None} | {key: one for key, one in others.items() if one}


def with_choices(rows: list[Json]) -> Json:
    """Return the first of several answers to one prompt as the row, with all of them under `choices`."""
    return rows[0] | {"choices": rows} if len(rows) > 1 else rows[0] if rows else {}


def joined(pieces: list[Any], growing: Container[str] = (), key: str = "", grows: bool = False) -> Any:
    """Put together the values that a stream's events have at one place.

    The latest value counts, except in and below the members named in `growing`. There, texts and lists are
    appended to one another, and items of a list that share an `index` are pieces of one item.
    """
    if not grows and (last := pieces[-1] if pieces else None) and type(last) in _SCALARS:
        return last  # as for most members, such as an id
    kinds = set(map(type, pieces)) - {type(None)}
    if not kinds:
        return None
    if grows and kinds == {str, list}:  # Mistral sends thinking as a list of parts, and then plain text
        pieces = [[{"type": "text", "text": one}] if type(one) is str else one for one in pieces]
    kind = next(type(one) for one in reversed(pieces) if one is not None)
    pieces = [one for one in pieces if type(one) is kind]
    if kind is dict:
        by_key = defaultdict(list)
        for piece in pieces:
            for name, value in piece.items():
                by_key[name].append(value)
        return {name: joined(own, growing, name, grows or name in growing) for name, own in by_key.items()}
    if kind is list and (grows or key in LISTS_OF_CHOICES):
        items = [item for piece in pieces for item in piece]
        if not all(type(item) is dict and ("index" in item or not grows) for item in items):
            return items
        by_index = defaultdict(list)
        for item in items:
            by_index[_index(item)].append(item)
        return [joined(own, growing, "", grows) for own in by_index.values()]
    if kind is str and grows and key not in _NAMES:
        return "".join(pieces)
    return next(filter(None, reversed(pieces)), pieces[-1])
