"""The base class for converting a client's request to the neutral `Request`."""

import functools
import re
from abc import ABC, abstractmethod
from itertools import chain
from typing import Any, ClassVar

import msgspec
from msgspec import Struct, structs

from callwright.conversation import (
    Json,
    Message,
    Part,
    RawRequest,
    Request,
    Role,
    Tool,
    UnsupportedFields,
)
from callwright.dialects.misplaced_fields import MisplacedFieldChecker
from callwright.dialects.protocol import CommonRequestBody
from callwright.dialects.request_body import decode_fields
from callwright.dialects.signatures import SignatureDecoder
from callwright.errors import RequestError
from callwright.limits import Limits
from callwright.tools import check_tool_names

_MAX_IGNORED_FIELDS = 64
_ARRAY_INDEX = re.compile(r"\[\d+\]")
_MISSING_FIELD_MESSAGE = re.compile(r"Object missing required field `(\w+)`")
_UNSUPPORTED_BY_BACKEND = "this model's back end cannot honour it as given"


class RequestDecoder(ABC):
    """Decodes one request, and records the fields that `Request` cannot represent."""

    # The top-level field whose floats must keep all their digits.
    exact_field: ClassVar[str | None] = None
    # The dialect's fields for the tool policy, which error messages recommend.
    policy_fields: ClassVar[str]

    def __init__(self, raw: RawRequest, limits: Limits) -> None:
        self._raw = raw
        self._fields = decode_fields(raw.fields, limits.depth, self.exact_field)
        self._signatures = SignatureDecoder(limits)
        self._misplaced = MisplacedFieldChecker(self.policy_fields)
        self._messages: list[Message] = []
        self._ignored_fields: list[str] = []
        self._required_fields: dict[str, str] = {}
        self._provider_tools: list[str] = []
        self._has_unlisted_tools = False

    @abstractmethod
    def decode_request(self) -> Request:
        """Return the request, or raise a RequestError that names the invalid field."""

    def _add_common_fields(self, request: Request, body: CommonRequestBody) -> Request:
        """Return `request` with the fields that every dialect has. This is the last step."""
        unsupported = UnsupportedFields(
            ignored=self._ignored_fields,
            required=self._required_fields,
            engine_constraints=self._misplaced.engine_constraints,
            provider_tools=self._provider_tools,
            has_unlisted_tools=self._has_unlisted_tools,
        )
        raw = self._raw
        if self._provider_tools:
            raw = structs.replace(raw, has_provider_tools=True)
        return structs.replace(
            request,
            model=body.model or "",
            template_arguments=body.chat_template_kwargs or {},
            messages=self._messages,
            stream=bool(body.stream),
            cache_salt=body.cache_salt,
            raw=raw,
            unsupported=unsupported,
            adjustments=raw.repairs + self._misplaced.adjustments,
        )

    def _convert_body[T: Struct](self, body_type: type[T]) -> T:
        """Convert the body to `body_type`, and check its other fields for constraints."""
        body = self._convert_value(self._fields, body_type, "")
        self._misplaced.check_body_fields(self._fields, _get_field_names(body_type))
        for field in self._misplaced.engine_constraints:
            reason = (
                f"this model's back end does not apply this constraint; use {self.policy_fields}"
            )
            self._require_relay(field, reason)
        return body

    def _convert_value[T: Struct](self, value: Any, wire_type: type[T], path: str) -> T:
        """Convert the JSON `value` at `path`, and record its unknown fields as ignored."""
        try:
            converted = msgspec.convert(value, wire_type)
        except ValueError as error:
            raise _convert_validation_error(str(error), path) from None
        if not _get_field_names(wire_type).issuperset(value):
            self._record_unknown_fields([value], wire_type, _ARRAY_INDEX.sub("[]", path))
        return converted

    def _record_unknown_fields(
        self, objects: list[Json], wire_type: type[Struct], path: str
    ) -> None:
        """Record the non-empty fields of `objects` that `wire_type` lacks.

        `_convert_value` calls this only for the outermost object, and not for nested wire types.
        """
        known_names = _get_field_names(wire_type)
        if known_names.issuperset(chain.from_iterable(objects)):
            return
        ignored_fields = self._ignored_fields
        for name, value in chain.from_iterable(map(dict.items, objects)):
            if len(ignored_fields) > _MAX_IGNORED_FIELDS:
                return
            if name in known_names or value in (None, [], {}):
                continue
            field = f"{path}.{name[:100]}" if path else name[:100]
            if field in ignored_fields:
                continue
            is_full = len(ignored_fields) == _MAX_IGNORED_FIELDS
            ignored_fields.append("further fields" if is_full else field)

    def _require_relay(self, field: str, reason: str = _UNSUPPORTED_BY_BACKEND) -> None:
        """Record that the request must be rejected for `reason` unless it is relayed."""
        self._required_fields[field] = reason

    def _append_parts(self, role: Role, parts: list[Part]) -> None:
        """Append a message. Consecutive assistant messages are merged, as are tool messages."""
        messages = self._messages
        if messages and messages[-1].role == role and role in ("assistant", "tool"):
            messages[-1].parts += parts
        else:
            messages.append(Message(role, parts))


class ToolRegistry:
    """The tools of a request whose history can add, load and remove tools."""

    def __init__(self, declared_tools: list[Tool]) -> None:
        self._tools = {tool.name: tool for tool in declared_tools}
        self._removed_tools: dict[str, Tool] = {}
        if len(self._tools) < len(declared_tools):
            check_tool_names(declared_tools)  # Raises the error that names the duplicate.

    def add_tool(self, tool: Tool, is_deferred: bool = False) -> None:
        """Add `tool`, or replace the tool that has its name."""
        tool.deferred = is_deferred
        self._tools[tool.name] = tool

    def load_tool(self, name: str) -> None:
        """Make the deferred or removed tool `name` visible. An unknown name has no effect."""
        tool = self._tools.get(name) or self._removed_tools.get(name)
        if tool:
            self.add_tool(tool)

    def remove_tool(self, name: str) -> None:
        if name in self._tools:
            self._removed_tools[name] = self._tools.pop(name)

    def remove_all_tools(self) -> None:
        self._removed_tools |= self._tools
        self._tools.clear()

    def load_deferred_tools(self) -> None:
        """Make every tool visible, because no other back end runs a provider's tool search."""
        for tool in self._tools.values():
            tool.deferred = False

    def list_tools(self) -> list[Tool]:
        return list(self._tools.values())


def build_field_error(field: str, reason: str) -> RequestError:
    return RequestError(f"Invalid {field}: {reason}.", param=field)


def build_missing_field_error(field: str) -> RequestError:
    return build_field_error(field, "it is required")


@functools.cache
def _get_field_names(wire_type: type[Struct]) -> frozenset[str]:
    return frozenset(wire_type.__struct_encode_fields__)


def _convert_validation_error(message: str, path: str) -> RequestError:
    """Convert msgspec's `message` about the value at `path`. It has no structured attributes."""
    reason, separator, relative_path = message.rpartition(" - at `$")
    if separator:
        path += relative_path.rstrip("`")
    else:
        reason = message
    if missing_field := _MISSING_FIELD_MESSAGE.fullmatch(reason):
        return build_missing_field_error(f"{path}.{missing_field[1]}".lstrip("."))
    return build_field_error(path.lstrip("."), reason[0].lower() + reason[1:300])
