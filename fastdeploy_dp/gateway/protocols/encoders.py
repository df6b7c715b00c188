"""Writes one answer in OpenAI's chat or completions format: as a JSON body, or as the events of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.protocols import answers
from fastdeploy_dp.gateway.protocols.answers import TokenUsage
from fastdeploy_dp.gateway.protocols.deltas import ChoiceDelta, ToolCallDelta
from fastdeploy_dp.gateway.protocols.requests import ChatRequest, GenerationRequest


def event(content: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(content)


def error_event(error: ApiError) -> bytes:
    return event(error.body())


def encoder_for(request: GenerationRequest, model_name: str) -> "AnswerEncoder":
    return (ChatEncoder if isinstance(request, ChatRequest) else CompletionEncoder)(request, model_name)


class AnswerEncoder(ABC):
    id_prefix: str

    def __init__(self, request: GenerationRequest, model_name: str) -> None:
        self._request = request
        self._envelope: dict[str, Any] = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": model_name,
        }

    @abstractmethod
    def body(self, choices: list[ChoiceDelta], usage: TokenUsage | UnsetType = UNSET) -> msgspec.Struct:
        """The whole answer, or one chunk if the request asks for a stream."""

    def opening_events(self, prompts: list[list[int]]) -> bytes:
        """Those that come before any token."""
        return b""

    def delta_event(self, delta: ChoiceDelta, usage: TokenUsage | UnsetType = UNSET) -> bytes:
        return event(self.body([delta], usage))

    def text_event_frame(self, index: int) -> tuple[bytes, bytes]:
        """For an event with nothing but text: the bytes before that JSON string, and those after it."""
        before, _, after = self.delta_event(ChoiceDelta(index, "?")).rpartition(b'"?"')
        return before, after

    def closing_events(self, usage: TokenUsage) -> bytes:
        counts = event(self.body([], usage)) if self._request.stream_options.include_usage else b""
        return counts + b"data: [DONE]\n\n"

    def _choice_fields(self, delta: ChoiceDelta) -> dict[str, Any]:
        return {
            "index": delta.index,
            "finish_reason": "tool_calls" if delta.has_called and delta.finish == "stop" else delta.finish,
            "token_ids": self._if_ids_are_wanted(delta.token_ids),
        }

    def _if_ids_are_wanted(self, ids: list[int] | None) -> list[int] | UnsetType:
        return ids if self._request.return_token_ids and ids is not None else UNSET


class ChatEncoder(AnswerEncoder):
    id_prefix = "chatcmpl"
    _request: ChatRequest

    def body(self, choices: list[ChoiceDelta], usage: TokenUsage | UnsetType = UNSET) -> msgspec.Struct:
        if self._request.stream:
            return self._chunk([self._chunk_choice(choice) for choice in choices], usage=usage)
        return answers.ChatCompletion(
            "chat.completion",
            [self._whole_choice(choice) for choice in choices],
            self._if_ids_are_wanted(choices[0].prompt),
            usage=usage,
            **self._envelope,
        )

    def opening_events(self, prompts: list[list[int]]) -> bytes:
        # All at once, since the SDK needs each choice's first chunk in index order.
        role = answers.Delta("", role="assistant")
        chunks = [
            self._chunk([answers.ChunkChoice(role, None, index=index, finish_reason=None)])
            for index in range(len(prompts))
        ]
        chunks[0].prompt_token_ids = self._if_ids_are_wanted(prompts[0])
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
        if self._request.separate_reasoning:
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


class CompletionEncoder(AnswerEncoder):
    id_prefix = "cmpl"

    def body(self, choices: list[ChoiceDelta], usage: TokenUsage | UnsetType = UNSET) -> msgspec.Struct:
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
