"""Describes the routes in an OpenAPI document, and as a page without scripts or outside assets."""

import html
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.resources import files
from typing import Annotated, Any

import jinja2
import msgspec
from fastapi import FastAPI, Request, Response
from msgspec import UNSET, Struct, UnsetType
from starlette.responses import HTMLResponse, RedirectResponse
from starlette.routing import Route

from fastdeploy_dp.gateway.api_error import json_response
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.protocols import answers, requests
from fastdeploy_dp.gateway.protocols.generate import GenerateRequest
from fastdeploy_dp.gateway.protocols.requests import about
from fastdeploy_dp.gateway.translation.messages_request import MessagesPrompt, MessagesRequest
from fastdeploy_dp.gateway.translation.responses_request import ResponsesRequest
from fastdeploy_dp.ipc.openai_wire import CHAT, COMPLETIONS, GENERATE

Json = dict[str, Any]
_REFERENCES = "#/components/schemas/"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_ABOUT = (
    "OpenAI's API, with vLLM's sampling extensions. On the built-in engine, a null field counts as absent "
    "and unknown ones are ignored. An external engine checks its requests itself."
)
_BASE_URL = "BASE_URL"  # stands for the server's address in the cached page
# A request's fields are listed in this order: its input, the usual ones, and the rest.
_INPUTS = ("messages", "prompt", "input", "tokens", "query", "documents")
_USUAL = ("model", "max_tokens", "max_output_tokens", "stream", "system", "instructions", "tools")

# No example names a model: the document needs no key, and a request without a name goes to the first model.
_HELLO = [{"role": "user", "content": "Hello!"}]
_CHAT_EXAMPLE = {"messages": _HELLO, "max_tokens": 64}
_COMPLETION_EXAMPLE = {"prompt": "Once upon a time", "max_tokens": 16}


# The usual fields of the requests that an external engine checks itself.


class EngineGeneration(Struct, kw_only=True):
    model: str | UnsetType = UNSET
    max_tokens: int | UnsetType = UNSET
    stream: bool = False
    stream_options: dict[str, bool] | UnsetType = UNSET
    temperature: float | UnsetType = UNSET
    top_p: float | UnsetType = UNSET
    stop: str | list[str] | UnsetType = UNSET
    seed: int | UnsetType = UNSET
    n: int = 1
    presence_penalty: float | UnsetType = UNSET
    frequency_penalty: float | UnsetType = UNSET
    response_format: Json | UnsetType = UNSET


class EngineMessage(Struct):
    role: Annotated[str, about("Who wrote it: system, user, assistant or tool.")]
    content: Annotated[str | list[Json] | UnsetType | None, about("Only the assistant may omit it.")] = UNSET


class EngineChatRequest(EngineGeneration, kw_only=True):
    """For a model on an external engine, which sets the defaults and ranges and may take more fields."""

    messages: list[EngineMessage]
    tools: list[Json] | UnsetType = UNSET
    tool_choice: str | Json | UnsetType = UNSET


class EngineCompletionRequest(EngineGeneration, kw_only=True):
    """For a model on an external engine, which sets the defaults and ranges and may take more fields."""

    prompt: Annotated[str | list[Any], about("The text to continue, its token ids, or a list of either.")]


class EngineEmbeddingRequest(Struct):
    """For an embedding model. Its engine may take more fields."""

    input: Annotated[str | list[Any], about("The text to embed, or a list of texts.")]
    model: str | UnsetType = UNSET
    encoding_format: Annotated[str | UnsetType, about("`float` or `base64`.")] = UNSET


class EngineRerankRequest(Struct):
    """For a reranking model. Its engine may take more fields."""

    query: Annotated[str, about("The text to compare the documents with.")]
    documents: Annotated[list[str], about("The texts to sort by relevance.")]
    model: str | UnsetType = UNSET
    top_n: Annotated[int | UnsetType, about("Returns only this many of the best documents.")] = UNSET


@dataclass(frozen=True)
class _RouteDoc:
    summary: str
    answer: Any = Json  # or a media type
    request: tuple[Any, ...] = ()  # the forms that its body may have
    chunk: Any = None
    example: Json | None = None
    error: Any = answers.ErrorBody


