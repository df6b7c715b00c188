"""The `call` command: sends one request to external engines' own ports, by way of their ranks."""

import asyncio
from collections.abc import Callable

from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.control import CallEngines, EngineAnswers, Failed, Member
from fastdeploy_dp.ipc.messages import EngineAnswer, EngineCall
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.rank_client import ask_rank


async def call_engines(
    context: ZmqContext, fleet: Callable[[], Fleet], command: CallEngines
) -> EngineAnswers | Failed:
    """All get it at once, as a collective update of weights needs. It has no deadline."""
    try:
        targets = _targets(fleet(), command)
    except OperationError as error:
        return Failed(str(error))

    async def call(member: Member) -> EngineAnswer:
        def is_gone() -> bool:
            return not any(now.id == member.id and now.announcement for now in fleet().members)

        if not member.announcement:
            return EngineAnswer(0, 0, f"the rank is {member.state}".encode())
        request = EngineCall(0, command.method, command.path, command.body)
        answer = await ask_rank(context, member.announcement.address, request, EngineAnswer, is_gone)
        return answer or EngineAnswer(0, 0, b"the rank went down before it answered")

    answers = await asyncio.gather(*map(call, targets))
    return EngineAnswers({member.rank: answer for member, answer in zip(targets, answers, strict=True)})


def _targets(fleet: Fleet, command: CallEngines) -> list[Member]:
    external = {model.key for model in fleet.models_named(command.name) if model.cfg.is_external}
    if command.rank is None:
        members = [member for member in fleet.members if member.state != "disabled"]
    elif not (members := [member for member in fleet.members if member.rank == command.rank]):
        raise OperationError(f"there is no rank {command.rank}; see `status`")
    # The other ranks of a copy of the model that spans nodes have no server to call.
    members = [member for member in members if not member.announcement or member.announcement.tasks]
    if not members and command.rank is not None:
        raise OperationError(f"rank {command.rank} takes no requests; call the first rank of its group")
    if targets := [member for member in members if member.model in external]:
        return targets
    raise OperationError(
        "`call` needs a rank with an external engine; the built-in one has no routes of its own"
    )
