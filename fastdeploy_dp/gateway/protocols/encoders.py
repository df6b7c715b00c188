"""Writes one answer in OpenAI's chat or completions format: as a JSON body, or as the events of a stream."""

import secrets
import time
from abc import abstractmethod
from functools import partial
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.protocols import answers
from fastdeploy_dp.gateway.protocols.answers import TokenUsage
from fastdeploy_dp.gateway.protocols.output import (
    ChoiceDelta,
    Outcome,
    OutputWriter,
    TextWriter,
    ToolCallDelta,
)
from fastdeploy_dp.gateway.protocols.requests import GenerationRequest
from fastdeploy_dp.ipc.openai_wire import DONE_EVENT

_encode = msgspec.json.encode


def event(content: object) -> bytes:
    return b"data: %b\n\n" % _encode(content)


def error_event(error: ApiError) -> bytes:
    return event(error.body())


class _ChoicesWriter(OutputWriter):
    """`prompts` has one for each choice. `has_reasoning` says that it is split from the content."""

    id_prefix: str

    def __init__(
        self, request: GenerationRequest, model: str, prompts: list[list[int]], *, has_reasoning: bool
    ) -> None:
        self._request = request
        self._prompts = prompts
        self._has_reasoning = has_reasoning
        self._envelope: dict[str, Any] = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model,
        }
        options = request.stream_options
        self._counts_each_chunk = request.stream and options.include_usage and options.continuous_usage_stats
        self._whole = [] if request.stream else list(map(ChoiceDelta, range(len(prompts))))
        self._outcome = Outcome()

    @abstractmethod
    def _answer(self, choices: list[ChoiceDelta], usage: TokenUsage | UnsetType = UNSET) -> msgspec.Struct:
        """The whole answer, or one chunk if the request asks for a stream."""

    def add(self, delta: ChoiceDelta, so_far: Outcome) -> bytes:
        self._envelope["system_fingerprint"] = so_far.weights or UNSET
        if self._whole:
            self._whole[delta.index].extend(delta)
            return b""
        has_text = delta.text or delta.reasoning
        if not (has_text or delta.calls or delta.finish or delta.scored or self._request.return_token_ids):
            return b""
        return event(self._answer([delta], self._usage(so_far) if self._counts_each_chunk else UNSET))

    def text_writer(self, index: int) -> TextWriter | None:
        if self._counts_each_chunk or self._request.return_token_ids:
            return None
        if self._whole:
            return partial(_append_text, self._whole[index])
        before, _, after = event(self._answer([ChoiceDelta(index, "?")])).rpartition(b'"?"')
        return lambda text: before + _encode(text) + after

    async def end(self, outcome: Outcome) -> bytes:
        self._outcome = outcome
        has_usage = self._request.stream and self._request.stream_options.include_usage
        return (event(self._answer([], self._usage(outcome))) if has_usage else b"") + DONE_EVENT

    def body(self) -> msgspec.Struct:
        return self._answer(self._whole, self._usage(self._outcome))

    def error_events(self, error: ApiError) -> bytes:
        return error_event(error)

    def _usage(self, outcome: Outcome) -> TokenUsage:
        prompt, output = outcome.prompt_tokens, outcome.output_tokens
        details = answers.CompletionDetails(outcome.reasoning_tokens) if self._has_reasoning else UNSET
        return TokenUsage(
            prompt, output, prompt + output, answers.PromptDetails(outcome.cached_tokens), details
        )

    def _choice_fields(self, delta: ChoiceDelta) -> dict[str, Any]:
        return {
            "index": delta.index,
            "finish_reason": "tool_calls" if delta.has_called and delta.finish == "stop" else delta.finish,
            "token_ids": self._if_ids_are_wanted(delta.token_ids),
        }

    def _if_ids_are_wanted(self, ids: list[int] | None) -> list[int] | UnsetType:
        return ids if self._request.return_token_ids and ids is not None else UNSET