_OPERATIONS = {
    GENERATE: _RouteDoc(
        "Continue token ids, with logprobs and the versions of the weights",
        Json,
        (GenerateRequest,),
        Json,
        {"token_ids": [72, 105], "sampling_params": {"max_tokens": 16, "logprobs": 0}},
    ),
    "/v1/models": _RouteDoc("List the served models", answers.ModelList),
    "/v1/models/{name}": _RouteDoc("Show one model", answers.ModelCard),
    "/health": _RouteDoc("200 while a request can be served", answers.Health),
    "/live": _RouteDoc("200 while the launcher works, also during loading and draining", answers.Health),
    "/status": _RouteDoc("The ranks, the API servers and recent events"),
    "/metrics": _RouteDoc("Prometheus metrics of the whole deployment", "text/plain"),
    "/metrics/engines": _RouteDoc("External engines' own metrics, labelled by rank", "text/plain"),
    "/v1/responses": _RouteDoc(
        "OpenAI's Responses API",
        answers.ResponseObject,
        (ResponsesRequest,),
        answers.ResponseEvent,
        example={"input": "Hello!", "max_output_tokens": 64},
    ),
    "/v1/responses/{response_id}": _RouteDoc("A stored response"),
    "/v1/responses/{response_id}/cancel": _RouteDoc("Cancel a background response of an external engine"),
    "/v1/messages": _RouteDoc(
        "Anthropic's Messages API",
        answers.MessageAnswer,
        (MessagesRequest,),
        answers.MessageEvent,
        _CHAT_EXAMPLE,
        answers.MessagesError,
    ),
    "/v1/messages/count_tokens": _RouteDoc(
        "The size of a Messages prompt",
        dict[str, int],
        (MessagesPrompt,),
        example={"messages": _HELLO},
        error=answers.MessagesError,
    ),
}
_BUILT_IN_OPERATIONS = {
    CHAT: _RouteDoc(
        "Reply to a conversation",
        answers.ChatCompletion,
        (requests.ChatRequest,),
        answers.ChatChunk,
        _CHAT_EXAMPLE,
    ),
    COMPLETIONS: _RouteDoc(
        "Continue or score a prompt",
        answers.Completion,
        (requests.CompletionRequest,),
        answers.Completion,
        _COMPLETION_EXAMPLE,
    ),
    "/tokenize": _RouteDoc(
        "The tokens of a text or a conversation",
        answers.TokenizeAnswer,
        (requests.TokenizeText, requests.TokenizeChat),
        example={"prompt": "Hello!"},
    ),
    "/detokenize": _RouteDoc(
        "The text of tokens",
        answers.DetokenizeAnswer,
        (requests.DetokenizeRequest,),
        example={"tokens": [72, 105]},
    ),
    "/tokenizer_info": _RouteDoc("The special tokens and the chat template", dict[str, str | None]),
}
_FORWARDED_OPERATIONS = {
    CHAT: _RouteDoc("Reply to a conversation", Json, (EngineChatRequest,), Json, _CHAT_EXAMPLE),
    COMPLETIONS: _RouteDoc("Continue a prompt", Json, (EngineCompletionRequest,), Json, _COMPLETION_EXAMPLE),
    "/v1/embeddings": _RouteDoc("Embed texts", Json, (EngineEmbeddingRequest,), example={"input": "Hello!"}),
    "/v1/rerank": _RouteDoc(
        "Sort documents by their relevance to a query",
        Json,
        (EngineRerankRequest,),
        example={"query": "A fruit", "documents": ["An apple", "A chair"]},
    ),
}


def _has(**fields: Json) -> Json:
    """The schema of an object that has these fields, with such values."""
    return {"properties": fields, "required": list(fields)}


_TRUE: Json = {"const": True}
_OBJECT: Json = {"type": "object"}
_TEXT: Json = {"type": "string", "minLength": 1}
# Rules that span fields: if an object fits the first schema, it must fit the second.
_RULES: dict[str, list[tuple[Json, Json]]] = {
    "ChatRequest": [
        (_has(top_logprobs={"minimum": 1}), _has(logprobs=_TRUE)),
        (_has(tool_choice={"not": {"enum": ["none", "auto"]}}), _has(tools={"minItems": 1})),
        (_has(continue_final_message=_TRUE), {"not": _has(add_generation_prompt=_TRUE)}),
    ],
    "CompletionRequest": [
        (_has(max_tokens={"const": 0}), _has(echo=_TRUE)),
        (_has(max_completion_tokens={"const": 0}), _has(echo=_TRUE)),
    ],
    "ChatMessage": [(_has(role={"not": {"const": "assistant"}}), _has(content={"not": {"type": "null"}}))],
    "ContentPart": [({}, _has(text={"type": "string"}))],
    "ResponseFormat": [
        (
            _has(type={"const": "json_schema"}),
            {"anyOf": [_has(schema=_OBJECT), _has(json_schema=_OBJECT | _has(schema=_OBJECT))]},
        )
    ],
    "ResponsesRequest": [({"not": _has(previous_response_id=_TEXT)}, _has(input={"not": {"const": []}}))],
}


def add_openapi_routes(app: FastAPI, gateway: Gateway) -> None:
    app.state.open_paths |= {"/docs", "/docs/", "/openapi.json"}  # they hold no data

    @lru_cache(maxsize=1)
    def document(settings_version: int) -> Json:
        return _document(app, gateway)

    @lru_cache(maxsize=1)
    def page(settings_version: int) -> str:
        source = (files(__package__) / "openapi.html").read_text(encoding="utf-8")
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        return environment.from_string(source).render(
            document(settings_version), dumps=json.dumps, curl=_curl, first_path=CHAT
        )

    @app.get("/openapi.json", include_in_schema=False)
    async def show_document() -> Response:
        return json_response(document(gateway.membership.settings_version))

    @app.get("/docs", include_in_schema=False)
    async def show_page(request: Request) -> Response:
        address = html.escape(shlex.quote(_public_url(request, gateway.cfg.root_path)))
        text = page(gateway.membership.settings_version).replace(_BASE_URL, address)
        return HTMLResponse(text, headers={"content-security-policy": _POLICY})

    @app.get("/docs/", include_in_schema=False)
    async def lead_to_page() -> Response:
        return RedirectResponse("../docs")  # relative, so that it keeps a proxy's prefix


