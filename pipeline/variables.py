"""What the INFERLOG_* variables say that pydantic loses: a name's case, and that one sets nothing."""

import logging
import os
import re
from collections.abc import Collection
from typing import Any

from inferlog.pipeline.errors import SetupError

_PREFIX = "INFERLOG_"
_NAMED = re.compile(r"INFERLOG_(MODELS|DATASETS)__(.+?)(?:__|$)", re.IGNORECASE)
# Kubernetes sets these for each Service, and ours are called inferlog-*.
_SERVICE_LINK = re.compile(r".*_(?:SERVICE_(?:HOST|PORT\w*)|PORT(?:_\d+_(?:TCP|UDP)\w*)?)")
log = logging.getLogger(__name__)


def check_variables(settings: Collection[str]) -> None:
    """One that was meant for a model is an error, since it may hold a redaction rule."""
    for variable, value in os.environ.items():
        if not variable.upper().startswith(_PREFIX):
            continue
        setting = variable[len(_PREFIX) :].lower().partition("__")[0]
        if setting in settings or setting == "config":
            if setting == "models" and not value:
                log.warning("%s is empty, so it sets nothing.", variable)
        elif _SERVICE_LINK.fullmatch(variable) and not setting.startswith("http"):
            continue
        elif setting.startswith("model"):
            raise SetupError(
                f"{variable} sets nothing: a model's setting has two underscores on either side of "
                "its name, as in INFERLOG_MODELS__ctr__DROP_FIELDS"
            )
        else:
            log.warning("%s is no setting, and is ignored.", variable)


def with_names_as_spelled(found: dict[str, Any], in_file: dict[str, Any]) -> dict[str, Any]:
    """pydantic reads FraudV2 as fraudv2. That stays, and the name as it was spelled gets the same."""
    for match in filter(None, map(_NAMED.match, os.environ)):
        section, name = match[1].lower(), match[2]
        tables, known = found.get(section), in_file.get(section)
        is_meant = not name.isupper() or (isinstance(known, dict) and name in known)
        if is_meant and isinstance(tables, dict) and isinstance(own := tables.get(name.lower()), dict):
            spelled = tables.get(name)
            tables[name] = (spelled if isinstance(spelled, dict) else {}) | own
    return found
