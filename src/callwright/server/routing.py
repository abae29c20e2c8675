"""Dispatch by path and method.

aiohttp's `Application` is not used, because its router and middleware add at least 3% to the CPU
time of a small request.
"""

import re
from collections.abc import Awaitable

from aiohttp import web

from callwright.server.errors import HttpError
from callwright.server.request_context import RequestContext, RequestHandler

type RouteTable = dict[str, dict[str, RequestHandler]]  # Handlers by path, and then by method.

UNKNOWN_ROUTE = "other"
# These match the paths that end in "{id}". A model's name can contain slashes.
_ID_PATH = re.compile(r"(/v1/models/).+|(/v1/responses/)[^/]+", re.DOTALL)


class Router:
    def __init__(self, routes: RouteTable) -> None:
        self._routes = routes

    def find_route(self, path: str) -> str:
        """Return the key of the route table that `path` matches, or UNKNOWN_ROUTE."""
        if path in self._routes:
            return path
        if match := _ID_PATH.fullmatch(path):
            prefix = match[1] or match[2]
            return prefix + "{id}"
        return UNKNOWN_ROUTE

    def dispatch_request(self, context: RequestContext) -> Awaitable[web.StreamResponse]:
        """Call the handler for `context.record.route` and the request's method."""
        record = context.record
        handlers_by_method = self._routes.get(record.route, {})
        if handler := handlers_by_method.get(record.method):
            return handler(context)
        # An "id" may be an unsupported operation such as `compact`, so it gets a 404 instead.
        if handlers_by_method and not record.route.endswith("{id}"):
            methods = " or ".join(handlers_by_method)
            message = f"{record.route} takes {methods}; received {record.method}."
            raise HttpError(405, "method_not_allowed", message)
        message = f"No route for {record.method} {record.path}. Routes: {', '.join(self._routes)}."
        raise HttpError(404, "not_found", message)


def get_path_id(context: RequestContext) -> str:
    """Return the part of the request's path that its route's "{id}" matched."""
    prefix = context.record.route.removesuffix("{id}")
    return context.http_request.path.removeprefix(prefix)
