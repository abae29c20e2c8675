"""Loading callwright.toml, and building back ends from its settings."""

import json

import pytest

from callwright.config import build_backend, load_config, read_backend_key
from callwright.errors import SetupError
from callwright.files import read_file
from tests.engines.mock_engines import MockVllm, ScriptedModel
from tests.support.request_bodies import CHAT_PATH, build_request_body
from tests.support.server import run_server_thread

VALID_CONFIG = """\
[server]
port = 9000
trace = "traces"

[limits]
tools = 5

[models."模型"]
upstream = "http://127.0.0.1:1/v1"
upstream_api = "messages"

[models.local]
model = "small.gguf"
template = "chat.jinja"
constrain_auto = false
"""


def load_text(directory, text, encoding="utf-8"):
    (directory / "callwright.toml").write_bytes(text.encode(encoding))
    return load_config(directory / "callwright.toml")


def test_paths_are_relative_to_the_file(tmp_path):
    # While no such file exists, the value may be a hub name.
    assert load_text(tmp_path, VALID_CONFIG).models["local"].model == "small.gguf"
    (tmp_path / "small.gguf").touch()
    config = load_text(tmp_path, VALID_CONFIG)
    assert config.models["local"].model == str(tmp_path / "small.gguf")
    assert config.models["local"].template == str(tmp_path / "chat.jinja")
    assert config.server.trace == str(tmp_path / "traces")
    assert config.server.port == 9000
    assert config.limits.tools == 5
    assert config.limits.calls == 128
    assert config.models["模型"].model == "模型"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_line_endings_and_byte_order_mark_are_accepted(tmp_path, newline, encoding):
    assert load_text(tmp_path, VALID_CONFIG.replace("\n", newline), encoding) == load_text(
        tmp_path, VALID_CONFIG
    )


def test_unreadable_file_error_names_the_cause(tmp_path):
    with pytest.raises(SetupError, match="not UTF-8"):
        load_text(tmp_path, VALID_CONFIG, "utf-16")
    with pytest.raises(SetupError, match="No such file"):
        read_file("~no-such-user/absent")


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("", "`models` must have at least one table"),
        ("[[models]]\nmodel = 'x'", "written [models.NAME]"),
        ("[models]\nmodel = 'x'", "model 'model': Expected a table, got `str`"),
        ("[models.a]\n[models.a]", "line 2"),
        ("[models.a]\nmodel = x", "line 2"),
        ("[model.a]", "unknown key `model`. Did you mean `models`?"),
        ("[models.a]\nupstream-api = 'chat'", "Did you mean `upstream_api`?"),
        ("[models.gpt-5.1]\nmodel = 'x'", 'Write a name with a dot in quotes: [models."gpt-5.1"]'),
        ("[models.a.b]\nmodel = 'x'", "Write a name with a dot in quotes"),
        ("[models.a]\nheaders = {x = 'y'}", "unknown key `headers`. The keys are model, engine"),
        ("[models.a]\ntemperature = 0", "It is a request parameter"),
        ("[models.a]\ntimeout = 1", "The keys are model, engine"),
        ("[models.a]\nport = 1", "It belongs in [server]"),
        ("[models.a]\napi_key = 'x'", "Set `key_env`"),
        ("[models.a]\nupstream = 'http://h'\nmask_bounds = true", "`mask_bounds` does not apply"),
        ("[models.a]\nthreads = '2'", "model 'a': `threads`: Expected `int`, got `str`"),
        ("[models.a]\nthreads = 0", "`threads`: Expected `int` >= 1"),
        ("[models.a]\nupstream = 'localhost:80'", "`upstream` must be a URL"),
        ("[models.a]\nengine = 'http://h:port'", "`engine` must be a URL"),
        ("[models.a]\nupstream = 'http://h'\nupstream_api = 'x'", "chat, messages, responses"),
        ("[models.a]\nupstream = 'http://h'\nengine = 'http://h'", "`engine` does not apply"),
        ("[models.a]\nupstream = 'http://h'\nformat = 'hermes'", "`format` does not apply"),
        ("[models.a]\nupstream_api = 'chat'", "`upstream_api` does not apply"),
        ("[models.a]\n[server]\nprot = 1", "`server.prot`. Did you mean `port`?"),
        ("[models.a]\n[server]\nport = 70000", "`server.port`: Expected `int` <= 65535"),
        ("[models.a]\n[limits]\nzzz = 1", "The keys are body_bytes, json_values"),
        ("[models.a]\n[limits]\ndepth = -1", "`limits.depth`"),
        ("[models.a]\n[store]\ndays = nan", "`store.days`"),
    ],
)
def test_invalid_config_error_names_key_and_cause(tmp_path, text, expected_text):
    with pytest.raises(SetupError) as exception_info:
        load_text(tmp_path, text)
    assert "callwright.toml" in exception_info.value.message
    assert expected_text in exception_info.value.message


