"""One attempt at a request: it sends the request to an engine, and passes the answer on."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import msgspec

from fastdeploy_dp.checkpoint.answer_formats import TAGGED
from fastdeploy_dp.checkpoint.template_fit import fit_messages
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.external.client import (
    CONNECTION_ERRORS,
    TASK_OF_ROUTE,
    EngineClient,
    EngineError,
    describe_error,
)
from fastdeploy_dp.external.engines.base import Json, UnsupportedField
from fastdeploy_dp.external.http import HttpResponse, OnEvents
from fastdeploy_dp.external.isolation import (
    events_without_cache_counts,
    salt_fields,
    takes_one_slot,
    without_cache_counts,
)
from fastdeploy_dp.external.streams.events import Deliver, Ending, IncompleteAnswer
from fastdeploy_dp.external.streams.relay import CompletionRelay, OtherFormatRelay, openai_usage
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.external.streams.resume import ResumingRelay, send_resumed_prompt
from fastdeploy_dp.external.streams.strategies import CannotResume, needs_seed
from fastdeploy_dp.external.streams.transcript import SentEvents
from fastdeploy_dp.external.strict_calls import BrokenCall, check_calls, strict_schemas
from fastdeploy_dp.ipc.openai_wire import (
    ABORT_REASONS,
    CHAT,
    COMPLETIONS,
    DECODE_ERRORS,
    LOAD_ADAPTER,
    MESSAGES,
    RESPONSES,
    TOKEN_ROUTES,
    UNLOAD_ADAPTER,
    decode_completion,
    read_overflow,
    refuses_output_limit,
)
from fastdeploy_dp.ipc.proxy import Reserve, StrategyName
from fastdeploy_dp.ipc.sse import EventTooLarge

MAX_ANSWER_BYTES = 255 << 20
_BASE64 = re.compile(rb'base64,[^"]*')
# The exceptions that reading an answer of an unexpected shape can raise.
_MALFORMED = (*DECODE_ERRORS, EventTooLarge, LookupError, TypeError, AttributeError)
# Fields that name a peer for vLLM or FastDeploy to contact. They also read them inside the extension fields.
_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params", "disaggregate_info")
_EXTENSION_FIELDS = ("vllm_xargs", "metadata")
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens")


@dataclass(frozen=True)
class EngineRequest:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    fields: Json  # of a JSON body
    blocks: list[bytes] = field(default_factory=list)  # hashes of the prompt's prefixes
    names_adapter: bool = False  # whether the body's `model` is a LoRA adapter
    seed: int | None = None  # for a stream that has none, if only a replay could resume it
    key_name: str | None = None  # the client's, if it must share no cached prompt with other key names
    # With separate prefill and decode ranks, the request goes to one of each, and the client gets the decode
    # rank's answer. The part that runs on the prefill rank is its "prefill leg".
    is_prefill_leg: bool = False
    kv_fields: Json = field(default_factory=dict)  # from the Ending of a prefill leg that came first
    # If both ranks get the request at once: the registrations of the prefill and the decode engine.
    registrations: tuple[str, str] | None = None

    @classmethod
    def post(cls, path: str, fields: Json) -> "EngineRequest":
        return cls("POST", path, {"content-type": "application/json"}, msgspec.json.encode(fields), fields)

    @property
    def runs_model(self) -> bool:
        """False for a request that a frozen engine's HTTP server can answer by itself."""
        fields, path = self.fields, self.path
        is_only_queued = path == RESPONSES and fields.get("background") and not fields.get("stream")
        is_stored = path.startswith(f"{RESPONSES}/")
        return bool(self.body) and not (
            is_only_queued or is_stored or path in (*TOKEN_ROUTES, UNLOAD_ADAPTER)
        )

    @property
    def max_tokens(self) -> int | None:
        limits = map(self.fields.get, ("n_predict", "max_completion_tokens", "max_tokens"))
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    @cached_property
    def text_bytes(self) -> int:
        """The size of its body without images, which have far fewer tokens to a byte than text has."""
        return len(self.body) - sum(found.end() - found.start() for found in _BASE64.finditer(self.body))