def _public_url(request: Request, root_path: str | None) -> str:
    """The address that the reader used. A proxy's headers can be trusted here, since it is only shown."""
    scheme, host = (
        request.headers.get(f"x-forwarded-{name}", "").split(",")[0] for name in ("proto", "host")
    )
    return f"{scheme or request.url.scheme}://{host or request.url.netloc}{root_path or ''}"


def _curl(path: str, operation: Json) -> str:
    """A shell command that sends the operation's example."""
    example = operation["requestBody"]["content"]["application/json"]["example"]
    key = ['-H "Authorization: Bearer $FD_DP_API_KEY"'] if "security" in operation else []
    body = ["-H 'Content-Type: application/json'", f"-d {shlex.quote(json.dumps(example))}"]
    return " \\\n  ".join([f"curl {_BASE_URL}{path}", *key, *body])


def _known_operations(gateway: Gateway) -> dict[str, _RouteDoc]:
    """With both kinds of engine, a route's body and answer depend on the model that the request names."""
    is_external = [cfg.is_external for cfg in gateway.settings.models.values()]
    built_in = {} if all(is_external) else _BUILT_IN_OPERATIONS
    external = _FORWARDED_OPERATIONS if any(is_external) else {}
    shared = {
        path: replace(external[path], request=built_in[path].request + external[path].request)
        for path in built_in.keys() & external.keys()
    }
    return built_in | external | shared | _OPERATIONS


def _document(app: FastAPI, gateway: Gateway) -> Json:
    components: Json = {}

    def describe(*kinds: Any) -> Json:
        schemas, named = msgspec.json.schema_components(kinds, ref_template=_REFERENCES + "{name}")
        components.update(named)
        return {"schema": schemas[0] if len(schemas) == 1 else {"anyOf": schemas}}

    known = _known_operations(gateway)
    paths: dict[str, Json] = {}
    for route in app.routes:  # so that those of an external engine or a platform are there too
        if isinstance(route, Route) and route.include_in_schema:
            for method in sorted((route.methods or set()) - {"HEAD"}):
                body = (Json,) if method == "POST" else ()
                plain = _RouteDoc("As the engine or the platform defines it", request=body)
                entry = _entry(known.get(route.path_format, plain), list(route.param_convertors), describe)
                if gateway.credentials.key_names and route.path not in app.state.open_paths:
                    entry["security"] = [{"key": []}]
                paths.setdefault(route.path_format, {})[method.lower()] = entry
    bodies = {kind.__name__ for operation in known.values() for kind in operation.request}
    # The usual routes come first, and those that we know nothing about come last.
    order = sorted(paths, key=lambda path: (path not in (CHAT, COMPLETIONS), path not in known))
    return {
        "openapi": "3.1.0",
        "info": {"title": "fastdeploy_dp", "version": "v1", "description": _ABOUT},
        "servers": [{"url": gateway.cfg.root_path or "/"}],
        "paths": {path: paths[path] for path in order},
        "components": {
            "schemas": {name: _completed(name, s, name in bodies) for name, s in components.items()},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _completed(name: str, schema: Json, is_body: bool) -> Json:
    """Adds the rules of the class `name`. In a whole request, a field with no description gets chat's."""
    fields = {field: each for field, each in schema["properties"].items() if "x-unlisted" not in each}
    if is_body:
        chat = msgspec.json.schema(requests.ChatRequest)["$defs"]["ChatRequest"]["properties"]
        fields = {
            field: {"description": chat.get(field, {}).get("description", "")} | fields[field]
            for field in sorted(fields, key=lambda field: (field not in _INPUTS, field not in _USUAL))
        }
    rules = [{"if": condition, "then": demand} for condition, demand in _RULES.get(name, ())]
    return schema | {"properties": fields} | ({"allOf": rules} if rules else {})


def _entry(operation: _RouteDoc, parameters: list[str], describe: Callable[..., Json]) -> Json:
    if isinstance(operation.answer, str):
        content = {operation.answer: describe(str)}
    else:
        content = {"application/json": describe(operation.answer)}
    about = "The answer"
    if operation.chunk:
        content["text/event-stream"] = describe(operation.chunk, operation.error)
        about += "; with `stream`, events whose data has the second form"
    entry: Json = {
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, **describe(str)} for name in parameters
        ],
        "responses": {
            "200": {"description": about, "content": content},
            "default": {
                "description": "An error",
                "content": {"application/json": describe(operation.error)},
            },
        },
    }
    if operation.request:
        body = describe(*operation.request) | ({"example": operation.example} if operation.example else {})
        entry["requestBody"] = {"required": True, "content": {"application/json": body}}
    return entry
