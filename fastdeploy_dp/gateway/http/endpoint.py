"""The way in for every request that uses a model: read it, admit it, and pass it to the model's handler."""

import time
from email.parser import BytesParser

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from fastdeploy_dp.gateway.api_error import ApiError, bad_field
from fastdeploy_dp.gateway.body import parse_object, read_body
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.http.request import ModelRequest, ModelRoute
from fastdeploy_dp.gateway.translation.translator import Translator

MAX_FORM_PARTS = 1000


class ModelEndpoint:
    """A bare ASGI endpoint, because a handler writes its own response and watches for a disconnect."""

    def __init__(self, gateway: Gateway, route: ModelRoute, translator: Translator | None) -> None:
        self.route = route
        self._gateway = gateway
        self._translator = translator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, http, route = self._gateway, Request(scope, receive), self.route
        body = await read_body(http, gateway.cfg.max_body_bytes)
        with gateway.admission() as resources:
            request = ModelRequest(route, http, send, body, time.monotonic(), resources, {})
            name = ""
            if route.body == "json":
                request.fields = await request.compute(parse_object, body, gateway.max_array_items)
                if not isinstance(name := request.fields.get("model", ""), str):
                    raise bad_field("model", "expected a name")
            elif len(gateway.membership.served) > 1:
                name = http.query_params.get("model") or await request.compute(_name_in_form, request)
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
