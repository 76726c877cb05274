"""The examples of the pages on events, sampling, redaction, rankings and files do what the pages say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from inferlog.agents.logs.settings import ModelSettings
from inferlog.pipeline.settings import load_settings

PAGES = "".join(
    (Path(__file__).parents[3] / f"docs/{name}.md").read_text()
    for name in ("events", "sampling", "redaction", "ranking", "files")
)


@pytest.mark.parametrize("session", re.findall(r"```console\n(.*?)```", PAGES, re.DOTALL), ids=len)
def test_commands(session, tmp_path):
    lines = session.splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = subprocess.check_output(script, shell=True, cwd=tmp_path, env=os.environ | {"PATH": path})
    assert output.decode().splitlines() == [line for line in lines if not line.startswith("$ ")]


def test_the_examples_of_settings_load_and_show_every_setting(tmp_path):
    shown = set()
    for text in re.findall(r"```toml\n(.*?)```", PAGES, re.DOTALL):
        (tmp_path / "settings.toml").write_text(text)
        shown.update(
            *(one.model_fields_set for one in load_settings(tmp_path / "settings.toml").models.values())
        )
    assert shown == set(ModelSettings.model_fields)
