"""The outermost middleware, which logs, counts and traces every request."""

import asyncio

from aiohttp import web

from callwright.errors import CallwrightError
from callwright.server.observability.error_codes import get_logged_code, get_logged_violation
from callwright.server.observability.log import format_adjustments, write_entry
from callwright.server.observability.metrics import Metrics
from callwright.server.observability.traces import TraceWriter
from callwright.server.request_context import RequestContext, RequestHandler

CLIENT_CLOSED_STATUS = 499  # nginx uses this status for the same purpose.
_MONITORING_ROUTES = ("/health", "/metrics")  # These are logged only if they fail.


class RequestObserver:
    """Reports the outcome that is recorded in each request's context."""

    def __init__(self, metrics: Metrics, trace_writer: TraceWriter | None) -> None:
        self._metrics = metrics
        self._trace_writer = trace_writer

    async def observe_request(
        self, context: RequestContext, handler: RequestHandler
    ) -> web.StreamResponse:
        self._metrics.add_in_flight(1)
        try:
            return await handler(context)
        except (asyncio.CancelledError, ConnectionError):
            if not context.record.error:
                context.record.status = CLIENT_CLOSED_STATUS
                context.record.error = "client_left"
            raise asyncio.CancelledError from None
        finally:
            # Break the reference cycle, so that a large request is freed immediately.
            context.stream = None
            self._metrics.add_in_flight(-1)
            self._report_outcome(context)
            if self._trace_writer and context.request:
                await asyncio.shield(asyncio.to_thread(self._trace_writer.write_trace, context))

    def reject_request(self, request: web.BaseRequest, error: CallwrightError) -> web.Response:
        """Return the response to malformed HTTP, which never reaches a middleware."""
        context = RequestContext(request)
        response = context.build_error_response(error)
        self._report_outcome(context)
        return response

    def _report_outcome(self, context: RequestContext) -> None:
        record = context.record
        record.ms = context.get_elapsed_ms()
        adjustments = context.adjustments
        if adjustments:
            record.adjusted = format_adjustments(adjustments)
        if context.plan and context.plan.tolerated_violations and not record.error:
            record.tolerated = context.plan.tolerated_violations
        if context.failed_attempts:
            errors = [attempt.error for attempt in context.failed_attempts]
            record.retried = [
                get_logged_violation(error) or get_logged_code(error) for error in errors
            ]
        self._metrics.record_request(record, adjustments)
        if record.error or record.route not in _MONITORING_ROUTES:
            write_entry(record)
