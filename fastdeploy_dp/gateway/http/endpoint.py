"""The way in for every request that uses a model: read it, admit it, and pass it to the model's handler."""

import time

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from fastdeploy_dp.gateway.api_error import bad_field
from fastdeploy_dp.gateway.body import parse_object, read_body
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.http.request import ModelRequest, ModelRoute
from fastdeploy_dp.gateway.translation.translator import Translator


class ModelEndpoint:
    """A bare ASGI endpoint, because a handler writes its own response and watches for a disconnect."""

    def __init__(self, gateway: Gateway, route: ModelRoute, translator: Translator | None) -> None:
        self._gateway = gateway
        self._route = route
        self._translator = translator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, http = self._gateway, Request(scope, receive)
        body = await read_body(http, gateway.cfg.max_body_bytes)
        with gateway.admission() as resources:
            request = ModelRequest(self._route, http, send, body, time.monotonic(), resources, {})
            if self._route.body == "json":
                request.fields = await request.compute(parse_object, body, gateway.max_array_items)
            if not isinstance(request.fields.get("model", ""), str):
                raise bad_field("model", "expected a name")
            handler = await gateway.handler_for(request)
            await (self._translator.serve(handler, request) if self._translator else handler.serve(request))
