"""Starts Kafka, and tells the demo's story from a model server's calls to a better model.

Each step checks what it claims.
"""

import shlex
import shutil
import tempfile
from pathlib import Path

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.local.broker import Broker, free_port
from inferlog.pipeline.local.demo.improving import compare, report, retrain
from inferlog.pipeline.local.demo.shell import Shell, heading, program, say, suggest
from inferlog.pipeline.local.demo.traffic import SETTINGS, Traffic
from inferlog.pipeline.tables.extra import has_extra

_MARKER = ".made-by-inferlog-demo"


def run_demo(folder: Path) -> None:
    _empty(folder)
    heading("From a model server's calls to a better model")
    say("The customers and their traffic are simulated. Kafka, the commands and their results are real.")
    say("Starting Apache Kafka, as `inferlog broker` does.")
    with (
        tempfile.TemporaryDirectory(prefix="inferlog-") as data,
        Broker(Path(data), free_port(), 1, short_lived=True) as broker,
    ):
        (folder / "inferlog.toml").write_text(SETTINGS)
        shell = Shell(folder, INFERLOG_BROKER=broker.address, INFERLOG_CONFIG="inferlog.toml")
        traffic = Traffic(shell)
        traffic.capture()
        traffic.send_files()
        traffic.store()
        if has_extra():
            traffic.show_chat()
            report(shell, traffic.now)
            compare(shell, traffic.churn_model, retrain(shell))
        traffic.verify()
    heading("Next")
    if has_extra():
        say(
            f"The report is {folder / 'report.html'}. To see the calls, chats and pictures in a browser, run:"
        )
        suggest(f"{program()} ui {shlex.quote(str(folder / 'store'))}")
    else:
        say(
            "The report, the better model and the view in a browser need more libraries. "
            "Install them, and run the demo again:"
        )
        suggest("pip install 'inferlog[tables]'")


def _empty(folder: Path) -> None:
    """Each run has a new Kafka, whose topics the last run's journals don't describe."""
    folder.mkdir(exist_ok=True)
    if any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise SetupError(f"{folder} holds files that the demo did not make; run it from another folder")
    (folder / _MARKER).touch()
    shutil.rmtree(folder / "store", ignore_errors=True)
    (folder / "report.html").unlink(missing_ok=True)
