"""Generates the lists in docs/commands.md and docs/settings.md from the help texts and the settings' models.

`make generate` runs this. Only the text between START and END is replaced; the rest is written by hand.
"""

import json
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import typer
from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo

from inferlog.pipeline.cli.main import app
from inferlog.pipeline.settings import Settings

START, END = "<!-- Written by `make generate`. -->", "<!-- End. -->"
_COMMON = "Common flags"
# The page that a command's heading links to, and the commands that it explains.
_GUIDES = {
    "capture.md": ("proxy", "collect"),
    "compare.md": ("compare",),
    "datasets.md": ("dataset",),
    "erasing.md": ("erase",),
    "events.md": ("shape",),
    "examples.md": ("encode",),
    "guarantee.md": ("verify", "mend"),
    "labels.md": ("evaluate",),
    "monitoring.md": ("status",),
    "operations.md": ("worker",),
    "querying.md": ("query", "show"),
    "report.md": ("report",),
    "retention.md": ("expire",),
    "store.md": ("journal", "replay"),
    "tables.md": ("table",),
    "training.md": ("manifest", "idx"),
    "ui.md": ("ui",),
}


class _Flag(NamedTuple):
    """An option or an argument. Two commands share it if all three fields are equal."""

    name: str
    panel: str | None  # its box in --help
    entry: str


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def _entry(name: str, default: str, meaning: str) -> str:
    return _wrapped(f"- `{name}`{f' ({default})' if default else ''}: {meaning}", "  ")


def _markdown(text: str) -> str:
    """Return a help text on one line, with flags and what Markdown would misread as code."""
    return re.sub(r"(?<!\S)(--?[a-z][a-z-]*|\S*[*$~][\w/.]*\w|\S*\*)", r"`\1`", " ".join(text.split()))


def _flags(command: Any) -> Iterator[_Flag]:
    for one in command.params:
        if one.param_type_name == "argument":
            if not one.help:
                continue
            name = usage = one.metavar.strip("[]")
        else:
            name = "/".join(sorted(one.opts, key=len) + one.secondary_opts)
            usage = f"{name} {one.metavar}".strip()
        if isinstance(one.show_default, str):
            default = one.show_default
        elif one.required:
            default = "required" if name.startswith("-") else ""
        else:
            default = "" if one.default is None or one.default is False else str(one.default)
        yield _Flag(name, one.rich_help_panel, _entry(usage, _markdown(default), _markdown(one.help)))


def _commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def _heading(name: str, command: Any) -> str:
    arguments = (one for one in command.params if one.param_type_name == "argument")
    words = (one.metavar if one.required else f"[{one.metavar.strip('[]')}]" for one in arguments)
    usage = f"`{' '.join([name, *words])}`"
    guide = next((page for page, names in _GUIDES.items() if name.split()[0] in names), None)
    return f"### [{usage}]({guide})" if guide else f"### {usage}"


def _command_blocks() -> Iterator[str]:
    commands = dict(_commands(typer.main.get_command(app)))
    flags = {name: list(_flags(command)) for name, command in commands.items()}
    uses = Counter(flag for own in flags.values() for flag in own)
    shared: dict[str, list[_Flag]] = {_COMMON: []}
    for flag, count in uses.items():
        if count >= (2 if flag.panel else 3):
            shared.setdefault(flag.panel or _COMMON, []).append(flag)
    yield "## The commands"
    for name, command in commands.items():
        # A panel is linked only if the command has all of it. Otherwise its flags are listed here.
        panels = [title for title, its in shared.items() if title != _COMMON and {*its} <= {*flags[name]}]
        elsewhere = {flag for title in (_COMMON, *panels) for flag in shared[title]}
        also = [f"`{one.name}`" for one in flags[name] if one in shared[_COMMON] and one.name[0] == "-"]
        also += (f"[{title}](#{title.lower().replace(' ', '-')})" for title in panels)
        yield _heading(name, command)
        yield _wrapped(_markdown(command.help))
        entries = [flag.entry for flag in flags[name] if flag not in elsewhere]
        yield "\n".join(entries + ([_wrapped(f"- Shared flags: {', '.join(also)}", "  ")] if also else []))
    yield "## Shared flags"
    for title, its in shared.items():
        yield f"### {title}"
        yield "\n".join(flag.entry for flag in its)


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.is_required():
        return "required"
    if isinstance(value, ByteSize):
        return f"`{value // 2**20}MiB`"
    if value in (None, "", [], {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _table_model(field: FieldInfo) -> type[BaseModel] | None:
    """Return the model of a field that is a TOML table, an optional table, or a table for each name."""
    kinds = (field.annotation, *get_args(field.annotation))
    return next((one for one in kinds if isinstance(one, type) and issubclass(one, BaseModel)), None)


def _setting_blocks(model: type[BaseModel], table: str, seen: dict[tuple[str, str], str]) -> Iterator[str]:
    """Yield a table's settings, and then its subtables. `seen` has the table that first gave each meaning."""
    entries, below = [], list[str]()
    for name, field in model.model_fields.items():
        path = f"{table}.{name}".lstrip(".")
        if not (meaning := field.description):
            raise ValueError(f"the setting {path} needs a description")
        if inner := _table_model(field):
            path += ".NAME" if get_origin(field.annotation) is dict else ""
            below += f"## `[{path}]`", _wrapped(meaning), *_setting_blocks(inner, path, seen)
        else:
            first = seen.setdefault((name, meaning), table)
            entries.append(_entry(name, _default(field), meaning if first == table else f"See `[{first}]`."))
    yield "\n".join(entries)
    yield from below


def pages(docs: Path) -> dict[Path, str]:
    """Return the text that each of the two pages in this folder should have."""
    made = {}
    for name, blocks in (
        ("commands.md", _command_blocks()),
        ("settings.md", _setting_blocks(Settings, "", {})),
    ):
        before, rest = (docs / name).read_text(encoding="utf-8").split(START)
        made[docs / name] = before + "\n\n".join([START, *filter(None, blocks), END]) + rest.split(END)[1]
    return made


if __name__ == "__main__":
    for page, content in pages(Path(sys.argv[1])).items():
        page.write_text(content, encoding="utf-8")
