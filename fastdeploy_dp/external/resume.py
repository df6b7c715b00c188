"""Resumes a stream that another rank began, and decides for which requests that is possible.

The engine gets a completion request whose prompt is token ids: those of the original prompt, followed by
those of the output so far. Its events are rewritten to look like the rest of the original stream.
"""

from collections.abc import Callable

from fastdeploy_dp.external.client import EngineClient
from fastdeploy_dp.external.engines.base import EngineAdapter, Json
from fastdeploy_dp.external.streams import DONE, ResumableStream, encode_event, text_of
from fastdeploy_dp.ipc.proxy import ProxyOutput, ResumeState
from fastdeploy_dp.ipc.stop_strings import StopMatcher

# Request fields that are copied unchanged into the completion request that resumes a stream.
_COPIED_FIELDS = frozenset(
    """model temperature top_p top_k min_p repetition_penalty logit_bias ignore_eos stop_token_ids
    skip_special_tokens cache_salt cache_prompt priority user""".split()  # noqa: SIM905
)
# Fields that ResumedStream applies itself, or that no longer matter once the prompt is token ids.
_HANDLED_FIELDS = frozenset(
    """messages prompt stream stream_options max_tokens max_completion_tokens min_tokens stop service_tier
    include_stop_str_in_output return_token_ids chat_template_kwargs metadata store""".split()  # noqa: SIM905
)
# Fields that are allowed only with these default values, which clients often send explicitly. With any other
# value, the engine keeps state for the request that a new request would not have.
_ALLOWED_DEFAULTS: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "echo": (False,),
    "tools": ([],),
    "tool_choice": ("none",),
    "response_format": ({"type": "text"},),
}


def is_resumable(body: Json, adapter: EngineAdapter) -> bool:
    """Whether the request is for a stream of plain text, which can be resumed from its token ids."""
    if not adapter.token_id_fields or body.get("stream") is not True:
        return False
    for name, value in body.items():
        known = name in _COPIED_FIELDS or name in _HANDLED_FIELDS or value in _ALLOWED_DEFAULTS.get(name, ())
        if not (known or value is None or (name == "logprobs" and value is False)):
            return False
    # An engine holds back text that might begin a stop string. If it dies then, we have the ids of that text
    # but not the text, and can recover it only with the engine's tokenizer.
    stops = _stop_strings(body)
    if not _is_list_of(str, stops) or (stops and not adapter.can_tokenize):
        return False
    limits = [body.get(name) or 0 for name in ("max_tokens", "max_completion_tokens", "min_tokens")]
    if not _is_list_of(int, limits) or not isinstance(body.get("stream_options") or {}, dict):
        return False
    if "messages" in body:
        return _is_list_of(dict, body["messages"]) and all(map(_is_text_message, body["messages"]))
    return isinstance(body.get("prompt"), str) or _is_list_of(int, body.get("prompt"))


def _stop_strings(body: Json) -> list[str]:
    stop = body.get("stop") or []
    return stop if isinstance(stop, list) else [stop]


def _is_list_of(kind: type, items: object) -> bool:
    return isinstance(items, list) and all(isinstance(item, kind) for item in items)


def _is_text_message(message: Json) -> bool:
    content = message.get("content") or ""
    return isinstance(content, str) or (
        _is_list_of(dict, content) and all(part.get("type") == "text" for part in content)
    )


