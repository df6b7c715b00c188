"""What every request passes through: CORS, a request id, the check of the API key, and the log line."""

import logging
import re
import secrets
import time
from collections.abc import Awaitable, Mapping
from functools import lru_cache

from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.http.record import RequestRecord
from fastdeploy_dp.gateway.protocols.typed_events import error_response
from fastdeploy_dp.ipc.proxy import MESSAGES
from fastdeploy_dp.ipc.routes import lacks_version, with_version

# These routes are polled so often that their lines would bury the log.
_POLLED = ("/health", "/live", "/ping", "/status", "/metrics", "/metrics/engines")
_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_EXPOSED_HEADERS = ("x-request-id", "x-dp-rank", "x-dp-failover", "retry-after", "x-should-retry")

Words = tuple[str, ...]

log = logging.getLogger(__name__)


def _no_room() -> ApiError:
    message = "all connections of this API server are busy; retry shortly, or raise its open-file limit"
    return ApiError(503, message, code="overloaded")


class RequestMiddleware:
    def __init__(
        self, app: Starlette, gateway: Gateway, open_paths: set[str], rank_at_port: Mapping[int, int]
    ) -> None:
        self._rank_at_port = rank_at_port
        self._open_paths = open_paths
        self._app = app
        # An `api_extension` may have its own route at a path such as /messages.
        self._unversioned = [
            r.path_regex for r in app.routes if isinstance(r, Route) and lacks_version(r.path)
        ]
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, headers = self._gateway, dict(scope["headers"])
        request_id = headers.get(b"x-request-id", b"")
        if not _USABLE_ID.fullmatch(request_id):
            request_id = secrets.token_hex(16).encode()
        path = scope["raw_path"][:200].decode("latin-1")
        record = RequestRecord(
            request_id.decode(), scope["method"], path, time.monotonic(), self._key_name(headers)
        )

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
                if scope["path"].startswith(MESSAGES):
                    message["headers"].append((b"request-id", request_id))  # where Anthropic's SDK looks
                if gateway.is_retiring:
                    message["headers"].append((b"connection", b"close"))
            else:
                record.is_whole = not message.get("more_body")
            return send(message)

        # A proxy may or may not have removed the root path.
        if (root := gateway.cfg.root_path) and scope["path"].startswith(f"{root}/"):
            scope["path"] = scope["path"].removeprefix(root)
        if not any(own.match(scope["path"]) for own in self._unversioned):
            scope["path"] = with_version(scope["path"])
        scope["state"] = {"record": record, "wanted_rank": self._rank_at_port.get(scope["server"][1])}
        is_polled = scope["path"] in _POLLED
        is_allowed = record.key or not gateway.credentials.key_names or self._is_open(scope["path"])
        end_span = (
            gateway.tracer.begin(record, scope) if gateway.tracer and is_allowed and not is_polled else None
        )
        try:
            if not scope["extensions"]["connection"]["has_room"] and not is_polled:
                await error_response(_no_room(), scope["path"])(scope, receive, send_with_id)
            elif is_allowed:
                await self._app(scope, receive, send_with_id)
            else:
                message = (
                    "the API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key: KEY`"
                )
                refusal = error_response(ApiError(401, message, code="invalid_api_key"), scope["path"])
                await refusal(scope, receive, send_with_id)
        finally:
            if not is_polled or record.status == 401:
                log.info("%s", record.log_line(gateway.cfg.log_format, time.monotonic()))
            if end_span:
                end_span()
            record.error = None  # its traceback refers to the request, and the cycle would hold the body

    def _is_open(self, path: str) -> bool:
        """`/name/*` opens all below `/name`."""
        return path in self._open_paths or f"/{path[1:].partition('/')[0]}/*" in self._open_paths

    def _key_name(self, headers: dict[bytes, bytes]) -> str | None:
        if not (credentials := self._gateway.credentials).key_names:
            return None
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        return next(filter(None, (credentials.name_of(each.strip()) for each in offered)), None)


def allow_origins(app: ASGIApp, gateway: Gateway) -> ASGIApp:
    """Wrap the key check in this: a preflight request has no key, and a page must be able to read a 401."""

    @lru_cache(maxsize=1)
    def app_for(origins: Words, methods: Words, headers: Words, credentials: bool) -> ASGIApp:
        if not origins:
            return app
        normalised = [origin.lower().rstrip("/") for origin in origins]
        allowed = [method.upper() for method in methods]
        return CORSMiddleware(app, normalised, allowed, headers, credentials, expose_headers=_EXPOSED_HEADERS)

    async def with_current_origins(scope: Scope, receive: Receive, send: Send) -> None:
        cfg = gateway.cfg
        await app_for(cfg.cors_origins, cfg.cors_methods, cfg.cors_headers, cfg.cors_credentials)(
            scope, receive, send
        )

    return with_current_origins
