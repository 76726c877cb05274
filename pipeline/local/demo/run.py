"""Starts Kafka, runs the demo's two stories, and checks the store that they leave.

The first leads from a model server's calls to a better model. In the second, a server writes to Kafka itself.
Each step checks what it claims.
"""

import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from importlib.resources import as_file, files
from pathlib import Path

import numpy as np

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.local.broker import Broker, free_port
from inferlog.pipeline.local.demo.customers import (
    BROKEN_APP,
    DAYS,
    NEW_PLAN,
    NEW_PLAN_SINCE,
    Customer,
    Customers,
    backdated,
    call,
    first_model,
    write_jsonl,
    write_labels,
)
from inferlog.pipeline.local.demo.model import Classifier, Row, read_split, route, serving
from inferlog.pipeline.local.demo.shell import DRAIN, Shell, expect, heading, prompt, quote, say
from inferlog.pipeline.tables.extra import has_extra
from inferlog.pipeline.training.sets.features import load_features
from inferlog.schemas.tensor import Array

_MARKER = ".made-by-inferlog-demo"
SETTINGS = '[models.churn]\nlayout = "envelope"\ndrop_fields = ["email"]\n'
_DIGIT_FILES = ("events.jsonl", "examples.jsonl")
_CREDIT = "by E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0"
_CALL_SIZES = (1, 1, 1, 4)
_FIRST_IMAGES = 100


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
        _log_digits(shell)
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
    sent = churn_records + sum(len((shell.folder / name).read_bytes().splitlines()) for name in _DIGIT_FILES)
    expect(f" {sent:,} records read" in found, f"the store accounts for all {sent:,} records")
    expect(", 1 rejected" in found, "only the request that was cut on purpose is rejected")
    say(f"The demo sent {sent:,} records. The one rejected is the cut request, kept in store/dead-letters.")


class Churn:
    """The first story, a method for each step."""

    def __init__(self, shell: Shell) -> None:
        self.sent = 0  # records on Kafka
        self._shell, self._now = shell, datetime.now(UTC)
        self._customers = Customers()
        self._versions = {"1": first_model(self._customers)}
        self._days = {ago: self._customers.of_day(ago) for ago in reversed(range(DAYS))}
        self._everyone = [one for day in self._days.values() for one in day]

    def capture(self) -> None:
        heading("Log a model server without changing it")
        say("A plain HTTP server says how likely a customer is to leave. The proxy goes in front of it.")
        failed = sum(status != 200 for status in self._serve(self._days[0]))
        expect(failed > 0, "some calls fail")
        say(f"Today's {len(self._days[0]):,} calls went through it, and the server refused {failed}.")
        say(f"The {DAYS - 1} days before are sent as backdated events, with the same model's answers.")
        history = [
            event
            for ago in range(DAYS - 1, 0, -1)
            for event in backdated(self._versions["1"], self._days[ago], self._day(ago))
        ]
        write_jsonl(self._shell.folder / "history.jsonl", history)
        self._shell.run("send events history.jsonl")
        self.sent += len(history)
        self._shell.run(DRAIN)

        say("A call and a failed one, as stored. A rule in inferlog.toml has dropped each customer's email.")
        text = self._shell.read("cat store/logs/churn")
        lines = {json.loads(line)["id"]: line for line in text.splitlines()}
        expect(
            text.count("\n") == len(lines) and lines.keys() == {one.call_id for one in self._everyone},
            "each call is stored once",
        )
        expect("@" not in text, "no email is stored")
        today = [lines[one.call_id] for one in self._days[0]]
        errors = [line for line in today if "error" in json.loads(line)]
        expect(len(errors) == failed, "each failed call is stored with its error")
        shown = [next(line for line in today if line not in errors), errors[0]]
        ids = " ".join(f"""-e '"{json.loads(line)["id"]}"'""" for line in shown)
        prompt(f"inferlog cat store/logs/churn | grep {ids}")
        quote("\n".join(line for line in lines.values() if line in shown))

    def label(self) -> None:
        heading("Labels come later")
        say("Who really left is known only afterwards. A CSV file ties that to the calls' ids.")
        write_labels(self._shell.folder / "outcomes.csv", self._everyone)
        self._shell.run("send labels outcomes.csv --model churn")
        self.sent += len(self._everyone)
        self._shell.run(DRAIN)

    def report(self) -> None:
        heading("Ask what changed")
        broken, since = (self._day(ago).date().isoformat() for ago in (BROKEN_APP, NEW_PLAN_SINCE))
        say(
            f"Two changes were planted: on {broken} an app sent bad requests, and since {since} there is "
            f'a plan "{NEW_PLAN}", which the model has never seen. The report is told of neither.'
        )
        command = "report store churn -o report.html --json"
        prompt(f"inferlog {command} | jq -r '.incidents[].sentence'")
        report = json.loads(self._shell.read(command))
        quote("\n".join(one["sentence"] for one in report["incidents"]))
        kinds = {(one["kind"], one["date"]) for one in report["findings"]}
        expect(("errors", broken) in kinds, "the report finds the failed calls")
        expect(("category", since) in kinds, "the report finds the new plan")
        expect(("accuracy", since) in kinds, "the report finds that accuracy fell")

    def retrain(self) -> None:
        heading("Make a training set, and train on it")
        prompt("inferlog dataset store churn --name v2 > channels.json")
        channels, log = self._shell.read_both("dataset store churn --name v2")
        (self._shell.folder / "channels.json").write_text(channels)
        quote(log)
        folder = self._shell.folder / "store/manifests/churn/v2"
        features = load_features(str(folder / "features.json"))
        expect(f"plan={NEW_PLAN}" in features.names, "the training set has the new plan")
        rows, labels = read_split(folder / "train.manifest")
        model = Classifier(rows, labels)
        self._versions["2"] = lambda row: float(model.scores(features.apply(row))[0, 1])
        say(f"Version 2 is fitted to those {len(rows):,} rows, and served with the set's own features.json.")

    def compare(self) -> None:
        heading("See whether it is safe to ship")
        say(
            "Version 2 gets the logged calls that it was not trained on. Version 1 is asked again too, "
            "since the logged requests lack the email that it first saw."
        )
        with serving(self._versions) as url:
            servers = f"--candidate {url}{route('2')} --against {url}{route('1')}"
            found = self._shell.run(f"compare store churn {servers} --trained-on v2")
        expect("The candidate is better" in found, "version 2 is better")

    def _serve(self, customers: list[Customer]) -> list[int]:
        """Ask version 1 about each customer. Return the statuses once the proxy has sent all to Kafka."""
        port = free_port()
        with (
            serving(self._versions) as url,
            self._shell.serving(f"proxy --upstream {url} --port {port} --spool spool", port),
        ):
            prompt(f"# {len(customers):,} times: POST http://127.0.0.1:{port}{route('1')}")
            statuses = call(port, "1", customers)
        self.sent += 2 * len(statuses)  # a request and a response
        return statuses

    def _day(self, ago: int) -> datetime:
        """Each day's calls come at one time, as today's do; else today would look unusually busy."""
        return self._now - timedelta(days=ago)