@dataclass
class Failure:
    reason: str  # it quotes nothing of the request
    is_clients: bool  # whether the request itself is at fault; if not, a retry may succeed
    answer: HttpResponse | None = None  # the engine's error response, if it sent one
    is_busy: bool = False  # whether the engine is only full or paused; the request then waits for room


class _AnswerUsage(msgspec.Struct):
    usage: Json | None = None


def _fitted_chat(fields: Json, engine: EngineClient) -> Json:
    """With messages that the engine's template takes, and without an output limit that cannot be reached."""
    fitted, info = dict(fields), engine.info
    with suppress(LookupError, TypeError, AttributeError):  # the engine will refuse a malformed request
        for name in filter(fields.get, _OUTPUT_LIMITS):
            if 0 < info.max_model_len <= fields[name]:
                del fitted[name]
        # The model may imitate calls that become text, and this is the format that most parsers read.
        fitted["messages"] = fit_messages(fields["messages"], info.rewritten_messages, TAGGED)
    return fitted


def _adapted(request: EngineRequest, engine: EngineClient) -> EngineRequest:
    """The request in this engine's terms. Raises EngineError for what it would accept, but not do."""
    path, fields, tasks = request.path, request.fields, engine.info.tasks
    if tasks and (task := TASK_OF_ROUTE.get(path)) and task not in tasks:
        raise _refusal(f"this model cannot {task}; it was started to {' and '.join(tasks)}")
    if engine.info.has_role:
        fields = _without_transfer_fields(fields)
    if path == CHAT:
        fields = _fitted_chat(fields, engine)
    if path in (CHAT, COMPLETIONS):
        try:
            fields = engine.api.adapt_request(fields, is_chat=path == CHAT)
        except UnsupportedField as error:
            raise _refusal(str(error), param=error.name, code="unsupported_parameter") from None
    if fields == request.fields:
        return request
    return replace(request, fields=fields, body=msgspec.json.encode(fields))


def _without_transfer_fields(fields: Json, inside: tuple[str, ...] = _EXTENSION_FIELDS) -> Json:
    return {
        name: _without_transfer_fields(value, ()) if name in inside and isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in _TRANSFER_FIELDS
    }


def _refusal(message: str, **details: str) -> EngineError:
    error = {"message": message, "type": "invalid_request_error", **details}
    return EngineError(400, msgspec.json.encode({"error": error}))


def _with_one_call(answer: bytes) -> bytes:
    parsed = msgspec.json.decode(answer, type=Json)
    for choice in parsed["choices"]:
        del (choice["message"].get("tool_calls") or [])[1:]
    return msgspec.json.encode(parsed)


