"""Describes the routes in an OpenAPI document, and as a page without scripts or outside assets."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import files
from typing import Any

import jinja2
import msgspec
from fastapi import FastAPI, Response
from starlette.responses import HTMLResponse
from starlette.routing import Route

from fastdeploy_dp.gateway.api_error import json_response
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.protocols import answers, requests
from fastdeploy_dp.gateway.translation.messages_request import MessagesPrompt, MessagesRequest
from fastdeploy_dp.gateway.translation.responses_request import ResponsesRequest

Json = dict[str, Any]
_REFERENCES = "#/components/schemas/"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_ABOUT = (
    "OpenAI's API, with vLLM's sampling extensions. A null field counts as absent; unknown ones are ignored."
)


@dataclass(frozen=True)
class _RouteDoc:
    summary: str
    answer: Any = Json  # or a media type
    request: Any = None
    chunk: Any = None


_OPERATIONS = {
    "/v1/models": _RouteDoc("List the served models", answers.ModelList),
    "/v1/models/{name}": _RouteDoc("Show one model", answers.ModelCard),
    "/health": _RouteDoc("200 while a request can be served", answers.Health),
    "/live": _RouteDoc("200 while the launcher works, also during loading and draining", answers.Health),
    "/status": _RouteDoc("The ranks, the API servers and recent events"),
    "/metrics": _RouteDoc("Prometheus metrics of the whole deployment", "text/plain"),
    "/metrics/engines": _RouteDoc("External engines' own metrics, labelled by rank", "text/plain"),
    "/v1/responses": _RouteDoc("OpenAI's Responses API", request=(ResponsesRequest,)),
    "/v1/responses/{response_id}": _RouteDoc("A stored response"),
    "/v1/responses/{response_id}/cancel": _RouteDoc("Cancel a background response of an external engine"),
    "/v1/messages": _RouteDoc("Anthropic's Messages API", request=(MessagesRequest,)),
    "/v1/messages/count_tokens": _RouteDoc(
        "The size of a Messages prompt", dict[str, int], (MessagesPrompt,)
    ),
}
_BUILT_IN_OPERATIONS = {
    "/v1/chat/completions": _RouteDoc(
        "Reply to a conversation", answers.ChatCompletion, (requests.ChatRequest,), answers.ChatChunk
    ),
    "/v1/completions": _RouteDoc(
        "Continue or score a prompt", answers.Completion, (requests.CompletionRequest,), answers.Completion
    ),
    "/tokenize": _RouteDoc(
        "The tokens of a text or a conversation",
        answers.TokenizeAnswer,
        (requests.TokenizeText, requests.TokenizeChat),
    ),
    "/detokenize": _RouteDoc("The text of tokens", answers.DetokenizeAnswer, (requests.DetokenizeRequest,)),
    "/tokenizer_info": _RouteDoc("The special tokens and the chat template", dict[str, str | None]),
}


def add_openapi_routes(app: FastAPI, gateway: Gateway) -> None:
    app.state.open_paths |= {"/docs", "/openapi.json"}  # they hold no data, and a browser sends no key

    @lru_cache(maxsize=1)
    def document(settings_version: int) -> Json:
        return _document(app, gateway)

    @lru_cache(maxsize=1)
    def page(settings_version: int) -> str:
        source = (files("fastdeploy_dp.gateway.http") / "openapi.html").read_text(encoding="utf-8")
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        return environment.from_string(source).render(document(settings_version), dumps=json.dumps)

    @app.get("/openapi.json", include_in_schema=False)
    async def show_document() -> Response:
        return json_response(document(gateway.membership.settings_version))

    @app.get("/docs", include_in_schema=False)
    async def show_page() -> Response:
        return HTMLResponse(
            page(gateway.membership.settings_version), headers={"content-security-policy": _POLICY}
        )


def _document(app: FastAPI, gateway: Gateway) -> Json:
    components: Json = {}

    def describe(*kinds: Any) -> Json:
        schemas, named = msgspec.json.schema_components(kinds, ref_template=_REFERENCES + "{name}")
        components.update(named)
        return {"schema": schemas[0] if len(schemas) == 1 else {"anyOf": schemas}}

    known = (
        _OPERATIONS
        if all(cfg.is_external for cfg in gateway.settings.models.values())
        else _OPERATIONS | _BUILT_IN_OPERATIONS
    )
    paths: dict[str, Json] = {}
    for route in app.routes:  # so that those of an external engine or a platform are there too
        if isinstance(route, Route) and route.include_in_schema:
            for method in sorted((route.methods or set()) - {"HEAD"}):
                body = (Json,) if method == "POST" else None
                plain = _RouteDoc("As the engine or the platform defines it", request=body)
                entry = _entry(known.get(route.path_format, plain), list(route.param_convertors), describe)
                if gateway.credentials.key_names and route.path not in app.state.open_paths:
                    entry["security"] = [{"key": []}]
                paths.setdefault(route.path_format, {})[method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "fastdeploy_dp", "version": "v1", "description": _ABOUT},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _entry(operation: _RouteDoc, parameters: list[str], describe: Callable[..., Json]) -> Json:
    if isinstance(operation.answer, str):
        content = {operation.answer: describe(str)}
    else:
        content = {"application/json": describe(operation.answer)}
    about = "The answer"
    if operation.chunk:
        content["text/event-stream"] = describe(operation.chunk, answers.ErrorBody)
        about += "; with `stream`, events whose data has the second form, and then `data: [DONE]`"
    entry: Json = {
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, **describe(str)} for name in parameters
        ],
        "responses": {
            "200": {"description": about, "content": content},
            "default": {
                "description": "An error",
                "content": {"application/json": describe(answers.ErrorBody)},
            },
        },
    }
    if operation.request:
        entry["requestBody"] = {
            "required": True,
            "content": {"application/json": describe(*operation.request)},
        }
    return entry
