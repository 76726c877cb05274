"""--help in the user's terms. Typer would show Python's types: <bool> by a flag, <str> by an argument."""

from collections.abc import Iterator
from typing import Any

from typer.core import TyperGroup

_METAVARS = {"<path>": "PATH", "<int>": "N", "<int range>": "N", "<float>": "N", "<float range>": "N"}


def _all_commands(command: Any) -> Iterator[Any]:
    yield command
    for below in getattr(command, "commands", {}).values():
        yield from _all_commands(below)


class Commands(TyperGroup):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        for command in _all_commands(self):
            context = command.context_class(command)
            for parameter in command.get_params(context):
                _name_value(parameter, context)


def _name_value(parameter: Any, context: Any) -> None:
    if parameter.param_type_name == "argument":
        # Its metavar is its name. Typer has no setting for the type beside that.
        parameter.display_type = lambda *_, **__: ""
    elif parameter.is_flag:
        parameter.metavar = ""
    elif parameter.metavar is None:
        shown = parameter.display_type(context)
        choices = shown.strip("<>") if "|" in shown else None
        parameter.metavar = choices or _METAVARS.get(shown, parameter.name.rpartition("_")[2].upper())
