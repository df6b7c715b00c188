"""OpenAI's wire format, as servers really send it: the routes, a chat or text completion, and an error."""

import re
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

# Routes.

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
RESPONSES, STORED_RESPONSE = "/v1/responses", "/v1/responses/{response_id}"
MESSAGES, COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"
GENERATE = "/inference/v1/generate"  # vLLM's, from token ids to token ids
# The routes that need only the tokenizer, and do not run the model.
TOKEN_ROUTES = ("/tokenize", "/detokenize", "/apply-template", COUNT_TOKENS)
# /rerank and /score are not here, because they are routes of their own.
_LACKS_VERSION = re.compile(r"/(audio|chat|completions|embeddings|messages|models|responses)(/|$)")


def lacks_version(path: str) -> bool:
    """True for a route without its /v1, as in Azure's batch files or from a client with a short base URL."""
    return bool(_LACKS_VERSION.match(path))


def with_version(path: str) -> str:
    """Turns /chat/completions into /v1/chat/completions, and leaves /tokenize as it is."""
    return f"/v1{path}" if lacks_version(path) else path


# A completion. One event of a stream has the same shape as a whole answer.

DONE = b"[DONE]"  # the data of a stream's last event
DONE_EVENT = b"data: [DONE]\n\n"
# The finish reasons with which vLLM and FastDeploy end an answer that they have cut short. [DONE] follows.
ABORT_REASONS = ("abort", "error", "recover_stop")


class Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class ToolCall(Struct, gc=False):
    function: Function | None = None
    index: int | None = None
    id: str | None = None


class Message(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class Choice(Struct, gc=False):
    delta: Message | None = None  # in a chat's stream
    message: Message | None = None  # in a chat's whole answer
    text: str | None = None  # in a text completion
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # vLLM: the stop string or token that matched
    matched_stop: str | int | None = None  # SGLang: the same


class TokenDetails(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class Completion(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None  # if it is set, `read_error` has the details


decode_completion = msgspec.json.Decoder(Completion).decode
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError)


# An error.


class ErrorBody(NamedTuple):
    message: str
    param: str | None
    code: str | None


def read_error(body: bytes) -> ErrorBody:
    """Takes any body or event. Each server nests the message differently, and some send plain text."""
    try:
        found: Any = msgspec.json.decode(body)
    except (*DECODE_ERRORS, RecursionError):
        found = body.decode(errors="replace")
    holder: dict[str, Any] = {}
    while isinstance(found, dict) and (name := next(filter(found.get, ("error", "detail", "message")), None)):
        holder, found = found, found[name]
    param, code = (
        value if isinstance(value := holder.get(name), str) else None for name in ("param", "code")
    )
    return ErrorBody(str(found)[:2000], param, code)


def error_message(body: bytes) -> str:
    """Shortened to one line."""
    return " ".join(read_error(body).message[:500].split())


# The words of vLLM, llama-server, FastDeploy and SGLang. They are looked for only near a message's start,
# because further on another error may be quoting the prompt.
_OUTPUT_TOO_LONG = re.compile(
    r"cannot be greater than max_model_len|' is too large: |requested [1-9]\d* output|(in|for) the completion"
)
_TOO_LONG = re.compile(
    r"maximum (context|model) length|(available|max) context size|Input text is too long"
    r"|exceeds the limit max_model_len|model's context length"
)
_TOKENS = re.compile(r"(?:\(|length |has |contains (?:at least )?)(\d+)(?:\)| (?:input )?tokens)")
_LIMIT = re.compile(r"(?:context length|context size|model length|max_model_len)\D{1,4}(\d+)")


def refuses_output_limit(body: bytes) -> bool:
    """Whether the error says that the context has less room than the request's `max_tokens`."""
    return bool(_OUTPUT_TOO_LONG.search(read_error(body).message, 0, 250))


def read_overflow(body: bytes) -> list[int | None] | None:
    """If the error says that the prompt is too long: its length and the context's, where it gives them."""
    message = read_error(body).message
    if not _TOO_LONG.search(message, 0, 150) or refuses_output_limit(body):
        return None
    return [int(found[1]) if (found := number.search(message)) else None for number in (_TOKENS, _LIMIT)]
