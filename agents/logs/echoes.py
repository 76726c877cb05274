"""Finds where an answer repeats what a rule has taken from its request, so that it is not stored there.

A value can be equal by chance, as a right prediction equals a label that was sent along. So only ids and
long texts count, under the name that the rule has. A reranker repeats each document under its own names.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from inferlog.schemas.calls.body import OBJECT, Members, decode_value
from inferlog.schemas.calls.field_names import names_class, names_id_or_item
from inferlog.schemas.calls.field_path import ANYWHERE, Scope, Walk
from inferlog.schemas.calls.ranking import id_text

_LONG_TEXT = 10  # characters
_TEXTS_OF_ITEMS = ("document", "text", "passage")  # as rerank APIs call the request's `documents`


@functools.lru_cache(maxsize=256)
def _scope(names: frozenset[str]) -> Scope:
    return Scope((ANYWHERE + name.casefold(), name) for name in names)


class Echoes:
    """Finds the echoes of one model: the fields of an answer that repeat a redacted value of its request."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        """`paths` has the path of each rule that drops or hashes a field, by the rule's label."""
        names = {label: path.rpartition(".")[2] for label, path in paths.items()}
        self._names = {label: name for label, name in names.items() if not names_class(name)}
        self._level = _scope(frozenset(self._names.values())).top

    def may_be_in(self, outputs: Members) -> bool:
        """Return False if no field of the outputs has a rule's name, which is so for most calls."""
        for key, value in outputs.items():
            if self._level.step(key) or (OBJECT in (text := bytes(value)) and self._level.may_match(text)):
                return True
        return False

    def possible(self, labels: list[str], value: Raw, is_ranking: bool = False) -> Iterator[tuple[str, str]]:
        """Yield each name and text that would be an echo of a value that these rules took."""
        names = [self._names[label] for label in labels if label in self._names]
        for text in _texts(value):
            is_long = len(text) >= _LONG_TEXT
            yield from ((name, text) for name in names if is_long or names_id_or_item(name))
            if is_ranking and not text.isdigit():
                yield from ((name, text) for name in _TEXTS_OF_ITEMS)

    def redacted(
        self,
        outputs: Members,
        taken: list[tuple[list[str], Raw]],
        change: Callable[[list[str], Raw], Raw | None],
        is_ranking: bool,
    ) -> Members | None:
        """Return the outputs with `change` applied to each echo, or None if they have none.

        `taken` has the labels and the value of each match in the request.
        """
        if not (is_ranking or self.may_be_in(outputs)):
            return None
        labels_of: dict[tuple[str, str], list[str]] = {}  # by a name and a value that would be an echo
        for labels, value in taken:
            labels_of |= dict.fromkeys(self.possible(labels, value, is_ranking), labels)
        is_changed = False

        def change_echo(names: list[str], value: Raw) -> Raw | None:
            nonlocal is_changed
            walk.spend(2 + len(value) // 32)
            for echo in itertools.product(names, _texts(value)):
                if echo in labels_of:
                    is_changed = True
                    return change(labels_of[echo], value)
            return value

        walk = Walk(change_echo)
        if labels_of:
            outputs = walk.replace(outputs, _scope(frozenset(name for name, _ in labels_of)))
        return outputs if is_changed else None


def _texts(value: Raw) -> list[str]:
    """Return the strings and whole numbers in a value, at any depth, as text."""
    with suppress(msgspec.ValidationError):  # an integer of thousands of digits
        return list(filter(None, map(id_text, _leaves(decode_value(value)))))
    return []


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, dict):
        for inner in value.values() if type(value) is dict else value:
            yield from _leaves(inner)
    else:
        yield value