def _append_text(choice: ChoiceDelta, text: str) -> bytes:
    choice.text += text
    return b""


class ChatWriter(_ChoicesWriter):
    id_prefix = "chatcmpl"

    def _answer(self, choices: list[ChoiceDelta], usage: TokenUsage | UnsetType = UNSET) -> msgspec.Struct:
        if self._request.stream:
            return self._chunk([self._chunk_choice(choice) for choice in choices], usage=usage)
        return answers.ChatCompletion(
            "chat.completion",
            [self._whole_choice(choice) for choice in choices],
            self._if_ids_are_wanted(self._prompts[0]),
            usage=usage,
            **self._envelope,
        )

    def begin(self, prompt_tokens: int) -> bytes:
        # All at once, since the SDK needs each choice's first chunk in index order.
        role = answers.Delta("", role="assistant")
        chunks = [
            self._chunk([answers.ChunkChoice(role, None, index=index, finish_reason=None)])
            for index in range(len(self._prompts))
        ]
        chunks[0].prompt_token_ids = self._if_ids_are_wanted(self._prompts[0])
        return b"".join(map(event, chunks))

    def _chunk(
        self, choices: list[answers.ChunkChoice], usage: TokenUsage | UnsetType = UNSET
    ) -> answers.ChatChunk:
        return answers.ChatChunk("chat.completion.chunk", choices, usage=usage, **self._envelope)

    def _chunk_choice(self, choice: ChoiceDelta) -> answers.ChunkChoice:
        delta = answers.Delta(choice.text, tool_calls=[_call_delta(call) for call in choice.calls] or UNSET)
        if choice.reasoning:
            delta.reasoning = delta.reasoning_content = choice.reasoning
            delta.content = choice.text or UNSET  # some clients take any content as the end of the reasoning
        return answers.ChunkChoice(delta, _chat_logprobs(choice), **self._choice_fields(choice))

    def _whole_choice(self, choice: ChoiceDelta) -> answers.ChatChoice:
        calls = [
            answers.AssistantToolCall(
                _call_id(), "function", answers.FunctionCall(call.name or "", call.arguments)
            )
            for call in choice.calls
        ]
        message = answers.AssistantMessage(
            "assistant", choice.text or (None if calls else ""), calls or UNSET
        )
        if self._has_reasoning:
            message.reasoning = message.reasoning_content = choice.reasoning or None
        return answers.ChatChoice(message, _chat_logprobs(choice), **self._choice_fields(choice))


def _call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def _call_delta(call: ToolCallDelta) -> answers.CallDelta:
    if not call.name:  # the SDK would append a repeated id or name to the first
        return answers.CallDelta(call.index, answers.FunctionDelta(call.arguments))
    return answers.CallDelta(
        call.index, answers.FunctionDelta(call.arguments, call.name), _call_id(), "function"
    )


def _chat_logprobs(choice: ChoiceDelta) -> answers.ChatLogprobs | None:
    encoded: list[Any] = [score.details for score in choice.scored]
    return answers.ChatLogprobs(encoded) if encoded else None


class CompletionWriter(_ChoicesWriter):
    id_prefix = "cmpl"

    def _answer(self, choices: list[ChoiceDelta], usage: TokenUsage | UnsetType = UNSET) -> msgspec.Struct:
        return answers.Completion(
            "text_completion", list(map(self._choice, choices)), usage=usage, **self._envelope
        )

    def _choice(self, choice: ChoiceDelta) -> answers.CompletionChoice:
        scores, logprobs = choice.scored, None
        if scores:
            encoded: list[Any] = [score.details for score in scores]
            tokens, offsets = [score.token for score in scores], [score.offset for score in scores]
            logprobs = answers.CompletionLogprobs(
                tokens, [score.logprob for score in scores], encoded, offsets
            )
        prompt = self._if_ids_are_wanted(choice.prompt)
        return answers.CompletionChoice(choice.text, logprobs, prompt, **self._choice_fields(choice))
