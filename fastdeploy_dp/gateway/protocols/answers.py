"""The JSON that we answer with. The OpenAPI document is generated from these classes too."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

Finish = Literal["stop", "length", "tool_calls"]


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(Struct):
    error: ErrorDetail


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails | UnsetType = UNSET


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[ScoredToken]


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class FunctionCall(Struct):
    name: str
    arguments: str


class AssistantToolCall(Struct):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    tool_calls: list[AssistantToolCall] | UnsetType = UNSET
    # The same text twice, since some clients read one name and some the other.
    reasoning: str | UnsetType | None = UNSET
    reasoning_content: str | UnsetType | None = UNSET


class FunctionDelta(Struct):
    arguments: str
    name: str | UnsetType = UNSET


class CallDelta(Struct):
    index: int
    function: FunctionDelta
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET


class Delta(Struct):
    content: str | UnsetType
    role: Literal["assistant"] | UnsetType = UNSET
    tool_calls: list[CallDelta] | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET


class _ChoiceFields(Struct, kw_only=True):
    index: int
    finish_reason: Finish | None
    token_ids: list[int] | UnsetType = UNSET


class ChatChoice(_ChoiceFields):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChunkChoice(_ChoiceFields):
    delta: Delta
    logprobs: ChatLogprobs | None


class CompletionChoice(_ChoiceFields):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: list[int] | UnsetType = UNSET


class _Envelope(Struct, kw_only=True):
    id: str
    created: int
    model: str
    usage: TokenUsage | UnsetType = UNSET


class ChatCompletion(_Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] | UnsetType = UNSET


class ChatChunk(_Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    prompt_token_ids: list[int] | UnsetType = UNSET


class Completion(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TokenizeAnswer(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeAnswer(Struct):
    prompt: str


class ModelCard(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelCard]


class Health(Struct):
    status: Literal["ok"]
