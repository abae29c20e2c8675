"""Selecting a model by name, and engines that are unavailable."""

import socket

import anthropic
import openai
import pytest

from callwright.backends.hosted import HostedBackend
from callwright.errors import SetupError
from tests.engines.mock_engines import MockVllm, ScriptedModel
from tests.support.background import HOST, wait_until
from tests.support.request_bodies import CHAT_PATH, PATHS, build_request_body
from tests.support.server import run_server_thread


@pytest.fixture
def stopped_engine():
    engine = MockVllm(ScriptedModel(["Hello"]))
    with engine.run_server():
        pass
    return engine


def test_models_are_routed_by_name(upstream):
    models = {
        "a": {"upstream": upstream.url, "model": "first"},
        "team/b": {"upstream": upstream.url, "upstream_api": "messages", "model": "second"},
    }
    with run_server_thread(models=models) as server:
        for name, expected in (
            ("a", (CHAT_PATH, "first")),
            ("team/b", (PATHS["messages"], "second")),
        ):
            assert server.post(CHAT_PATH, build_request_body("chat", name)).status == 200
            assert (upstream.last_request.path, upstream.last_request.body["model"]) == expected
        with (
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="x") as openai_client,
            anthropic.Anthropic(base_url=server.url, api_key="x") as anthropic_client,
        ):
            assert [model.id for model in openai_client.models.list()] == ["a", "team/b"]
            assert [model.display_name for model in anthropic_client.models.list()] == [
                "a",
                "team/b",
            ]
            assert openai_client.models.retrieve("team/b").id == "team/b"
            with pytest.raises(openai.NotFoundError, match="Models: a, team/b") as exception_info:
                openai_client.chat.completions.create(**build_request_body("chat", "c"))
            assert exception_info.value.request_id.startswith("req_")
            with pytest.raises(anthropic.NotFoundError) as exception_info:
                anthropic_client.messages.create(**build_request_body("messages", "c"))
            assert exception_info.value.request_id.startswith("req_")


def test_unnamed_upstream_lists_and_receives_any_model(upstream):
    with run_server_thread(HostedBackend(upstream.url, "chat")) as server:
        assert [model["id"] for model in server.get("/v1/models").json["data"]] == ["mock"]
        assert server.post(CHAT_PATH, build_request_body("chat", "anything")).status == 200
        assert upstream.last_request.body["model"] == "anything"


@pytest.mark.parametrize(
    ("url_suffix", "api"),
    [("", "chat"), ("/v1/", "chat"), *((path, api) for api, path in PATHS.items())],
)
def test_upstream_url_suffix_selects_the_api(upstream, url_suffix, api):
    url = upstream.url.removesuffix("/v1") + url_suffix
    with run_server_thread(models={"m": {"upstream": url}}) as server:
        assert server.post(CHAT_PATH, build_request_body("chat")).status == 200
    assert upstream.last_request.path == PATHS[api]


def test_unreachable_engine_fails_only_its_model_and_recovers(stopped_engine, upstream, read_log):
    models = {"down": {"engine": stopped_engine.url}, "up": {"upstream": upstream.url}}
    with run_server_thread(models=models) as server:
        for dialect, path in PATHS.items():
            response = server.post(path, build_request_body(dialect, "down", stream=True))
            assert response.status == 503
            assert response.headers["retry-after"] == "1"
            assert response.json["error"]["code"] == "upstream_unavailable"
        assert server.post(CHAT_PATH, build_request_body("chat", "up")).status == 200
        assert [model["id"] for model in server.get("/v1/models").json["data"]] == ["down", "up"]
        with stopped_engine.run_server():
            response = wait_until(
                lambda: server.post(CHAT_PATH, build_request_body("chat", "down")).json.get(
                    "choices"
                )
            )
        assert response[0]["message"]["content"] == "Hello"
    events = [(line["event"], line["model"]) for line in read_log() if "event" in line]
    assert events == [("model_unavailable", "down"), ("model_available", "down")]


def test_unnamed_engine_gets_its_name_on_recovery(stopped_engine):
    with run_server_thread(models={"": {"engine": stopped_engine.url}}) as server:
        assert server.get("/v1/models").status == 503
        with stopped_engine.run_server():
            models = wait_until(lambda: server.get("/v1/models").json.get("data"))
    assert models[0]["id"] == stopped_engine.name


def test_unresponsive_engine_does_not_block_startup(upstream):
    with socket.create_server((HOST, 0)) as sock:
        url = f"http://{HOST}:{sock.getsockname()[1]}"
        models = {"slow": {"engine": url}, "up": {"upstream": upstream.url}}
        with run_server_thread(models=models, limits={"connect_seconds": 0.1}) as server:
            statuses = [
                server.post(CHAT_PATH, build_request_body("chat", name)).status for name in models
            ]
    assert statuses == [503, 200]


def test_misconfigured_engine_stops_startup(stopped_engine):
    models = {"a": {"engine": stopped_engine.url, "model": "absent"}}
    with (
        stopped_engine.run_server(),
        pytest.raises(SetupError, match=r"model 'a': .* does not serve 'absent'"),
        run_server_thread(models=models),
    ):
        pass
