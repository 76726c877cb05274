"""Tells from a field's name what it holds: an item, another id, a class or a score."""

import functools
import re

_MAX_NAME = 64  # characters

# These match a name in lower case, without its punctuation.
_THING = (
    "(?:item|candidate|doc|document|passage|chunk|product|sku|asin|ad|listing|offer|article|post|content"
    "|movie|video|track|song|book|hotel|restaurant|job)"
)
_ID = "(?:id|uuid|key)s?"
_ITEM = re.compile(
    f"(?:ranked|sorted|top|recommended)?(?:(?:{_THING}s?){{1,2}}(?:{_ID})?|ids?)"
    "|ranked|rankings?|recommendations"  # an answer that is a list of ids
)
_ITEM_ID = re.compile(f"{_THING}{{1,2}}{_ID}|(?:item|candidate|sku|asin)s?")
_SUBJECT = re.compile(
    f"(?:user|customer|client|account|member|patient|request|query|session|order|transaction|row|record"
    f"|instance){_ID}|uuid|key|index"
)
_CLASS = re.compile(
    ".*(?:class|label|category|cluster|segment|group|type|tier|level|grade|plan|state|status|topic|intent"
    f"|action|language|token|rank|position|prediction|target)(?:e?s)?(?:{_ID})?"
)
_SCORE = re.compile(".*(?:score|relevance|similarity|distance).*")
_CONFIDENCE = re.compile(".*(?:score|confidence|certainty|prob|likelihood).*|conf|p")
_INDEX = re.compile("index|indexes|indices|corpusid")
_ROW = re.compile(f"{_ITEM.pattern}|{_INDEX.pattern}")
_ENDS_IN_ID = re.compile(r".*(?:[_ .-](?i:ids?)|[a-z]I[dD]s?)")  # this one matches the name as it is


@functools.lru_cache(maxsize=4096)
def _matches(kind: re.Pattern[str], name: str) -> bool:
    return kind.fullmatch(re.sub("[^a-z0-9]", "", name.lower())) is not None


def _is(kind: re.Pattern[str], name: str) -> bool:
    return len(name) <= _MAX_NAME and _matches(kind, name)


def names_item(name: str) -> bool:
    """Return whether a field's name says that it holds what is ranked, as `item_id` and `documents` do."""
    return _is(_ITEM, name)


def names_index(name: str) -> bool:
    """Return whether an output's name is one under which rerank APIs give a place in the request's list."""
    return _is(_INDEX, name)


def names_row(name: str) -> bool:
    """Return whether an output's name is an item's or an index's, and so tells which row is meant."""
    return _is(_ROW, name)


def names_score(name: str) -> bool:
    """Return whether an output's name is one that rankers give to what they sort by."""
    return _is(_SCORE, name)


def names_confidence(name: str) -> bool:
    """Return whether an output's name is one that classifiers give to how sure they are."""
    return _is(_CONFIDENCE, name)


def names_distance(name: str) -> bool:
    """Return whether an output's name is that of a score whose lowest value is the best."""
    return "distance" in name.lower()


def names_subject(name: str) -> bool:
    """Return whether a field's name says whom or what a row is about, as `user_id` and `order_id` do."""
    return _is(_SUBJECT, name)


def names_class(name: str) -> bool:
    """Return whether a field's name is one that predictions have, such as `label` or `category_id`."""
    return _is(_CLASS, name)


def names_id(name: str) -> bool:
    """Return whether a field's name says that it holds an id of any kind."""
    return _is(_SUBJECT, name) or (len(name) <= _MAX_NAME and _ENDS_IN_ID.fullmatch(name) is not None)


def names_id_or_item(name: str) -> bool:
    """Return whether a field's name is an id's or an item's, and not also a class's, as `category_id` is."""
    return (names_id(name) or names_item(name)) and not names_class(name)


def leads_to_item_ids(path: str, bare_id: bool = True) -> bool:
    """Return whether a rule's path ends at the request's item ids, as `item_id` and `items.id` do."""
    *above, name = path.lower().removeprefix("request.").removeprefix("**.").split(".")
    if above[:1] in (["outputs"], ["tags"]):
        return False
    if name in ("id", "ids"):
        return bare_id if above in ([], ["instances"]) else names_item(above[-1])
    return _is(_ITEM_ID, name)
