"""Detects request fields that ask for a constraint under a name that the dialect does not read.

Ignoring such a field would return unconstrained output as a success, so it is applied, relayed or
rejected.
"""

from collections.abc import Collection
from typing import Any

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.conversation import Json
from callwright.errors import RequestError

# Extensions of vLLM, SGLang, llama.cpp, Ollama and others. An upstream of the client's dialect
# may implement them, so they are relayed to it, with an adjustment.
_ENGINE_FIELDS = frozenset(
    {
        "allowed_token_ids",
        "bad_words",
        "banned_strings",
        "custom_logit_processor",
        "ebnf",
        "format",
        "grammar",
        "grammar_string",
        "guided_choice",
        "guided_decoding",
        "guided_grammar",
        "guided_json",
        "guided_regex",
        "json_schema",
        "logit_bias",
        "logits_processors",
        "regex",
        "regex_pattern",
        "response_json_schema",
        "response_schema",
        "structural_tag",
        "structured_outputs",
    }
)
_EXTENSION_OBJECTS = ("extra_body", "nvext", "sampling_params", "generation_config")

# The names that various APIs give to the tool policy's fields, each with its default value.
_POLICY_DEFAULTS: Json = {
    "allowed_tools": None,
    "disable_parallel_tool_use": False,
    "function_call": "auto",
    "functions": None,
    "output_format": {"type": "text"},
    "parallel_tool_calls": True,
    "parallelToolCalls": True,
    "response_format": {"type": "text"},
    "responseFormat": {"type": "text"},
    "strict": False,
    "text_format": {"type": "text"},
    "tool_choice": "auto",
    "tool_config": None,
    "toolChoice": "auto",
    "toolConfig": None,
}
_FORMAT_OBJECTS = ("text", "output_config")

# The keys under which various APIs and frameworks put a schema or a grammar.
SCHEMA_KEYS = (
    "parameters",
    "input_schema",
    "inputSchema",
    "schema",
    "json_schema",
    "parameters_json_schema",
    "parametersJsonSchema",
    "args_schema",
    "arguments",
    "params",
    "properties",
    "function",
    "custom",
)
GRAMMAR_KEYS = ("format", "grammar")

_STRICT_APPLIED = Adjustment(
    "strict", AdjustmentAction.REPLACED, "misplaced, and applied to the schema next to it"
)


class MisplacedFieldError(RequestError):
    """An error whose `param` is the client's own field name, which must not be translated."""


class MisplacedFieldChecker:
    """Checks one request. Its errors recommend `policy_fields`, the dialect's own field names."""

    def __init__(self, policy_fields: str) -> None:
        self._policy_fields = policy_fields
        self.engine_constraints: list[str] = []  # The paths of the fields that need a relay.
        self.adjustments: tuple[Adjustment, ...] = ()

    def check_body_fields(self, body: Json, known_fields: Collection[str]) -> None:
        """Reject or record each constraint in `body` that is outside `known_fields`."""
        for name, value in body.items():
            if name in known_fields:
                continue
            if name in _FORMAT_OBJECTS and type(value) is dict:
                if value.get("format") not in (None, {"type": "text"}):
                    raise self._build_policy_error(f"{name}.format")
            elif name in _EXTENSION_OBJECTS and type(value) is dict:
                for key, member in value.items():
                    if _is_engine_constraint(key, member) or _is_policy_constraint(key, member):
                        self.engine_constraints.append(f"{name}.{key}")
            elif _is_engine_constraint(name, value):
                self.engine_constraints.append(name)
            elif _is_policy_constraint(name, value):
                raise self._build_policy_error(name)

    def check_policy_fields(self, value: Json, known_fields: Collection[str], path: str) -> None:
        """Reject the policy fields in the object at `path` that are outside `known_fields`."""
        for name, member in value.items():
            if name not in known_fields and _is_policy_constraint(name, member):
                raise self._build_policy_error(f"{path}.{name}")

    def resolve_strict(
        self, strict: bool | None, path: str, parent: Json, parent_path: str
    ) -> bool | None:
        """Return `strict` for the object at `path`, or True if its `parent` has `strict: true`."""
        parent_strict = parent.get("strict")
        if strict or parent_strict is None or parent_strict is False:
            return strict
        field = f"{parent_path}.strict"
        if parent_strict is not True:
            message = f"Invalid {field}: expected a boolean at {path}.strict."
            raise RequestError(message, param=field)
        if strict is False:
            raise RequestError(f"Invalid {field}: {path}.strict is false.", param=field)
        self.report_misplaced_strict()
        return True

    def report_misplaced_strict(self) -> None:
        self.adjustments = (_STRICT_APPLIED,)

    def _build_policy_error(self, field: str) -> RequestError:
        message = (
            f"Invalid {field}: this API does not read it there, so its constraint would not apply; "
            f"use {self._policy_fields}."
        )
        return MisplacedFieldError(message, param=field)


def reject_keys(value: Json, keys: Collection[str], path: str, alternative: str) -> None:
    """Reject the object at `path` if any of `keys` is set, and recommend `alternative`."""
    for key, member in value.items():
        if member and key in keys:
            message = (
                f"Invalid {path}.{key}: this field is not read, so its constraint would not "
                f"apply; use {alternative}."
            )
            raise RequestError(message, param=f"{path}.{key}")


def _is_engine_constraint(name: str, value: Any) -> bool:
    return name in _ENGINE_FIELDS and value not in (None, False, "", [])


def _is_policy_constraint(name: str, value: Any) -> bool:
    return name in _POLICY_DEFAULTS and value not in (None, [], {}, _POLICY_DEFAULTS[name])
