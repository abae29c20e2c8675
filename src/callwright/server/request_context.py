"""The state of one HTTP request, and the construction of its response in the client's dialect."""

import os
import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime

from aiohttp import web

from callwright.adjustments import Adjustment
from callwright.backends.protocol import Transcript, TurnStream
from callwright.conversation import Request
from callwright.dialects import DIALECTS, Dialect
from callwright.errors import BackendError, CallwrightError, PolicyViolation
from callwright.model import FailedAttempt
from callwright.policy import RequestPlan
from callwright.server.event_stream import EventStream
from callwright.server.observability.error_codes import get_logged_code, get_logged_violation
from callwright.server.observability.log import RequestRecord, format_adjustments

MAX_LOGGED_PATH_LENGTH = 200
_DIALECTS_BY_PATH = {
    f"/v1{path}": dialect
    for dialect in DIALECTS.values()
    for path in (dialect.path, dialect.token_count_path)
    if path
}


class RequestContext:
    """Handlers fill this in, and the log, the metrics and the trace are written from it."""

    def __init__(self, http_request: web.BaseRequest) -> None:
        self.http_request = http_request
        self.dialect = _select_dialect(http_request)
        self._start_time = time.monotonic()
        self.record = RequestRecord(
            time=datetime.now(UTC),
            id=f"req_{os.urandom(12).hex()}",
            method=http_request.method,
            path=http_request.path[:MAX_LOGGED_PATH_LENGTH].encode(errors="replace").decode(),
            status=200,
        )
        # Each of these is set when a turn reaches the corresponding step.
        self.request: Request | None = None
        self.stream: EventStream | None = None
        self.plan: RequestPlan | None = None
        self.turn: TurnStream | None = None
        self.failed_attempts: tuple[FailedAttempt, ...] = ()
        self.is_generated = False  # From then on, a retry would pay for a second generation.
        self.error_message: str | None = None

    @property
    def adjustments(self) -> Sequence[Adjustment]:
        return self.plan.adjustments if self.plan else ()

    @property
    def transcript(self) -> Transcript | None:
        """That of the latest attempt, because a retry replaces it."""
        return self.turn.transcript if self.turn else None

    def set_plan(self, plan: RequestPlan) -> None:
        self.plan = plan
        if self.stream:
            self.stream.writer.set_plan(plan)

    def add_failed_attempt(self, attempt: FailedAttempt) -> None:
        _clear_tracebacks(attempt.error)
        self.failed_attempts += (attempt,)

    def get_elapsed_ms(self) -> float:
        """Return the time since the request arrived, truncated to one decimal."""
        return int((time.monotonic() - self._start_time) * 10_000) / 10

    def build_headers(self, content_type: str) -> dict[str, str]:
        headers = {
            "content-type": content_type,
            "x-request-id": self.record.id,  # OpenAI's SDK reads this header.
            "request-id": self.record.id,  # Anthropic's SDK reads this header.
        }
        if adjustments := self.adjustments:
            headers["callwright-adjusted"] = "; ".join(format_adjustments(adjustments))
        return headers

    def build_response(self, body: bytes, content_type: str = "application/json") -> web.Response:
        return web.Response(body=body, headers=self.build_headers(content_type))

    def build_error_response(self, error: CallwrightError) -> web.Response:
        """Record `error`, and return it as an HTTP error response."""
        self._record_error(error)
        response = self.build_response(self.dialect.encode_error(error))
        response.set_status(error.status)
        response.headers.update(self._build_error_headers(error))
        return response

    async def finish_with_error(self, error: CallwrightError) -> web.StreamResponse:
        """Return an HTTP error response, or send an error event if a stream has started."""
        if self.stream is None or not self.stream.is_started:
            return self.build_error_response(error)
        self._record_error(error)
        return await self.stream.finish_response(self.stream.writer.write_error(error))

    def _build_error_headers(self, error: CallwrightError) -> dict[str, str]:
        if self.is_generated or error.code == PolicyViolation.code:
            return {"x-should-retry": "false"}  # SDKs retry every 5xx status by default.
        if isinstance(error, BackendError):
            retry_after = {"retry-after": error.retry_after} if error.retry_after else {}
            return retry_after | error.retry_headers
        if error.status == 503:
            return {"retry-after": "1"}
        if error.status == 401:
            return {"www-authenticate": "Bearer"}
        return {}

    def _record_error(self, error: CallwrightError) -> None:
        _clear_tracebacks(error)
        self.error_message = error.message
        self.record.status = error.status
        self.record.error = get_logged_code(error)
        self.record.violation = get_logged_violation(error)


type RequestHandler = Callable[[RequestContext], Awaitable[web.StreamResponse]]


def _select_dialect(http_request: web.BaseRequest) -> Dialect:
    """On a path that all APIs share, only the `anthropic-version` header identifies the client."""
    if dialect := _DIALECTS_BY_PATH.get(http_request.path):
        return dialect
    return DIALECTS["messages" if "anthropic-version" in http_request.headers else "chat"]


def _clear_tracebacks(error: BaseException | None) -> None:
    """Traceback frames form a cycle with `error`, which would keep the request in memory."""
    while error:
        error.__traceback__ = None
        error = error.__context__
