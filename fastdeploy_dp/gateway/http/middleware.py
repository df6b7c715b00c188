"""What every request passes through: CORS, a request id, the check of the API key, and the log line."""

import hmac
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Mapping

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.protocols.typed_events import error_response
from fastdeploy_dp.ipc.proxy import MESSAGES

# These routes are polled so often that their lines would bury the log.
_POLLED = ("/health", "/live", "/ping", "/status", "/metrics")
# Clients whose base URL lacks /v1 use these, and llama-server accepts them.
_SHORT_PATHS = frozenset(["/chat/completions", "/completions", "/embeddings", "/models"])
_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_EXPOSED_HEADERS = ("x-request-id", "x-dp-rank", "x-dp-failover", "retry-after", "x-should-retry")

log = logging.getLogger(__name__)


def _no_room() -> ApiError:
    message = "all connections of this API server are busy; retry shortly, or raise its open-file limit"
    return ApiError(503, message, code="overloaded")


class RequestMiddleware:
    def __init__(
        self, app: ASGIApp, api_key: str | None, open_paths: set[str], rank_at_port: Mapping[int, int]
    ) -> None:
        self._rank_at_port = rank_at_port
        self._open_paths = open_paths
        self._app = app
        self._key = api_key.encode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), 0
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id", b"")
        if not _USABLE_ID.fullmatch(request_id):
            request_id = secrets.token_hex(16).encode()

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
                if scope["path"].startswith(MESSAGES):
                    message["headers"].append((b"request-id", request_id))  # where Anthropic's SDK looks
            return send(message)

        if scope["path"] in _SHORT_PATHS:
            scope["path"] = "/v1" + scope["path"]
        wanted_rank = self._rank_at_port.get(scope["server"][1])
        state = scope["state"] = {"summary": "", "wanted_rank": wanted_rank}
        try:
            if not scope["extensions"]["connection"]["has_room"] and scope["path"] not in _POLLED:
                await error_response(_no_room(), scope["path"])(scope, receive, send_with_id)
            elif self._is_open(scope["path"]) or self._has_key(headers):
                await self._app(scope, receive, send_with_id)
            else:
                message = (
                    "the API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key: KEY`"
                )
                refusal = error_response(ApiError(401, message, code="invalid_api_key"), scope["path"])
                await refusal(scope, receive, send_with_id)
        finally:
            if scope["path"] not in _POLLED or status == 401:
                line = f"{scope['method']} {scope['raw_path'][:200].decode('latin-1')} {status}"
                log.info(
                    "%s id=%s%s %.3fs", line, request_id.decode(), state["summary"], time.monotonic() - began
                )

    def _is_open(self, path: str) -> bool:
        """`/name/*` opens all below `/name`."""
        return path in self._open_paths or f"/{path[1:].partition('/')[0]}/*" in self._open_paths

    def _has_key(self, headers: dict[bytes, bytes]) -> bool:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        return self._key is None or any(hmac.compare_digest(each.strip(), self._key) for each in offered)


def allow_origins(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    """Wrap the key check in this: a preflight request has no key, and a page must be able to read a 401."""
    if not origins:
        return app
    normalised = [origin.lower().rstrip("/") for origin in origins]
    return CORSMiddleware(
        app, normalised, ["GET", "HEAD", "POST", "DELETE"], ["*"], expose_headers=_EXPOSED_HEADERS
    )
