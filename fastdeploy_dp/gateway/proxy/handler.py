"""Forwards a fixed list of routes to a model's external engine."""

import asyncio
import codecs
import re
import secrets
from typing import Any
from urllib.parse import urlencode

from starlette.types import Message

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.http.request import ModelHandler, ModelRequest, ModelRoute
from fastdeploy_dp.gateway.proxy.backend import ProxyBackend
from fastdeploy_dp.gateway.proxy.job import ProxyJob, ProxyListener, text_block_hashes
from fastdeploy_dp.gateway.proxy.lora import adapter_change
from fastdeploy_dp.gateway.proxy.response import ProxyResponse
from fastdeploy_dp.ipc.proxy import (
    CHAT,
    COMPLETIONS,
    LOAD_ADAPTER,
    TOKEN_ROUTES,
    UNLOAD_ADAPTER,
    ProxyRequest,
)

_GENERATING = (CHAT, COMPLETIONS, "/v1/responses", "/v1/messages", "/completion", "/infill", f"{CHAT}/batch")
_POOLING = ("/v1/embeddings", "/v2/embed", "/pooling", "/classify")
_SCORING = ("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score", "/generative_scoring")
_STORED_RESPONSE = "/v1/responses/{response_id}"
_UPLOADS = ("/v1/audio/transcriptions", "/v1/audio/translations")  # forms, not JSON
_HEADERS = (
    *("x-request-id", "traceparent", "tracestate"),
    *("anthropic-version", "anthropic-beta", "x-session-id", "x-vllm-priority"),
)


class ProxyHandler(ModelHandler):
    backend_class = ProxyBackend
    routes = (
        *map(ModelRoute, [*_GENERATING, *_POOLING, *_SCORING, *TOKEN_ROUTES, LOAD_ADAPTER, UNLOAD_ADAPTER]),
        *(ModelRoute(path, body="other") for path in _UPLOADS),
        *(ModelRoute(path, "GET", body="other") for path in ("/lora-adapters", "/version", _STORED_RESPONSE)),
        ModelRoute(f"{_STORED_RESPONSE}/cancel", body="other"),
    )

    async def serve(self, request: ModelRequest) -> None:
        gateway, path, fields = self._gateway, request.route.path, request.fields
        name = request.model_name
        adapter = gateway.membership.adapters.calls.get(name)
        seed = secrets.randbits(31) if gateway.cfg.add_seeds else None
        forwarded = await request.compute(_forwarded, request, adapter is not None, seed)
        change = adapter_change(gateway, request, forwarded.body)

        def make_job(listener: ProxyListener) -> ProxyJob:
            return ProxyJob(
                backend=self.backend,
                arrived=request.arrived,
                wanted_rank=request.wanted_rank,
                required_name=request.required_name,
                listener=listener,
                request=forwarded,
                adapter=(name, adapter) if adapter else None,
                can_split=path in (CHAT, COMPLETIONS),
                refers_to_state=bool(request.http.path_params or fields.get("previous_response_id")),
                is_streamed=path in _GENERATING and fields.get("stream") is True,
                is_flex=fields.get("service_tier") == "flex",
                is_one_sequence=fields.get("n", 1) == 1 and not _has_many_prompts(fields),
            )

        response = ProxyResponse(request, make_job)
        gateway.track(response, request.resources)
        # A change that one engine has made must reach the others, even if the client disconnects.
        receive = _never if change else request.http.receive
        if answer := await response.run(receive):
            if change and answer.status_code == 200:
                await gateway.set_adapter(change)
            await request.respond(answer)


def _forwarded(request: ModelRequest, names_adapter: bool, seed: int | None) -> ProxyRequest:
    route, given, body = request.route, request.http.headers, request.body
    headers = {name: value for name in _HEADERS if (value := given.get(name, "")).isascii() and value}
    if route.path in _UPLOADS:
        headers["content-type"] = given.get("content-type", "")
        if not headers["content-type"].startswith("multipart/") or not headers["content-type"].isascii():
            raise ApiError(400, "the body must be multipart/form-data")
    elif route.body == "json":
        headers["content-type"], body = "application/json", body.removeprefix(codecs.BOM_UTF8)
    hashes = text_block_hashes(request.fields) if route.path in _GENERATING else []
    return ProxyRequest(
        0, route.method, _target(request), headers, body, hashes, names_adapter, keeps_events=True, seed=seed
    )


def _target(request: ModelRequest) -> str:
    """The path and query for the engine."""
    if not (response_id := request.http.path_params.get("response_id")):
        return request.route.path
    if not re.fullmatch(r"[\w-]+", response_id, re.ASCII):
        raise ApiError(404, "no response has such an id")
    query = urlencode(request.http.query_params.multi_items())
    return request.route.path.format(response_id=response_id) + (query and f"?{query}")


def _never() -> "asyncio.Future[Message]":
    return asyncio.get_running_loop().create_future()


def _has_many_prompts(fields: dict[str, Any]) -> bool:
    prompt = fields.get("prompt")
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
