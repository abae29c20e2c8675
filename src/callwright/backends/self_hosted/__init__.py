"""The back end for a model that callwright prompts, constrains and parses itself."""

from callwright.backends.self_hosted.backend import SelfHostedBackend

__all__ = ["SelfHostedBackend"]
