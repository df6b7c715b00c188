"""The framing and the errors of the Responses and Messages APIs, whose events each have a `type`."""

from typing import Any

import msgspec
from starlette.responses import Response

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.ipc.openai_wire import MESSAGES

_MESSAGES_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def typed_event(content: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (content["type"].encode(), msgspec.json.encode(content))


def messages_error(error: ApiError) -> dict[str, Any]:
    """Anthropic's shape, for a body and for an event. It keeps our `param` and `code` as extra fields."""
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _MESSAGES_ERROR_TYPES.get(error.status, usual)
    return {"type": "error", "error": error.body()["error"] | {"type": kind}}


def responses_error(error: ApiError, sequence_number: int) -> dict[str, Any]:
    """An event. The API specifies the flat fields, but the SDK raises an exception only for `error`."""
    flat = {"message": str(error), "param": error.param, "code": error.code}
    return {"type": "error", **flat, "sequence_number": sequence_number} | error.body()


def error_response(error: ApiError, path: str) -> Response:
    """In the shape that the clients of this path expect."""
    return error.response(messages_error(error) if path.startswith(MESSAGES) else None)
