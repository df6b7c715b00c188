"""The outcome of one request, in the shape of OpenAI's batch output."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec


class RowResponse(msgspec.Struct, frozen=True, omit_defaults=True):
    status_code: int
    request_id: str
    body: Any
    weights: str | None = None  # the header x-dp-weights, which only our own servers send


class AnsweringModel(NamedTuple):
    """What a response says about the model that wrote it."""

    name: str | None
    weights: str | None

    def may_be(self, other: "AnsweringModel") -> bool:
        return all(a is None or b is None or a == b for a, b in zip(self, other, strict=True))

    def __str__(self) -> str:
        return f"{self.name!s:.100}" + (f" (weights {self.weights:.100})" if self.weights else "")


class RowError(msgspec.Struct, frozen=True):
    code: str
    message: str


class RequestOutcome(msgspec.Struct, frozen=True):
    """A request has failed if and only if `error` is set. `response` is None if none arrived."""

    response: RowResponse | None = None
    error: RowError | None = None

    @property
    def status(self) -> int | None:
        return self.response.status_code if self.response else None

    @property
    def choices(self) -> list[dict[str, Any]]:
        return self.body_objects("choices")

    @property
    def is_cut_off(self) -> bool:
        return any(choice.get("finish_reason") == "length" for choice in self.choices)

    @property
    def model(self) -> AnsweringModel:
        name = self._body_field("model")
        return AnsweringModel(
            name if isinstance(name, str) else None, self.response.weights if self.response else None
        )

    @property
    def output_tokens(self) -> int:
        usage = self._body_field("usage")
        count = usage.get("completion_tokens") if isinstance(usage, dict) else None
        return count if isinstance(count, int) else 0

    def body_objects(self, name: str) -> list[dict[str, Any]]:
        """The JSON objects in the response's list field `name`. Empty if the body has another shape."""
        items = self._body_field(name)
        return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []

    def _body_field(self, name: str) -> object:
        body = self.response and self.response.body
        return body.get(name) if isinstance(body, dict) else None


def failed(code: str, message: str, response: RowResponse | None = None) -> RequestOutcome:
    return RequestOutcome(response, RowError(code, message))


def outcome_of_response(status: int, headers: Mapping[str, str], content: bytes) -> RequestOutcome:
    """Classifies an HTTP response. Status 200 is a failure too if the body is an error or was aborted."""
    try:
        body = msgspec.json.decode(content)
    except (ValueError, RecursionError):
        body = content[:1000].decode(errors="replace")
    response = RowResponse(
        status, _header(headers, "x-request-id"), body, _header(headers, "x-dp-weights") or None
    )
    if status != 200:
        return failed("http_error", f"HTTP {status}: {_message(body)}", response)
    if not isinstance(body, dict) or body.get("error"):
        return failed(
            "bad_response", f"the server sent status 200 without a valid answer: {_message(body)}", response
        )
    outcome = RequestOutcome(response)
    if any(choice.get("finish_reason") in ("abort", "error") for choice in outcome.choices):
        return failed("bad_response", "the engine aborted the request in the middle of the answer", response)
    return outcome


def _header(headers: Mapping[str, str], name: str) -> str:
    return headers.get(name, "").encode(errors="replace").decode()


def _message(body: object) -> str:
    for name in ("error", "message"):
        if isinstance(body, dict):
            body = body.get(name) or body
    return str(body)[:500]
