"""MLflow, KServe and llama.cpp behind the proxy. They take 2 GB, so only `make model-servers` runs this."""

import json

import httpx
import pytest

from benchmarks.peers import cached, conda_program
from inferlog.pipeline.local.broker import free_port
from tests.e2e.capture import capture_source, records_on
from tests.llm.calls import PATHS
from tests.llm.sdks import Clients, summary_of_line
from tests.model_servers.running import PROGRAMS, lines_of, python_of, run, server

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def port():
    return free_port()


def post(proxy, path, id, content_type="application/json", **body):
    return httpx.post(proxy.url + path, headers={"x-request-id": id, "content-type": content_type}, **body)


def rows(lines, id):
    return [(line["request"], line["outputs"]) for (its, _), line in lines.items() if its == id]


def test_mlflow(rig, tmp_path, port):
    python, url = python_of("mlflow"), f"http://127.0.0.1:{port}"
    run([python, PROGRAMS / "mlflow_model.py"], tmp_path)
    command = [python.with_name("mlflow"), "models", "serve", "-m", "model", "--env-manager", "local"]
    people = [{"age": 30, "plan": "gold"}, {"age": 45, "plan": "free"}]
    with (
        server([*command, "-h", "127.0.0.1", "-p", port], tmp_path, f"{url}/ping"),
        capture_source(rig, "proxy", "--upstream", url, "--model", "churn") as proxy,
    ):
        split = {"columns": ["age", "plan"], "data": [list(person.values()) for person in people]}
        post(proxy, "/invocations", "split", json={"dataframe_split": split})
        post(proxy, "/invocations", "records", json={"dataframe_records": people})
        post(proxy, "/invocations", "csv", "text/csv", content="age,plan\n30,gold\n45,free\n")
        failed = post(proxy, "/invocations", "failed", json={"dataframe_records": [{"plan": "gold"}]})
        assert proxy.stop() == 0
    lines = lines_of(rig)
    for id in ("split", "records", "csv"):
        assert rows(lines, id) == [(person, {"risk": person["age"] / 100}) for person in people]
    assert lines["failed", 0]["http_status"] == failed.status_code == 400 and lines["failed", 0]["error"]
    assert len(lines) == 7 and {line["model"] for line in lines.values()} == {"churn"}


def test_kserve(rig, tmp_path, port):
    command, url = [python_of("kserve"), PROGRAMS / "kserve_server.py"], f"http://127.0.0.1:{port}"
    with (
        server([*command, "--http_port", port], tmp_path, f"{url}/v1/models/sum"),
        capture_source(rig, "proxy", "--upstream", url) as proxy,
    ):
        post(proxy, "/v1/models/sum:predict", "v1", json={"instances": [[1, 2], [3, 4]]})
        tensor = {"name": "x", "shape": [2, 2], "datatype": "INT64", "data": [1, 2, 3, 4]}
        post(proxy, "/v2/models/sum/infer", "v2", json={"inputs": [tensor]})
        binary = {"inputs": [tensor], "parameters": {"binary_data_output": True}}
        assert (
            "inference-header-content-length"
            in post(proxy, "/v2/models/sum/infer", "raw", json=binary).headers
        )
        assert proxy.stop() == 0
    lines = lines_of(rig)
    for id, given, result in (
        ("v1", "instances", "predictions"),
        ("v2", "x", "output-0"),
        ("raw", "x", "output-0"),
    ):
        assert [(request[given], outputs) for request, outputs in rows(lines, id)] == [
            ([1, 2], {result: 3}),
            ([3, 4], {result: 7}),
        ]
    assert {line["model"] for line in lines.values()} == {"sum"}


def llama_cpp(folder, port, *flags):
    def convert(folder):
        folder.mkdir()
        run([python_of("openai"), PROGRAMS / "write_gguf.py", "smol.gguf"], folder)

    command = [
        conda_program("llama.cpp=9222=cpu*", "llama-server"),
        "-m",
        cached("smol", convert) / "smol.gguf",
    ]
    command += ["--alias", "smol", "--host", "127.0.0.1", "--port", port, "-c", 2048, "-t", 1]
    return server([*command, "--offline", "--no-webui", *flags], folder, f"http://127.0.0.1:{port}/health")


