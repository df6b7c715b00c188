"""The HTTP routes."""

import time
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from fastdeploy_dp.gateway.api_error import ApiError, json_response
from fastdeploy_dp.gateway.gate import Gate
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.metrics import DeploymentMetrics
from fastdeploy_dp.gateway.schema import ChatRequest, CompletionRequest
from fastdeploy_dp.gateway.status import status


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


def make_app(gateway: Gateway) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_route("/v1/chat/completions", _Generate(gateway, ChatRequest), ["POST"])  # type: ignore[arg-type]
    app.add_route("/v1/completions", _Generate(gateway, CompletionRequest), ["POST"])  # type: ignore[arg-type]
    registry = CollectorRegistry()
    registry.register(DeploymentMetrics(gateway))
    started = int(time.time())

    def card(name: str) -> dict[str, Any]:
        max_len = min((model.max_len for model in gateway.models.values()), default=None)
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "fastdeploy_dp",
            "max_model_len": max_len,
        }

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in gateway.membership.names]})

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

    @app.get("/status")
    async def show_status() -> Response:
        return json_response(status(gateway))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4; charset=utf-8")

    return Gate(app, gateway.cfg.api_key)
