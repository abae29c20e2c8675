"""The embedded backend: a model that runs in this process, on llama.cpp."""

from callwright.backends.embedded.engine import EmbeddedEngine

__all__ = ["EmbeddedEngine"]
