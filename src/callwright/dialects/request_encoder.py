"""The base class for converting the neutral `Request` to an upstream's request body."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from typing import ClassVar

import msgspec
from msgspec import Struct, structs

from callwright.adjustments import Adjustment, AdjustmentAction
from callwright.conversation import Call, Json, Reasoning, Request, ResponseFormat, Schema, Tool
from callwright.dialects.arguments import to_messages_input
from callwright.dialects.downgrade import downgrade_request
from callwright.schema.references import SchemaDocument
from callwright.schema.vendor_subsets import UNSUPPORTED_ROOT_KEYWORDS, merge_root_alternatives

_INVALID_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")
_VALID_IDENTIFIER = re.compile(r"[A-Za-z0-9_-]+")
_DIGEST_LENGTH = 12


class UpstreamProfile(Struct, frozen=True):
    """The properties of an upstream that determine how one request is sent to it."""

    dialect: str
    model: str
    provider: str = ""  # An id that distinguishes this upstream's signatures from another's.
    is_vendor: bool = False  # It is OpenAI or Anthropic, which reject other servers' extensions.
    is_basic: bool = False  # It is a basic Chat Completions server, as chat/basic.py defines.
    is_relayed: bool = False  # The request and the response are relayed instead of converted.
    # It is a Messages server that does not sign its reasoning, and needs that reasoning back.
    needs_unsigned_reasoning: bool = False
    keeps_tool_names: bool = False  # It has accepted the names as the client wrote them.


def sanitize_identifier(name: str, max_length: int) -> str:
    """Return `name` if upstreams accept it, or else a deterministic replacement."""
    if len(name) <= max_length and _VALID_IDENTIFIER.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_LENGTH]
    prefix = _INVALID_CHARACTER.sub("_", name[: max_length - _DIGEST_LENGTH - 1])
    return f"{prefix}_{digest}"


def to_object_arguments(arguments: str) -> str:
    """Return `arguments` if they are a JSON object, or else an object that contains them."""
    value = to_messages_input(arguments.strip() or "{}")
    if type(value) is dict:
        return msgspec.json.encode(value).decode()
    return arguments if arguments.strip() else "{}"


def build_format_instruction(response_format: ResponseFormat) -> str:
    """Return the system text that replaces a format which the upstream cannot enforce."""
    sentences = ["Give your final answer as JSON and nothing else, with no code fence."]
    if response_format.schema is None:
        sentences.append("It must be one object.")
    else:
        schema_text = msgspec.json.encode(response_format.schema).decode()
        sentences.append(f"It must fit this JSON Schema: {schema_text}")
    sentences.append(response_format.description)
    return " ".join(sentences).strip()


class RequestEncoder(ABC):
    """Encodes one planned request, whose history has one result for each call, in order."""

    max_tool_name_length: ClassVar[int] = 128
    max_call_id_length: ClassVar[int] = 64
    accepts_unsigned_reasoning: ClassVar[bool] = False

    def __init__(self, request: Request, upstream: UpstreamProfile) -> None:
        self.adjustments: dict[Adjustment, None] = {}  # An ordered set.
        if self._needs_downgrade(upstream):
            request, adjustments = downgrade_request(request)
            self.adjustments = dict.fromkeys(adjustments)
        self._request = request
        self._upstream = upstream
        self._tools_by_name = {tool.name: tool for tool in request.tools}
        # The calls whose results are not encoded yet, each with the id that the upstream receives.
        self._pending_calls: deque[tuple[str, Call]] = deque()
        self._assigned_call_ids: set[str] = set()
        self._upstream_tool_names: dict[str, str] = {}

    @abstractmethod
    def encode_request(self) -> Json:
        """Return the request body, and record each change in `adjustments`."""

    def _needs_downgrade(self, upstream: UpstreamProfile) -> bool:
        """Return whether `upstream` lacks the features that `downgrade_request` replaces."""
        return False

    def _report_dropped(self, field: str, detail: str) -> None:
        self.adjustments[Adjustment(field, AdjustmentAction.DROPPED, detail)] = None

    def _report_replaced(self, field: str, detail: str) -> None:
        self.adjustments[Adjustment(field, AdjustmentAction.REPLACED, detail)] = None

    def _report_validated(self, field: str, detail: str) -> None:
        self.adjustments[Adjustment(field, AdjustmentAction.VALIDATED, detail)] = None

    def _report_unenforced_strict(self, tool: Tool) -> None:
        detail = f"only checked on {tool.name}, whose schema the upstream would reject"
        self._report_validated("strict", detail)

    def _is_last_message_assistant(self) -> bool:
        messages = self._request.messages
        return bool(messages) and messages[-1].role == "assistant"

    def _encode_tool_name(self, name: str) -> str:
        if self._upstream.keeps_tool_names:
            return name
        if name not in self._upstream_tool_names:
            self._upstream_tool_names[name] = sanitize_identifier(name, self.max_tool_name_length)
        return self._upstream_tool_names[name]

    def _encode_name_and_description(self, tool: Tool) -> Json:
        name = self._encode_tool_name(tool.name)
        if name != tool.name:
            self._report_replaced("tools", f"{tool.name} renamed {name} for the upstream")
        if tool.namespace:
            self._report_replaced("tools", f"namespace {tool.namespace[0]} flattened")
        if tool.deferred:
            self._report_replaced("tools", "deferred tools sent with the others")
        if tool.description:
            return {"name": name, "description": tool.description}
        return {"name": name}

    def _encode_parameters(self, tool: Tool) -> Schema:
        """Return an object schema. For a vendor, it has no alternatives at its root."""
        schema = tool.parameters
        if "$ref" in schema and "properties" not in schema:
            schema = _inline_root_reference(schema)
        if schema.get("type") != "object" or "properties" not in schema:
            if schema.get("type", "object") != "object":
                detail = f"the type of {tool.name}'s parameters replaced by object"
                self._report_replaced("tools", detail)
            schema = {"properties": {}, **schema, "type": "object"}
        if self._upstream.is_vendor and not schema.keys().isdisjoint(UNSUPPORTED_ROOT_KEYWORDS):
            detail = f"the alternatives at the root of {tool.name}'s schema merged"
            self._report_replaced("tools", detail)
            return merge_root_alternatives(schema)
        return schema

    def _assign_call_id(self, call: Call) -> str:
        """Return a unique id for `call` that the upstream accepts, and queue it for the result."""
        call_id = self._sanitize_call_id(call.id)
        while call_id in self._assigned_call_ids:
            call_id = self._sanitize_call_id(f"{call_id}_{len(self._assigned_call_ids)}")
        if call_id != call.id:
            self._report_replaced("messages", "call ids replaced for the upstream")
        self._assigned_call_ids.add(call_id)
        self._pending_calls.append((call_id, call))
        return call_id

    def _sanitize_call_id(self, call_id: str) -> str:
        # Punctuation is kept, because some models parse their own ids, such as "functions.f:0".
        if 0 < len(call_id) <= self.max_call_id_length:
            return call_id
        return sanitize_identifier(call_id, self.max_call_id_length)

    def _encode_signed_reasoning(self, reasoning: Reasoning) -> Json | None:
        """Return the provider's original data for `reasoning`, if this upstream signed it."""
        signature = reasoning.signature
        if signature is None:
            if not self.accepts_unsigned_reasoning:
                self._report_dropped("messages", "unsigned reasoning left out")
            return None
        upstream = self._upstream
        if signature.dialect == upstream.dialect and signature.provider in ("", upstream.provider):
            return dict(signature.data)
        self._report_dropped("messages", "another provider's signed reasoning left out")
        return None

    def _encode_settings(self, wire_names: Mapping[str, str]) -> Json:
        """Encode `model`, `stream`, `cache_salt` and the sampling parameters.

        `wire_names` maps each parameter that the upstream supports to its field name there.
        """
        request = self._request
        body: Json = {"model": self._upstream.model}
        settings = structs.asdict(request.sampling)
        settings["chat_template_kwargs"] = request.template_arguments
        for name, value in settings.items():
            is_unset = not value and value != 0
            if is_unset:
                continue
            if name in wire_names:
                body[wire_names[name]] = value
            else:
                self._report_dropped(name, "dropped")
        if request.cache_salt and self._upstream.is_vendor:
            self._report_dropped("cache_salt", "dropped, as the upstream has no such field")
        elif request.cache_salt:
            body["cache_salt"] = request.cache_salt
        if request.stream:
            body["stream"] = True
        return body


def _inline_root_reference(schema: Schema) -> Schema:
    """Inline the root's `$ref`, because chat templates render only the root's `properties`."""
    target = SchemaDocument(schema).resolve_target(schema)
    if type(target) is not dict:
        return schema
    return target | {key: value for key, value in schema.items() if key != "$ref"}
