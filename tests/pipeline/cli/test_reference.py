import re
from pathlib import Path

import typer

from inferlog.pipeline.cli.main import app
from inferlog.pipeline.cli.reference import pages
from inferlog.pipeline.settings import Settings

DOCS = Path(__file__).parents[3] / "docs"


def sections(name):
    """Return the text below each heading of a page."""
    parts = re.split(r"^#+ (.*)\n", (DOCS / name).read_text(), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def commands(command, name=""):
    if not hasattr(command, "commands"):
        yield name, command
    for word, below in getattr(command, "commands", {}).items():
        yield from commands(below, f"{name} {word}".strip())


def test_the_pages_are_up_to_date():
    for page, text in pages(DOCS).items():
        assert page.read_text() == text, "Run 'make generate' and commit the result."


def test_each_command_has_its_flags_or_links_to_them():
    found = sections("commands.md")
    for name, command in commands(typer.main.get_command(app)):
        (text,) = (text for title, text in found.items() if re.match(rf"\[?`{name}[ `]", title))
        for title in re.findall(r"\[([^]]+)\]\(#", text):
            text += found[" ".join(title.split())]
        for flag in (flag for one in command.params for flag in one.opts if flag.startswith("-")):
            assert re.search(rf"[`/]{flag}[ `/]", text), (name, flag)


def test_each_setting_is_listed_with_its_choices():
    schema, page = Settings.model_json_schema(), (DOCS / "settings.md").read_text()
    for model in (schema, *schema["$defs"].values()):
        for name, field in model["properties"].items():
            assert re.search(rf"^- `{name}`|^## `\[(\w+\.)?{name}(\.NAME)?\]`", page, re.M), name
            for kind in (field, *field.get("anyOf", ())):
                for choice in kind.get("items", kind).get("enum", ()):
                    assert f"`{choice}`" in field["description"], (name, choice)


def test_the_pages_link_to_files_that_exist():
    for text in pages(DOCS).values():
        assert not [link for link in re.findall(r"\]\(([^#)]+)", text) if not (DOCS / link).exists()]
