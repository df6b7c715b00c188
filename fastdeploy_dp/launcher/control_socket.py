"""The operator's socket. It is in the private run folder, so only the deployment's user can reach it.

Most commands go to commands.py. `Describe`, and a `call` that leaves the weights alone, are answered here.
"""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import msgspec
import zmq
import zmq.asyncio

from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.external.engines import api_for
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.messages import EngineAnswer, EngineCall, Load, ToRank, decode_from_rank, encode
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.launcher.context import Fleet
from fastdeploy_dp.launcher.state import Resources

COMMAND_TIMEOUT = 10.0
POLL_MS = 200

Request = control.Command | control.Describe
T = TypeVar("T")


class ControlServer:
    """If an operator hangs up, a `call` ends. Any other command goes on."""

    def __init__(self, submit: Callable[[str, Request], Awaitable[None]]) -> None:
        self._submit = submit
        self._operators: dict[str, asyncio.StreamWriter] = {}  # by command id

    async def open(self, listener: socket.socket) -> asyncio.Server:
        return await asyncio.start_unix_server(
            self._on_connection, sock=listener, limit=control.MAX_LINE_BYTES
        )

    def answer(self, command_id: str, reply: control.Reply) -> None:
        if writer := self._operators.get(command_id):
            if not writer.is_closing():
                writer.write(control.to_line(reply))
            if not isinstance(reply, control.Progress):
                self._operators.pop(command_id).close()

    async def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        command_id = secrets.token_hex(4)  # not a count, which an upgrade would begin again
        self._operators[command_id] = writer
        try:
            command = control.decode_command(await asyncio.wait_for(reader.readline(), COMMAND_TIMEOUT))
        except (asyncio.TimeoutError, ConnectionError, asyncio.CancelledError):
            self._operators.pop(command_id).close()
        except (msgspec.DecodeError, ValueError) as error:
            problem = (
                f"the launcher, which speaks protocol {PROTOCOL_VERSION}, cannot read that command "
                f"({error}); use the version of fastdeploy-dp that started it"
            )
            self.answer(command_id, control.Failed(problem, 2))
        else:
            work = asyncio.ensure_future(self._submit(command_id, command))
            with suppress(ConnectionError, asyncio.CancelledError):
                await reader.read(1)  # either side has closed the connection
            if isinstance(command, control.CallEngines):
                work.cancel()
            self._operators.pop(command_id, writer).close()


def describe(fleet: Fleet, resources: Resources, pid: int) -> control.Description:
    state = fleet.state
    processes = {
        plan.rank: state.slots[plan.local_rank].process
        for group in state.groups.values()
        for plan in group.plans
    }
    return control.Description(
        protocol=PROTOCOL_VERSION,
        pid=pid,
        host=state.node.api_host,
        ports=list(dict.fromkeys(state.node.api_ports)),
        rank_ports=list(resources.by_rank.values()),
        log_dir=str(state.cfg.log_dir),
        stall_timeout=state.model.cfg.stall_timeout,
        startup_timeout=state.cfg.startup_timeout,
        membership=fleet.membership,
        loads={rank: each.rank_heartbeat.load if each else Load() for rank, each in processes.items()},
        fingerprint=state.credentials.fingerprint,
        is_worker=state.node.is_worker,
        admin_port=resources.admin[1] if resources.admin else None,
    )


async def call_engines(
    context: ZmqContext, fleet: Callable[[], Fleet], command: control.CallEngines
) -> control.EngineAnswers | control.Failed:
    """Sends one request to external engines' own ports, by way of their ranks. It has no deadline.

    All get it at once, as a collective update of weights needs.
    """
    try:
        targets = _targets(fleet(), command)
    except OperationError as error:
        return control.Failed(str(error))
    calls = {member.rank: EngineCall(0, command.method, command.path, command.body) for member in targets}
    return control.EngineAnswers(await call_ranks(context, fleet, targets, calls))


async def call_ranks(
    context: ZmqContext,
    fleet: Callable[[], Fleet],
    members: list[control.Member],
    calls: dict[int, EngineCall],
) -> dict[int, EngineAnswer]:
    async def call(member: control.Member) -> EngineAnswer:
        def is_gone() -> bool:
            return not any(now.id == member.id and now.announcement for now in fleet().members)

        if not member.announcement:
            return EngineAnswer(0, 0, f"the rank is {member.state}".encode())
        answer = await ask_rank(
            context, member.announcement.address, calls[member.rank], EngineAnswer, is_gone
        )
        return answer or EngineAnswer(0, 0, b"the rank went down before it answered")

    answers = await asyncio.gather(*map(call, members))
    return {member.rank: answer for member, answer in zip(members, answers, strict=True)}


def _targets(fleet: Fleet, command: control.CallEngines) -> list[control.Member]:
    path, models = command.path.partition("?")[0].rstrip("/"), fleet.state.models_named(command.name)
    external = {model.key for model in models if model.cfg.is_external}
    if command.rank is None:
        members = [member for member in fleet.members if member.state not in ("disabled", "idle")]
    elif not (members := [member for member in fleet.members if member.rank == command.rank]):
        raise OperationError(f"there is no rank {command.rank}; see `status`")
    elif (cfg := fleet.state.models[members[0].model].cfg).spreads_experts and any(
        path in (route.pause, route.resume) for route in api_for(cfg).pause_routes
    ):
        members = fleet.members_of(members[0].group)  # each of them waits until all have been asked
    # The other ranks of a copy of the model that spans nodes have no server to call.
    members = [member for member in members if not member.announcement or member.announcement.tasks]
    if not members and command.rank is not None:
        raise OperationError(f"rank {command.rank} takes no requests; call the first rank of its group")
    if targets := [member for member in members if member.model in external]:
        return targets
    raise OperationError(
        "`call` needs a rank with an external engine; the built-in one has no routes of its own"
    )


async def ask_rank(
    context: ZmqContext, address: str, message: ToRank | None, reply: type[T], gives_up: Callable[[], bool]
) -> T | None:
    """The rank's first message of that type, or None once `gives_up`. No message asks for a Greeting."""
    with context.connect(zmq.DEALER, address) as socket:
        socket.send(encode(message) if message else b"")
        poller = zmq.asyncio.Poller()
        poller.register(socket, zmq.POLLIN)
        while not gives_up():
            if await poller.poll(POLL_MS) and isinstance(answer := decode_from_rank(socket.recv()), reply):
                return answer
    return None
