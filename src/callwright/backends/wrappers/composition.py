"""Composes a hosted back end with the wrappers that run below the validator."""

from callwright.backends.hosted import HostedBackend
from callwright.backends.protocol import Backend
from callwright.backends.wrappers.learning import LearningBackend
from callwright.backends.wrappers.recovery import RecoveryBackend


def wrap_hosted_backend(backend: HostedBackend) -> Backend:
    """Return the back end that the server and the tool loop use for a hosted API."""
    # Recovery is outermost, because it also parses the calls of emulated tools.
    return RecoveryBackend(LearningBackend(backend))
