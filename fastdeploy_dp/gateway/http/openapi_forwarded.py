"""The usual fields of requests that go to an external engine.

These classes only feed the OpenAPI document. The engine checks the request, so they have no ranges.
"""

from typing import Any

from msgspec import UNSET, Struct, UnsetType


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