class Attempt:
    """`sent` has what the client got from earlier attempts. This one resumes that, and adds its own events.

    `on_strategy` is told each way of resuming that is tried.
    """

    def __init__(
        self,
        request: EngineRequest,
        engine: EngineClient,
        cfg: Config,
        sent: SentEvents,
        deliver: Deliver,
        on_strategy: Callable[[StrategyName], None] = lambda name: None,
    ) -> None:
        api = engine.api
        self.request = request
        self.sent_at, self.is_streamed = time.monotonic(), request.fields.get("stream") is True
        # True on a decode rank while a prefill rank is still working on the same request.
        self.awaits_prefill = request.registrations is not None and not request.is_prefill_leg
        self._engine, self._cfg, self._sent, self._on_strategy = engine, cfg, sent, on_strategy
        self._relay: CompletionRelay | OtherFormatRelay | None = None
        self._overrides: Json = {}  # the fields that we add to the client's body, or replace in it
        # It may find another key name's prompt cached. llama-server's Messages route drops our fields.
        means = api.cache_isolation
        self._shares_cache = request.key_name is not None and (
            not means or (means == "slots" and request.path == MESSAGES)
        )
        has_prompt = request.runs_model and request.fields and request.path != LOAD_ADAPTER
        self._isolation = means if request.key_name is not None and has_prompt else None
        self._deliver = deliver
        if self._shares_cache:
            self._deliver = lambda events, tokens: deliver(events_without_cache_counts(events), tokens)

    @property
    def expects_progress(self) -> bool:
        """Whether the request is waiting for this engine's model, and not for a prefill rank."""
        return self.request.runs_model and (self._has_begun or not self.awaits_prefill)

    @property
    def is_queued(self) -> bool:
        """Whether the engine has yet to start on it. We can only tell for a stream, by its first token."""
        return self.is_streamed and not self._has_begun

    @property
    def _has_begun(self) -> bool:
        return self._relay is not None and self._relay.has_begun

    def reservation(self, key: int) -> Reserve | None:
        """What it needs from the rank before it can run."""
        request, lora = self.request, None
        if request.names_adapter or request.path == UNLOAD_ADAPTER:
            lora = str(request.fields.get("lora_name" if request.path == UNLOAD_ADAPTER else "model"))
        slots: Literal["one", "any"] | None = None
        if self._isolation == "slots":
            slots = "one" if takes_one_slot(request.path, request.fields) else "any"
        if lora or slots:
            return Reserve(key, lora, slots, request.blocks if slots else [])
        return None

    async def run(self, reserved_fields: Json | None = None) -> Ending | Failure:
        api = self._engine.api
        try:
            self.request = _adapted(self.request, self._engine)
            self._overrides = self._own_fields() | (reserved_fields or {})
            ending = await self._forward()
        except EngineError as error:
            is_full = error.status == 429 or bool(api.full_message and api.full_message.search(error.body))
            status = 400 if read_overflow(error.body) else api.client_error_status(error.status, error.body)
            # FastDeploy answers 304 while it has no weights. A 401 is not about the client's own key.
            shown = status or (503 if error.status < 400 else 502 if error.status == 401 else error.status)
            answer = HttpResponse(shown, error.content_type, error.body)
            return Failure(f"{api.title} answered {error}", bool(status), answer, is_full)
        except BrokenCall as error:
            return Failure(str(error), is_clients=True)
        except CannotResume as error:
            return Failure(f"another rank could not resume this answer ({error})", is_clients=True)
        except (IncompleteAnswer, *CONNECTION_ERRORS, *_MALFORMED) as error:
            reason = f"{api.title} did not finish its answer: {describe_error(error)}"
            return Failure(reason, is_clients=False)
        finally:
            self.cancel()
        if self._shares_cache:
            ending.last_events = events_without_cache_counts(ending.last_events)
            ending.usage.prompt_tokens_details = None  # every key can read the metrics
            if whole := ending.whole:
                ending.whole = whole._replace(body=without_cache_counts(whole.body or b""))
        return ending

    def cancel(self) -> None:
        """Nothing more is delivered, provided that the task of `run` is cancelled too."""
        if self._relay:
            self._relay.cancel()

    def _own_fields(self) -> Json:
        request, engine, fields = self.request, self._engine, dict(self.request.kv_fields)
        name = request.fields.get("model")
        if name and name not in engine.info.models and not request.names_adapter:
            fields["model"] = engine.info.models[0]  # instead of a name that only we know
        if self._isolation == "salt":
            fields |= salt_fields(request.key_name or "", request.fields)
        if request.registrations:
            prefill, decode = map(msgspec.json.decode, request.registrations)
            fields |= engine.api.pair_fields(request.headers["x-request-id"], prefill, decode)
        return fields

    async def _forward(self) -> Ending:
        request, engine, hold = self.request, self._engine, self._cfg.tool_call_hold
        if request.is_prefill_leg and not request.registrations:
            body, self._overrides = engine.api.prefill_body(request.fields | self._overrides), {}
            ending = self._read_whole(response := await self._send(request.path, body, None))
            ending.kv_fields = engine.api.decode_fields(msgspec.json.decode(response.body or b""))
            return ending
        stream, is_resumed = self._stream_request(), self._sent.has_any
        sent = SentEvents() if request.is_prefill_leg else self._sent
        relay: CompletionRelay | OtherFormatRelay
        if is_resumed and stream is None:
            raise CannotResume("the deployment now runs with --relay-only")
        if is_resumed and stream and not request.is_prefill_leg:
            transcript = await self._sent.transcript()
            self._relay = relay = ResumingRelay(stream, engine, sent, self._deliver, hold, transcript)
            self._overrides |= relay.extra.fields
            return await relay.run(self._send, self._on_strategy)
        if request.path in (CHAT, COMPLETIONS):
            self._relay = relay = CompletionRelay(stream, engine, sent, self._deliver, hold)
            self._overrides |= relay.extra.fields
        else:
            self._relay = relay = OtherFormatRelay(engine, sent, self._deliver)
        if is_resumed and stream:
            await send_resumed_prompt(stream, await self._sent.transcript(), engine, self._send, relay.feed)
            return Ending()
        response = await self._send(request.path, stream.body if stream else request.fields, relay.feed)
        return relay.close() if response.body is None else self._read_whole(response)

    async def _send(self, path: str, body: Json, on_events: OnEvents | None) -> HttpResponse:
        request = self.request
        is_unchanged = body is request.fields and not self._overrides
        data = request.body if is_unchanged else msgspec.json.encode(body | self._overrides)
        try:
            return await self._engine.request(request.method, path, request.headers, data, on_events)
        except EngineError as error:
            if request.path != CHAT or not refuses_output_limit(error.body):
                raise
        # Agents ask for a fixed number of tokens, however little room is left. Null asks for what is left.
        data = msgspec.json.encode(body | self._overrides | dict.fromkeys(_OUTPUT_LIMITS))
        return await self._engine.request(request.method, path, request.headers, data, on_events)

    def _stream_request(self) -> StreamRequest | None:
        """None unless this is a stream that we may have to resume."""
        request = self.request
        if (
            self._cfg.relay_only
            or request.path not in (CHAT, COMPLETIONS)
            or not request.fields.get("stream")
        ):
            return None
        try:
            stream = StreamRequest(request.fields, is_chat=request.path == CHAT)
        except msgspec.ValidationError:
            return None
        if request.seed is not None and needs_seed(stream, self._engine):
            stream.add_seed(request.seed)
        return stream

    def _read_whole(self, response: HttpResponse) -> Ending:
        """Takes an answer that was not streamed. Raises IncompleteAnswer if it cannot be one."""
        request, body = self.request, response.body or b""
        if len(body) > MAX_ANSWER_BYTES:
            raise EngineError(
                413, b"the answer is over %d bytes; ask for less" % MAX_ANSWER_BYTES, "text/plain"
            )
        usage = None
        if request.fields and request.path not in (LOAD_ADAPTER, UNLOAD_ADAPTER):  # those may get plain text
            try:
                msgspec.json.decode(body, type=msgspec.Raw)
            except msgspec.DecodeError:
                raise IncompleteAnswer("its answer is not JSON") from None
        with suppress(*DECODE_ERRORS):
            usage = msgspec.json.decode(body, type=_AnswerUsage).usage
        reason = None
        if request.path in (CHAT, COMPLETIONS):
            if not (choices := decode_completion(body).choices):
                raise IncompleteAnswer("its answer has no choices")
            if (reason := choices[0].finish_reason) in ABORT_REASONS:
                raise IncompleteAnswer("the engine aborted the request")
            if request.path == CHAT and not request.is_prefill_leg:
                body = self._engine.api.corrected_chat_answer(request.fields, body)
                if request.fields.get("parallel_tool_calls") is False:  # which not every engine honours
                    body = _with_one_call(body)
                messages = (
                    each.message for each in choices if each.message and each.finish_reason != "length"
                )
                calls = (
                    call.function for each in messages for call in each.tool_calls or () if call.function
                )
                check_calls(
                    strict_schemas(request.fields), ((c.name or "", c.arguments or "") for c in calls)
                )
        # A frozen engine's HTTP server can still tokenize, so only an answer from the model is progress.
        self._engine.progress_count += request.runs_model
        ending = Ending.of(reason, openai_usage({"usage": usage}) or usage)
        ending.whole = response._replace(body=body)
        return ending
