"""Reads the INFERLOG_* variables, and reports those that set nothing."""

import logging
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from inferlog.pipeline.errors import SetupError

PREFIX = "inferlog_"
_TABLE_NAME = re.compile(rf"{PREFIX}(models|datasets)__(.+?)(?=__|$)", re.IGNORECASE)
# Kubernetes sets these for each Service, and ours are called inferlog-*.
_SERVICE_LINK = re.compile(r".*_(?:SERVICE_(?:HOST|PORT\w*)|PORT(?:_\d+_(?:TCP|UDP)\w*)?)")
log = logging.getLogger(__name__)


def read_variables(settings: Collection[str], in_file: Mapping[str, Any]) -> dict[str, str]:
    """Return the variables that set one of the top-level `settings`, under their normalised names."""
    found: dict[str, str] = {}
    for variable, value in os.environ.items():
        if not variable.lower().startswith(PREFIX):
            continue
        setting = variable[len(PREFIX) :].lower().partition("__")[0]
        if setting not in settings:
            _report_unknown(variable, setting)
        elif value and found.setdefault(_normalised(variable, in_file), value) != value:
            raise SetupError(f"{variable} contradicts a variable whose name differs only in case")
        elif not value and setting == "models":
            log.warning("%s is empty, so it sets nothing.", variable)
    return found


def _normalised(variable: str, in_file: Mapping[str, Any]) -> str:
    """Return the name in lower case, except for a model's or dataset's name such as FraudV2.

    Variables are usually written in capitals, so CTR means `ctr`, unless the file has a table `CTR`.
    """
    if match := _TABLE_NAME.match(variable):
        tables, name = in_file.get(match[1].lower()), match[2]
        if not name.isupper() or (isinstance(tables, dict) and name in tables):
            return variable[: match.start(2)].lower() + name + variable[match.end(2) :].lower()
    return variable.lower()


def _report_unknown(variable: str, setting: str) -> None:
    if setting == "config" or (_SERVICE_LINK.fullmatch(variable) and not setting.startswith("http")):
        return
    if setting.startswith("model"):  # it may hold a redaction rule, so a warning is not enough
        raise SetupError(
            f"{variable} sets nothing: a model's setting has two underscores on either side of "
            "its name, as in INFERLOG_MODELS__ctr__DROP_FIELDS"
        )
    log.warning("%s is no setting, and is ignored.", variable)
