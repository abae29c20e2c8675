"""What LearningBackend changes after a rejection, what it remembers, and what it leaves alone."""

import contextlib
import itertools
import json

import pytest

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.backends.adaptation.memory import MAX_RULE_COUNT, MAX_SCOPE_COUNT, RuleMemory
from callwright.backends.adaptation.rule import Rule
from callwright.backends.adaptation.search import MAX_RESEND_COUNT
from callwright.backends.hosted import HostedBackend
from callwright.backends.wrappers.composition import wrap_hosted_backend
from tests.support.hosts import HOSTS, build_rejection
from tests.support.request_bodies import PATHS, SCHEMA, build_request_body, build_tool_round
from tests.support.scripts import ResponseScript, build_response
from tests.support.server import run_server_thread

MODEL_NUMBERS = itertools.count()
CALL = ("tool_0", '{"path":"a.txt","limit":3}')
MARKUP = f'<tool_call>\n{{"name": "tool_0", "arguments": {CALL[1]}}}\n</tool_call>'
NAMED_CHOICES = {
    "chat": {"type": "function", "function": {"name": "tool_1"}},
    "responses": {"type": "function", "name": "tool_1"},
    "messages": {"type": "tool", "name": "tool_1"},
}
JSON_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "a", "schema": SCHEMA, "strict": True},
}


@pytest.fixture(scope="module")
def servers(shared_upstream):
    def run_server(dialect):
        return run_server_thread(wrap_hosted_backend(HostedBackend(shared_upstream.url, dialect)))

    with contextlib.ExitStack() as stack:
        yield {dialect: stack.enter_context(run_server(dialect)) for dialect in PATHS}


@pytest.fixture
def send_request(servers):
    """Sends requests for a model that has no rules yet."""
    model = f"model-{next(MODEL_NUMBERS)}"

    def post_body(dialect="chat", *, api=None, headers=None, override=None, **fields):
        body = build_request_body(dialect, model, **fields) | (override or {})
        return servers[api or dialect].post(PATHS[dialect], body, headers)

    return post_body


def reject_requests(upstream, is_rejected, message, param=None, **script):
    def select_response(request):
        if is_rejected(request.body):
            return build_rejection(message, param)
        return ResponseScript(**script)

    upstream.set_response(select_response)


def get_adjustments(response):
    return response.headers.get("callwright-adjusted", "")


@pytest.mark.parametrize(
    ("name", "value", "message", "expected"),
    [
        ("seed", 7, "This deployment has no use for seed.", None),
        ("top_k", 4, "Le paramètre « topK » est inconnu.", None),
        ("user", "u", "Bad key [user] in request", None),
        ("max_completion_tokens", 30, "We do not know what max_completion_tokens is.", None),
        ("user", "u", 'json: unknown field "user"', None),
        ("store", False, "Additional properties are not allowed ('store' was unexpected)", None),
        (
            "zeta",
            1,
            "[{'loc': ('body', 'zeta'), 'msg': 'Extra inputs are not permitted', 'input': 1}]",
            None,
        ),
        ("max_tokens", 9000, "Output is capped: maxOutputTokens may go up to 4,096.", 4096),
        ("max_tokens", 9000, "Range of max_tokens should be [1, 8192]", 8192),
        ("max_tokens", 9000, "max_tokens 9000 is outside [1, 8193)", 8192),
        ("max_tokens", 9000, "The maximum tokens you requested exceeds the limit of 4096", 4096),
        ("max_tokens", 9000, "max_tokens参数非法：限制数值范围[1,8192]", 8192),
        ("max_tokens", 9000, "max_tokens is at most 1024 (2013)", 1024),
        ("frequency_penalty", 0.5, "Penalty is not enabled for this model", None),
        ("max_tokens", 5, "Expected max_tokens >= 16, but got 5.", 16),
        ("temperature", 1.5, "temperature: range: 0..1", 1),
        ("temperature", 0, "temperature must be at least 0.01", 0.01),
        (
            "temperature",
            0.5,
            "'temperature' does not support 0.5. Only the default (1) value is supported.",
            None,
        ),
        ("reasoning_effort", "medium", "Pick low or high for the reasoning effort.", "low"),
        ("reasoning_effort", "xhigh", "bad reasoning_effort", "high"),
        ("stop", ["a", "b", "c"], "No more than 2 stop sequences, please.", ["a", "b"]),
    ],
)
def test_rejected_field_is_adjusted_and_remembered(
    send_request, upstream, name, value, message, expected
):
    reject_requests(upstream, lambda body: body.get(name) == value, message)
    for request_count in (2, 3):
        response = send_request(**{name: value})
        assert response.status == 200
        assert upstream.request_count == request_count
        assert upstream.last_request.body.get(name) == expected
        assert f"{name}: " in get_adjustments(response)