def test_llama_cpp_is_compared_with_itself_and_with_a_limit_on_its_answers(rig, tmp_path, port):
    url, other_port = f"http://127.0.0.1:{port}", free_port()
    (other := tmp_path / "other").mkdir()
    with llama_cpp(tmp_path, port, "-n", 40), llama_cpp(other, other_port, "-n", 3):
        schema = {
            "type": "object",
            "properties": {"capital": {"type": "string", "maxLength": 20}},
            "required": ["capital"],
        }
        with capture_source(rig, "proxy", "--upstream", url) as proxy:
            for n, country in enumerate(["France", "Italy", "Spain", "Japan", "Peru", "Kenya"]):
                chat = {"model": "smol", "temperature": 0, "cache_prompt": False, "stream": n % 2 == 0}
                chat |= {"messages": [{"role": "user", "content": f"What is the capital of {country}?"}]}
                chat |= {"response_format": {"type": "json_object", "schema": schema}} if n < 2 else {}
                chat |= {"stream_options": {"include_usage": True}} if chat["stream"] else {}
                assert httpx.post(f"{proxy.url}/v1/chat/completions", json=chat, timeout=120).is_success
            assert proxy.stop() == 0
        lines_of(rig)
        flags = ["--candidate", f"http://127.0.0.1:{other_port}/v1", "--against", url, "--concurrency", "1"]
        found = json.loads(rig.cli("compare", rig.store, "smol", *flags, "--json").stdout)
    assert (found["calls"], found["self_agreement"], found["agreement"]) == (6, 1, 0)
    assert found["failures"].keys() <= {"an empty answer"}  # three tokens may all be white space
    llm = found["llm"]
    assert llm["prompt_tokens"]["current"] == llm["prompt_tokens"]["candidate"] > 20
    assert llm["completion_tokens"]["current"] > llm["completion_tokens"]["candidate"] == 3
    assert (
        llm["valid_json"]["current"] > llm["valid_json"]["candidate"] == llm["valid_json"]["agreement"] == 0
    )
    assert 0 < llm["first_token"]["current"]["median_ms"] < found["latency"]["current"]["p95_ms"]


def test_llama_cpp_with_the_official_clients(rig, tmp_path, port):
    python, url = python_of("openai"), f"http://127.0.0.1:{port}"
    with (
        llama_cpp(tmp_path, port, "--embeddings", "--pooling", "mean"),
        capture_source(rig, "proxy", "--upstream", url) as proxy,
    ):
        returned = json.loads(run([python, PROGRAMS / "openai_calls.py", proxy.url], tmp_path))
        clients = Clients(proxy.url)
        streams = {"openai": clients.openai(), "anthropic": clients.anthropic()}
        streams["responses"] = clients.response_events()
        prompt = {"model": "smol", "prompt": "The capital of France is", "n_predict": 8, "temperature": 0}
        own = [
            httpx.post(f"{proxy.url}/completion", json=prompt | {"stream": is_stream}, timeout=60)
            for is_stream in (False, True)
        ]
        with pytest.raises(httpx.ReadTimeout):
            long = prompt | {"n_predict": 1500, "ignore_eos": True}
            httpx.post(
                f"{proxy.url}/v1/completions", json=long, headers={"x-request-id": "late"}, timeout=0.5
            )
        assert proxy.stop() == 0
    lines = lines_of(rig)
    for answer in own:
        outputs = lines[answer.headers["x-inferlog-id"], 0]["outputs"]
        assert (outputs["content"], outputs["completion_tokens"]) == (own[0].json()["content"], 8)
    assert "hung up" in lines["late", 0]["error"]
    whole, streamed, abandoned = (lines[id, 0] for id in ("whole", "streamed", "abandoned"))
    assert whole["outputs"]["content"] == returned["whole"] and "Paris" in returned["whole"]
    assert whole["outputs"]["completion_tokens"] == returned["tokens"]
    assert streamed["outputs"]["content"] == returned["streamed"] and "error" not in streamed
    assert 0 < streamed["outputs"]["first_token_us"] < streamed["eval_duration_us"]
    assert abandoned["outputs"]["content"].startswith(returned["begun"]) and "hung up" in abandoned["error"]
    assert "cancel" in (tmp_path / "server.log").read_text()
    for (_, outputs), vector in zip(rows(lines, "vectors"), returned["vectors"], strict=True):
        assert outputs["embedding"] == pytest.approx(vector)
    for name, put_together in streams.items():
        [line] = (one for one in lines.values() if (one["model"], one["route"]) == ("m", PATHS[name]))
        assert summary_of_line(line) == put_together and "Paris" in put_together["text"], name
        assert line["model_version"] == "smol" and line["response_id"] and "error" not in line
        assert 0 < line["outputs"]["first_token_us"] < line["eval_duration_us"]
    assert {line["model"] for line in lines.values()} == {"smol", "m"}
    assert "planted-key" not in repr([(record.headers, record.value) for record in records_on(rig)])
