"""Bodies that only the OpenAPI document needs as classes.

They are the usual fields of requests that an external engine checks itself, and the answers of the
Messages and Responses APIs, which are written as plain JSON.
"""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from fastdeploy_dp.gateway.protocols.answers import ErrorDetail


class EngineGeneration(Struct, kw_only=True):
    model: str | UnsetType = UNSET
    max_tokens: int | UnsetType = UNSET
    stream: bool = False
    stream_options: dict[str, bool] | UnsetType = UNSET
    temperature: float | UnsetType = UNSET
    top_p: float | UnsetType = UNSET
    stop: str | list[str] | UnsetType = UNSET
    seed: int | UnsetType = UNSET
    n: int = 1
    presence_penalty: float | UnsetType = UNSET
    frequency_penalty: float | UnsetType = UNSET
    response_format: dict[str, Any] | UnsetType = UNSET


class EngineMessage(Struct):
    role: str
    content: str | list[dict[str, Any]] | UnsetType | None = UNSET


class EngineChatRequest(EngineGeneration, kw_only=True):
    """For a model on an external engine, which sets the defaults and ranges and may take more fields."""

    messages: list[EngineMessage]
    tools: list[dict[str, Any]] | UnsetType = UNSET
    tool_choice: str | dict[str, Any] | UnsetType = UNSET


class EngineCompletionRequest(EngineGeneration, kw_only=True):
    """For a model on an external engine, which sets the defaults and ranges and may take more fields."""

    prompt: str | list[Any]


class EngineEmbeddingRequest(Struct):
    """For an embedding model. Its engine may take more fields."""

    input: str | list[Any]
    model: str | UnsetType = UNSET
    encoding_format: str | UnsetType = UNSET


class EngineRerankRequest(Struct):
    """For a reranking model. Its engine may take more fields."""

    query: str
    documents: list[str]
    model: str | UnsetType = UNSET
    top_n: int | UnsetType = UNSET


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
