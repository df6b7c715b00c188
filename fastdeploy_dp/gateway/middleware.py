"""What every request passes through: CORS, a request id, the check of its access, and the log line."""

import asyncio
import logging
import re
import secrets
import ssl
import time
from collections.abc import Awaitable, Mapping
from functools import lru_cache
from hmac import compare_digest

from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import empty_receive
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_dp.config.credentials import ADMIN_KEY_NAME, is_loopback
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.body import (
    MIN_PROGRESS_BYTES,
    STALL_CHECK_INTERVAL,
    TINY_BODY_BYTES,
    BodyBudget,
    StallCheck,
)
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.http.request import RequestRecord
from fastdeploy_dp.gateway.protocols.typed_events import error_response
from fastdeploy_dp.ipc.openai_wire import MESSAGES, lacks_version, with_version

# These routes are polled so often that their lines would bury the log.
_POLLED = ("/health", "/live", "/ping", "/status", "/metrics", "/metrics/engines")
_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_PORT = re.compile(r":\d*$")
_EXPOSED_HEADERS = (
    "x-request-id",
    "x-dp-rank",
    "x-dp-weights",
    "x-dp-failover",
    "retry-after",
    "x-should-retry",
)

Words = tuple[str, ...]

log = logging.getLogger(__name__)


def refusal_without_key(cfg: Config, headers: Mapping[bytes, bytes]) -> ApiError | None:
    """Where no key is needed, any web page that the user opens could otherwise use the deployment.

    Its requests have a foreign Origin, or a foreign Host if its own name has been made to resolve to us.
    """
    host, origin = (headers.get(name, b"").decode("latin-1").lower() for name in (b"host", b"origin"))
    if not (cfg.no_auth or cfg.ssl_cert_reqs == ssl.CERT_REQUIRED or _names_this_machine(host)):
        message = (
            f"without a key, this deployment answers only as localhost, not as {host!r:.100}; "
            "start it with FD_DP_API_KEY, or with --no-auth if a gateway in front authenticates"
        )
        return ApiError(403, message, code="host_not_allowed")
    # A proxy may have replaced the Host, but the browser's own verdict cannot be forged by a page.
    is_ours = origin.partition("://")[2] == host or headers.get(b"sec-fetch-site") == b"same-origin"
    if origin and not is_ours and not {"*", origin} & {*_normalised(cfg.cors_origins)}:
        message = f"pages of {origin!r:.100} may not use this deployment; list the origin in --cors-origins"
        return ApiError(403, message, code="origin_not_allowed")
    return None


@lru_cache(maxsize=16)
def _names_this_machine(host: str) -> bool:
    name = _PORT.sub("", host).strip("[]")
    return not host or name == "0.0.0.0" or is_loopback(name)


def _normalised(origins: Words) -> list[str]:
    return [origin.lower().rstrip("/") for origin in origins]


class RequestMiddleware:
    def __init__(
        self,
        app: Starlette,
        gateway: Gateway,
        open_paths: set[str],
        rank_at_port: Mapping[int, int],
        admin_port: int | None,
    ) -> None:
        self._rank_at_port, self._admin_port = rank_at_port, admin_port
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
        is_admin = (port := scope["server"][1]) == self._admin_port
        key_name = self._key_name(headers, is_admin=is_admin)
        record = RequestRecord(request_id.decode(), scope["method"], path, time.monotonic(), key_name)

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
                if scope["path"].startswith(MESSAGES):
                    message["headers"].append((b"request-id", request_id))  # where Anthropic's SDK looks
                if record.weights:
                    message["headers"].append((b"x-dp-weights", record.weights.encode()))
                if gateway.is_retiring:
                    message["headers"].append((b"connection", b"close"))
            else:
                record.is_whole = not message.get("more_body")
            return send(message)

        # A proxy may or may not have removed the root path.
        if (root := gateway.cfg.root_path) and f"{scope['path']}/".startswith(f"{root}/"):
            scope["path"] = scope["path"].removeprefix(root) or "/"
        if not any(own.match(scope["path"]) for own in self._unversioned):
            scope["path"] = with_version(scope["path"])
        scope["state"] = {"record": record, "wanted_rank": self._rank_at_port.get(port), "is_admin": is_admin}
        is_polled = scope["path"] in _POLLED
        refusal = self._refusal(scope, headers, record.key, is_polled)
        end_span = gateway.tracer and not refusal and not is_polled and gateway.tracer.begin(record, scope)
        try:
            if refusal:
                await error_response(refusal, scope["path"])(scope, receive, send_with_id)
            else:
                await self._app(scope, receive, BudgetedSender(scope, send_with_id, record).send)
        finally:
            if not is_polled or record.status in (401, 403):
                log.info("%s", record.log_line(gateway.cfg.log_format, time.monotonic()))
            if end_span:
                end_span()
            record.error = None  # its traceback refers to the request, and the cycle would hold the body

    def _refusal(
        self, scope: Scope, headers: dict[bytes, bytes], key_name: str | None, is_polled: bool
    ) -> ApiError | None:
        if not scope["extensions"]["connection"]["has_room"] and not is_polled:
            message = (
                "all connections of this API server are busy; retry shortly, or raise its open-file limit"
            )
            return ApiError(503, message, code="overloaded")
        cfg, is_admin = self._gateway.cfg, scope["state"]["is_admin"]
        if not (cfg.admin_key if is_admin else self._gateway.credentials.key_names):
            return refusal_without_key(cfg, headers)
        if key_name or self._is_open(scope["path"]):
            return None
        problem = "the admin key is missing or wrong" if is_admin else "the API key is missing or wrong"
        message = f"{problem}; send `Authorization: Bearer KEY` or `x-api-key: KEY`"
        return ApiError(401, message, code="invalid_api_key")

    def _is_open(self, path: str) -> bool:
        """`/name/*` opens all below `/name`."""
        return path in self._open_paths or f"/{path[1:].partition('/')[0]}/*" in self._open_paths

    def _key_name(self, headers: dict[bytes, bytes], *, is_admin: bool) -> str | None:
        credentials, admin_key = self._gateway.credentials, self._gateway.cfg.admin_key
        if not (admin_key if is_admin else credentials.key_names):
            return ADMIN_KEY_NAME if credentials.key_names else None
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = (
            token.strip() if scheme.lower() == b"bearer" else b"",
            headers.get(b"x-api-key", b"").strip(),
        )
        if is_admin and admin_key:
            return (
                ADMIN_KEY_NAME if any(compare_digest(each, admin_key.encode()) for each in offered) else None
            )
        return next(filter(None, map(credentials.name_of, offered)), None)


