"""The server's HTTP errors, and the middleware that converts exceptions to responses."""

from aiohttp import web

from callwright.errors import CallwrightError
from callwright.server.observability.log import summarize_traceback
from callwright.server.request_context import RequestContext, RequestHandler
from callwright.server.stores.protocol import StoreCapacityError, StoreError, UnsafeItemIdError


class HttpError(CallwrightError):
    """An error that the server itself raises, with an explicit HTTP status and error code."""

    def __init__(self, status: int, code: str, message: str, *, param: str | None = None) -> None:
        super().__init__(message, param=param)
        self.status = status
        self.code = code


async def handle_errors(context: RequestContext, handler: RequestHandler) -> web.StreamResponse:
    """Respond to any exception in the client's dialect."""
    try:
        return await handler(context)
    except CallwrightError as error:
        return await context.finish_with_error(error)
    except StoreError as error:
        return await context.finish_with_error(convert_store_error(error))
    except Exception as error:
        transport = context.http_request.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError from None  # The client's disconnect caused the exception.
        context.record.bug = summarize_traceback(error)
        message = f"callwright had an internal error. See request {context.record.id} in its log."
        return await context.finish_with_error(CallwrightError(message))


def convert_store_error(error: StoreError) -> HttpError:
    match error:
        case StoreCapacityError():
            message = f"{error} (store.bytes). Send `store: false`."
            return HttpError(413, "request_too_large", message)
        case UnsafeItemIdError():
            message = f"{error}, so it could refer to another client's item. Send the item itself."
            return HttpError(400, "invalid_request", message, param="input")
        case _:
            message = (
                f"The response store cannot be used: {error}. Requests with `store: false` "
                "and no `previous_response_id` do not need it."
            )
            return HttpError(503, "store_unavailable", message)
