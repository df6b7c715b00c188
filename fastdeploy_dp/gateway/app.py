"""Builds an API server's ASGI app from its routes and middleware."""

import pkgutil
import time
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from fastdeploy_dp.gateway.api_error import ApiError, json_response
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.http.endpoint import ModelEndpoint
from fastdeploy_dp.gateway.http.middleware import RequestMiddleware, allow_origins
from fastdeploy_dp.gateway.http.openapi import add_openapi_routes
from fastdeploy_dp.gateway.monitoring.routes import add_monitoring_routes
from fastdeploy_dp.gateway.protocols.answers import Health, ModelCard, ModelList
from fastdeploy_dp.gateway.protocols.typed_events import error_response
from fastdeploy_dp.gateway.translation.translator import TRANSLATED_ROUTES, Translator


async def _on_error(request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] = {}
    if isinstance(error, HTTPException):
        headers = error.headers or {}
        error = ApiError(error.status_code, f"{request.method} {request.scope['path']:.200}: {error.detail}")
    if not isinstance(error, ApiError):
        error = ApiError(500, "the API server failed on this request; its log has the cause")
    request.state.summary = request.state.summary or f" error={str(error)!r}"
    response = error_response(error, request.scope["path"])
    response.headers.update(headers)
    return response


def make_app(gateway: Gateway, rank_at_port: Mapping[int, int]) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.open_paths = {"/health", "/live"}  # that need no key
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    translator = Translator(gateway)
    for route in dict.fromkeys([*gateway.handler_class.routes, *TRANSLATED_ROUTES]):
        # Starlette takes an ASGI app here, but is not typed for it.
        endpoint: Any = ModelEndpoint(gateway, route, translator if route in TRANSLATED_ROUTES else None)
        app.add_route(route.path, endpoint, [route.method], include_in_schema=route.documented)
    started = int(time.time())

    def card(name: str) -> ModelCard:
        return ModelCard(name, "model", started, "fastdeploy_dp", gateway.max_model_len)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response(ModelList("list", [card(name) for name in gateway.names]))

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        gateway.check_name(name)
        return json_response(card(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        gateway.check_serving()
        if not gateway.dispatcher.links:
            raise ApiError(503, "no rank is ready; see /status")
        return json_response(Health("ok"))

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        if time.monotonic() - gateway.launcher_heard > gateway.cfg.stall_timeout:
            raise ApiError(503, "the launcher has stopped responding")
        return json_response(Health("ok"))

    add_monitoring_routes(app, gateway)
    add_openapi_routes(app, gateway.cfg)
    if gateway.cfg.api_extension:
        pkgutil.resolve_name(gateway.cfg.api_extension)(app, gateway)
    guarded = RequestMiddleware(app, gateway.cfg.api_key, app.state.open_paths, rank_at_port)
    return allow_origins(guarded, gateway.cfg.cors_origins)
