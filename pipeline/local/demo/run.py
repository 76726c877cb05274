"""Starts Kafka, runs the demo's two stories, and checks the store that they leave."""

import shutil
import tempfile
from pathlib import Path

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.local.broker import Broker, free_port
from inferlog.pipeline.local.demo import digits
from inferlog.pipeline.local.demo.churn import SETTINGS, Churn
from inferlog.pipeline.local.demo.shell import Shell, expect, heading, say
from inferlog.pipeline.tables.extra import has_extra

_MARKER = ".made-by-inferlog-demo"


def run_demo(folder: Path) -> None:
    _empty(folder)
    heading("The whole loop, from a model server's calls to a better model")
    say("The customers and their traffic are simulated. Kafka, the commands and their results are real.")
    say("Starting Apache Kafka, as `inferlog broker` does.")
    with (
        tempfile.TemporaryDirectory(prefix="inferlog-") as data,
        Broker(Path(data), free_port(), 1, short_lived=True) as broker,
    ):
        (folder / "inferlog.toml").write_text(SETTINGS)
        shell = Shell(folder, INFERLOG_BROKER=broker.address, INFERLOG_CONFIG="inferlog.toml")
        churn = Churn(shell)
        churn.capture()
        churn.label()
        if has_extra():
            churn.report()
            churn.retrain()
            churn.compare()
        digits.log_and_train(shell)
        _verify(shell, churn.sent)
    heading("Next")
    if has_extra():
        say(f"Open {folder / 'report.html'} in a browser, or ask your own question:")
        say(f'  inferlog query {folder}/store "SELECT request.plan, avg(outputs.risk) FROM churn GROUP BY 1"')
    else:
        say("The report, the training set and the better model were left out, since they need an extra.")
        say("Run the demo again after: pip install 'inferlog[tables]'")


def _empty(folder: Path) -> None:
    """Each run has a new Kafka, whose topics the last run's journals don't describe."""
    folder.mkdir(exist_ok=True)
    if any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise SetupError(f"{folder} holds files that the demo did not make; run it from another folder")
    (folder / _MARKER).touch()
    shutil.rmtree(folder / "store", ignore_errors=True)
    (folder / "report.html").unlink(missing_ok=True)


def _verify(shell: Shell, churn_records: int) -> None:
    heading("Check that nothing was lost or doubled")
    found = shell.run("verify store --deep")
    sent = churn_records + sum(len((shell.folder / name).read_bytes().splitlines()) for name in digits.FILES)
    expect(f" {sent:,} records read" in found, f"the store accounts for all {sent:,} records")
    expect(", 1 rejected" in found, "only the request that was cut on purpose is rejected")
    say(f"The demo sent {sent:,} records. The one rejected is the cut request, kept in store/dead-letters.")
