"""The error for a prompt that does not fit the context, which makes a coding agent compact its history."""

import re

from fastdeploy_dp.gateway.api_error import ApiError

# In the words of vLLM, llama-server, FastDeploy and SGLang.
_TOO_LONG = re.compile(
    r"maximum (context|model) length|(available|max) context size|Input text is too long"
    r"|exceeds the limit max_model_len|model's context length"
)
_TOKENS = re.compile(r"(?:\(|length |has |contains (?:at least )?)(\d+)(?:\)| (?:input )?tokens)")
_LIMIT = re.compile(r"(?:context length|context size|model length|max_model_len)\D{1,4}(\d+)")


def prompt_too_long(field: str | None, tokens: int | None, limit: int | None) -> ApiError:
    """Codex looks for the code, Claude Code for Anthropic's words and numbers, and others for OpenAI's."""
    message = "prompt is too long"
    if tokens and limit:
        message += f": {tokens} tokens > {min(limit, tokens - 1)} maximum"  # the answer needs a token too
    if limit:
        message += f". This model's maximum context length is {limit} tokens"
    return ApiError(400, f"{message}; send less", field, "context_length_exceeded")


def read_overflow(message: str) -> ApiError | None:
    """Our error for an engine's, if that says that the prompt is too long."""
    if not _TOO_LONG.search(message, 0, 150):  # further on, another error may be quoting the prompt
        return None
    tokens, limit = (int(found[1]) if (found := each.search(message)) else None for each in (_TOKENS, _LIMIT))
    return prompt_too_long(None, tokens, limit)
