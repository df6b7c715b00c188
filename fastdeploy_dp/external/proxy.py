"""Forwards one request to the engine, and passes its answer back to the API server."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial

import msgspec

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.external.client import CONNECTION_ERRORS, EngineClient, EngineError, describe_error
from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.failover.resume import ResumedStream
from fastdeploy_dp.external.failover.strategies import CannotResume, needs_seed
from fastdeploy_dp.external.failover.transcript import Transcript
from fastdeploy_dp.external.http import HttpResponse, OnEvents
from fastdeploy_dp.external.isolation import events_without_cache_counts, salt_fields, without_cache_counts
from fastdeploy_dp.external.lora import LoraAdapters
from fastdeploy_dp.external.streams.events import ABORT_REASONS, IncompleteAnswer, response_end
from fastdeploy_dp.external.streams.other_formats import OtherFormatRelay, openai_usage
from fastdeploy_dp.external.streams.relay import CompletionRelay
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.external.strict_calls import BrokenCall, check_calls, strict_schemas
from fastdeploy_dp.external.warmup import check_task
from fastdeploy_dp.ipc.openai_wire import (
    CHAT,
    COMPLETIONS,
    LOAD_ADAPTER,
    MESSAGES,
    TOKEN_ROUTES,
    UNLOAD_ADAPTER,
)
from fastdeploy_dp.ipc.proxy import (
    FullResponse,
    PrefillResult,
    ProxyFailure,
    ProxyOutput,
    ProxyRequest,
    ResponseEnd,
    StreamChunk,
    StreamResumed,
)
from fastdeploy_dp.ipc.sockets import MAX_MESSAGE_BYTES
from fastdeploy_dp.ipc.sse import EventTooLarge

MAX_ANSWER_BYTES = MAX_MESSAGE_BYTES - (1 << 20)  # an answer must fit in one message to the API server
# The exceptions that reading an answer of an unexpected shape can raise.
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, EventTooLarge, LookupError, TypeError, AttributeError)


class _ChoiceSummary(msgspec.Struct):
    finish_reason: str | None = None


class _AnswerSummary(msgspec.Struct):
    """The only fields that we read from an answer that is not streamed."""

    choices: list[_ChoiceSummary] = []
    usage: Json | None = None


def _runs_model(request: ProxyRequest, body: Json) -> bool:
    """False for a request that a frozen engine's HTTP server can answer by itself."""
    is_only_queued = request.path == "/v1/responses" and body.get("background") and not body.get("stream")
    is_stored = request.path.startswith("/v1/responses/")
    return bool(request.body) and not (
        is_only_queued or is_stored or request.path in (*TOKEN_ROUTES, UNLOAD_ADAPTER)
    )


def _shares_cache(request: ProxyRequest, engine: EngineClient) -> bool:
    """Whether it may find another key name's prompt cached. llama-server's Messages drops our fields."""
    means = engine.adapter.cache_isolation
    return request.key_name is not None and (not means or (means == "slots" and request.path == MESSAGES))


def _emit_without_cache_counts(emit: Callable[[ProxyOutput], None], output: ProxyOutput) -> None:
    if isinstance(output, StreamChunk):
        output.data = events_without_cache_counts(output.data)
    elif isinstance(output, FullResponse):
        output.body = without_cache_counts(output.body)
    elif isinstance(output, ResponseEnd):
        output.cached_tokens = 0  # every key can read the metrics
    emit(output)


def _finished_calls(answer: bytes) -> Iterator[tuple[str, str]]:
    for choice in msgspec.json.decode(answer)["choices"]:
        if choice.get("finish_reason") != "length":
            for call in choice["message"].get("tool_calls") or ():
                yield call["function"]["name"], call["function"]["arguments"]