@pytest.mark.parametrize(
    ("fields", "message", "param"),
    [
        ({"temperature": 5}, "Invalid 'temperature': expected a value <= 2, got 5.", "temperature"),
        ({"reasoning_effort": "banana"}, "reasoning_effort must be one of low, high", None),
        ({"user": 5}, "Invalid type for 'user': expected a string.", "user"),
        ({"temperature": 5}, "Unsupported temperature", None),
        ({"truncation": "banana"}, "Unsupported value: 'banana'", "truncation"),
        ({}, "tools: 'integer' is not supported", None),
        ({"response_format": JSON_FORMAT}, "response_format: 'limit' is not supported", None),
        ({"max_tokens": 9000}, "max_tokens is too large", None),
        ({"max_tokens": 9000}, "max_tokens is too large (code 1210)", None),
        ({"inference_geo": "us"}, "Unknown field inference_geo", None),
        ({"logprobs": True}, "logprobs is not supported", "logprobs"),
        ({"guided_regex": "a+"}, "Unknown parameter: guided_regex", None),
        ({}, "Invalid schema for function 'tool_0': 'x' is not supported.", "tools[0].function"),
        ({}, "tools: more than 1 tool is not supported", "tools"),
        (
            {"response_format": JSON_FORMAT},
            "Invalid schema for response_format 'a': 'if' is not permitted.",
            "response_format",
        ),
        ({"max_tokens": 9000}, "Input is too long: max_tokens is 9000, and 8192 are left", None),
        ({"temperature": 1}, "Something went wrong.", None),
    ],
)
def test_rejection_passes_through(send_request, upstream, fields, message, param):
    reject_requests(upstream, lambda body: True, message, param)
    response = send_request(**fields)
    assert (response.status, response.json["error"]["message"]) == (400, message)
    assert upstream.request_count == 1


def test_rule_that_does_not_help_is_forgotten(send_request, upstream):
    def select_response(request):
        return build_rejection(f"top_p is not supported (attempt {upstream.request_count})")

    upstream.set_response(select_response)
    assert "(attempt 1)" in send_request(top_p=0.5).json["error"]["message"]

    upstream.set_response()
    assert get_adjustments(send_request(top_p=0.5)) == ""
    assert upstream.last_request.body["top_p"] == 0.5


def test_later_context_overflow_reaches_the_client(send_request, upstream):
    def select_response(request):
        return build_rejection(
            "Unknown field seed" if "seed" in request.body else "Input is too long"
        )

    upstream.set_response(select_response)
    assert send_request(seed=1).json["error"]["code"] == "context_length_exceeded"


def test_resends_are_bounded(send_request, upstream):
    fields = {f"x{index}": 1 for index in range(30)}

    def select_response(request):
        return build_rejection(
            f"Unknown field {next(key for key in fields if key in request.body)}"
        )

    upstream.set_response(select_response)
    assert send_request(**fields).json["error"]["message"] == "Unknown field x0"
    assert upstream.request_count == 1 + MAX_RESEND_COUNT


