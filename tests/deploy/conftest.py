import json
import subprocess

import pytest

from tests.servers import program


@pytest.fixture(scope="session")
def tool(pytestconfig):
    """Runs a program in the repository's root, and returns its output."""

    def run(name, *arguments):
        command = [program(name), *map(str, arguments)]
        done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="session")
def services(tool):
    """As Compose itself reads the file. That needs no Docker engine."""
    return json.loads(tool("docker-compose", "--profile", "*", "config", "--format", "json"))["services"]
