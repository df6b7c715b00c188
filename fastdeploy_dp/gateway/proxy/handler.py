"""Forwards a fixed list of routes to a model's external engine."""

import re
import secrets
from dataclasses import replace
from urllib.parse import urlencode

import msgspec
from starlette.responses import Response

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.external.attempt import EngineRequest
from fastdeploy_dp.external.engines import api_for
from fastdeploy_dp.external.streams.collect import as_stream, is_worth_collecting
from fastdeploy_dp.external.streams.request import has_many_prompts
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.body import standard_json
from fastdeploy_dp.gateway.builtin.grammar import check_strict_tools
from fastdeploy_dp.gateway.gateway import Gateway, ModelHandler
from fastdeploy_dp.gateway.http.request import ModelRequest, ModelRoute
from fastdeploy_dp.gateway.protocols.blocks import AnswerWriter
from fastdeploy_dp.gateway.protocols.generate import GenerateWriter
from fastdeploy_dp.gateway.proxy.backend import ProxyBackend
from fastdeploy_dp.gateway.proxy.job import ProxyJob, ProxyListener, text_block_hashes
from fastdeploy_dp.gateway.proxy.lora import adapter_change
from fastdeploy_dp.gateway.proxy.source import (
    Collector,
    EngineRefusal,
    EngineSource,
    GenerateSource,
    RawSource,
    ResponseOwners,
    StoredResponseSource,
    TranslatingSource,
)
from fastdeploy_dp.ipc.control import ServedModel
from fastdeploy_dp.ipc.openai_wire import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    LOAD_ADAPTER,
    MESSAGES,
    RESPONSES,
    TOKEN_ROUTES,
    UNLOAD_ADAPTER,
)