@pytest.mark.parametrize(
    ("rejected", "message", "valid"),
    [
        ({"max_tokens": 9000}, "max_tokens is at most 8192", {"max_tokens": 100}),
        ({"max_tokens": 9000}, "max_tokens: only 700 remaining", {"max_tokens": 8000}),
        (
            {"max_tokens": 9000},
            "Requests with max_tokens > 4096 must have stream=true",
            {"max_tokens": 8000},
        ),
        ({"temperature": 0.5}, "Unsupported value: 'temperature'", {"temperature": 1}),
        (
            {"temperature": 1, "top_p": 0.5},
            "temperature and top_p cannot both be set",
            {"temperature": 1},
        ),
        (
            {"reasoning_effort": "low"},
            "Tools with reasoning_effort are not supported",
            {"reasoning_effort": "low", "tools": 0},
        ),
        ({"reasoning_effort": "max"}, "Unsupported effort", {"reasoning_effort": "low"}),
        ({"seed": 1}, "seed is not supported when the prompt has images", {"seed": 1}),
        ({"tool_choice": "required"}, "tool_choice is not supported", {"tool_choice": "auto"}),
    ],
)
def test_rule_leaves_other_requests_unchanged(send_request, upstream, rejected, message, valid):
    reject_requests(upstream, lambda body: rejected.items() <= body.items(), message)
    assert send_request(**rejected).status == 200

    upstream.set_response(calls=(), text="Done.")
    assert get_adjustments(send_request(**valid)) == ""
    expected = {name: value for name, value in valid.items() if name != "tools"}
    assert expected.items() <= upstream.last_request.body.items()


BAD_TOOL = {"type": "function", "function": {"name": "tool_choice", "description": "bad"}}


@pytest.mark.parametrize(
    ("fields", "marker", "message"),
    [
        ({"zeta": "Tools are not it"}, "not it", "Bad value: Tools are not it"),
        ({"the tools are not it": 1}, "not it", "Unknown field the tools are not it"),
        (
            {"messages": [{"role": "user", "content": "Go.", "tools": 1}]},
            '"tools":1',
            'json: unknown field "tools"',
        ),
        (
            {"tools": [*build_request_body("chat", "m")["tools"], BAD_TOOL]},
            '"bad"',
            "Invalid function tool_choice",
        ),
        (
            {"messages": [{"role": "user", "content": "Go.", "topP": 1}]},
            "topP",
            "Unknown field topP (attempt {})",
        ),
    ],
)
def test_bad_request_does_not_change_valid_requests(
    send_request, upstream, fields, marker, message
):
    def select_response(request):
        if marker in request.raw.decode():
            return build_rejection(message.format(upstream.request_count))
        return ResponseScript(calls=(("tool_1", CALL[1]),))

    valid_fields = {"top_p": 0.5, "tool_choice": NAMED_CHOICES["chat"]}
    upstream.set_response(select_response)
    send_request(**valid_fields, override=fields)
    assert get_adjustments(send_request(**valid_fields)) == ""


def test_invalid_value_is_rejected_after_its_field_was_dropped(send_request, upstream):
    reject_requests(upstream, lambda body: "top_p" in body, "top_p is not supported")
    assert [send_request(top_p=value).status for value in (0.5, 5)] == [200, 400]


@pytest.mark.parametrize(
    ("message", "name"),
    [
        ({"role": "user", "content": [{"type": "video_url", "video_url": "a"}]}, "video_url"),
        ({"role": "user", "content": "Go.", "images": ["AA"]}, "images"),
        ({"role": "assistant", "content": "", "refusal": "No."}, "refusal"),
    ],
)
def test_content_is_never_dropped(send_request, upstream, message, name):
    reject_requests(
        upstream, lambda body: f'"{name}":' in json.dumps(body), f"Unknown field {name}"
    )
    assert send_request(messages=[message, {"role": "user", "content": "Go."}]).status == 400
    assert upstream.request_count == 1


