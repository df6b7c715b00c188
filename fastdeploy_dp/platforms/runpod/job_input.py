"""Turns a job's input into an HTTP request for the deployment."""

import json
from dataclasses import dataclass
from typing import Any

from fastdeploy_dp.ipc.openai_wire import with_version

# A job may only pick one of these routes. If it could supply part of a URL, it could have our API key sent
# elsewhere.
_GET_ROUTES = ("/v1/models", "/health")
_POST_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
    "/v1/score",
    "/score",
    "/classify",
    "/pooling",
    "/tokenize",
    "/detokenize",
)
_ENVELOPE = ("openai_route", "openai_input")
_SHORTHANDS = {"messages": "/v1/chat/completions", "prompt": "/v1/completions"}
_SHAPES = 'send {"openai_route", "openai_input"}, {"messages", ...} or {"prompt", ...}'


class JobError(Exception):
    """A job's failure, with the fields of an OpenAI error and the HTTP status."""

    def __init__(self, status: int, message: str, fields: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.fields = {"type": kind, **(fields or {}), "message": message, "status": status}

    def output(self) -> dict[str, str]:
        """The output that makes the SDK fail the job. The value is a string, or the SDK would repr() it."""
        return {"error": json.dumps(self.fields)}


@dataclass(frozen=True)
class JobRequest:
    route: str
    body: dict[str, Any] | None  # None for GET
    raw_events: bool  # whether to output a stream as SSE text, instead of as JSON chunks


def read_input(given: object, model: str, *, streaming: bool) -> JobRequest:
    """`model` is the default model name. Raises JobError for an invalid input."""
    if not isinstance(given, dict):
        raise _bad_field("input", f"must be an object; {_SHAPES}")
    named = given.get("openai_route")
    route = with_version(named) if isinstance(named, str) else named
    if route in _GET_ROUTES:
        return JobRequest(route, None, raw_events=True)
    if route is not None and route not in _POST_ROUTES:
        offered = ", ".join((*_POST_ROUTES, *_GET_ROUTES))
        raise _bad_field("openai_route", f"{named!r:.200} is not offered; use one of {offered}")
    body = _body(given)
    if route is None:
        route = _route_for(body)
    elif not body:
        raise _bad_field("openai_input", f"{route} needs the request's body here, as an object")
    body = {**body, "model": body.get("model") or model}
    if not streaming:
        body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    return JobRequest(route, body, raw_events=named is not None)


def _body(given: dict[str, Any]) -> dict[str, Any]:
    """The input's `openai_input`, or else its other fields."""
    if (body := given.get("openai_input")) not in (None, {}):
        if not isinstance(body, dict):
            raise _bad_field("openai_input", "must be the request's body, as an object")
        return body
    body = {name: value for name, value in given.items() if value is not None and name not in _ENVELOPE}
    # RunPod's own vLLM worker takes sampling parameters nested like this.
    if not isinstance(nested := body.pop("sampling_params", {}), dict):
        raise _bad_field("sampling_params", "must be an object")
    return {**nested, **body}


def _route_for(body: dict[str, Any]) -> str:
    for field, route in _SHORTHANDS.items():
        if body.get(field) is not None:
            return route
    raise _bad_field("input", f"has no openai_route, messages or prompt; {_SHAPES}")


def _bad_field(field: str, problem: str) -> JobError:
    return JobError(400, f"{field}: {problem}", {"param": field})