@pytest.mark.parametrize(
    "lines",
    [
        "upstream = 'http://h'\nkey_env = 'sk-secret'",
        "upstream = 'http://h'\napi_key = 'sk-secret'",
        "upstream = 'http://me:sk-secret@h'",
    ],
)
def test_key_in_config_is_rejected_and_not_echoed(tmp_path, lines):
    with pytest.raises(SetupError) as exception_info:
        load_text(tmp_path, f"[models.a]\n{lines}")
    assert "sk-secret" not in exception_info.value.message


def test_default_key_is_not_sent_to_several_hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLWRIGHT_UPSTREAM_KEY", "usual")
    monkeypatch.setenv("B_KEY", "for-b\r\n")
    text = "[models.a]\nupstream = 'http://a'\n"
    assert read_backend_key(load_text(tmp_path, text).models["a"]) == "usual"
    models = load_text(tmp_path, text + "[models.b]\nengine = 'http://b'\nkey_env = 'B_KEY'").models
    assert [read_backend_key(settings) for settings in models.values()] == [None, "for-b"]
    monkeypatch.delenv("B_KEY")
    with pytest.raises(SetupError, match="B_KEY, which is not set"):
        build_backend(models["b"])


def test_key_of_another_backend_type_is_accepted_with_its_default(tmp_path):
    text = "[models.a]\nupstream = 'http://h'\n"
    assert load_text(tmp_path, text + "constrain_auto = true") == load_text(tmp_path, text)


@pytest.mark.parametrize("is_masked", [False, True])
def test_mask_bounds_setting_is_applied(is_masked):
    body = build_request_body("chat", tools=1)
    parameters = {"type": "object", "properties": {"amount": {"type": "integer", "maximum": 500}}}
    body["tools"][0]["function"] |= {"parameters": parameters, "strict": True}
    engine = MockVllm(ScriptedModel(["Hello"]))
    with (
        engine.run_server(),
        run_server_thread(models={"m": {"engine": engine.url, "mask_bounds": is_masked}}) as server,
    ):
        response = server.post(CHAT_PATH, body)
    assert response.status == 200
    assert ("mask" in response.headers.get("callwright-adjusted", "")) == is_masked


def test_template_setting_accepts_a_json_file(tmp_path):
    template = "{% for message in messages %}<{{ message.content }}>{% endfor %}"
    template_path = tmp_path / "chat_template.json"
    template_path.write_text(json.dumps({"chat_template": template}))
    trace_directory = tmp_path / "traces"
    engine = MockVllm(ScriptedModel(["Hello"]))
    with engine.run_server():
        settings = {"engine": engine.url, "template": str(template_path), "constrain_auto": False}
        with run_server_thread(
            models={"m": settings}, server={"trace": str(trace_directory)}
        ) as server:
            server.post(CHAT_PATH, {"messages": [{"role": "user", "content": "Hi"}]})
    (trace_path,) = trace_directory.iterdir()
    trace = json.loads(trace_path.read_text())
    assert trace["prompt"] == "<Hi>"
    assert trace["constrain_auto"] is False