def test_dropped_output_config_does_not_remove_a_later_format(send_request, upstream):
    message = "output_config: Extra inputs are not permitted"
    reject_requests(upstream, lambda body: "output_config" in body, message)
    assert send_request("messages", output_config={"effort": "low"}).status == 200

    config = {"format": {"type": "json_schema", "schema": SCHEMA}, "effort": "low"}
    send_request("messages", output_config=config)
    request_count = upstream.request_count
    send_request("messages", output_config=config)
    assert "JSON Schema" in upstream.last_request.body.get("system", "")
    assert upstream.request_count == request_count + 1


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (404, 'No endpoints found that support tool use. Try disabling "tool_0".'),
        (500, "tools param requires --jinja flag"),
    ],
)
def test_tools_are_emulated_unless_that_loses_a_restriction(
    send_request, upstream, status, message
):
    def select_response(request):
        if "tools" in request.body:
            return build_rejection(message, status=status)
        return ResponseScript(calls=(), text=MARKUP)

    upstream.set_response(select_response)
    statuses = [
        send_request(**fields).status
        for fields in ({"provider": {"zdr": True}}, {}, {"provider": {"zdr": True}})
    ]
    assert statuses == [status, 200, status]


def test_token_counting_uses_the_learned_rules(servers, upstream):
    body = build_request_body("messages", "counted-model", context_management={"edits": []})
    message = "context_management: Extra inputs are not permitted"
    reject_requests(upstream, lambda body: "context_management" in body, message)
    assert servers["messages"].post(PATHS["messages"], body).status == 200

    assert servers["messages"].post(f"{PATHS['messages']}/count_tokens", body).status == 200
    assert not {"context_management", "max_tokens"} & upstream.last_request.body.keys()


def test_rules_are_separate_for_each_beta_header(send_request, upstream):
    message = "context_management: Extra inputs are not permitted"
    reject_requests(upstream, lambda body: "context_management" in body, message)
    assert send_request("messages", context_management={"edits": []}).status == 200

    upstream.set_response()
    send_request("messages", context_management={"edits": []}, headers={"anthropic-beta": "a"})
    assert "context_management" in upstream.last_request.body


def test_clamp_keeps_the_thinking_budget_below_max_tokens(send_request, upstream):
    reject_requests(upstream, lambda body: body["max_tokens"] > 8192, "max_tokens: 32000 > 8192")
    thinking = {"type": "enabled", "budget_tokens": 31999}
    assert send_request("messages", max_tokens=32000, thinking=thinking).status == 200
    assert upstream.last_request.body["thinking"]["budget_tokens"] == 4096


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("dialect", PATHS)
def test_forced_choice_is_emulated_and_validated(send_request, upstream, dialect, api):
    def is_forced(body):
        return "tool_1" in json.dumps(body.get("tool_choice"))

    message = "Forcing a function through tool_choice is unavailable."
    reject_requests(upstream, is_forced, message, calls=(("tool_1", CALL[1]),))
    response = send_request(dialect, api=api, tool_choice=NAMED_CHOICES[dialect])
    assert response.status == 200
    assert "tool_choice: replaced by an instruction" in get_adjustments(response)
    assert b"tool_0" not in upstream.last_request.raw
    assert b"You must call a tool" in upstream.last_request.raw

    reject_requests(upstream, is_forced, message, calls=(), text="No.")
    response = send_request(dialect, api=api, tool_choice=NAMED_CHOICES[dialect])
    assert response.json["error"]["violation"] == "missing_call"


@pytest.mark.parametrize(
    ("name", "fields", "script", "violation"),
    [
        (
            "parallel_tool_calls",
            {"parallel_tool_calls": False},
            {"calls": (CALL, CALL)},
            "parallel_calls",
        ),
        (
            "response_format",
            {"response_format": JSON_FORMAT},
            {"calls": (), "text": "{}"},
            "invalid_reply",
        ),
        ("tool_choice", {"tool_choice": "none"}, {}, "call_under_none"),
        (
            "strict",
            {
                "override": {
                    "tools": [
                        {
                            "type": "function",
                            "function": {"name": "tool_0", "parameters": SCHEMA, "strict": True},
                        }
                    ]
                }
            },
            {"calls": (("tool_0", "{}"),)},
            "invalid_arguments",
        ),
    ],
)
def test_removed_contract_field_is_still_validated(
    send_request, upstream, name, fields, script, violation
):
    reject_requests(
        upstream, lambda body: f'"{name}"' in json.dumps(body), f"Unknown field {name}", **script
    )
    assert send_request(**fields).json["error"]["violation"] == violation
    assert upstream.request_count == 2


