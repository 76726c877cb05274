"""The demo's second part: find what went wrong with the churn model, retrain it, and try two candidates."""

import json
from datetime import datetime, timedelta

from inferlog.pipeline.local.demo.customers import BROKEN_APP, NEW_PLAN, NEW_PLAN_SINCE
from inferlog.pipeline.local.demo.model import Classifier, Model, Row, endpoint, read_split, route
from inferlog.pipeline.local.demo.server import serving
from inferlog.pipeline.local.demo.shell import Shell, expect, heading, prompt, quote, say
from inferlog.pipeline.training.sets.features import load_features


def report(shell: Shell, now: datetime) -> None:
    heading("Ask what changed")
    broken, since = (str(now.date() - timedelta(days=ago)) for ago in (BROKEN_APP, NEW_PLAN_SINCE))
    say(
        f"The simulation has two problems. On {broken} an app sent bad requests, and since {since} some "
        f'customers are on a new plan, "{NEW_PLAN}", which the model has never seen. '
        "The report is told of neither."
    )
    command = "report store churn -o report.html --json"
    prompt(f"inferlog {command} | jq -r '.incidents[].sentence'")
    found = json.loads(shell.read(command))
    quote("\n".join(one["sentence"] for one in found["incidents"]))
    check_report(found, broken, since)


def check_report(found: Row, broken: str, since: str) -> None:
    """Stop the demo unless the report has both problems on their dates, with the new plan's first."""
    kinds = {(one["kind"], one["date"]) for one in found["findings"]}
    expect(("errors", broken) in kinds, "the report finds the failed calls")
    expect(("category", since) in kinds, "the report finds the new plan")
    lead = found["findings"][found["incidents"][0]["findings"][0]]
    expect(
        (lead["kind"], lead["date"], lead["segment"]) == ("accuracy", since, {"request.plan": NEW_PLAN}),
        "the report's first incident is that accuracy fell on the new plan alone",
    )


def retrain(shell: Shell) -> Model:
    """Make a training set from the logged calls, and return a model that is trained on it."""
    heading("Make a training set, and train on it")
    say(
        "The set joins the logged calls with their labels. It warns that it has the incident's rows, "
        "but here those are the ones that the model has to learn from."
    )
    prompt("inferlog dataset store churn --name v2 > channels.json")
    channels, log = shell.read_both("dataset store churn --name v2")
    (shell.folder / "channels.json").write_text(channels)
    quote(log)
    folder = shell.folder / "store/manifests/churn/v2"
    features = load_features(str(folder / "features.json"))
    expect(f"plan={NEW_PLAN}" in features.names, "the training set has the new plan")
    expect("incident" in log, "the training set warns of the incident")
    rows, labels = read_split(folder / "train.manifest")
    model = Classifier(rows, labels)
    say(f"The demo trains version 2 on those {len(rows):,} rows.")
    return lambda row: float(model.scores(features.apply(row))[0, 1])


def compare(shell: Shell, current: Model, retrained: Model) -> None:
    def with_bug(row: Row) -> float:
        return retrained(row | {"logins": row["tickets"], "tickets": row["logins"]})

    versions = {"1": current, "2": retrained, "3": with_bug}
    with serving({route(name): endpoint(model) for name, model in versions.items()}) as url:

        def command(version: str) -> str:
            servers = f"--candidate {url}{route(version)} --against {url}{route('1')}"
            return f"compare store churn {servers} --trained-on v2 --limit 500"

        heading("See whether the new model is safe to ship")
        say("Versions 1 and 2 both get logged calls that version 2 was not trained on.")
        expect("The candidate is better" in shell.run(command("2")), "version 2 is better")

        heading("Stop a bad release")
        say(
            "Version 3 is the same model behind a server with a bug: it swaps two inputs, a customer's "
            "logins and support tickets. Every call still gets an answer."
        )
        found = shell.run(command("3"), status=1)
        expect("The candidate is worse" in found, "version 3 is worse")
        expect("The candidate failed none" in found, "version 3 answers every call")
        say("The command exited with status 1, which would stop the release in CI.")
