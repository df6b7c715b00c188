"""Decides whether a request of the Responses, Messages or generate API is translated or relayed."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec
from starlette.responses import Response

from fastdeploy_dp.config.credentials import DEFAULT_KEY_NAME
from fastdeploy_dp.gateway.api_error import ApiError, bad_field, json_response
from fastdeploy_dp.gateway.gateway import Gateway, ModelHandler
from fastdeploy_dp.gateway.http.request import ModelRequest, ModelRoute
from fastdeploy_dp.gateway.protocols.blocks import AnswerWriter
from fastdeploy_dp.gateway.protocols.generate import GenerateWriter, as_completion, field_that_needs_vllm
from fastdeploy_dp.gateway.translation.chat_request import Json
from fastdeploy_dp.gateway.translation.messages_request import MessagesPrompt, messages_to_chat
from fastdeploy_dp.gateway.translation.messages_writer import MessagesWriter
from fastdeploy_dp.gateway.translation.responses_request import (
    chat_messages,
    read_responses_request,
    responses_to_chat,
)
from fastdeploy_dp.gateway.translation.responses_writer import ResponsesWriter, is_our_response
from fastdeploy_dp.gateway.translation.store import History, ResponseStore
from fastdeploy_dp.ipc.openai_wire import (
    CHAT,
    COMPLETIONS,
    COUNT_TOKENS,
    GENERATE,
    MESSAGES,
    RESPONSES,
    STORED_RESPONSE,
)
from fastdeploy_dp.ipc.response_store import StoreFolder
from fastdeploy_dp.procs.keeper import DISK_LINK
from fastdeploy_dp.procs.orphans import RUN_MARK

TRANSLATED_ROUTES = (
    *map(ModelRoute, [RESPONSES, MESSAGES, COUNT_TOKENS, GENERATE]),
    *(ModelRoute(STORED_RESPONSE, method, body="other") for method in ("GET", "DELETE")),
    ModelRoute(f"{STORED_RESPONSE}/cancel", body="other"),
)
# An error about a field of the chat request must name the field that the client sent.
_CLIENTS_FIELDS = {
    RESPONSES: {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"},
    MESSAGES: {"stop": "stop_sequences", "response_format": "output_config.format"},
}
# vLLM's refusal of template variables, such as our `enable_thinking`, for a model that has no template.
_NO_TEMPLATE = "not supported for Mistral tokenizers"


class Translator:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        folder, size = StoreFolder(Path(os.environ[RUN_MARK], DISK_LINK)), gateway.cfg.response_store_bytes
        self._store = ResponseStore(folder, size, gateway.zmq_context) if size else None

    def _history(self, request: ModelRequest) -> History:
        cfg, store = self._gateway.cfg, self._store
        if store:
            store.max_bytes, store.peers = cfg.response_store_bytes, self._gateway.membership.peer_stores
        return History(store, request.record.key or DEFAULT_KEY_NAME, cfg.max_body_bytes)

    async def serve(self, handler: ModelHandler, request: ModelRequest) -> None:
        """Serves one of TRANSLATED_ROUTES, as `ModelHandler.serve` does."""
        if (path := request.route.path) == GENERATE:
            return await self._generate(handler, request)
        # A stored response is either ours or the engine's, and only its owner can use it.
        response_id = request.http.path_params.get("response_id")
        if path == RESPONSES:
            response_id = request.fields.get("previous_response_id")
        api = RESPONSES if path.startswith(RESPONSES) else path
        # Through chat, counting costs a prefill, and fails for a prompt that is too long.
        may_relay = path == COUNT_TOKENS or not (handler.cfg.translate_apis or is_our_response(response_id))
        if may_relay and await handler.engine_has_route(api, request):
            return await self._relay(handler, request, response_id)
        translations = {RESPONSES: self._respond, MESSAGES: self._send_message, COUNT_TOKENS: self._count}
        return await translations.get(path, self._serve_stored)(handler, request)

    async def _generate(self, handler: ModelHandler, request: ModelRequest) -> None:
        await handler.learn_about_engine(request)
        name = field_that_needs_vllm(request.fields)
        if name and not handler.cfg.is_external:
            problem = "the built-in engine does not offer this; serve with --engine vllm"
            raise bad_field(name, problem, "unsupported_parameter")
        if name or handler.returns_routed_experts:
            return await handler.serve(request)
        options, fields = await request.compute(as_completion, request.fields, handler.max_model_len)
        writer = GenerateWriter(options, handler.answering_name(request))
        try:
            return await handler.serve(
                replace(request, route=ModelRoute(COMPLETIONS), fields=fields, writer=writer)
            )
        except ApiError as error:
            raise _with_clients_field(error, {"prompt": "token_ids"}) from None

    async def _relay(self, handler: ModelHandler, request: ModelRequest, response_id: object) -> None:
        """An engine that stores responses knows nothing of our keys, so we remember who made each."""
        key_names = set(self._gateway.credentials.key_names.values())
        if not key_names or not request.route.path.startswith(RESPONSES):
            return await handler.serve(request)
        history = self._history(request)
        if response_id:
            param = "previous_response_id" if request.route.path == RESPONSES else None
            await history.check_claim(str(response_id), param, is_only_owner=len(key_names) == 1)
        request.claim_response = history.claim
        return await handler.serve(request)

    async def _send_message(self, handler: ModelHandler, request: ModelRequest) -> None:
        chat = await request.compute(messages_to_chat, request.fields)
        model, max_tokens = handler.answering_name(request), chat["max_tokens"]
        await self._chat(handler, request, chat, lambda: MessagesWriter(model, max_tokens))

    async def _count(self, handler: ModelHandler, request: ModelRequest) -> None:
        chat = await request.compute(messages_to_chat, request.fields, MessagesPrompt)
        count = await handler.count_prompt_tokens(await self._as_chat_request(request, chat))
        await request.respond(json_response({"input_tokens": count}))

    async def _respond(self, handler: ModelHandler, request: ModelRequest) -> None:
        options, history = (
            await request.compute(read_responses_request, request.fields),
            self._history(request),
        )
        messages = await request.compute(chat_messages, await history.input_items(options))
        if options.previous_response_id:
            messages = await history.messages_until(options.previous_response_id) + messages
        chat, model = responses_to_chat(options, request.fields, messages), handler.answering_name(request)
        save = history.saver(msgspec.json.encode(messages)) if options.store else None
        await self._chat(
            handler, request, chat, lambda: ResponsesWriter(model, options, save, request.conversation)
        )

    async def _serve_stored(self, handler: ModelHandler, request: ModelRequest) -> None:
        response_id = request.http.path_params["response_id"]
        if request.route.method == "DELETE":
            await self._history(request).delete(response_id)
            return await request.respond(
                json_response({"id": response_id, "object": "response", "deleted": True})
            )
        response = await self._history(request).response(response_id)
        if request.route.method == "POST":
            raise ApiError(400, "only a background response can be cancelled, and this one has already ended")
        if request.http.query_params.get("stream") == "true":
            raise ApiError(400, "stream: a stored response cannot be streamed again; leave it out", "stream")
        return await request.respond(Response(response, media_type="application/json"))

    async def _chat(
        self, handler: ModelHandler, request: ModelRequest, chat: Json, new_writer: Callable[[], AnswerWriter]
    ) -> None:
        try:
            await handler.serve(await self._as_chat_request(request, chat, new_writer()))
        except ApiError as error:
            is_about_ours = _NO_TEMPLATE in str(error) and "chat_template_kwargs" not in request.fields
            if not (is_about_ours and chat.pop("chat_template_kwargs", None)):
                raise _with_clients_field(error, _CLIENTS_FIELDS[request.route.path]) from None
            await self._chat(handler, request, chat, new_writer)

    async def _as_chat_request(
        self, request: ModelRequest, chat: Json, writer: AnswerWriter | None = None
    ) -> ModelRequest:
        body, limit = await request.compute(msgspec.json.encode, chat), self._gateway.cfg.max_body_bytes
        if len(body) > limit:
            message = f"the whole conversation is over {limit} bytes; send less, or raise --max-body-bytes"
            raise ApiError(413, message)
        return replace(request, route=ModelRoute(CHAT), body=body, fields=chat, writer=writer)


def _with_clients_field(error: ApiError, names: dict[str, str]) -> ApiError:
    param = error.param or ""
    if not (name := names.get(param.partition("[")[0].partition(".")[0])):
        return error
    return ApiError(error.status, str(error).replace(f"{param}: ", f"{name}: ", 1), name, error.code)