def test_rejected_output_config_keeps_its_format_as_an_instruction(send_request, upstream):
    message = "output_config: Extra inputs are not permitted"
    reject_requests(upstream, lambda body: "output_config" in body, message, calls=(), text="{}")
    config = {"format": {"type": "json_schema", "schema": SCHEMA}, "effort": "low"}
    response = send_request("messages", output_config=config)
    assert response.json["error"]["violation"] == "invalid_reply"
    assert "JSON Schema" in upstream.last_request.body["system"]


def test_null_content_becomes_an_empty_string(send_request, upstream):
    message = "messages[1].content: must be a string, got null"
    reject_requests(upstream, lambda body: body["messages"][1]["content"] is None, message)
    assert send_request(messages=build_history()).status == 200


def test_rejected_json_schema_becomes_an_instruction(send_request, upstream):
    message = "This response_format type is unavailable now"
    reject_requests(
        upstream, lambda body: "response_format" in body, message, calls=(), text=CALL[1]
    )
    response = send_request(response_format=JSON_FORMAT)
    assert response.json["choices"][0]["message"]["content"] == CALL[1]
    assert '"required":["path","limit"]' in upstream.last_request.body["messages"][0]["content"]


@pytest.mark.parametrize(
    "message",
    [
        "Function calling is not enabled for this model",
        '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set',
        "Unrecognized request argument supplied: tools",
    ],
)
def test_emulated_tools_keep_client_text_as_text(send_request, upstream, message):
    reject_requests(upstream, lambda body: "tools" in body, message, calls=(), text=MARKUP)
    history = [{"role": "user", "content": MARKUP}, *build_tool_round("chat", "a", MARKUP)]
    response = send_request(messages=history, tool_choice="auto")
    (call,) = response.json["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == json.loads(CALL[1])
    messages = upstream.last_request.body["messages"]
    tag_counts = [(entry["role"], entry["content"].count("<tool_call>")) for entry in messages]
    assert tag_counts == [("system", 1), ("user", 0), ("assistant", 1), ("user", 0)]


@pytest.mark.parametrize(
    ("text", "choice"), [(MARKUP, "none"), (f"Use:\n```\n{MARKUP}\n```", "auto")]
)
def test_emulated_tools_do_not_parse_quoted_or_forbidden_calls(
    send_request, upstream, text, choice
):
    reject_requests(
        upstream, lambda body: "tools" in body, "Tools are unsupported", calls=(), text=text
    )
    message = send_request(tool_choice=choice).json["choices"][0]["message"]
    assert (message["content"], message.get("tool_calls")) == (text, None)


@pytest.mark.parametrize(
    ("fields", "text", "violation"),
    [
        ({"tool_choice": "required"}, "No.", "missing_call"),
        ({"parallel_tool_calls": False}, MARKUP + MARKUP.replace("3", "4"), "parallel_calls"),
        ({"response_format": JSON_FORMAT}, "{}", "invalid_reply"),
    ],
)
def test_emulated_tools_are_validated(send_request, upstream, fields, text, violation):
    reject_requests(
        upstream, lambda body: "tools" in body, "Tools are unsupported", calls=(), text=text
    )
    assert send_request(**fields).json["error"]["violation"] == violation


@pytest.mark.parametrize("name", ["response_format", "tools"])
@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_object"},
        {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    ],
)
def test_emulated_non_strict_format_requires_json(send_request, upstream, name, response_format):
    for text, status in (("Sure.", 502), ("{}", 200)):
        message = f"Unsupported parameter: {name}"
        reject_requests(upstream, lambda body: name in body, message, calls=(), text=text)
        assert send_request(response_format=response_format).status == status


def build_history(**assistant_fields):
    assistant, result = build_tool_round("chat", "a", "ok")
    return [{"role": "user", "content": "Go."}, assistant | assistant_fields, result]