def _log_digits(shell: Shell) -> None:
    heading("A server can also write to Kafka itself")
    say(f"This one reads handwritten digits ({_CREDIT}).")
    say("It sends an event for each call, one of them cut on purpose, and each image as a training example.")
    with as_file(files(__package__) / "digits.csv.gz") as path:
        table = np.loadtxt(path, np.int64, delimiter=",")
    images, digits = table[:, :-1], table[:, -1]
    served = Classifier(images[:_FIRST_IMAGES], digits[:_FIRST_IMAGES])
    images, digits = images[_FIRST_IMAGES:], digits[_FIRST_IMAGES:]
    for name, values in zip(_DIGIT_FILES, (_events(served, images), _examples(images, digits)), strict=True):
        write_jsonl(shell.folder / name, values)
        shell.run(f"send {name.removesuffix('.jsonl')} {name}")
    shell.run(DRAIN)

    say("Its calls are logged in the flat format of viant/mly. A single call and a batch, shortened:")
    prompt("inferlog cat store/logs/digits")
    lines = shell.read("cat store/logs/digits").splitlines()
    rows = sum(json.loads(line).get("batch_size", 1) for line in lines)
    expect(rows == len(images), "each image's call is logged")
    for line in (lines[0], next(line for line in lines if '"batch_size"' in line)):
        quote(f"{line[:24]}…{line[line.rindex(']', 0, line.index('eval_duration')) - 4 :]}")

    train, test = (read_split(shell.folder / "store/training/digits" / name) for name in ("train", "test"))
    before, after = served.accuracy(*test), Classifier(*train).accuracy(*test)
    expect(len(train[1]) + len(test[1]) == len(images), "each example is in a shard")
    expect(after > before, "more examples make a better model")
    say(
        f"The examples are SageMaker recordIO-protobuf shards in store/training. Training on "
        f"{len(train[1]):,} of them, in place of {_FIRST_IMAGES} images, lifts accuracy on the other "
        f"{len(test[1])} from {before:.1%} to {after:.1%}."
    )


def _events(model: Classifier, images: Array) -> Iterator[Row]:
    """Yield single and batched calls over all the images, and last a broken one, to show a dead letter."""
    start, sizes = 0, itertools.cycle(_CALL_SIZES)
    while len(rows := images[start : start + next(sizes)]):
        began = time.perf_counter_ns()
        scores = model.scores(rows)
        duration_us = (time.perf_counter_ns() - began) // 1000
        pixels = rows.tolist()
        request = {"pixels": pixels, "batch_size": len(rows)} if len(rows) > 1 else {"pixels": pixels[0]}
        yield {
            "model": "digits",
            "id": f"call-{start}",
            "request": request,
            "outputs": {
                "digit": scores.argmax(axis=1, keepdims=True).tolist(),
                "confidence": scores.max(axis=1, keepdims=True).round(4).tolist(),
            },
            "eval_duration_us": duration_us,
        }
        start += len(rows)
    yield {"model": "digits", "request": '{"pixels": [0, 0, 5', "outputs": {}}


def _examples(images: Array, digits: Array) -> Iterator[Row]:
    for number, (image, digit) in enumerate(zip(images.tolist(), digits.tolist(), strict=True)):
        split = "train" if number % 5 else "test"
        yield (
            {"dataset": "digits", "id": f"image-{number}", "split": split, "features": image, "label": digit}
        )
