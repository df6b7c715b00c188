"""The routes that use the model, with the built-in engine."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from fastdeploy_dp.gateway.api_error import ApiError, json_response
from fastdeploy_dp.gateway.body import parse_object, read_body
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.tokens.choice import token_name
from fastdeploy_dp.gateway.tokens.schema import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeChat,
    TokenizeText,
    validate,
)
from fastdeploy_dp.gateway.tokens.served_model import ServedModel

Json = dict[str, Any]

# With the engines that have them.
_OTHER_ROUTES = {
    "/v1/embeddings": "vllm, fastdeploy or llama",
    "/v1/rerank": "vllm or llama",
    "/v1/responses": "vllm or llama",
    "/v1/messages": "vllm or llama",
    "/v1/score": "vllm",
    "/v1/audio/transcriptions": "vllm",
}


class _Generate:
    """A bare ASGI endpoint: it writes its own response, and watches for the client leaving meanwhile."""

    def __init__(self, gateway: Gateway, kind: type[ChatRequest | CompletionRequest]) -> None:
        self._gateway = gateway
        self._kind = kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._gateway.generate(Request(scope, receive), send, self._kind)


def add_model_routes(app: FastAPI, gateway: Gateway) -> None:
    for path, kind in (("/v1/chat/completions", ChatRequest), ("/v1/completions", CompletionRequest)):
        app.add_route(path, _Generate(gateway, kind), ["POST"])  # type: ignore[arg-type]
    for path in _OTHER_ROUTES:
        app.add_route(path, _refuse, ["POST"], include_in_schema=False)

    async def answer(body: bytes, work: Callable[[ServedModel, Json], Json]) -> Response:
        with gateway.admission() as held:
            content = await asyncio.to_thread(parse_object, body)
            if isinstance(name := content.get("model"), str) and name:
                gateway.check_name(name)
            version = await gateway.hold_model(time.monotonic(), held)
            return json_response(await asyncio.to_thread(work, gateway.models[version], content))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await answer(await read_body(request, gateway.cfg.max_body_bytes), _tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await answer(await read_body(request, gateway.cfg.max_body_bytes), _detokenize)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return await answer(b"{}", _describe_tokenizer)


async def _refuse(request: Request) -> Response:
    path = request.scope["path"]
    message = f"the built-in engine does not offer {path}; serve with --engine {_OTHER_ROUTES[path]}"
    raise ApiError(400, message, code="unsupported_route")


def _tokenize(model: ServedModel, content: Json) -> Json:
    request = validate(content, TokenizeChat) if "messages" in content else validate(content, TokenizeText)
    tokens = model.tokenize(request)
    names = [token_name(model.tokenizer, token) for token in tokens] if request.return_token_strs else None
    return {"count": len(tokens), "max_model_len": model.max_len, "tokens": tokens, "token_strs": names}


def _detokenize(model: ServedModel, content: Json) -> Json:
    return {"prompt": model.detokenize(validate(content, DetokenizeRequest).tokens)}


def _describe_tokenizer(model: ServedModel, content: Json) -> Json:
    template = model.template
    return {"eos_token": None, **template.special_tokens, "chat_template": template.source or None}
