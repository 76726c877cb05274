import re

import typer
from typer.testing import CliRunner

from inferlog.pipeline.cli.main import app


def paths(command, path=()):
    yield path
    for name, below in getattr(command, "commands", {}).items():
        yield from paths(below, (*path, name))


def test_no_help_shows_a_python_type():
    pages = {
        path: CliRunner().invoke(app, [*path, "--help"], env={"COLUMNS": "200"}).output
        for path in paths(typer.main.get_command(app))
    }
    for path, page in pages.items():
        assert "Usage:" in page, path
        assert not re.findall(r"<(?:bool|str|int|float|path|list|tuple|datetime|\w+\|)[^>]*>", page), path
    assert re.search(r"--log-format +plain\|json", pages["worker",])
    assert re.search(r"--dataset +NAME", pages["idx", "send"])