def allow_origins(app: ASGIApp, gateway: Gateway) -> ASGIApp:
    """Wrap the key check in this: a preflight request has no key, and a page must be able to read a 401."""

    @lru_cache(maxsize=1)
    def app_for(origins: Words, methods: Words, headers: Words, credentials: bool) -> ASGIApp:
        if not origins:
            return app
        allowed = [method.upper() for method in methods]
        return CORSMiddleware(
            app, _normalised(origins), allowed, headers, credentials, expose_headers=_EXPOSED_HEADERS
        )

    async def with_current_origins(scope: Scope, receive: Receive, send: Send) -> None:
        cfg = gateway.cfg
        await app_for(cfg.cors_origins, cfg.cors_methods, cfg.cors_headers, cfg.cors_credentials)(
            scope, receive, send
        )

    return with_current_origins


class BudgetedSender:
    """Sends a large answer piece by piece, and counts it against the body budget until it has been read.

    Without that, the server would buffer any number of whole answers for clients that read nothing.
    """

    __slots__ = ("_budget", "_record", "_scope", "_send", "_sent", "_timer", "_was_refused")

    def __init__(self, scope: Scope, send: Send, record: RequestRecord) -> None:
        self._scope, self._send, self._record = scope, send, record
        self._budget: BodyBudget = scope["extensions"]["connection"]["body_budget"]
        self._was_refused = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            try:
                self._budget.check_room_for_answer(int(dict(message["headers"]).get(b"content-length", 0)))
            except ApiError as error:
                self._was_refused, self._record.error = True, error
                await error_response(error, self._scope["path"])(self._scope, empty_receive, self._send)
        if self._was_refused:
            return
        if len(message.get("body", b"")) > TINY_BODY_BYTES:
            await self._send_in_pieces(message["body"], message.get("more_body", False))
        else:
            await self._send(message)

    async def _send_in_pieces(self, body: bytes, has_more: bool) -> None:
        self._sent = 0
        self._cut_if_stalled(StallCheck(self._budget))
        self._budget.add(len(body))
        try:
            while self._sent < len(body):
                piece = body[self._sent : self._sent + MIN_PROGRESS_BYTES]
                self._sent += len(piece)
                more = has_more or self._sent < len(body)
                await self._send({"type": "http.response.body", "body": piece, "more_body": more})
                await asyncio.sleep(0)  # so that a lost connection is noticed, and other requests get a turn
        finally:
            self._timer.cancel()
            self._budget.add(-len(body))

    def _cut_if_stalled(self, stall: StallCheck) -> None:
        if stall.has_stalled(self._sent):
            self._record.error = ApiError(408, "the client stopped reading while others needed the memory")
            self._scope["extensions"]["connection"]["transport"].abort()
        self._timer = asyncio.get_running_loop().call_later(STALL_CHECK_INTERVAL, self._cut_if_stalled, stall)
