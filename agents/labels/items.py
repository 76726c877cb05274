"""Redacts a label's item as the model's rules redact the rows' item field, so that the two still match."""

import functools
import re
from collections.abc import Callable, Mapping

from inferlog.agents.logs.redaction import pseudonymiser
from inferlog.agents.logs.settings import ModelSettings, rules_of
from inferlog.schemas.calls.field_names import leads_to_item_ids
from inferlog.schemas.errors import DataError

_is_pseudonym = re.compile("[0-9a-f]{64}").fullmatch


def item_redactor(
    tables: Mapping[str, ModelSettings], model: str, read_key: Callable[[], bytes]
) -> Callable[[str], str]:
    """Return the function that gives an item as the model's rows have it.

    A label doesn't say which field its item is in, so the names in the rules decide. The function raises
    DataError if a rule drops the items' ids. `read_key` is called only once an item must be hashed.
    """
    rules = rules_of(tables, model)
    # A bare `id` that is dropped is more often a person's, and dropping it must not cost every label.
    dropped = [path for one in rules for path in one.drop_fields if leads_to_item_ids(path, bare_id=False)]
    is_hashed = any(leads_to_item_ids(path) for one in rules for path in one.hmac_fields)
    pseudonym = functools.cache(lambda: pseudonymiser(read_key()))

    def redacted(item: str) -> str:
        if dropped:
            raise DataError(f"the model's rules drop {dropped[0]}, so a label must name a row and no item")
        # An item that was copied from a table, or from a stored label, has been hashed already.
        return pseudonym()(item.encode()) if is_hashed and not _is_pseudonym(item) else item

    return redacted
