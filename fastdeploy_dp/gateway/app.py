"""Builds an API server's ASGI app from its routes and middleware."""

import logging
import pkgutil
import time
from collections.abc import Mapping
from dataclasses import replace
from email.parser import BytesParser
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from fastdeploy_dp.gateway.admin import add_admin_routes
from fastdeploy_dp.gateway.api_error import ApiError, bad_field, json_response
from fastdeploy_dp.gateway.body import parse_object, read_body
from fastdeploy_dp.gateway.dispatch.job import Binding
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.http.request import ModelRequest, ModelRoute
from fastdeploy_dp.gateway.middleware import RequestMiddleware, allow_origins
from fastdeploy_dp.gateway.monitoring.metrics import add_metrics_routes
from fastdeploy_dp.gateway.monitoring.status import add_status_routes
from fastdeploy_dp.gateway.openapi import add_openapi_routes
from fastdeploy_dp.gateway.protocols.answers import Health, ModelCard, ModelList
from fastdeploy_dp.gateway.protocols.typed_events import error_response
from fastdeploy_dp.gateway.translation.translator import TRANSLATED_ROUTES, Translator

MAX_FORM_PARTS = 1000

log = logging.getLogger(__name__)


class ModelEndpoint:
    """The way in for every request that uses a model: read it, admit it, and pass it to the model's handler.

    It is a bare ASGI endpoint, because a handler writes its own response and watches for a disconnect.
    """

    def __init__(self, gateway: Gateway, route: ModelRoute, translator: Translator | None) -> None:
        self.route = route
        self._gateway = gateway
        self._translator = translator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, http, route = self._gateway, Request(scope, receive), self.route
        body = await read_body(http, gateway.cfg.max_body_bytes)
        with gateway.admission(http.state.record.key) as resources:
            request = ModelRequest(route, http, send, body, time.monotonic(), resources, {})
            try:
                await self._serve(request)
            except ApiError as error:
                failed = request.binding
                if error.status < 500 or failed.required or not failed.failed_trial:
                    raise
                # A rolling restart's new ranks have failed it, so the old ones get their chance.
                second_try = Binding(prefers_new=False, failed_trial=failed.failed_trial)
                await self._serve(replace(request, fields={}, binding=second_try))

    async def _serve(self, request: ModelRequest) -> None:
        gateway, route, name = self._gateway, self.route, ""
        if route.body == "json":
            request.fields = await request.compute(parse_object, request.body, gateway.max_array_items)
            if not isinstance(name := request.fields.get("model", ""), str):
                raise bad_field("model", "expected a name")
        elif len(gateway.membership.served) > 1:
            name = request.http.query_params.get("model") or await request.compute(_name_in_form, request)
        handler = await gateway.handler_for(request, name)
        if self._translator:
            await self._translator.serve(handler, request)
        elif any(offered.path == route.path for offered in handler.routes):
            await handler.serve(request)
        else:
            message = f"the engine of {handler.name} does not offer {route.path}; name another model"
            raise ApiError(404, message, "model", "unsupported_route")


def _name_in_form(request: ModelRequest) -> str:
    kind = request.http.headers.get("content-type", "")
    if not kind.startswith("multipart/"):
        return ""
    if request.body.lower().count(b"content-disposition:") > MAX_FORM_PARTS:
        raise ApiError(400, f"the form has over {MAX_FORM_PARTS} parts; send fewer")
    form = BytesParser().parsebytes(f"content-type: {kind}\r\n\r\n".encode("latin-1") + request.body)
    parts = (part for part in form.walk() if part.get_param("name", header="content-disposition") == "model")
    return next((str(part.get_payload()) for part in parts), "")


async def _on_error(request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] = {}
    if isinstance(error, HTTPException):
        headers = error.headers or {}
        error = ApiError(error.status_code, f"{request.method} {request.scope['path']:.200}: {error.detail}")
    if not isinstance(error, ApiError):
        error = ApiError(500, "the API server failed on this request; its log has the cause")
    request.state.record.error = request.state.record.error or error
    response = error_response(error, request.scope["path"])
    response.headers.update(headers)
    return response


def _add_model_routes(app: FastAPI, gateway: Gateway) -> None:
    """Those of each engine in use, also of one that a `reload` adds."""
    translator = Translator(gateway)
    endpoints: dict[tuple[str, str], Any] = {}  # Starlette takes an ASGI app, but is not typed for it

    def add_new_routes() -> None:
        classes = dict.fromkeys(map(gateway.handler_class, gateway.settings.models.values()))
        routes = [*(route for each in classes for route in each.routes), *TRANSLATED_ROUTES]
        # The built-in engine has undocumented routes only to refuse them. They yield to a real one.
        for route in sorted(routes, key=lambda route: not route.documented):
            if (key := (route.method, route.path)) not in endpoints:
                endpoints[key] = ModelEndpoint(
                    gateway, route, translator if route in TRANSLATED_ROUTES else None
                )
                app.add_route(route.path, endpoints[key], [route.method], include_in_schema=route.documented)
            elif route.documented:
                endpoints[key].route = route

    add_new_routes()
    gateway.watchers.append(lambda _: add_new_routes())


def make_app(gateway: Gateway, rank_at_port: Mapping[int, int], admin_port: int | None) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.open_paths = {"/health", "/live"}  # that need no key
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    _add_model_routes(app, gateway)
    started = int(time.time())

    def card(name: str) -> ModelCard:
        model, _ = gateway.model_names.resolve(name)
        return ModelCard(name, "model", started, "fastdeploy_dp", gateway.max_len_of(model))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response(ModelList("list", [card(name) for name in gateway.names]))

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        return json_response(card(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        gateway.check_ready()
        return json_response(Health("ok"))

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        if time.monotonic() - gateway.launcher_heard > gateway.cfg.stall_timeout:
            raise ApiError(503, "the launcher has stopped responding")
        return json_response(Health("ok"))

    add_status_routes(app, gateway)
    add_metrics_routes(app, gateway)
    if admin_port:
        add_admin_routes(app, gateway)
    _keep_tracing(gateway)
    add_openapi_routes(app, gateway)
    if gateway.cfg.api_extension:
        pkgutil.resolve_name(gateway.cfg.api_extension)(app, gateway)
    guarded = RequestMiddleware(app, gateway, app.state.open_paths, rank_at_port, admin_port)
    return allow_origins(guarded, gateway)


def _keep_tracing(gateway: Gateway) -> None:
    """Gives the gateway a tracer for as long as the settings name an endpoint."""
    endpoint = None

    def follow() -> None:
        nonlocal endpoint
        if endpoint == gateway.cfg.otlp_traces_endpoint:
            return
        if gateway.tracer:
            gateway.tracer.begin_closing()
        gateway.tracer, endpoint = None, gateway.cfg.otlp_traces_endpoint
        if endpoint:
            try:
                from fastdeploy_dp.gateway.http.tracing import RequestTracer

                gateway.tracer = RequestTracer(endpoint)
            except ImportError:  # the endpoint may be meant only for an external engine
                log.warning(
                    "warning: no spans are sent; in the project's folder, run `pip install '.[otel]'`"
                )

    follow()
    gateway.watchers.append(lambda _: follow())
