"""The examples of docs/events.md do what the page says."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from inferlog.agents.logs.settings import ModelSettings
from inferlog.pipeline.settings import load_settings

PAGE = (Path(__file__).parents[3] / "docs/events.md").read_text()


@pytest.mark.parametrize("session", re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL), ids=len)
def test_commands(session, tmp_path):
    lines = session.splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = subprocess.check_output(script, shell=True, cwd=tmp_path, env=os.environ | {"PATH": path})
    assert output.decode().splitlines() == [line for line in lines if not line.startswith("$ ")]


def test_the_settings_example_loads_and_shows_every_setting(tmp_path):
    (tmp_path / "settings.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    model = load_settings(tmp_path / "settings.toml").models["ctr"]
    assert model.model_fields_set == set(ModelSettings.model_fields)
