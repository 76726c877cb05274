"""What reaches a server, and what is made of its answers."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from inferlog.pipeline.capture.grpc_calls import MODEL_INFER
from inferlog.pipeline.compare import replay
from inferlog.pipeline.compare.servers import Address
from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.local.broker import free_port
from tests.agents.logs.running import Captured, half_records, shape_call
from tests.agents.logs.test_envelope import PEOPLE, REQUESTS, RISKS, tensors
from tests.agents.logs.test_planted import protobuf
from tests.llm.calls import CASES, response_of, sse
from tests.pipeline import rankers
from tests.pipeline.compare.models import Compared, Customers, Reply, serving
from tests.pipeline.tables.stores import event
from tests.pipeline.test_forms import MORE, PNG, upload


@pytest.fixture(scope="module")
def scores():
    return Customers(400).scores(1)


@pytest.fixture(scope="module")
def logs(tmp_path_factory, scores):
    return Customers(400).store(tmp_path_factory.mktemp("store"), scores, is_labelled=False)


@pytest.fixture
def same(scores):
    return lambda request: {"y": scores[request.json["n"]]}


def asked(server):
    return [request.json["n"] for request in server.seen]


@pytest.mark.parametrize("layout", ["envelope", "mly"])
def test_each_form_reaches_its_route_as_it_was_sent(tmp_path, layout):
    makers = REQUESTS | {name: make for name, make in MORE.items() if name != "protobuf"}
    calls = {name: (make(PEOPLE), {"predictions": RISKS}) for name, make in makers.items()}
    calls |= {
        f"ranker {name}": make(list("abc"), [("c", 0.9), ("a", 0.5)])[:2]
        for name, make in rankers.FORMS.items()
    }
    calls["numbered"] = {"dataframe_split": {"columns": [0, 1], "data": [[1, 2]]}}, {"risk": 1}
    # A table has no null and no order of keys, and one type for a column.
    calls["exact"] = {"z": None, "rate": 3, "plan": [], "age": {"b": 1, "a": 2.0}}, {"risk": 1}
    logs = Compared(tmp_path, models={"m": {"layout": layout}})
    routes = {f"/{n}": pair for n, pair in enumerate(calls.values())}
    logs.commit(
        record for route, pair in routes.items() for record in half_records(*pair, 200, id=route, route=route)
    )
    before = logs.contents()
    found = logs.replay(lambda request: routes[request.path][1])
    assert (found["calls"], found["failed"], found["agreement"]) == (len(routes), 0, 1), found
    assert logs.contents() == before
    for request in logs.server.seen:
        sent, answer = routes.pop(request.path)
        again = Captured(request.data, request.headers["content-type"])
        old, new = ([line["request"] for line in shape_call(one, answer)] for one in (sent, again))
        assert old == new
        if sent in (calls["exact"][0], calls["numbered"][0]):
            assert request.data == json.dumps(sent, separators=(",", ":")).encode()
    assert not routes


def test_events_go_to_the_url_itself_and_a_batch_is_sent_whole_for_a_part_of_it(tmp_path):
    events = [
        event({"x": [n, n + 1], "site": "a"}, {"y": [[n * 0.5], [n * 0.5 + 0.5]]}, id=n, batch_size=2)
        for n in range(20)
    ]
    logs = Compared(tmp_path).commit([*events, event({"x": 7, "site": "a"}, {"y": [[3.5]]}, id="single")])

    def halves(request):
        x = request.json["x"]
        return {"score": [one / 2 for one in x] if type(x) is list else x / 2}

    with serving(halves) as server:
        found = logs.compare("--candidate", f"{server.url}/score?key=k", "--where", "request.x % 2 = 1")
    assert (found["calls"], found["rows"], found["failed"], found["agreement"]) == (21, 21, 0, 1)
    assert {request.path for request in server.seen} == {"/score?key=k"}
    assert {"x": [0, 1], "site": "a"} in [request.json for request in server.seen]


@pytest.mark.parametrize(
    ("path", "route", "expected"),
    [
        ("", "/v1/chat", "/v1/chat"),
        ("/v1", "/v1/chat", "/v1/chat"),
        ("/next/", "/v1/chat", "/next/v1/chat"),
        ("/v2/models/new/infer", "/v2/models/old/infer", "/v2/models/new/infer"),
        ("/score/", "", "/score/"),
        ("", "", "/"),
        ("", "//other.test/a", "/other.test/a"),
        ("", "@other.test/a b\r\n#é?x=1", "/@other.test/a%20b%0D%0A%23%C3%A9?x=1"),
        ("", "http://other.test/", "/http://other.test/"),
    ],
)
def test_a_route_can_choose_a_path_and_never_a_host(path, route, expected):
    assert Address.parse("--candidate", f"http://127.0.0.1:1{path}", []).path_for(route) == expected


def test_a_call_whose_file_is_gone_or_whose_route_leaves_the_path_is_not_sent(tmp_path):
    logs = Compared(tmp_path).capture(
        (upload(image=("a.png", PNG + end)), {"y": 1}) for end in (b"", b"1", b"2")
    )
    [_, (gone,), (changed,)] = logs.sql("SELECT request.image.path FROM m ORDER BY id")
    logs.store.delete(gone)
    logs.store.write(changed, b"another")
    logs.capture([({"x": 1}, {"y": 1})], 3, route="/a/%2e%2e/admin")
    found = logs.replay(lambda request: {"y": 1})
    assert found["left_out"] == {"unwritable": 2, "odd_route": 1}
    assert [PNG in request.data for request in logs.server.seen] == [True]


def test_the_sample_is_the_same_in_each_run_and_four_calls_go_at_a_time(logs, same):
    together, lock, counts = threading.Barrier(4, timeout=20), threading.Lock(), Counter()

    def answer(request):
        with lock:
            counts["now"] += 1
            counts["most"], number = max(counts["most"], counts["now"]), len(server.seen)
        if number > 1:
            together.wait()
        with lock:
            counts["now"] -= 1
        return same(request)

    with serving(answer) as server:
        found = logs.compare("--candidate", server.url, "--limit", 41)
    assert (found["calls"], found["failed"], counts["most"], found["verdict"]) == (41, 0, 4, "unknown")
    assert logs.replay(same, "--limit", 41, "--concurrency", 1)["latency"]["candidate"]["median_ms"] > 0
    assert sorted(asked(server)) == sorted(asked(logs.server)) and max(asked(server)) > 300


@pytest.mark.parametrize(
    ("reply", "most", "words"),
    [
        (Reply(503), 12, "503 Service Unavailable"),
        (Reply(404), 12, "at /predict. --candidate-model"),
        (Reply(401, {"error": "bad key hunter2hunter2"}), 12, "--header gives it a login"),
        (Reply(200, {"y": 1}, {"X-Inferlog-Id": "7"}), 1, "the replay would enter the logs"),
        (Reply(429, b"", {"retry-after": "0"}), 9, "keeps answering 429"),
        (Reply(200, b"<!DOCTYPE html><p>Log in</p>"), 12, "a web page"),
        (None, 24, "the server hung up"),
    ],
)
def test_it_stops_early_at_a_server_that_cannot_be_used(logs, reply, most, words):
    with serving(lambda request: reply) as server, pytest.raises(SetupError, match=words) as error:
        logs.compare("--candidate", f"{server.url}?key=hunter2hunter2", "--limit", 60)
    assert len(server.seen) <= most and "hunter2" not in str(error.value)


def test_it_follows_no_redirect_and_no_proxy_of_the_environment(logs, same, monkeypatch):
    with serving(same) as other:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(SetupError, match="Redirects are not followed"):
            logs.replay(
                lambda request: Reply(307, b"", {"location": other.url + request.path}), "--limit", 20
            )
    assert not other.seen


def test_it_stops_when_the_candidate_is_down_or_goes_down(logs, same):
    with pytest.raises(SetupError, match=r"3 calls in a row did not reach .*no connection"):
        logs.compare("--candidate", f"http://127.0.0.1:{free_port()}", "--limit", 3)
    with pytest.raises(SetupError, match=r"stopped after \d+ answers"):
        logs.replay(lambda request: same(request) if len(logs.server.seen) < 50 else Reply(502))
    assert len(logs.server.seen) < 80


def test_a_candidate_that_refuses_everything_is_worse_after_a_few_calls(logs):
    found = logs.replay(lambda request: Reply(422, {"detail": "no such field"}))
    assert found["verdict"] == "worse" and found["failures"] == {"422 Unprocessable Content": found["calls"]}
    assert 50 <= found["calls"] < 55 and found["left_out"] == {"not_sent": 400 - found["calls"]}


def test_each_kind_of_failure_counts_and_is_in_the_differences_without_the_login(
    logs, same, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOKEN", "hunter2hunter2")
    done = threading.Event()
    odd = {
        1: lambda request: Reply(500, {"error": f"no, {request.headers['authorization']}"}),
        2: lambda request: done.wait(30),
        3: lambda request: None,
        4: lambda request: {"other": 1},
        5: lambda request: {"y": "high"},
        6: lambda request: {"y": 1 - same(request)["y"]},
    }
    path = tmp_path / "differences.jsonl"
    flags = ["--header", "Authorization: Bearer $TOKEN", "--timeout", 1.5, "--differences", path]
    found = logs.replay(
        lambda request: odd.get(request.json["n"], same)(request), *flags, "--where", "request.n < 40"
    )
    done.set()
    assert found["verdict"] == "worse" and found["agreement"] == pytest.approx(34 / 35)
    assert {line["id"]: line["error"] for line in map(json.loads, path.read_text().splitlines())} == {
        "c1": "500 Internal Server Error: no, Bearer [secret]",
        "c2": "no answer within --timeout",
        "c3": "the server hung up",
        "c4": "no usable output",
        "c5": "no usable output",
        "c6": None,
    }
    assert "hunter2" not in json.dumps(found)


def test_one_failure_is_worse_if_it_repeats_and_else_may_be_chance(logs, same):
    found = logs.replay(lambda request: Reply(500) if request.json["n"] == 7 else same(request))
    assert (found["verdict"], found["failed"]) == ("worse", 1)
    found = logs.replay(
        lambda request: (
            Reply(500)
            if asked(logs.server)[-1:] == [7] and asked(logs.server).count(7) == 1
            else same(request)
        ),
        "--concurrency",
        1,
    )
    assert (found["verdict"], found["failed"]) == ("same", 1) and "may be chance" in found["notes"][0]


def test_a_429_holds_back_all_calls_and_is_no_failure(logs, same, monkeypatch):
    clock, slept = [0.0], replay.asyncio.sleep

    async def sleep(seconds):
        clock[0] += seconds
        await slept(0)

    monkeypatch.setattr(replay, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(replay.asyncio, "sleep", sleep)
    times, busy = [], {2: Reply(429), 3: Reply(429), 5: Reply(429, b"", {"Retry-After": "7"})}

    def answer(request):
        times.append(clock[0])
        return busy.get(len(times)) or same(request)

    found = logs.replay(answer, "--limit", 5, "--concurrency", 1, "--rate", 8)
    assert (found["calls"], found["failed"]) == (5, 0)
    assert times == [0, 0.125, 0.375, 0.875, 1, 8, 8.125, 8.25]


def test_against_asks_the_current_model_again_with_a_login_of_its_own(logs, scores, same):
    def restless(request):
        n = request.json["n"]
        return Reply(500) if n < 3 else {"y": 1 - scores[n] if n % 4 == 0 else scores[n]}

    with serving(restless) as current:
        found = logs.replay(
            restless, "--against", current.url, "--header", "key: new", "--against-header", "key: old"
        )
    assert (found["verdict"], found["failed"], found["left_out"]) == ("same", 0, {"current_failed": 3})
    assert found["self_agreement"] == pytest.approx(0.75, abs=0.01) and all(found["latency"].values())
    assert [{one.headers["key"] for one in server.seen} for server in (current, logs.server)] == [
        {"old"},
        {"new"},
    ]


def test_tensors_go_over_grpc_or_http_whichever_way_they_were_logged(tmp_path):
    answer, seen = protobuf(6, RISKS), []
    logs = Compared(tmp_path).capture([(protobuf(7, PEOPLE), answer)], route=MODEL_INFER)
    logs.capture([({"inputs": tensors(PEOPLE)}, answer)], 1, route="/v2/models/old/versions/3/infer")

    def infer(request, context):
        seen.append(request)
        if dict(context.invocation_metadata()).get("proxied"):
            context.set_trailing_metadata([("x-inferlog-id", "1")])
        return answer

    handlers = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(MODEL_INFER.split("/")[1], handlers)]
    )
    url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        found = [logs.compare("--candidate", url, "--candidate-model", "new")]
        with pytest.raises(SetupError, match="x-inferlog-id"):
            logs.compare("--candidate", url, "--header", "Proxied: yes")
    finally:
        server.stop(None)
    found.append(logs.replay(lambda request: answer, "--candidate-model", "new"))
    assert [(one["calls"], one["failed"], one["agreement"]) for one in found] == [(2, 0, 1)] * 2
    assert [request.path for request in logs.server.seen] == ["/v2/models/new/infer"] * 2
    assert all(request.startswith(b"\x0a\x03new") for request in seen[:2])
    for request in (*seen, *(request.data for request in logs.server.seen)):
        rows = [line["request"] for line in shape_call(Captured(request), answer)]
        assert [row | {"age": int(row["age"])} for row in rows] == PEOPLE


def test_every_providers_answer_is_read_as_the_worker_reads_it(tmp_path):
    cases = {f"/{n}{case['path']}": case for n, case in enumerate(CASES.values())}
    logs = Compared(tmp_path).commit(
        record
        for route, case in cases.items()
        for record in half_records(case["request"], response_of(case), case["status"], id=route, route=route)
    )
    found = logs.replay(lambda request: response_of(cases[request.path]))
    assert (found["calls"], found["failed"], found["agreement"]) == (16, 0, 1)
    assert all(
        one["current"] == pytest.approx(one["candidate"])
        for name, one in found["llm"].items()
        if name != "first_token"
    )
    assert found["llm"]["first_token"]["candidate"]["median_ms"] > 0


def test_chats_are_compared_by_tokens_cost_tool_calls_and_json(tmp_path):
    def chat(model, text=None, arguments=None, tokens=10):
        calls = arguments and [
            {"index": 0, "id": model, "type": "function", "function": {"name": "f", "arguments": arguments}}
        ]
        choice = {"index": 0, "delta": {"content": text, "tool_calls": calls}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 100, "completion_tokens": tokens}
        return Captured(sse([{"model": model, "choices": [choice], "usage": usage}]), "text/event-stream")

    old = [{"arguments": '{"a":1,"b":2}'}] * 2 + [{"text": '{"a": 1}'}] * 2 + [{"text": "Hello"}] * 2
    new = [
        {"arguments": '{"b": 2, "a": 1.0}'},
        {"arguments": '{"a":3}'},
        {"text": '{"a":1}'},
        {"text": '{"a":'},
    ]
    new += [{"text": "Hello "}, {"text": "Hi"}]
    requests = [
        {"model": "old", "stream": True, "messages": [{"role": "user", "content": str(n)}]} for n in range(6)
    ]
    logs = Compared(tmp_path / "store").capture(
        zip(requests, (chat("old", **one) for one in old), strict=True)
    )
    logs.label_each(["good"] * 6)
    (config := tmp_path / "prices.toml").write_text(
        "[prices]\nold = {input = 1, output = 10}\nnew = {input = 2, output = 10}"
    )

    def answer(request):
        return chat(request.json["model"], **new[int(request.json["messages"][0]["content"])], tokens=30)

    found = logs.replay(answer, "--candidate-model", "new", "--config", config)
    assert (found["verdict"], found["agreement"], found["metrics"]) == ("unknown", 0.5, {})
    assert {name: list(one.values()) for name, one in found["llm"].items() if name != "first_token"} == {
        "prompt_tokens": [100, 100],
        "completion_tokens": [10, 30],
        "cost": pytest.approx([200e-6, 500e-6]),
        "tool_calls": pytest.approx([1 / 3, 1 / 3, 0.5]),
        "valid_json": pytest.approx([1 / 3, 1 / 6, 0.5]),
    }


def test_an_outage_in_the_logs_is_no_excuse_for_failures_that_repeat(tmp_path):
    pairs = [({"plan": "gold" if n % 10 == 0 else "free"}, {"y": 1}) for n in range(300)]
    logs = Compared(tmp_path).capture(pairs).capture(pairs[:60], 300, http_status=503)
    found = logs.replay(lambda request: Reply(500) if request.json["plan"] == "gold" else {"y": 1})
    assert (found["verdict"], found["failed"]) == ("worse", 30)
    assert found["sentence"].endswith('nearly all where plan is "gold".')


def test_two_servers_that_answer_200_with_an_error_are_not_the_same(logs):
    with (
        serving(lambda request: {"error": "no model"}) as both,
        pytest.raises(SetupError, match="failed all 5"),
    ):
        logs.compare("--candidate", both.url, "--against", both.url, "--limit", 5)


def test_an_output_beside_the_judged_one_counts_too(tmp_path):
    answer = {"risk": 0.25, "action": "keep", "reason": "none", "api_key": "hunter2hunter2"}
    logs = Compared(tmp_path).capture(({"x": n}, answer) for n in range(30))
    changed = {"risk": 0.25, "action": "drop", "api_key": "hunter2hunter2"}
    found = logs.replay(lambda request: changed, "--output", "risk", "--tolerance", 0.1)
    assert (found["verdict"], found["agreement"], found["outputs"]["outputs.api_key"]["agreement"]) == (
        "unknown",
        1,
        1,
    )
    assert found["sentence"].endswith("no outputs.reason and outputs.action agrees in only 0% of the rows.")


def test_a_ranker_that_serves_the_same_scores_worst_first_is_not_the_same(tmp_path):
    best = [("c", 0.9), ("b", 0.5), ("a", 0.1)]
    request, answer, _ = rankers.FORMS["items"](list("abc"), best)
    logs = Compared(tmp_path).capture([(request, answer)] * 30)
    found = logs.replay(
        lambda _: {"results": rankers.results(best[::-1])}, "--task", "ranking", "--tolerance", 0.1
    )
    assert found["verdict"] == "unknown" and "outputs.rank agrees in only 33%" in found["sentence"]


def test_a_list_of_another_length_is_a_failure_and_a_skipped_output_is_named(tmp_path):
    logs = Compared(tmp_path).capture(({"x": n}, {"y": [1, 2, 3], "delivery_time": n}) for n in range(30))
    assert logs.replay(lambda _: {"y": [1, 2]})["failures"] == {"a list of another length": 30}
    found = logs.replay(lambda _: {"y": [1, 2, 3], "delivery_time": 0}, "--tolerance", 0.1)
    assert found["verdict"] == "unknown" and "outputs.delivery_time was not compared" in found["sentence"]
