"""The size and time limits above which a request is rejected or a turn fails."""

from typing import Annotated

from msgspec import Meta, Struct

MIB = 1 << 20
# A larger request is processed in a worker thread, so that it does not block the event loop.
LARGE_REQUEST_BYTES = MIB // 4

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=1_000_000)]


class Limits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[limits]` table of callwright.toml. Each field is a maximum."""

    # The size of a request body.
    body_bytes: Count = 32 * MIB
    # JSON values in a request body. Time and memory depend on these more than on its size.
    json_values: Count = 500_000
    # Tools in one request.
    tools: Count = 1024
    # The nesting depth of JSON, and of a schema with its references followed.
    depth: Annotated[int, Meta(ge=8, le=200)] = 64
    # The estimated compiled size of one request's strict schemas and their patterns.
    pattern_bytes: Count = 64 * MIB
    # Steps to convert one request's schemas to a grammar.
    schema_steps: Count = 100_000
    # CPU time to render the chat template for one request.
    render_seconds: Seconds = 10
    # CPU time to validate one tool call or structured response.
    check_seconds: Seconds = 1
    # The size of one tool call's arguments.
    argument_bytes: Count = 8 * MIB
    # The size of one event or response from an upstream.
    event_bytes: Count = 32 * MIB
    # Tool calls in one turn.
    calls: Count = 128
    # Requests in the embedded model's queue.
    waiting_requests: Count = 64
    # The timeout for connecting to a backend.
    connect_seconds: Seconds = 10
    # The inactivity timeout for a backend or a client.
    stall_seconds: Seconds = 600


DEFAULT_LIMITS = Limits()
