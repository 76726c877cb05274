"""The loop: from a model server's calls to a better model. Each step checks what it claims."""

import json
from datetime import UTC, datetime, timedelta

from inferlog.pipeline.local.broker import free_port
from inferlog.pipeline.local.demo import traffic
from inferlog.pipeline.local.demo.customers import (
    BROKEN_APP,
    DAYS,
    NEW_PLAN,
    NEW_PLAN_SINCE,
    Customer,
    Customers,
    first_model,
)
from inferlog.pipeline.local.demo.model import Classifier, read_split
from inferlog.pipeline.local.demo.server import route, serving
from inferlog.pipeline.local.demo.shell import DRAIN, Shell, expect, heading, prompt, quote, say
from inferlog.pipeline.training.sets.features import load_features

SETTINGS = '[models.churn]\nlayout = "envelope"\ndrop_fields = ["email"]\n'


class Churn:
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
            for event in traffic.backdated(self._versions["1"], self._days[ago], self._day(ago))
        ]
        traffic.write_jsonl(self._shell.folder / "history.jsonl", history)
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
        self._label("outcomes.csv", self._everyone)

    def report(self) -> None:
        heading("Ask what changed")
        broken, since = (self._day(ago).date().isoformat() for ago in (BROKEN_APP, NEW_PLAN_SINCE))
        say(
            f"Two changes were planted: on {broken} an app sent bad requests, and since {since} there is "
            f'a plan "{NEW_PLAN}", which the model has never seen. The report is told of neither.'
        )
        command = "report store churn -o report.html --json"
        prompt(f"inferlog {command} | jq -r '.findings[].sentence'")
        findings = json.loads(self._shell.read(command))["findings"]
        quote("\n".join(one["sentence"] for one in findings))
        kinds = {(one["kind"], one["date"]) for one in findings}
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
        heading("See whether it is better")
        since, new = datetime.now(UTC), self._customers.of_day(0)
        self._serve(new)
        say(f"Both versions answered {len(new):,} new customers, through the proxy.")
        self._label("new-outcomes.csv", new)
        command = f"evaluate store churn --by model_version --since {since:%Y-%m-%dT%H:%M:%S}"
        table = [line.split() for line in self._shell.run(command).splitlines()]
        names = next(cells for cells in table if "accuracy" in cells)
        old, better = (
            dict(zip(names, cells, strict=True)) for cells in table if cells and cells[0] in self._versions
        )
        before, after = float(old["accuracy"]), float(better["accuracy"])
        expect(old["rows"] == better["rows"], "both versions are judged on the same customers")
        expect(after > before, "version 2 is better")
        say(f"Accuracy went from {before:.1%} to {after:.1%}.")

    def _serve(self, customers: list[Customer]) -> list[int]:
        """Asks each version about each customer. A proxy that has stopped has sent all to Kafka."""
        port, statuses = free_port(), []
        with (
            serving(self._versions) as url,
            self._shell.serving(f"proxy --upstream {url} --port {port}", port),
        ):
            for version in self._versions:
                prompt(f"# {len(customers):,} times: POST http://127.0.0.1:{port}{route(version)}")
                statuses += traffic.call(port, version, customers)
        self.sent += 2 * len(statuses)  # a request and a response
        return statuses

    def _label(self, name: str, customers: list[Customer]) -> None:
        traffic.write_labels(self._shell.folder / name, customers)
        self._shell.run(f"send labels {name} --model churn")
        self.sent += len(customers)
        self._shell.run(DRAIN)

    def _day(self, ago: int) -> datetime:
        """Each day's calls come at one time, as today's do; else today would look unusually busy."""
        return self._now - timedelta(days=ago)