class ResumedStream(ResumableStream):
    """The rest of a stream. `body` is the client's request, and `sent` is what the client has received."""

    def __init__(
        self,
        key: int,
        adapter: EngineAdapter,
        emit: Callable[[ProxyOutput], None],
        body: Json,
        sent: ResumeState,
    ) -> None:
        super().__init__(key, adapter, emit, client_wants_ids=bool(body.get("return_token_ids")))
        self._body = body
        self._sent = sent
        self._stream_options = body.get("stream_options") or {}
        # We match stop strings ourselves. The engine would miss one that began before the resume point.
        self._stops = StopMatcher(_stop_strings(body), include=bool(body.get("include_stop_str_in_output")))
        self._held_text = ""  # has passed the stop matcher, but has not been emitted
        self._undecided_chars = 0  # still in the stop matcher, because they may begin a stop string
        self._prompt_tokens = 0

    async def build_request(self, engine: EngineClient) -> Json | None:
        """The completion request that generates the rest.

        If a stop string or a length limit has already been reached, this ends the stream and returns None.
        """
        body, sent, adapter = self._body, self._sent, self._adapter
        prompt = sent.prompt or await adapter.prompt_ids(engine.post_json, body)
        self._prompt_tokens = len(prompt)
        output, unsent_text = await self._resume_point(engine)
        self._add_text(unsent_text)
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        limit = limit or (None if "messages" in body else adapter.default_completion_tokens)
        tokens_left = [limit - sent.tokens] if limit and limit > 0 else []  # under each limit that applies
        tokens_left += [engine.max_model_len - len(prompt) - len(output)] if engine.max_model_len else []
        if not self.is_complete and min(tokens_left, default=1) <= 0:
            self._finish_reason = "length"
            self._finish(DONE)
        if self.is_complete:
            return None
        request = {name: value for name, value in body.items() if name in _COPIED_FIELDS}
        request |= adapter.prompt_fields(prompt + output) | adapter.token_id_fields
        request |= {"stream": True, "stream_options": {"include_usage": True}}
        if tokens_left:
            request["max_tokens"] = min(tokens_left)
        if (min_tokens := (body.get("min_tokens") or 0) - sent.tokens) > 0:
            request["min_tokens"] = min([min_tokens, *tokens_left])
        return request

    async def _resume_point(self, engine: EngineClient) -> tuple[list[int], str]:
        """The token ids of the output so far, and the end of their text that the client has not received."""
        sent, adapter, sent_text = self._sent, self._adapter, "".join(self._sent.texts)
        if not adapter.can_tokenize:
            return sent.ids, ""
        if len(sent.ids) == sent.tokens:
            # Ignore leading space: some tokenizers drop it from the first token that they decode.
            text, known = (await adapter.detokenize(engine.post_json, sent.ids)).lstrip(), sent_text.lstrip()
            if text.startswith(known) and "\ufffd" not in (unsent_text := text[len(known) :]):
                return sent.ids, unsent_text
        # Some ids are missing, or they end in the middle of a character. Start from the client's text.
        return await adapter.tokenize(engine.post_json, sent_text), ""

    def _on_event(self, raw: bytes, event: Json, choice: Json | None) -> None:
        if choice is not None:
            self._record_tokens(event, choice)
            self._add_text(text_of(choice))

    def _add_text(self, new_text: str) -> None:
        may_stop = self._sent.tokens + self._generated_tokens > (self._body.get("min_tokens") or 0)
        text, stopped = self._stops.push(new_text, armed=may_stop)
        self._held_text += text
        self._undecided_chars += len(new_text) - len(text)
        if stopped:
            self._finish_reason = "stop"
            self._finish(DONE)
        elif self._held_text and not self._finish_reason and not self._undecided_chars:
            # Emit only whole tokens. The next rank may have to resume from the text alone, and a text that
            # ends in the middle of a token would lead the model astray.
            self._held.append(self._make_event(self._held_text, None))
            self._emit_held(self._held_text)
            self._held_text = ""

    def _finish(self, last_event: bytes) -> None:
        counted_by_engine = (self._usage or {}).get("completion_tokens") or 0
        self._generated_tokens = max(self._generated_tokens, counted_by_engine)
        text = self._held_text + self._stops.flush()
        self._held.append(self._make_event(text, self._finish_reason or "stop"))
        self._usage = self._total_usage()
        if self._stream_options.get("include_usage"):
            self._held.append(encode_event({**self._sent.envelope, "choices": [], "usage": self._usage}))
        super()._finish(DONE)

    def _make_event(self, text: str, finish_reason: str | None) -> bytes:
        """An event in the format of the original stream, with the original's id."""
        content = {"delta": {"content": text}} if "messages" in self._body else {"text": text}
        choice: Json = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        if self._client_wants_ids:
            self._adapter.put_token_ids(choice, self._held_ids)
        event = {**self._sent.envelope, "choices": [choice]}
        if self._stream_options.get("include_usage") and self._stream_options.get("continuous_usage_stats"):
            event["usage"] = self._total_usage()
        return encode_event(event)

    def _total_usage(self) -> Json:
        """The token counts of the whole answer, including what earlier ranks generated."""
        prompt, completion = self._prompt_tokens, self._sent.tokens + self._generated_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
