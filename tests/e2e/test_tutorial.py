"""The tutorial's files and commands, run as they are written but for their ports and the broker."""

import os
import re
import shlex
import socket
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack

import urllib3

from inferlog.pipeline.local.broker import free_port
from tests.e2e.harness import COMMAND, wait_until

PROGRAMS = {"inferlog": COMMAND, "python": [sys.executable]}


def test_from_a_server_to_its_next_model(rig, pytestconfig):
    page = (pytestconfig.rootpath / "docs/tutorial.md").read_text()
    page = page[page.index("## 1.") : page.index("## The same with a chat")]
    ports = {shown: str(free_port()) for shown in ("8000", "8080", "8081", "8765")}
    page = re.sub(
        "|".join(ports), lambda found: ports[found[0]], page.replace("ui store", "ui store --port 8765")
    )
    for code, name in re.findall(r"```python\n(# (\S+)\n.*?)```", page, re.DOTALL):
        (rig.folder / name).write_text(code)
    rig.create_topic(rig.labels)
    options = {"cwd": rig.folder, "env": os.environ | {"INFERLOG_CONFIG": rig.config()}}
    listening, printed, jobs = (
        iter(map(ports.get, ("8080", "8000", "8765", "8081", "8000"))),
        defaultdict(str),
        {},
    )
    with ExitStack() as running:
        for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
            program, *words = shlex.split(line.removesuffix("&"))
            if program == "kill":
                jobs[next(one for one in jobs if words[0].removeprefix("%?") in one)].terminate()
                wait_until(lambda: any(one.poll() is not None for one in jobs.values()))
            elif not line.endswith("&"):
                done = subprocess.run([*PROGRAMS[program], *words], capture_output=True, text=True, **options)
                assert done.returncode == 0, done.stderr
                printed[words[0]] += done.stdout
            elif words != ["broker"]:
                jobs[line] = process = running.enter_context(
                    subprocess.Popen([*PROGRAMS[program], *words], **options)
                )
                running.callback(process.terminate)
                address = "127.0.0.1", int(next(listening))
                wait_until(lambda: socket.create_connection(address), despite=OSError).close()  # noqa: B023
        wrong = f"http://127.0.0.1:{ports['8765']}/calls?model=churn&answers=wrong"
        shown = wait_until(lambda: (got := urllib3.request("GET", wrong)).status == 200 and got.data.decode())
    assert shown.count("<td>trial</td>") == 50
    assert re.search(r"trial +\d+ +0\.[56]", printed["evaluate"]) and "OK" in printed["verify"]
    assert re.search(r"^ *1 +2,000 +0\.8.*\n *2 +2,000 +(0\.99|1\.0)", printed["evaluate"], re.MULTILINE)
    assert "The candidate is better" in printed["compare"]
