"""The `Engine` interface, and its implementation for vLLM, SGLang and llama-server."""

import importlib
from typing import TYPE_CHECKING, Any

from callwright.engines.protocol import Engine

if TYPE_CHECKING:
    from callwright.engines.api import EngineApi
    from callwright.engines.remote import RemoteEngine

__all__ = ["Engine", "EngineApi", "RemoteEngine"]

# These modules import aiohttp and the dialects, which the embedded model does not need.
_LAZY_EXPORTS = {"EngineApi": "api", "RemoteEngine": "remote"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)
