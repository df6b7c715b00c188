"""The JSON that we answer with. The OpenAPI document is generated from these classes too."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

Finish = Literal["stop", "length", "tool_calls", "abort"]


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
    system_fingerprint: str | UnsetType = UNSET  # the name of the weights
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


# The Messages and Responses APIs are written as plain JSON, so only the OpenAPI document uses the rest.


class AnswerText(Struct, tag="text"):
    text: str


class AnswerThinking(Struct, tag="thinking"):
    thinking: str
    signature: str


class AnswerToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(Struct):
    """input_tokens leaves out the tokens that were found in the cache."""

    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0


class MessageAnswer(Struct, tag="message"):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[AnswerText | AnswerThinking | AnswerToolUse]
    stop_reason: (
        Literal[
            "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded", "refusal"
        ]
        | None
    )
    stop_sequence: str | None
    usage: MessageUsage


class MessageDelta(Struct):
    """A piece of a content block, with its type; or in a message_delta event, why the answer stopped."""

    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"] | UnsetType = UNSET
    text: str | UnsetType = UNSET
    thinking: str | UnsetType = UNSET
    signature: str | UnsetType = UNSET
    partial_json: str | UnsetType = UNSET
    stop_reason: str | UnsetType = UNSET
    stop_sequence: str | UnsetType | None = UNSET


class MessageEvent(Struct):
    """A stream is message_start; for each block, content_block_start, content_block_delta events and
    content_block_stop; then message_delta and message_stop. A ping may come at any time.
    """

    type: str
    message: MessageAnswer | UnsetType = UNSET
    index: int | UnsetType = UNSET
    content_block: AnswerText | AnswerThinking | AnswerToolUse | UnsetType = UNSET
    delta: MessageDelta | UnsetType = UNSET
    usage: MessageUsage | UnsetType = UNSET


class MessagesError(Struct, tag="error"):
    error: ErrorDetail


class ResponseObject(Struct):
    """It also repeats the request's settings. `output` has message, reasoning and tool call items."""

    id: str
    object: Literal["response"]
    created_at: int
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    model: str
    output: list[dict[str, Any]]
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
    usage: dict[str, Any] | None


class ResponseEvent(Struct):
    """A stream goes from response.created to response.completed, .incomplete or .failed, as OpenAI's does."""

    type: str
    sequence_number: int
    response: ResponseObject | UnsetType = UNSET
    item: dict[str, Any] | UnsetType = UNSET
    delta: str | UnsetType = UNSET
