"""Each way to install inferlog, in environments of their own."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.e2e.harness import event, example, wait_until

pytestmark = pytest.mark.tools
ROOT = Path(__file__).parents[2]
USERS_PROGRAM = """
import pipeline, schemas, inferlog, inferlog.pipeline.cli.main, inferlog.pipeline.worker.run
inferlog.write_shard("a.pbr", [[1, 2]])
assert next(inferlog.read_batches("a.pbr")).features.tolist() == [[1, 2]] and pipeline.MINE and schemas.MINE
print(inferlog.__file__)
"""


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", "--quiet", *arguments)


def environment(folder, *requirements):
    """Its Python, and its site-packages."""
    uv("venv", "--python", sys.executable, folder / "venv")
    uv("pip", "install", "--python", python := folder / "venv/bin/python", *requirements)
    return python, next(folder.glob("venv/lib/*/site-packages"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the checkout as it is now, with its wheel and sdist in dist/."""
    source = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-co", "--exclude-standard", ":!tests/*/*", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    author = "-c", "user.name=test", "-c", "user.email=test@example.org"
    for command in ("init",), ("add", "."), (*author, "commit", "-m", "test"):
        run("git", *command, cwd=source)
    uv("build", "--python", sys.executable, "--wheel", "--sdist", source)
    return source


@pytest.mark.parametrize("way", ["wheel", "sdist", "git", "editable"])
def test_one_name_is_installed_and_works_beside_a_users_modules(source, tmp_path, way):
    requirement = {
        "wheel": source.glob("dist/*.whl"),
        "sdist": source.glob("dist/*.tar.gz"),
        "git": [f"inferlog @ git+{source.as_uri()}"],
        "editable": ["--editable", source],
    }[way]
    python, packages = environment(tmp_path, "--no-deps", *requirement)
    places = [packages, *(Path(path.read_text().strip()) for path in packages.glob("*inferlog*.pth"))]
    names = {path.name for place in places for path in place.iterdir()}
    assert {name for name in names if not re.match(r"_|inferlog-.*\.dist-info", name)} == {"inferlog"}
    (packages / "zz-dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("schemas", "pipeline", "agents"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    assert run(python, "-c", USERS_PROGRAM, cwd=tmp_path).startswith(str(places[-1]))


@pytest.mark.slow
def test_beside_the_openai_agents_package(source, tmp_path):
    python, _ = environment(
        tmp_path, "-c", ROOT / "constraints.txt", "openai-agents", *source.glob("dist/*.whl")
    )
    program = "import agents, inferlog.agents.logs.agent; print(agents.Agent(name='mine').name)"
    assert run(python, "-I", "-c", program) == "mine\n"


def test_dockers_context_builds_the_same_wheel(source, tmp_path):
    everything, *rules = (ROOT / ".dockerignore").read_text().split()
    assert everything == "*"
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        if (source / name).is_dir():
            shutil.copytree(source / name, tmp_path / name, symlinks=True)
        else:
            shutil.copy(source / name, tmp_path / name)
    uv("build", "--python", sys.executable, "--wheel", tmp_path)
    ours, dockers = (zipfile.ZipFile(*folder.glob("dist/*.whl")).namelist() for folder in (source, tmp_path))
    assert ours == dockers and "inferlog/client/sender.py" in dockers


@pytest.mark.slow
def test_a_worker_and_a_client_run_on_the_lowest_declared_versions(source, rig, s3, tmp_path):
    lowest = "--resolution", "lowest-direct", "-r"
    python, _ = environment(tmp_path, *lowest, source / "pyproject.toml")
    uv("pip", "install", "--python", python, "--no-deps", *source.glob("dist/*.whl"))
    client_python, _ = environment(tmp_path / "client", *lowest, source / "client/pyproject.toml")
    program = f"""import inferlog_client, numpy
client = inferlog_client.Client({rig.address!r}, events_topic={rig.events!r})
client.log_inference("m", {{"n": numpy.int8(1)}}, numpy.ones((2, 99)))
client.log_inference("m", {{"a": [numpy.ones(10**7)]}}, {{}})
assert client.stats().dropped["too_large"] == 1"""
    run(client_python, "-c", program, cwd=source / "client")
    rig.use_s3(s3)
    rig.create_topic(rig.labels)
    rig.settings["logs"]["compression"] = "zstd"
    rig.send(rig.events, [event(0)], compression_type="lz4")
    rig.send(rig.examples, [example(0)])
    worker = rig.worker("--log-format", "json", command=[python, "-I", "-m", "inferlog"]).wait_ready()
    wait_until(lambda: worker.metric("records_read_total") == 3)
    assert worker.stop() == 0 and "WARNING" not in worker.log
    assert (rig.numbers(), len(rig.records())) == ([0, 1], 1)
    verify = [
        python,
        "-I",
        "-m",
        "inferlog",
        "verify",
        rig.store,
        "--deep",
        "--json",
        "--config",
        rig.config(),
    ]
    report = json.loads(subprocess.run(verify, capture_output=True).stdout)
    assert [problem["kind"] for problem in report["problems"]] == ["lost"] and report["lost"] == 1
