"""vLLM's control routes, for the whole fleet. They exist only on --admin-port.

Each becomes an operator's command, so the launcher decides. `?model=` chooses among several models.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, get_args
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from fastdeploy_dp.config import values
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.gateway.api_error import ApiError, bad_field, json_response
from fastdeploy_dp.gateway.body import parse_object, read_body
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.messages import EngineAnswer
from fastdeploy_dp.ipc.run_folder import folder_path
from fastdeploy_dp.ipc.weights import RESET_CACHE, PauseMode

MAX_BODY_BYTES = 8 << 20  # it must fit in a line to the launcher
# Every engine gets these, and we answer as the first one that failed, or else as the first.
_FORWARDED = {
    "POST": """/init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update
    /update_weights /finish_weight_update /collective_rpc /sleep /wake_up""".split(),  # noqa: SIM905
    "GET": ["/is_sleeping", "/server_info"],
}


def add_admin_routes(app: FastAPI, gateway: Gateway) -> None:
    def add(method: str, path: str, serve: Callable[["_Call"], Awaitable[object]]) -> None:
        async def endpoint(request: Request) -> Response:
            if not request.state.is_admin:
                raise HTTPException(404)
            answer = await serve(_Call(gateway, request, await read_body(request, MAX_BODY_BYTES)))
            return answer if isinstance(answer, Response) else json_response(answer)

        app.add_route(path, endpoint, [method], include_in_schema=False)

    for serve in (_Call.pause, _Call.resume, _Call.abort_requests, _Call.reset_prefix_cache):
        add("POST", f"/{serve.__name__}", serve)
    for serve in (_Call.update_weights_from_disk, _Call.update_weight_version):
        add("POST", f"/{serve.__name__}", serve)
    for serve in (_Call.is_paused, _Call.get_world_size, _Call.weight_info):
        add("GET", f"/{serve.__name__}", serve)
    for method, paths in _FORWARDED.items():
        for path in paths:
            add(method, path, _Call.forward)


class _Call:
    """One request. Each public method is the route of that name."""

    def __init__(self, gateway: Gateway, request: Request, body: bytes) -> None:
        self._gateway, self._request, self._body = gateway, request, body
        self._query = dict(request.query_params)
        self._name = self._query.pop("model", None)
        self._model = (
            gateway.model_names.resolve(self._name)[0] if self._name else gateway.membership.served[0]
        )

    async def pause(self) -> object:
        mode, clears_cache = (
            _mode(self._query.get("mode", "abort")),
            self._switch("clear_cache", default=True),
        )
        await self._send(control.SetPause(mode, not clears_cache, self._name))
        if clears_cache:  # if a rank cannot, an update still empties its cache
            await self._reset(is_paused=True)
        return {"status": "paused"}

    async def resume(self) -> object:
        await self._send(control.SetPause(None, name=self._name))
        return {"status": "resumed"}

    async def is_paused(self) -> object:
        return {"is_paused": self._model.pause is not None}

    async def abort_requests(self) -> object:
        if self._fields().get("request_ids"):
            raise bad_field("request_ids", "single requests cannot be named; close their connections instead")
        await self._send(control.AbortAnswers(self._name))
        return {"status": "aborted"}

    async def reset_prefix_cache(self) -> object:
        return {"success": await self._reset(is_paused=self._model.pause is not None)}

    async def weight_info(self) -> object:
        return {"weight_version": next((each.name for each in self._model.weights.values()), None)}

    async def update_weight_version(self) -> object:
        name = self._text("new_version")
        await self._send(control.NameWeights(name, self._name))
        return {"success": True, "new_version": name}

    async def update_weights_from_disk(self) -> object:
        """SGLang's name and fields. Unlike vLLM's calls, it loads and names the weights in one step."""
        fields, path = self._fields(), self._text("model_path")
        name = None if fields.get("weight_version") is None else str(fields["weight_version"])
        done = await self._send(
            control.UpdateWeights(path, name, _mode(fields.get("mode", "wait")), self._name)
        )
        assert isinstance(done, control.Done)
        return {"success": True, "message": done.text}

    async def get_world_size(self) -> object:
        """All workers that a broadcast must reach. Each rank of a vLLM group reports the whole group's."""
        cfg = self._gateway.settings.models[self._model.key]
        members = {m.rank: m for m in self._gateway.membership.members if m.model == self._model.key}
        if not cfg.is_external:
            return {"world_size": sum(member.announcement is not None for member in members.values())}
        sizes = {}
        for rank, answer in (await self._call_engines("GET", "/get_world_size")).items():
            if answer.status != 200:
                return _as_response(rank, answer)
            replica = members[rank].group if cfg.spreads_experts else rank
            sizes[replica] = parse_object(answer.body)["world_size"]
        return {"world_size": sum(sizes.values())}

    async def forward(self) -> Response:
        request, query = self._request, urlencode([*self._request.query_params.multi_items()])
        answers = await self._call_engines(request.method, request.scope["path"] + (query and f"?{query}"))
        return _as_response(*min(answers.items(), key=lambda pair: 200 <= pair[1].status < 300))

    async def _reset(self, *, is_paused: bool) -> bool:
        """In a pause, the engines run only what they have yet to abort."""
        if not self._gateway.settings.models[self._model.key].is_external:
            await self._send(control.ResetCache(self._model.names[0]))
            return True
        query = self._query | {"reset_running_requests": "true"} if is_paused else self._query
        answers = await self._call_engines("POST", f"{RESET_CACHE}?{urlencode(query)}", needs_one=False)
        return all(each.status == 200 and b"false" not in each.body for each in answers.values())

    async def _call_engines(
        self, method: str, path: str, *, needs_one: bool = True
    ) -> dict[int, EngineAnswer]:
        """Without the ranks that are down."""
        reply = await self._send(control.CallEngines(None, method, path, self._body, self._name))
        assert isinstance(reply, control.EngineAnswers)
        answers = {rank: answer for rank, answer in reply.by_rank.items() if answer.status}
        if needs_one and not answers:
            raise ApiError(503, "no rank has answered; see /status")
        return answers

    async def _send(self, command: control.Command) -> control.Reply:
        path = folder_path(self._gateway.run_id) / control.CONTROL_SOCKET
        try:
            reader, writer = await asyncio.open_unix_connection(path, limit=control.MAX_LINE_BYTES)
            try:
                writer.write(control.to_line(command))
                while isinstance(reply := control.decode_reply(await reader.readuntil()), control.Progress):
                    pass
            finally:
                writer.close()
        except (OSError, asyncio.IncompleteReadError):
            raise ApiError(503, "the launcher's controller was replaced meanwhile; send this again") from None
        if isinstance(reply, control.Failed):
            raise ApiError(400 if reply.exit_code == ConfigError.exit_code else 409, reply.summary)
        return reply

    def _fields(self) -> dict[str, Any]:
        return parse_object(self._body) if self._body.strip() else {}

    def _text(self, name: str) -> str:
        if not isinstance(value := self._fields().get(name), str):
            raise bad_field(name, "expected a string")
        return value

    def _switch(self, name: str, *, default: bool) -> bool:
        try:
            return bool(values.switch(self._query.get(name, default)))
        except ValueError as error:
            raise bad_field(name, str(error)) from None


def _mode(given: object) -> PauseMode:
    modes: tuple[PauseMode, ...] = get_args(PauseMode)
    if given not in modes:
        raise bad_field("mode", "expected keep, wait or abort")
    return modes[modes.index(given)]


def _as_response(rank: int, answer: EngineAnswer) -> Response:
    return Response(answer.body, answer.status, {"x-dp-rank": str(rank)}, "application/json")
