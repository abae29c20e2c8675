"""Declarative descriptions of tool call formats. No other package knows a model's name."""

from callwright.formats import catalog  # Importing it registers the formats of `Format.named`.
from callwright.formats.description import Format

__all__ = ["Format", "catalog"]
