"""Carries one attempt at a request to the engine, and its answer back."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from fastdeploy_dp.external.adapters import AdapterSet
from fastdeploy_dp.external.continuation import Continuation
from fastdeploy_dp.external.dialect import Json
from fastdeploy_dp.external.plain_text import can_continue
from fastdeploy_dp.external.server import UNREACHABLE, Refused, Server, describe
from fastdeploy_dp.external.streams import INTERRUPTIONS, Interrupted, Stream, TrackedStream, ending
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

MAX_ANSWER_BYTES = MAX_MESSAGE_BYTES - (1 << 20)
# What reading an answer of an unexpected shape raises.
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, LookupError, TypeError, AttributeError)


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Summary(msgspec.Struct):
    choices: list[_Choice] = []
    usage: Json | None = None


class Call:
    def __init__(
        self, order: ProxyRequest, server: Server, emit: Callable[[ProxyOutput], None], *, relay_only: bool
    ) -> None:
        self._order = order
        self._server = server
        self._emit = emit
        # The client never sees a prefill leg's own answer.
        self._pass_on = (lambda item: None) if order.is_prefill_leg else emit
        self._relay_only = relay_only
        self._stream: Stream | None = None
        is_json = order.body and order.headers.get("content-type") == "application/json"
        self._body = msgspec.json.decode(order.body, type=Json) if is_json else {}
        self._added: Json = {}
        self.awaits_prefill = order.registrations is not None and not order.is_prefill_leg
        self._uses_model = order.method == "POST" and order.path not in (*TOKEN_ROUTES, UNLOAD_ADAPTER)

    @property
    def is_owed(self) -> bool:
        """Whether only this engine's model stands between it and its answer."""
        return self._uses_model and not (self.awaits_prefill and not (self._stream and self._stream.events))

    @property
    def is_flex(self) -> bool:
        """Not a leg of a pair: holding that back would stall the other leg."""
        return self._body.get("service_tier") == "flex" and not self._order.registrations

    @property
    def is_queued(self) -> bool:
        """As far as can be told: an answer that is not streamed shows nothing until it is whole."""
        return self._body.get("stream") is True and not (self._stream and self._stream.events)

    async def run(self, adapters: AdapterSet) -> ProxyFailure | None:
        key, dialect = self._order.key, self._server.dialect
        try:
            await self._choose_model(adapters)
            await self._carry()
        except Refused as refusal:
            status = dialect.client_status(refusal.status, refusal.body)
            answer = FullResponse(key, status or max(refusal.status, 400), refusal.content_type, refusal.body)
            if not status and refusal.status < 400:  # FastDeploy says 304 while it has no weights
                answer.status = 503
            return ProxyFailure(key, f"{dialect.title} answered {refusal}", status is not None, answer)
        except (Interrupted, *UNREACHABLE, *_MALFORMED) as error:
            return ProxyFailure(key, f"{dialect.title} broke off its answer: {describe(error)}", False, None)
        return None

    async def _choose_model(self, adapters: AdapterSet) -> None:
        """The API server has checked the name, but it may be one that the engine does not know."""
        name = self._body.get("model")
        if self._order.names_adapter or self._order.path == UNLOAD_ADAPTER:
            await adapters.catch_up()
            if name in adapters.wanted.calls and not adapters.has(name):
                raise Interrupted(f"it could not load the adapter {name!r}")
        elif name and name not in self._server.models:
            self._added["model"] = self._server.models[0]

    async def _carry(self) -> None:
        order, server, dialect = self._order, self._server, self._server.dialect
        if order.registrations:
            prefill, decode = (msgspec.json.decode(text) for text in order.registrations)
            self._added |= dialect.pair_fields(order.headers["x-request-id"], prefill, decode)
        elif order.added_fields:
            self._added |= msgspec.json.decode(order.added_fields)
        body: Json | None  # None if the client's own bytes will do
        if order.is_prefill_leg and not order.registrations:
            path, body = order.path, dialect.prefill_body(self._body | self._added)
        elif order.trail:
            if not dialect.id_fields or (order.trail.prompt is None and not dialect.renders_prompts):
                raise Interrupted("it cannot continue the stream of another kind of engine")
            self._stream = Continuation(order.key, dialect, self._pass_on, self._body, order.trail)
            if (request := await self._stream.request(server)) is None:
                return self._end_leg({})
            path, body = COMPLETIONS, request | self._added
        else:
            self._stream = self._first_stream()
            path, body = order.path, self._body | self._added if self._added else None
        data = order.body if body is None else msgspec.json.encode(body)
        answer = await server.request(
            order.method, path, order.headers, data, self._feed if self._stream else None
        )
        if answer.body is not None:
            return self._take_whole(FullResponse(order.key, answer.status, answer.content_type, answer.body))
        assert self._stream
        self._stream.close()
        return self._end_leg({})

    def _first_stream(self) -> Stream:
        order, dialect = self._order, self._server.dialect
        generates = order.path in (CHAT, COMPLETIONS)
        if self._relay_only or not generates or not can_continue(self._body, dialect):
            return Stream(order.key, dialect, self._pass_on, has_choices=generates)
        self._added |= dialect.id_fields
        asked = all(self._body.get(name) for name in dialect.id_fields)
        return TrackedStream(order.key, dialect, self._pass_on, keeps_ids=asked)

    def _feed(self, data: bytes) -> bool:
        assert self._stream
        self._server.signs_of_life += self._stream.feed(data)
        return self._stream.is_complete

    def _take_whole(self, whole: FullResponse) -> None:
        key, body = whole.key, whole.body
        self._server.signs_of_life += self._uses_model  # a frozen engine's HTTP server still tokenizes
        if self._order.is_prefill_leg:
            return self._end_leg(msgspec.json.decode(body))
        if len(body) > MAX_ANSWER_BYTES:
            raise Refused(413, b"the answer is over %d bytes; ask for less" % MAX_ANSWER_BYTES, "text/plain")
        summary = _Summary()
        with suppress(*_MALFORMED):
            summary = msgspec.json.decode(body, type=_Summary)
        reason = summary.choices[0].finish_reason if summary.choices else None
        if reason in INTERRUPTIONS:
            raise Interrupted("the engine aborted the request")
        self._emit(whole)
        return self._emit(ending(key, reason, summary.usage))

    def _end_leg(self, answer: Json) -> None:
        if self._order.is_prefill_leg:
            fields = {} if self._order.registrations else self._server.dialect.decode_fields(answer)
            self._emit(PrefillResult(self._order.key, msgspec.json.encode(fields)))
