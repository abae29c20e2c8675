"""Render a request as the prompt that its model expects."""

from callwright.prompt.renderer import Prompt, PromptRenderer
from callwright.prompt.template import ChatTemplate, TemplateError

__all__ = ["ChatTemplate", "Prompt", "PromptRenderer", "TemplateError"]
