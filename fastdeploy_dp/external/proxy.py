"""Forwards one request to the engine, and passes its answer back to the API server."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from fastdeploy_dp.external.client import CONNECTION_ERRORS, EngineClient, EngineError, describe_error
from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.lora import LoraAdapters
from fastdeploy_dp.external.resume import ResumedStream, is_resumable
from fastdeploy_dp.external.streams import (
    ABORT_REASONS,
    IncompleteAnswer,
    PassthroughStream,
    ResumableStream,
    response_end,
)
from fastdeploy_dp.ipc.proxy import (
    CHAT,
    COMPLETIONS,
    TOKEN_ROUTES,
    UNLOAD_ADAPTER,
    FullResponse,
    PrefillResult,
    ProxyFailure,
    ProxyOutput,
    ProxyRequest,
)
from fastdeploy_dp.ipc.sockets import MAX_MESSAGE_BYTES

MAX_ANSWER_BYTES = MAX_MESSAGE_BYTES - (1 << 20)  # an answer must fit in one message to the API server
# The exceptions that reading an answer of an unexpected shape can raise.
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, LookupError, TypeError, AttributeError)


class _ChoiceSummary(msgspec.Struct):
    finish_reason: str | None = None


class _AnswerSummary(msgspec.Struct):
    """The only fields that we read from an answer that is not streamed."""

    choices: list[_ChoiceSummary] = []
    usage: Json | None = None


class ProxyAttempt:
    """One attempt at a request. If it fails, the API server decides whether to make another.

    `emit` gets the messages for the API server. With `relay_only`, streams are never made resumable.
    """

    def __init__(
        self,
        request: ProxyRequest,
        engine: EngineClient,
        emit: Callable[[ProxyOutput], None],
        *,
        relay_only: bool,
    ) -> None:
        self._request = request
        self._engine = engine
        self._emit = emit
        # The client gets the decode rank's answer, so a prefill rank discards its own.
        self._emit_events = (lambda item: None) if request.is_prefill_leg else emit
        self._relay_only = relay_only
        self._stream: PassthroughStream | None = None
        is_json = request.body and request.headers.get("content-type") == "application/json"
        self._body = msgspec.json.decode(request.body, type=Json) if is_json else {}
        self._overrides: Json = {}  # the fields that we add to the client's body, or replace in it
        # True on a decode rank while a prefill rank is still working on the same request.
        self.awaits_prefill = request.registrations is not None and not request.is_prefill_leg
        self._runs_model = request.method == "POST" and request.path not in (*TOKEN_ROUTES, UNLOAD_ADAPTER)

    @property
    def expects_progress(self) -> bool:
        """Whether the request is waiting for this engine's model, and not for a prefill rank."""
        return self._runs_model and (self._has_events or not self.awaits_prefill)

    @property
    def is_flex(self) -> bool:
        """Whether it may be delayed in favour of interactive requests.

        A request that a prefill and a decode rank get together may not: that would stall the other rank.
        """
        return self._body.get("service_tier") == "flex" and not self._request.registrations

    @property
    def is_queued(self) -> bool:
        """Whether the engine has yet to start on it. We can only tell for a stream, by its first event."""
        return self._body.get("stream") is True and not self._has_events

    @property
    def _has_events(self) -> bool:
        return self._stream is not None and self._stream.event_count > 0

    async def run(self, loras: LoraAdapters) -> ProxyFailure | None:
        """Returns None once the whole answer has been emitted. A failure is returned, not emitted."""
        key, adapter = self._request.key, self._engine.adapter
        try:
            await self._choose_model(loras)
            await self._forward()
        except EngineError as error:
            status = adapter.client_error_status(error.status, error.body)
            answer = FullResponse(key, status or max(error.status, 400), error.content_type, error.body)
            if not status and error.status < 400:  # FastDeploy answers 304 while it has no weights
                answer.status = 503
            return ProxyFailure(key, f"{adapter.title} answered {error}", status is not None, answer)
        except (IncompleteAnswer, *CONNECTION_ERRORS, *_MALFORMED) as error:
            reason = f"{adapter.title} did not finish its answer: {describe_error(error)}"
            return ProxyFailure(key, reason, False, None)
        return None

    async def _choose_model(self, loras: LoraAdapters) -> None:
        """Makes sure that the engine knows the requested model, whose name the API server has accepted.

        A LoRA adapter is loaded first. A name that only we know is replaced with the engine's own.
        """
        name = self._body.get("model")
        if self._request.names_adapter or self._request.path == UNLOAD_ADAPTER:
            await loras.sync()
            if name in loras.wanted.calls and not loras.is_loaded(name):
                raise IncompleteAnswer(f"it could not load the adapter {name!r}")
        elif name and name not in self._engine.models:
            self._overrides["model"] = self._engine.models[0]

    async def _forward(self) -> None:
        request, engine, adapter = self._request, self._engine, self._engine.adapter
        if request.registrations:
            prefill, decode = (msgspec.json.decode(text) for text in request.registrations)
            self._overrides |= adapter.pair_fields(request.headers["x-request-id"], prefill, decode)
        elif request.added_fields:
            self._overrides |= msgspec.json.decode(request.added_fields)
        body: Json | None  # None to send the client's bytes unchanged
        if request.is_prefill_leg and not request.registrations:
            path, body = request.path, adapter.prefill_body(self._body | self._overrides)
        elif state := request.trail:
            if not adapter.token_id_fields or (state.prompt is None and not adapter.can_render_prompts):
                raise IncompleteAnswer("it cannot continue a stream that another kind of engine began")
            self._stream = ResumedStream(request.key, adapter, self._emit_events, self._body, state)
            if (completion := await self._stream.build_request(engine)) is None:
                return self._report_prefill({})
            path, body = COMPLETIONS, completion | self._overrides
        else:
            self._stream = self._new_stream()
            path, body = request.path, self._body | self._overrides if self._overrides else None
        data = request.body if body is None else msgspec.json.encode(body)
        on_events = self._on_events if self._stream else None
        response = await engine.request(request.method, path, request.headers, data, on_events)
        if response.body is not None:
            full = FullResponse(request.key, response.status, response.content_type, response.body)
            return self._on_full_response(full)
        assert self._stream
        self._stream.close()
        return self._report_prefill({})

    def _new_stream(self) -> PassthroughStream:
        """The reader for a stream of which the client has had nothing yet."""
        request, adapter = self._request, self._engine.adapter
        has_choices = request.path in (CHAT, COMPLETIONS)
        if self._relay_only or not has_choices or not is_resumable(self._body, adapter):
            return PassthroughStream(request.key, adapter, self._emit_events, has_choices=has_choices)
        self._overrides |= adapter.token_id_fields
        client_wants_ids = all(self._body.get(name) for name in adapter.token_id_fields)
        return ResumableStream(request.key, adapter, self._emit_events, client_wants_ids=client_wants_ids)

    def _on_events(self, data: bytes) -> bool:
        assert self._stream
        self._engine.progress_count += self._stream.feed(data)
        return self._stream.is_complete

    def _on_full_response(self, response: FullResponse) -> None:
        # A frozen engine's HTTP server can still tokenize, so only an answer from the model is progress.
        self._engine.progress_count += self._runs_model
        if self._request.is_prefill_leg:
            return self._report_prefill(msgspec.json.decode(response.body))
        if len(response.body) > MAX_ANSWER_BYTES:
            message = b"the answer is over %d bytes; ask for less" % MAX_ANSWER_BYTES
            raise EngineError(413, message, "text/plain")
        summary = _AnswerSummary()
        with suppress(*_MALFORMED):
            summary = msgspec.json.decode(response.body, type=_AnswerSummary)
        reason = summary.choices[0].finish_reason if summary.choices else None
        if reason in ABORT_REASONS:
            raise IncompleteAnswer("the engine aborted the request")
        self._emit(response)
        return self._emit(response_end(response.key, reason, summary.usage))

    def _report_prefill(self, answer: Json) -> None:
        """On a prefill rank, tells the API server that the prompt is computed. Does nothing on others."""
        if self._request.is_prefill_leg:
            fields = {} if self._request.registrations else self._engine.adapter.decode_fields(answer)
            self._emit(PrefillResult(self._request.key, msgspec.json.encode(fields)))