def build_tools(**properties):
    parameters = {"type": "object", "properties": properties}
    return [{"type": "function", "function": {"name": "shell", "parameters": parameters}}]


FRAGMENTS = [
    {"type": "reasoning.text", "index": 0, **fields}
    for fields in ({"text": "a"}, {"text": "b"}, {"text": "", "signature": "s"})
]
TRUNCATED_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a'}}
IMAGE = {
    "type": "image_url",
    "image_url": {"url": "data:image/png;base64,AA", "detail": "original"},
}


@pytest.mark.parametrize(
    ("host_name", "fields", "expected"),
    [
        ("openrouter", {"messages": build_history(reasoning_details=FRAGMENTS)}, '"text":"ab"'),
        ("groq-gpt-oss", {"messages": build_history(reasoning_content="r")}, '"reasoning":"r"'),
        (
            "strict-server",
            {"messages": build_history(tool_calls=[TRUNCATED_CALL])},
            "invalid_arguments",
        ),
        ("gpt-4o", {"tools": build_tools(a={"type": "array"})}, '"items":{}'),
        ("gpt-4o", {"tools": build_tools(a={"items": [{"type": "null"}]})}, '"items":{"anyOf"'),
        ("gpt-4o", {"messages": [{"role": "user", "content": [IMAGE]}]}, '"detail":"high"'),
    ],
)
def test_relayed_request_is_repaired(send_request, upstream, host_name, fields, expected):
    upstream.set_response(HOSTS[host_name].select_response)
    assert send_request(override=fields).status == 200
    assert upstream.request_count == 2
    assert expected in upstream.last_request.raw.decode()


def test_converted_history_has_only_object_arguments(send_request, upstream):
    call, result = build_tool_round("responses", "a", "Could not read the arguments.")
    items = [{"role": "user", "content": "Go."}, call | {"arguments": '{"a'}, result]
    send_request("responses", api="chat", input=items)
    (sent_call,) = upstream.last_request.body["messages"][2]["tool_calls"]
    assert json.loads(sent_call["function"]["arguments"]) == {"invalid_arguments": '{"a'}


@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_server_that_signs_nothing_receives_its_reasoning(send_request, upstream, dialect):
    body, _ = build_response("messages", ResponseScript(reasoning=True))
    body["content"][0]["signature"] = ""
    upstream.set_response(raw=json.dumps(body).encode())
    history = build_history(reasoning_content="hmm")
    if dialect == "messages":
        history[1:] = build_tool_round("messages", "a", "ok")
        history[1]["content"].insert(0, body["content"][0])

    send_request(dialect, api="messages")
    send_request(dialect, api="messages", messages=history)
    assert upstream.last_request.body["messages"][1]["content"][0] == body["content"][0]


def test_messages_request_may_have_template_arguments_and_a_null_model(send_request, upstream):
    arguments = {"enable_thinking": False}
    fields = {"chat_template_kwargs": arguments, "model": None}
    assert send_request("messages", api="chat", override=fields).status == 200
    assert upstream.last_request.body["chat_template_kwargs"] == arguments


@pytest.mark.parametrize(
    "host", ["a.openai.azure.us", "a.cognitiveservices.azure.com", "a.services.ai.azure.com"]
)
def test_azure_hosts_receive_the_api_key_header(host):
    backend = HostedBackend(f"https://{host}/openai/v1")
    assert backend.build_auth_headers("key")["api-key"] == "key"
    assert "api-key" not in backend.build_auth_headers("eyJ0.token")


def test_memory_is_bounded_and_expires():
    rules = [
        Rule(adjustment=Adjustment(str(index), AdjustmentAction.DROPPED, ""))
        for index in range(MAX_RULE_COUNT + 1)
    ]
    memory = RuleMemory()
    for scope in range(MAX_SCOPE_COUNT + 1):
        memory.add_rules(scope, rules)
    assert memory.get_rules(0) == ()
    assert memory.get_rules(1) == tuple(rules[1:])

    memory = RuleMemory(lifetime_seconds=0)
    memory.add_rules(0, rules)
    assert memory.get_rules(0) == ()
