"""The HTTP routes."""

import pkgutil
import time
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from fastdeploy_dp.gateway.api_error import ApiError, json_response
from fastdeploy_dp.gateway.gate import Gate
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.monitoring import add_monitoring_routes
from fastdeploy_dp.gateway.relay_routes import add_relay_routes
from fastdeploy_dp.gateway.schema import ChatRequest, CompletionRequest


class _Generate:
    """A bare ASGI endpoint: it writes its own response, and watches for the client leaving meanwhile."""

    def __init__(self, gateway: Gateway, kind: type[ChatRequest | CompletionRequest]) -> None:
        self._gateway = gateway
        self._kind = kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._gateway.generate(Request(scope, receive), send, self._kind)


async def _on_error(request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] = {}
    if isinstance(error, HTTPException):
        headers = error.headers or {}
        error = ApiError(error.status_code, f"{request.method} {request.scope['path']:.200}: {error.detail}")
    if not isinstance(error, ApiError):
        error = ApiError(500, "the API server failed on this request; its log has the cause")
    request.state.summary = request.state.summary or f" error={str(error)!r}"
    response = error.response()
    response.headers.update(headers)
    return response


def make_app(gateway: Gateway, rank_at_port: Mapping[int, int]) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.open_paths = {"/health", "/live"}  # that need no key
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    if gateway.cfg.is_external:
        add_relay_routes(app, gateway)
    else:
        for path, shape in (("/v1/chat/completions", ChatRequest), ("/v1/completions", CompletionRequest)):
            app.add_route(path, _Generate(gateway, shape), ["POST"])  # type: ignore[arg-type]
    started = int(time.time())

    def card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "fastdeploy_dp",
            "max_model_len": gateway.max_model_len,
        }

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in gateway.names]})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        gateway.check_name(name)
        return json_response(card(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        gateway.check_serving()
        if not gateway.dispatcher.links:
            raise ApiError(503, "no rank is ready; see /status")
        return json_response({"status": "ok"})

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        if time.monotonic() - gateway.launcher_heard > gateway.cfg.stall_timeout:
            raise ApiError(503, "the launcher has stopped responding")
        return json_response({"status": "ok"})

    add_monitoring_routes(app, gateway)
    if gateway.cfg.api_extension:
        pkgutil.resolve_name(gateway.cfg.api_extension)(app, gateway)
    return Gate(app, gateway.cfg.api_key, app.state.open_paths, rank_at_port)
