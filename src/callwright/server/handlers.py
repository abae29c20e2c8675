"""The route table, and the handlers for health, metrics, models and stored responses."""

from aiohttp import web
from msgspec import json

from callwright.config import Config
from callwright.dialects import DIALECTS
from callwright.server.errors import HttpError
from callwright.server.model_registry import ModelRegistry
from callwright.server.observability.metrics import CONTENT_TYPE, Metrics
from callwright.server.request_context import RequestContext
from callwright.server.routing import RouteTable, get_path_id
from callwright.server.stores.protocol import ResponseStore
from callwright.server.turn_handlers import TurnHandlers


def build_routes(
    config: Config, models: ModelRegistry, store: ResponseStore, metrics: Metrics
) -> RouteTable:
    resources = _ResourceHandlers(models, store, metrics)
    turns = TurnHandlers(config, models, store)
    routes: RouteTable = {
        "/health": {"GET": _get_health, "HEAD": _get_health},
        "/metrics": {"GET": resources.get_metrics},
        "/v1/models": {"GET": resources.list_models},
        "/v1/models/{id}": {"GET": resources.get_model},
        "/v1/responses/{id}": {"GET": resources.get_response, "DELETE": resources.delete_response},
    }
    for dialect in DIALECTS.values():
        routes[f"/v1{dialect.path}"] = {"POST": turns.generate_turn}
        if dialect.token_count_path:
            routes[f"/v1{dialect.token_count_path}"] = {"POST": turns.count_tokens}
    return routes


class _ResourceHandlers:
    def __init__(self, models: ModelRegistry, store: ResponseStore, metrics: Metrics) -> None:
        self._models = models
        self._store = store
        self._metrics = metrics

    async def get_metrics(self, context: RequestContext) -> web.Response:
        return context.build_response(self._metrics.render_text(), CONTENT_TYPE)

    async def list_models(self, context: RequestContext) -> web.Response:
        names = await self._models.list_names()
        return context.build_response(context.dialect.encode_model_list(names))

    async def get_model(self, context: RequestContext) -> web.Response:
        name = get_path_id(context)
        self._models.resolve_name(name)  # This raises a 404 for an unknown name.
        return context.build_response(context.dialect.encode_model(name))

    async def get_response(self, context: RequestContext) -> web.Response:
        if context.http_request.query.get("stream") == "true":
            message = "A stored response cannot be streamed; omit `stream=true`."
            raise HttpError(400, "invalid_request", message, param="stream")
        response_id = get_path_id(context)
        body = await self._store.get_body(response_id)
        if body is None:
            raise _build_missing_response_error(response_id)
        return context.build_response(body)

    async def delete_response(self, context: RequestContext) -> web.Response:
        response_id = get_path_id(context)
        if not await self._store.delete_response(response_id):
            raise _build_missing_response_error(response_id)
        body = json.encode({"id": response_id, "object": "response", "deleted": True})
        return context.build_response(body)


async def _get_health(context: RequestContext) -> web.Response:
    return context.build_response(b'{"status":"ok"}')


def _build_missing_response_error(response_id: str) -> HttpError:
    return HttpError(404, "not_found", f"Response with id {response_id[:80]!r} not found.")
