"""SageMaker's /ping and /invocations routes.

The `api_extension` setting names `add_routes` or `add_routes_and_script`, and each API server calls it.
"""

import asyncio
import codecs
import os
from functools import partial
from pathlib import Path

import msgspec
from fastapi import FastAPI, Request, Response

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.body import INLINE_BODY_BYTES, parse_object, read_body
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.platforms.sagemaker import sessions, settings, standards
from fastdeploy_dp.platforms.sagemaker.adapters import add_adapter_routes
from fastdeploy_dp.platforms.sagemaker.forward import ForwardedResponse
from fastdeploy_dp.platforms.sagemaker.kinds import route_for
from fastdeploy_dp.platforms.sagemaker.script import load_script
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
