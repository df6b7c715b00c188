"""SageMaker's routes: /ping, /invocations and /adapters, and those of the model folder's script.

The `api_extension` setting names `add_routes` or `add_routes_and_script`, and each API server calls it.
"""

import asyncio
import codecs
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.body import INLINE_BODY_BYTES, parse_object, read_body
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.ipc.openai_wire import LOAD_ADAPTER, UNLOAD_ADAPTER
from fastdeploy_dp.platforms.sagemaker import sessions, settings, standards
from fastdeploy_dp.platforms.sagemaker.kinds import route_for
from fastdeploy_dp.procs.orphans import RUN_MARK


def add_routes_and_script(app: FastAPI, gateway: Gateway) -> None:
    add_routes(app, gateway, run_script=True)


def add_routes(app: FastAPI, gateway: Gateway, *, run_script: bool = False) -> None:
    # These need no key: SageMaker has authenticated the caller, and strips the Authorization header.
    app.state.open_paths.update(["/ping", "/invocations", "/adapters/*"])
    if lifetime := settings.session_lifetime(os.environ):
        folder = settings.sessions_folder(os.environ) or Path(os.environ[RUN_MARK], "sessions")
        standards.session_store.session_manager = sessions.SessionStore(folder, lifetime, gateway)
    add_adapter_routes(app, gateway)
    if run_script:
        load_script(app, gateway.cfg)  # first, so that the script's routes take priority over ours
    ours = _SageMakerRoutes(gateway)
    ping = standards.handler_registry.get_handler("ping") or ours.ping
    app.add_api_route("/ping", ping, methods=["GET", "POST"])
    app.add_route("/invocations", ours.invoke, ["POST"])


class _SageMakerRoutes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._tasks = gateway.tasks
        gateway.watchers.append(lambda _: self._update_tasks())

    def _update_tasks(self) -> None:
        """Keeps the last known tasks while no rank is ready, so that requests wait as on other routes."""
        self._tasks = self._gateway.tasks or self._tasks

    async def ping(self) -> Response:
        self._gateway.check_ready()
        return Response()

    async def invoke(self, request: Request) -> Response:
        body = await read_body(request, self._gateway.cfg.max_body_bytes)
        self._gateway.check_serving()
        parse = partial(parse_object, body, self._gateway.max_array_items)
        content = parse() if len(body) <= INLINE_BODY_BYTES else await asyncio.to_thread(parse)
        if "requestType" in content:
            return await sessions.open_or_close(request, content)
        if not self._tasks:
            raise ApiError(503, "no rank is ready; see /status")
        request.state.wanted_rank = sessions.rank_of_session(request)
        route = route_for(content.keys(), self._tasks)
        adapter = request.headers.get(standards.SageMakerLoRAApiHeader.ADAPTER_IDENTIFIER)
        if model := adapter or self._replacement_for(content.get("model")):
            fields = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=dict[str, msgspec.Raw])
            body = msgspec.json.encode({**fields, "model": model})
        return ForwardedResponse(route, body)

    def _replacement_for(self, name: object) -> str | None:
        """The caller has chosen a model by its endpoint, so a name that we do not know means our only one."""
        is_unknown = isinstance(name, str) and name not in self._gateway.names
        served = self._gateway.membership.served
        return served[0].names[0] if is_unknown and len(served) == 1 else None


def add_adapter_routes(app: FastAPI, gateway: Gateway) -> None:
    """They forward to our vLLM-style routes, which act on every rank."""

    async def call(route: str, fields: SimpleNamespace, request: Request) -> Response:
        if not gateway.cfg.is_external:
            raise ApiError(400, "the built-in engine has no adapters; use --engine vllm with --enable-lora")
        return await ForwardedResponse(route, msgspec.json.encode(vars(fields))).collect(request)

    async def load(fields: SimpleNamespace, request: Request) -> Response:
        return await call(LOAD_ADAPTER, fields, request)

    async def unload(fields: SimpleNamespace, request: Request) -> Response:
        return await call(UNLOAD_ADAPTER, fields, request)

    # The standards package validates the request, renames its fields, and formats the response.
    names = {"lora_name": "body.name", "lora_path": "body.src"}
    register = standards.register_load_adapter_handler(names)(load)
    unregister = standards.register_unload_adapter_handler({"lora_name": "path_params.adapter_name"})(unload)

    async def register_within_limits(request: Request) -> Response:
        """Reads the body first, because the package has no size limit and fails on invalid UTF-8."""
        body = await read_body(request, gateway.cfg.max_body_bytes)
        request._body = msgspec.json.encode(
            parse_object(body) if body.strip() else dict(request.query_params)
        )
        response: Response = await register(request)
        return response

    app.add_route("/adapters", register_within_limits, ["POST"])
    app.add_route("/adapters/{adapter_name:path}", unregister, ["DELETE"])


def load_script(app: FastAPI, cfg: Config) -> None:
    os.environ["SAGEMAKER_MODEL_PATH"] = str(settings.script_folder(cfg, os.environ))
    standards.bootstrap(app)
    if app.user_middleware:
        app.user_middleware.append(Middleware(_sending_from_tasks))
        app.middleware_stack = app.build_middleware_stack()


def _sending_from_tasks(app: ASGIApp) -> ASGIApp:
    """Makes every `send` yield to the event loop first.

    The script's middleware needs this, because it fails if the gateway writes tokens from outside a task.
    """

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_later(message: Message) -> None:
            await asyncio.sleep(0)
            await send(message)

        await app(scope, receive, send_later)

    return wrapped


class ForwardedResponse(Response):
    """Responds with whatever `POST route` returns for `body`, whether that is streamed or not."""

    def __init__(self, route: str, body: bytes) -> None:
        super().__init__()
        self._route = route
        self._request_body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": self._request_body, "more_body": False}]

        async def receive_body_first() -> Message:
            return unread.pop() if unread else await receive()

        ours = {
            b"content-type": b"application/json",
            b"content-length": b"%d" % len(self._request_body),
            b"content-encoding": b"identity",
        }
        request = {
            **scope,
            "method": "POST",
            "path": self._route,
            "raw_path": self._route.encode(),
            "query_string": b"",
            "headers": [*{**dict(scope["headers"]), **ours}.items()],
        }
        await scope["app"].router(request, receive_body_first, send)

    async def collect(self, request: Request) -> Response:
        """Runs the request and buffers the response, for a caller that has to inspect it."""
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        await self(request.scope, request.receive, keep)
        start, *pieces = messages
        response = Response(b"".join(piece.get("body", b"") for piece in pieces), start["status"])
        response.raw_headers = list(start["headers"])
        return response
