"""Errors in OpenAI's shape."""

from typing import Any

import msgspec
from starlette.responses import Response

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_log(self) -> "ApiError":
        return self

    def response(self, body: object = None) -> Response:
        """Pass `body` to answer in another shape than OpenAI's."""
        headers = {}
        if self.status in (429, 503):
            headers["retry-after"] = "1"
        if self.status == 401:
            headers["www-authenticate"] = "Bearer"
        if self.code == "request_crashes_ranks":
            headers["x-should-retry"] = "false"  # or the SDK would send it twice more
        return json_response(body or self.body(), self.status, headers)


def bad_field(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param, code)


def prompt_too_long(param: str | None, tokens: int | None, limit: int | None) -> ApiError:
    """The error that makes a coding agent compact its history.

    Codex looks for the code, Claude Code for Anthropic's words and numbers, and others for OpenAI's words.
    """
    message = "prompt is too long"
    if tokens and limit:
        message += f": {tokens} tokens > {min(limit, tokens - 1)} maximum"  # the answer needs a token too
    if limit:
        message += f". This model's maximum context length is {limit} tokens"
    return ApiError(400, f"{message}; send less", param, "context_length_exceeded")


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")