class ProxyAttempt:
    """One attempt at a request. If it fails, the API server decides whether to make another.

    `emit` gets the messages for the API server.
    """

    def __init__(
        self,
        request: ProxyRequest,
        engine: EngineClient,
        emit: Callable[[ProxyOutput], None],
        cfg: Config,
    ) -> None:
        self._request = request
        self._engine = engine
        self._emit = partial(_emit_without_cache_counts, emit) if _shares_cache(request, engine) else emit
        # The client gets the decode rank's answer, so a prefill rank discards its own.
        self._emit_events = (lambda item: None) if request.is_prefill_leg else self._emit
        self._cfg = cfg
        self._relay: CompletionRelay | OtherFormatRelay | None = None
        is_json = request.body and request.headers.get("content-type") == "application/json"
        self._body = msgspec.json.decode(request.body, type=Json) if is_json else {}
        if engine.has_role and (body := engine.adapter.without_transfer_fields(self._body)) != self._body:
            self._body, self._request = body, msgspec.structs.replace(request, body=msgspec.json.encode(body))
        self._overrides: Json = {}  # the fields that we add to the client's body, or replace in it
        # True on a decode rank while a prefill rank is still working on the same request.
        self.awaits_prefill = request.registrations is not None and not request.is_prefill_leg
        self._runs_model = _runs_model(request, self._body)

    @property
    def expects_progress(self) -> bool:
        """Whether the request is waiting for this engine's model, and not for a prefill rank."""
        return self._runs_model and (self._has_begun or not self.awaits_prefill)

    @property
    def is_flex(self) -> bool:
        """Whether it may be delayed in favour of interactive requests.

        A request that a prefill and a decode rank get together may not: that would stall the other rank.
        """
        return self._body.get("service_tier") == "flex" and not self._request.registrations

    @property
    def is_queued(self) -> bool:
        """Whether the engine has yet to start on it. We can only tell for a stream, by its first token."""
        return self._body.get("stream") is True and not self._has_begun

    @property
    def _has_begun(self) -> bool:
        return self._relay is not None and self._relay.has_begun

    async def run(self, loras: LoraAdapters) -> ProxyFailure | None:
        """Returns None once the whole answer has been emitted. A failure is returned, not emitted."""
        key, adapter = self._request.key, self._engine.adapter
        try:
            check_task(self._engine, self._request.path)
            await self._choose_model(loras)
            await self._forward_in_isolation()
        except EngineError as error:
            status = adapter.client_error_status(error.status, error.body)
            answer = FullResponse(key, status or max(error.status, 400), error.content_type, error.body)
            if not status and error.status < 400:  # FastDeploy answers 304 while it has no weights
                answer.status = 503
            elif error.status == 401:  # the client must not think that its own key is wrong
                answer.status = 502
            reason = f"{adapter.title} answered {error}"
            return ProxyFailure(key, reason, status is not None, answer, is_busy=error.status == 429)
        except BrokenCall as error:
            return ProxyFailure(key, str(error), True, None)
        except CannotResume as error:
            return ProxyFailure(key, f"another rank could not resume this answer ({error})", True, None)
        except (IncompleteAnswer, *CONNECTION_ERRORS, *_MALFORMED) as error:
            reason = f"{adapter.title} did not finish its answer: {describe_error(error)}"
            return ProxyFailure(key, reason, False, None)
        finally:
            if self._relay:
                self._relay.cancel()
        return None

    async def _choose_model(self, loras: LoraAdapters) -> None:
        """Makes sure that the engine knows the requested model, whose name the API server has accepted.

        A LoRA adapter is loaded first. A name that only we know is replaced with the engine's own.
        """
        name = self._body.get("model")
        if self._request.names_adapter or self._request.path == UNLOAD_ADAPTER:
            await loras.sync(
                str(self._body.get("lora_name") if self._request.path == UNLOAD_ADAPTER else name)
            )
            if name in loras.wanted.calls and not loras.is_loaded(name):
                raise IncompleteAnswer(f"it could not load the adapter {name!r}")
        elif name and name not in self._engine.models:
            self._overrides["model"] = self._engine.models[0]

    async def _forward_in_isolation(self) -> None:
        request, means = self._request, self._engine.adapter.cache_isolation
        if request.key_name is None or not (self._runs_model and self._body) or request.path == LOAD_ADAPTER:
            await self._forward()
        elif means == "slots":
            async with self._engine.slots.assign(request.path, self._body, request.blocks) as fields:
                self._overrides |= fields
                await self._forward()
        else:
            self._overrides |= salt_fields(request.key_name, self._body) if means else {}
            await self._forward()

    async def _forward(self) -> None:
        request, adapter = self._request, self._engine.adapter
        if request.registrations:
            prefill, decode = (msgspec.json.decode(text) for text in request.registrations)
            self._overrides |= adapter.pair_fields(request.headers["x-request-id"], prefill, decode)
        elif request.added_fields:
            self._overrides |= msgspec.json.decode(request.added_fields)
        stream_request = self._read_stream_request()
        if request.sent_events:
            await self._resume(stream_request, Transcript.read(request.sent_events))
            return self._report_prefill({})
        self._relay = relay = self._new_relay(stream_request)
        if request.is_prefill_leg and not request.registrations:
            body, self._overrides = adapter.prefill_body(self._body | self._overrides), {}
            response = await self._send(request.path, body, None)
        else:
            response = await self._send(
                request.path, stream_request.body if stream_request else self._body, relay.feed
            )
        if response.body is not None:
            full = FullResponse(request.key, response.status, response.content_type, response.body)
            return self._on_full_response(full)
        relay.close()
        return self._report_prefill({})

    async def _send(self, path: str, body: Json, on_events: OnEvents | None) -> HttpResponse:
        request = self._request
        is_unchanged = body is self._body and not self._overrides
        data = request.body if is_unchanged else msgspec.json.encode(body | self._overrides)
        return await self._engine.request(request.method, path, request.headers, data, on_events)

    def _read_stream_request(self) -> StreamRequest | None:
        """None unless this is a stream that we may have to resume."""
        request, body = self._request, self._body
        if self._cfg.relay_only or request.path not in (CHAT, COMPLETIONS) or not body.get("stream"):
            return None
        try:
            stream_request = StreamRequest(body, is_chat=request.path == CHAT)
        except msgspec.ValidationError:
            return None
        if request.seed is not None and needs_seed(stream_request, self._engine):
            stream_request.add_seed(request.seed)
        return stream_request

    def _new_relay(self, stream_request: StreamRequest | None) -> CompletionRelay | OtherFormatRelay:
        if self._request.path not in (CHAT, COMPLETIONS):
            return OtherFormatRelay(self._request.key, self._engine, self._emit_events)
        return self._new_completion_relay(stream_request, None)

    def _new_completion_relay(
        self, request: StreamRequest | None, sent: Transcript | None
    ) -> CompletionRelay:
        key, hold = self._request.key, self._cfg.tool_call_hold
        relay = CompletionRelay(key, request, self._engine, self._emit_events, hold, sent)
        self._overrides |= relay.additions.fields
        return relay

    async def _resume(self, request: StreamRequest | None, sent: Transcript) -> None:
        if request is None:
            raise CannotResume("that rank runs with --relay-only")
        self._relay = relay = self._new_completion_relay(request, deepcopy(sent))
        stream = ResumedStream(request, sent, self._engine, self._send, relay)
        if self._request.is_prefill_leg:
            await stream.run_prefill_leg()
        else:
            await stream.run(lambda strategy: self._emit(StreamResumed(self._request.key, strategy)))

    def _on_full_response(self, response: FullResponse) -> None:
        summary = self._summarize(response)
        # A frozen engine's HTTP server can still tokenize, so only an answer from the model is progress.
        self._engine.progress_count += self._runs_model
        if self._request.is_prefill_leg:
            return self._report_prefill(msgspec.json.decode(response.body))
        if len(response.body) > MAX_ANSWER_BYTES:
            message = b"the answer is over %d bytes; ask for less" % MAX_ANSWER_BYTES
            raise EngineError(413, message, "text/plain")
        reason = summary.choices[0].finish_reason if summary.choices else None
        if reason in ABORT_REASONS:
            raise IncompleteAnswer("the engine aborted the request")
        if self._request.path == CHAT:
            response.body = self._engine.adapter.corrected_chat_answer(self._body, response.body)
            if schemas := strict_schemas(self._body):
                check_calls(schemas, _finished_calls(response.body))
        self._emit(response)
        usage = openai_usage({"usage": summary.usage}) or summary.usage
        return self._emit(response_end(response.key, reason, usage))

    def _summarize(self, response: FullResponse) -> _AnswerSummary:
        """Raises IncompleteAnswer if this cannot be an answer to the request."""
        path = self._request.path
        if self._body and path not in (LOAD_ADAPTER, UNLOAD_ADAPTER):  # those and uploads may get plain text
            try:
                msgspec.json.decode(response.body, type=msgspec.Raw)
            except msgspec.DecodeError:
                raise IncompleteAnswer("its answer is not JSON") from None
        summary = _AnswerSummary()
        with suppress(*_MALFORMED):
            summary = msgspec.json.decode(response.body, type=_AnswerSummary)
        if path in (CHAT, COMPLETIONS) and not summary.choices:
            raise IncompleteAnswer("its answer has no choices")
        return summary

    def _report_prefill(self, answer: Json) -> None:
        """On a prefill rank, tells the API server that the prompt is computed. Does nothing on others."""
        if self._request.is_prefill_leg:
            fields = {} if self._request.registrations else self._engine.adapter.decode_fields(answer)
            self._emit(PrefillResult(self._request.key, msgspec.json.encode(fields)))
