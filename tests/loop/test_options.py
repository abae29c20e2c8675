"""Validation of constructor arguments, run options and prompts."""

import math
from pathlib import Path

import pydantic
import pytest

from callwright import InvalidCall, ToolLoop
from callwright.errors import RequestError, SetupError
from callwright.limits import Limits
from callwright.loop.options import parse_prompt
from tests.loop.mock_responses import ADD_CALL, ANSWER, build_calls, set_responses
from tests.support.request_bodies import PATHS


class Report(pydantic.BaseModel):
    title: str


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_round": 2}, "no option `max_round`"),
        ({"on_call": print}, "no option `on_call`"),
        ({"messages": []}, "not an option"),
        ({"max_calls": 0}, "max_calls"),
        ({"max_rounds": 1, "tool_choice": "required"}, "max_rounds"),
        ({"tool_choice": "ad"}, "one of the tools"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": math.nan}, "`temperature` must be a JSON value; received nan"),
        ({"stop": [object()]}, "`stop` must be a JSON value"),
        ({"reasoning_effort": print}, "`reasoning_effort` must be a JSON value"),
        ({"response_format": Report}, "`response_format`.*Report.*json_schema"),
        ({"cache_salt": 5}, "cache_salt"),
        ({"system": ["Be brief."]}, "`system` must be a str"),
        ({"tools": print}, "list of functions"),
        *(
            ({"tool_timeout": value}, "tool_timeout")
            for value in (0, "1", True, math.nan, math.inf)
        ),
    ],
)
def test_invalid_run_option_is_rejected_before_any_request(upstream, add, options, cause):
    with pytest.raises((SetupError, RequestError), match=cause):
        ToolLoop(upstream.url, **{"tools": [add]} | options)
    with pytest.raises((SetupError, RequestError), match=cause):
        ToolLoop(upstream.url, [add]).run("Go.", **options)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"url": Path("model.gguf")}, "`url` must be a str"),
        ({"api": "rest"}, "rest"),
        ({"api": ["chat"]}, "`api` must be a str"),
        ({"model": 1}, "`model` must be a str"),
        ({"key": b"secret"}, "`key` must be a str or None; received bytes.$"),
        ({"limits": 2}, "`limits` must be a Limits or a mapping"),
        ({"limits": {"stall_second": 2}}, "stall_second`.*stall_seconds"),
        ({"limits": {"calls": 0}}, "calls.*>= 1"),
        ({"limits": Limits(stall_seconds="2")}, "stall_seconds"),
    ],
)
def test_invalid_constructor_argument_is_named(upstream, arguments, cause):
    with pytest.raises(SetupError, match=cause):
        ToolLoop(**{"url": upstream.url} | arguments)


@pytest.mark.parametrize("prompt", [None, b"Go.", [], iter([]), {"role": "user"}, [object()]])
def test_invalid_prompt_is_rejected(upstream, prompt):
    with pytest.raises(RequestError, match="prompt"):
        ToolLoop(upstream.url).run(prompt)


@pytest.mark.parametrize("text", ["Go.", " Go.\n", "Allé.", ""])
def test_text_prompt_equals_user_message(text):
    assert parse_prompt(text) == parse_prompt([{"role": "user", "content": text}])


def test_limits_accepts_mapping(upstream, run_loop, add):
    set_responses(upstream, build_calls(ADD_CALL))
    with pytest.raises(InvalidCall, match="argument_bytes"):
        run_loop([add], limits={"argument_bytes": 8})


@pytest.mark.parametrize("api", PATHS)
def test_cache_salt_is_sent_in_every_round(upstream, add, api):
    set_responses(upstream, build_calls(ADD_CALL), ANSWER)
    with ToolLoop(upstream.url, [add], api=api) as loop:
        loop.run("Go.", cache_salt="tenant")
    assert [request.body["cache_salt"] for request in upstream.requests] == ["tenant"] * 2


def test_embedded_validates_model_settings():
    with pytest.raises(SetupError, match=r"mask_bounds.*bool"):
        ToolLoop.embedded([], Path("model.gguf"), mask_bounds="yes")
