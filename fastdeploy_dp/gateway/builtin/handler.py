"""Answers the routes of a model on the built-in engine."""

import asyncio
from pathlib import Path
from typing import Any

from fastdeploy_dp.config.changes import differences
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError, bad_field, json_response
from fastdeploy_dp.gateway.builtin.backend import BuiltinBackend
from fastdeploy_dp.gateway.builtin.grammar import shared_checker
from fastdeploy_dp.gateway.builtin.prompts import AnyRequest, PromptBuilder
from fastdeploy_dp.gateway.builtin.source import TokenSource, token_name
from fastdeploy_dp.gateway.gateway import Gateway, ModelHandler
from fastdeploy_dp.gateway.http.request import ModelRequest, ModelRoute
from fastdeploy_dp.gateway.protocols.answers import DetokenizeAnswer, TokenizeAnswer
from fastdeploy_dp.gateway.protocols.encoders import ChatWriter, CompletionWriter
from fastdeploy_dp.gateway.protocols.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeChat,
    TokenizeText,
    validate,
)
from fastdeploy_dp.ipc.control import ServedModel

_GENERATION_ROUTES: dict[str, type[AnyRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}
# Routes that only external engines have, with those engines.
_UNSUPPORTED_ROUTES = {
    "/v1/embeddings": "vllm, fastdeploy or llama",
    "/v1/rerank": "vllm or llama",
    "/v1/score": "vllm",
    "/v1/audio/transcriptions": "vllm",
}


class BuiltinHandler(ModelHandler):
    backend_class = BuiltinBackend
    routes = (
        *map(ModelRoute, [*_GENERATION_ROUTES, "/tokenize", "/detokenize"]),
        ModelRoute("/tokenizer_info", "GET", body="other"),
        *(ModelRoute(path, body="other", documented=False) for path in _UNSUPPORTED_ROUTES),
    )

    def __init__(self, gateway: Gateway, version: str, folder: str, cfg: Config) -> None:
        super().__init__(gateway, version, folder, cfg)
        self._prompts = PromptBuilder(Path(folder), cfg, gateway.counters.index)

    def fits(self, cfg: Config) -> bool:
        return not differences(self.cfg, cfg, ("reasoning_parser", "generation_config", "engine_options"))

    def on_membership(self, model: ServedModel, cfg: Config) -> None:
        super().on_membership(model, cfg)
        self.max_model_len = self._prompts.max_len = self.max_model_len or self._prompts.max_len

    async def serve(self, request: ModelRequest) -> None:
        path = request.route.path
        if path in _GENERATION_ROUTES:
            await self._generate(request, _GENERATION_ROUTES[path])
        elif path in _UNSUPPORTED_ROUTES:
            message = (
                f"the built-in engine does not offer {path}; serve with --engine {_UNSUPPORTED_ROUTES[path]}"
            )
            raise ApiError(400, message, code="unsupported_route")
        else:
            work = {"/tokenize": self._tokenize, "/detokenize": self._detokenize}.get(
                path, self._tokenizer_info
            )
            await request.respond(json_response(await asyncio.to_thread(work, request.fields)))

    async def _generate(self, request: ModelRequest, kind: type[AnyRequest]) -> None:
        if request.writer:
            request.fields["separate_reasoning"] = True
        options = await request.compute(self._prompts.read_request, request.fields, kind)
        job_fields = request.job_fields()
        model, request.fields = self.answering_name(request), {}  # a long prompt need not be held thrice
        self._admit_choices(request, options)
        generation = await request.compute(self._prompts.prepare, options, request.record.key)
        if generation.grammar:
            generation = generation.with_grammar(await shared_checker().check(generation.grammar))
        writer = request.writer or (ChatWriter if kind is ChatRequest else CompletionWriter)(
            options,
            model,
            [sequence.prompt for sequence in generation.sequences],
            has_reasoning=generation.form.reasoning is not None,
        )
        source = TokenSource(
            request, options, generation, self._prompts.tokenizer, writer, self._gateway.dispatcher
        )
        jobs = source.make_jobs(version=self.backend.version, **job_fields)
        self._gateway.track(source.response, request.resources)
        if answer := await source.response.run(jobs):
            await request.respond(answer)

    async def count_prompt_tokens(self, request: ModelRequest) -> int:
        return len(
            await asyncio.to_thread(lambda: self._prompts.tokenize(validate(request.fields, TokenizeChat)))
        )

    def _admit_choices(self, request: ModelRequest, options: AnyRequest) -> None:
        count = options.n * (len(options.prompts()) if isinstance(options, CompletionRequest) else 1)
        if count > (limit := self._gateway.cfg.max_concurrency):
            raise bad_field(
                "n", f"the request makes {count} sequences; split it into parts of at most {limit}"
            )
        self._gateway.admit_sequences(count - 1, request.resources)  # the first was admitted with the request

    def _tokenize(self, fields: dict[str, Any]) -> object:
        options = validate(fields, TokenizeChat) if "messages" in fields else validate(fields, TokenizeText)
        tokens, tokenizer = self._prompts.tokenize(options), self._prompts.tokenizer
        names = [token_name(tokenizer, token) for token in tokens] if options.return_token_strs else None
        return TokenizeAnswer(len(tokens), self._prompts.max_len, tokens, names)

    def _detokenize(self, fields: dict[str, Any]) -> object:
        return DetokenizeAnswer(self._prompts.detokenize(validate(fields, DetokenizeRequest).tokens))

    def _tokenizer_info(self, fields: dict[str, Any]) -> object:
        template = self._prompts.template
        return {"eos_token": None, **template.special_tokens, "chat_template": template.source or None}
