"""The demo's first part: calls, labels and examples go through Kafka, and each is found in the store."""

import json
from datetime import UTC, datetime, timedelta

from inferlog.pipeline.local.broker import free_port
from inferlog.pipeline.local.demo import chats, digits
from inferlog.pipeline.local.demo.customers import (
    DAYS,
    Customers,
    backdated,
    first_model,
    requests_about,
    write_labels,
)
from inferlog.pipeline.local.demo.model import Row, endpoint, read_split, route
from inferlog.pipeline.local.demo.server import Endpoint, post, serving
from inferlog.pipeline.local.demo.shell import Shell, expect, heading, prompt, quote, say

SETTINGS = """\
[models.churn]
layout = "envelope"
drop_fields = ["email"]

[models.support]
scrub = ["email"]
"""


class Traffic:
    """Sends the demo's records and checks what became of them, with a method for each step."""

    def __init__(self, shell: Shell) -> None:
        customers = Customers()
        self.churn_model, self.now = first_model(customers), datetime.now(UTC)
        self._days = {ago: customers.of_day(ago) for ago in reversed(range(DAYS))}
        self._everyone = [one for day in self._days.values() for one in day]
        self._digits = digits.Digits()
        self._uploads, self._examples = self._digits.uploads(), list(self._digits.examples())
        self._chats = chats.Chats(self._digits.picture_of(chats.VOUCHER))
        self._shell = shell
        self._sent = 0  # records on Kafka
        self._failed: set[str] = set()  # the ids of today's calls that the server refused

    def capture(self) -> None:
        heading("Log a model server without changing it")
        say(
            "A plain HTTP server has three models: churn says how likely a customer is to leave, support "
            f"chats with customers, and digits reads pictures of handwritten digits ({digits.CREDIT}). "
            f"The chats are scripted, and only borrow the name and price of {chats.LLM}. "
            "The proxy goes in front of the server, and sends each call to Kafka."
        )
        endpoints: dict[str, Endpoint] = {
            route("1"): endpoint(self.churn_model),
            chats.ROUTE: self._chats.answer,
            digits.ROUTE: self._digits.answer,
        }
        today = requests_about(self._days[0])
        calls = {route("1"): today, chats.ROUTE: self._chats.requests(), digits.ROUTE: self._uploads}
        port = free_port()
        with (
            serving(endpoints) as url,
            self._shell.serving(f"proxy --upstream {url} --port {port} --spool spool", port),
        ):
            for path, requests in calls.items():
                prompt(f"# {len(requests):,} times: POST http://127.0.0.1:{port}{path}")
                statuses = zip(requests, post(port, path, requests), strict=True)
                self._failed |= {call_id for call_id, status in statuses if status != 200}
                self._sent += 2 * len(requests)  # a request and a response
        expect(bool(self._failed) and self._failed < today.keys(), "some calls fail, and only churn's")

    def send_files(self) -> None:
        heading("Add the past, and the right answers")
        say(f"Churn's calls of the {DAYS - 1} days before today come from a file.")
        # Each day's calls come at one time, as today's do; else today would look unusually busy.
        history = [
            event
            for ago in range(DAYS - 1, 0, -1)
            for event in backdated(self.churn_model, self._days[ago], self.now - timedelta(days=ago))
        ]
        self._shell.send("events", "history.jsonl", history)
        say("Who really left is known only afterwards. These labels name the calls by their ids.")
        write_labels(self._shell.folder / "outcomes.csv", self._everyone)
        self._shell.run("send labels outcomes.csv --model churn")
        say("Data that has its labels already, as the digits do, can be sent as training examples.")
        self._shell.send("examples", "examples.jsonl", self._examples)
        self._sent += len(history) + len(self._everyone) + len(self._examples)

    def store(self) -> None:
        heading("Store everything exactly once")
        say("A worker moves the records from Kafka to the store, which is a folder here and could be on S3.")
        self._shell.run("worker --store store --drain")
        text = self._shell.read("cat store/logs")
        lines = {json.loads(line)["id"]: line for line in text.splitlines()}
        rows = {call_id: json.loads(line) for call_id, line in lines.items()}
        ids = {*(one.call_id for one in self._everyone), *self._chats.requests(), *self._uploads}
        expect(text.count("\n") == len(lines) and lines.keys() == ids, "each call is stored once")
        expect(all("error" in rows[one] for one in self._failed), "each failed call is stored with its error")
        expect("@" not in text, "no email address is stored")
        self._check_chats(rows)

        say("Each call is a line of JSON. A rule in inferlog.toml has dropped this customer's email address.")
        shown = next(one.call_id for one in self._days[0] if one.call_id not in self._failed)
        prompt(f"""inferlog cat store/logs | grep '"{shown}"'""")
        quote(lines[shown])

        store = self._shell.folder / "store"
        for call_id, form in self._uploads.items():
            picture = store / rows[call_id]["request"]["image"]["path"]
            expect(picture.is_file() and picture.read_bytes() in form.content, "each picture is stored")
        in_shards = sum(len(read_split(store / "training/digits" / name)[1]) for name in ("train", "test"))
        expect(in_shards == len(self._examples), "each example is in a shard")
        say(
            f"The {len(self._uploads)} uploaded pictures are in store/files. The {in_shards:,} examples are "
            "in store/training, as shards in SageMaker's recordIO-protobuf format."
        )

    def _check_chats(self, rows: dict[str, Row]) -> None:
        for call_id in self._chats.requests():
            outputs, text = rows[call_id]["outputs"], self._chats.reply(call_id)["content"]
            expect(outputs.get("content") == text, "each chat is stored with its answer")
            expect(outputs.get("completion_tokens", 0) > 0, "each chat is stored with its token counts")

    def show_chat(self) -> None:
        heading("Read a chat")
        say("The last answer was streamed word by word. Another rule has replaced the email address.")
        call_id = self._chats.streamed
        shown = self._shell.run(f"show store {call_id} --model support")
        expect(self._chats.reply(call_id)["content"] in shown, "the streamed answer is shown whole")
        expect(any(line.startswith("cost ") for line in shown.splitlines()), "the chat has a price")
        expect("[email]" in shown and chats.EMAIL not in shown, "the email address is replaced")

    def verify(self) -> None:
        heading("Check that nothing was lost or doubled")
        say(f"The demo sent {self._sent:,} records. The proxy makes two of a call: request and answer.")
        found = self._shell.run("verify store --deep")
        expect(f" {self._sent:,} records read" in found, f"the store accounts for all {self._sent:,} records")
        expect(", 0 rejected" in found, "no record is rejected")