_GENERATING = (CHAT, COMPLETIONS, RESPONSES, MESSAGES, GENERATE, "/completion", "/infill", f"{CHAT}/batch")
_POOLING = ("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/v1/reward")
_SCORING = ("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score", "/generative_scoring")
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
        *(ModelRoute(path, "GET", body="other") for path in ("/lora-adapters", "/version")),
    )

    def __init__(self, gateway: Gateway, version: str, folder: str, cfg: Config) -> None:
        super().__init__(gateway, version, folder, cfg)
        self._missing_routes: set[str] | None = None  # None until a rank has been ready
        self._owners = ResponseOwners()
        self._blank_answers: dict[str, str] = {}

    def on_membership(self, model: ServedModel, cfg: Config) -> None:
        super().on_membership(model, cfg)
        if links := self.backend.pool.links.values():
            self._missing_routes = {path for link in links for path in link.announcement.missing_routes}
            self._blank_answers = {k: v for link in links for k, v in link.announcement.blank_answers.items()}
            self.returns_routed_experts = any(link.announcement.returns_routed_experts for link in links)
        self._first_weights = model.first_weights

    async def learn_about_engine(self, request: ModelRequest) -> None:
        await self._gateway.wait_for_a_rank(request, lambda: self._missing_routes is not None)

    async def engine_has_route(self, path: str, request: ModelRequest) -> bool:
        await self.learn_about_engine(request)
        return path not in (self._missing_routes or ())

    async def count_prompt_tokens(self, request: ModelRequest) -> int:
        """Asks for one token, since the usage of an answer is the only count that every engine gives."""
        fields = request.fields | {"max_tokens": 1}
        try:
            await self._forward(replace(request, fields=fields, body=msgspec.json.encode(fields)))
        except EngineRefusal as refusal:
            refusal.answer = None  # it has the shape of chat's errors
            raise
        if not (count := request.record.tokens.prompt_tokens):
            raise ApiError(502, "the engine does not report how many tokens a prompt has")
        return count

    async def serve(self, request: ModelRequest) -> None:
        if answer := await self._forward(request):
            await request.respond(answer)

    async def _forward(self, request: ModelRequest) -> Response | None:
        """Sends a stream itself, and returns any other answer."""
        gateway, path, fields = self._gateway, request.route.path, request.fields
        if path == CHAT:
            await check_strict_tools(request)
        name, client_streams = request.model_name, path in _GENERATING and fields.get("stream") is True
        source = self._new_source(request, is_streamed=client_streams)
        listener: ProxyListener = source
        if isinstance(source, GenerateSource):
            fields = as_stream(fields)
            if self.cfg.engine == "llama":  # it has the token ids only in its logprobs
                fields["logprobs"] = fields.get("logprobs") or 1
        elif path in self._blank_answers and is_worth_collecting(fields, api_for(self.cfg)):
            fields, listener = as_stream(fields), Collector(source, self._blank_answers[path])
        if can_start_over := fields is not request.fields:
            request = replace(request, fields=fields, body=await request.compute(msgspec.json.encode, fields))
            can_start_over = not client_streams
        adapter = gateway.membership.adapters.calls.get(name)
        seed = secrets.randbits(31) if self.cfg.add_seeds and not can_start_over else None
        # Also if the file has one name, since the engines may still hold the prompts of a revoked one.
        key_name = request.record.key if gateway.cfg.api_key_file else None
        forwarded = await request.compute(_forwarded, request, adapter is not None, seed, key_name)
        change = adapter_change(gateway, self.backend.model, request, forwarded.body)
        response_id = request.http.path_params.get("response_id") or fields.get("previous_response_id")
        owner = self._owners.rank_of(response_id)
        job = ProxyJob(
            version=self.backend.version,
            **request.job_fields(),
            required_name=request.required_name,
            listener=listener,
            can_start_over=can_start_over,
            request=forwarded,
            adapter=(name, adapter) if adapter else None,
            can_split=path in (CHAT, COMPLETIONS),
            refers_to_state=bool(response_id),
            is_streamed=client_streams or can_start_over,
            is_one_sequence=fields.get("n", 1) == 1 and not has_many_prompts(fields.get("prompt")),
        )
        job.wanted_rank = job.wanted_rank if owner is None else owner
        gateway.track(source.response, request.resources)
        # A change that one engine has made must reach the others, even if the client disconnects.
        answer = await source.response.run([job], outlives_client=change is not None)
        if change:
            await gateway.set_adapter(change)
        return answer

    def _new_source(self, request: ModelRequest, *, is_streamed: bool) -> EngineSource:
        dispatcher = self._gateway.dispatcher
        if isinstance(request.writer, GenerateWriter):
            return GenerateSource(request, request.writer, dispatcher, is_streamed=is_streamed)
        if isinstance(request.writer, AnswerWriter):
            return TranslatingSource(request, request.writer, dispatcher, is_streamed=is_streamed)
        if request.route.path.startswith(RESPONSES):
            return StoredResponseSource(request, dispatcher, self._owners, is_streamed=is_streamed)
        return RawSource(request, dispatcher, is_streamed=is_streamed, first_weights=self._first_weights)


def _forwarded(
    request: ModelRequest, names_adapter: bool, seed: int | None, key_name: str | None
) -> EngineRequest:
    route, given, body = request.route, request.http.headers, request.body
    headers = {name: value for name in _HEADERS if (value := given.get(name, "")).isascii() and value}
    if route.path in _UPLOADS:
        headers["content-type"] = given.get("content-type", "")
        if not headers["content-type"].startswith("multipart/") or not headers["content-type"].isascii():
            raise ApiError(400, "the body must be multipart/form-data")
    elif route.body == "json":
        headers["content-type"], body = "application/json", standard_json(body)
    hashes = text_block_hashes(request.fields, key_name) if route.path in _GENERATING else []
    return EngineRequest(
        route.method, _target(request), headers, body, request.fields, hashes, names_adapter, seed, key_name
    )


def _target(request: ModelRequest) -> str:
    """The path and query for the engine."""
    if not (response_id := request.http.path_params.get("response_id")):
        return request.route.path
    if not re.fullmatch(r"[\w-]+", response_id, re.ASCII):
        raise ApiError(404, "no response has such an id")
    query = urlencode(request.http.query_params.multi_items())
    return request.route.path.format(response_id=response_id) + (query and f"?{query}")
