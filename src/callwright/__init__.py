"""LLM tool calling as a contract."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from callwright.constraints import Constraint as Constraint
    from callwright.constraints import constrain as constrain
    from callwright.conversation import Call as Call
    from callwright.conversation import Message as Message
    from callwright.conversation import Tool as Tool
    from callwright.errors import CallwrightError as CallwrightError
    from callwright.errors import FormatError as FormatError
    from callwright.errors import PolicyViolation as PolicyViolation
    from callwright.errors import RequestError as RequestError
    from callwright.errors import SetupError as SetupError
    from callwright.events import Turn as Turn
    from callwright.formats import Format as Format
    from callwright.limits import Limits as Limits
    from callwright.loop.client import ToolLoop as ToolLoop
    from callwright.loop.functions import Function as Function
    from callwright.loop.functions import ToolError as ToolError
    from callwright.loop.outcomes import BadTurn as BadTurn
    from callwright.loop.outcomes import CallMade as CallMade
    from callwright.loop.outcomes import CutOff as CutOff
    from callwright.loop.outcomes import ForbiddenCall as ForbiddenCall
    from callwright.loop.outcomes import InvalidCall as InvalidCall
    from callwright.loop.outcomes import LoopError as LoopError
    from callwright.loop.outcomes import MissingCall as MissingCall
    from callwright.loop.outcomes import Outcome as Outcome
    from callwright.loop.outcomes import Refused as Refused
    from callwright.loop.outcomes import RequestFailed as RequestFailed
    from callwright.loop.outcomes import ToolFailed as ToolFailed
    from callwright.loop.outcomes import TooManyCalls as TooManyCalls
    from callwright.parsing import Parser as Parser
    from callwright.parsing import parse as parse

# Modules are imported on first use, so that `import callwright` loads only what a program needs.
_NAMES_BY_MODULE = {
    "constraints": ("Constraint", "constrain"),
    "conversation": ("Call", "Message", "Tool"),
    "errors": ("CallwrightError", "FormatError", "PolicyViolation", "RequestError", "SetupError"),
    "events": ("Turn",),
    "formats": ("Format",),
    "limits": ("Limits",),
    "loop.client": ("ToolLoop",),
    "loop.functions": ("Function", "ToolError"),
    "loop.outcomes": (
        "BadTurn",
        "CallMade",
        "CutOff",
        "ForbiddenCall",
        "InvalidCall",
        "LoopError",
        "MissingCall",
        "Outcome",
        "Refused",
        "RequestFailed",
        "ToolFailed",
        "TooManyCalls",
    ),
    "parsing": ("Parser", "parse"),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'callwright' has no attribute {name!r}")
        module = import_module(f"callwright.{_MODULE_BY_NAME[name]}")
        value = getattr(module, name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return __all__
