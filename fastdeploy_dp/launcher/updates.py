"""A trainer's commands: pausing, and giving the running ranks new weights.

A checkpoint on disk becomes a release, which rollout.py takes to the ranks. Weights that a trainer sends to
the engines itself are `Pushed`: we only record which processes have them.
"""

import json
import re
from collections.abc import Generator
from contextlib import suppress
from typing import Any, Literal

from msgspec.structs import replace

from fastdeploy_dp.errors import ConfigError, OperationError
from fastdeploy_dp.external.launch import needs_model
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.cluster import Changes, Pushed, Update
from fastdeploy_dp.ipc.control import CallEngines, Done, EngineAnswers, Failed, Member
from fastdeploy_dp.ipc.messages import EngineAnswer, EngineCall
from fastdeploy_dp.ipc.weights import WEIGHTS_NAME, weights_id
from fastdeploy_dp.launcher import rollout
from fastdeploy_dp.launcher.context import Context, Waiting
from fastdeploy_dp.launcher.events import CallRanks
from fastdeploy_dp.launcher.state import Model
from fastdeploy_dp.launcher.turns import name_ranks

# What an engine's own route does to its weights. A "part" between "begin" and "end" is otherwise "whole".
RouteKind = Literal["load", "name", "join", "begin", "part", "end", "whole"]
_ROUTES: dict[str, RouteKind] = {
    "/update_weight_version": "name",
    "/init_weight_transfer_engine": "join",
    "/start_weight_update": "begin",
    "/update_weights": "part",
    "/finish_weight_update": "end",
    **dict.fromkeys(["/v1/update_weights", "/update_model_weight"], "whole"),  # FastDeploy's
    **{f"/update_weights_from_{source}": "whole" for source in ("disk", "distributed", "tensor", "ipc")},
}
_LOADING_METHOD = re.compile(r"(update|load)_.*(weight|param)")  # of /collective_rpc
KEPT_NAMES = 4

_Yielding = Generator[None, None, None]


def check_head(c: Context) -> None:
    if c.state.node.is_worker:
        raise OperationError("that changes all nodes; run it on the head")


def set_pause(c: Context, command: control.SetPause) -> Waiting:
    check_head(c)
    models = c.state.models_named(command.name)
    for model in models:
        _declare(c, model, pause=command.mode, keeps_cache=command.keeps_cache)
    for model in models if command.mode else ():
        while not (model.is_leaving or c.fleet.is_quiet(model)):
            if not model.training.pause:
                return Failed("a later command has resumed generation")
            yield
    return Done("paused; requests wait until `resume`" if command.mode else "resumed")


def abort_answers(c: Context, model: Model) -> Waiting:
    earlier, name = model.training, model.names[0]
    yield from set_pause(c, control.SetPause("abort", earlier.keeps_cache, name))
    if model.training.pause == "abort":
        _declare(c, model, pause=earlier.pause)
    return Done("ended the open answers")


def reset_cache(c: Context, model: Model) -> Waiting:
    check_head(c)
    _declare(c, model, cache_resets=(count := model.training.cache_resets + 1))
    while any(w.report.membership.served[0].cache_resets < count for w in c.state.workers.values()):
        yield
    return Done("emptied the prefix cache")


def update_weights(c: Context, model: Model, command_id: str, command: control.UpdateWeights) -> Waiting:
    _check_name(command.version)
    if not command.path.startswith("/"):
        raise ConfigError(f"{command.path} is a relative path; give the checkpoint's absolute one")
    if model.cfg.is_external and not (needs_model(model.cfg) or model.cfg.attach):
        raise OperationError("this engine finds its model itself; start it with a local folder as --model")
    yield from _await_turn(c, model)
    assert model.release
    lineage, training = model.release.version.partition("-")[0], model.training
    keeps_cache = bool(training.pause and training.keeps_cache)
    changes = Changes(update=Update(command_id, command.path, command.version, lineage, keeps_cache))
    # The last rank may go down for it, since nothing else would give the trainer its weights.
    outcome = yield from rollout.roll(c, model, command_id, changes, force=True, mode=command.mode)
    if model.is_leaving or not model.release:
        return outcome
    serves = f"{model.names[0]} has the weights {model.current_weights.name}"
    if isinstance(outcome, Failed):
        return outcome.reworded(after=f"; {serves}")
    members = [m for m in c.fleet.members if m.model == model.key and m.state not in ("disabled", "idle")]
    late = [m.rank for m in members if not m.announcement or m.lacks_weights]
    return Done(serves + (f"; {name_ranks(late)} will follow, and cannot serve until then" if late else ""))


def name_weights(c: Context, model: Model, name: str) -> Waiting:
    _check_name(name)
    yield from _await_turn(c, model)
    _name(c, model, name)
    return Done(f"{model.names[0]} has the weights {name}")


def drop_pushed(c: Context, model: Model) -> Waiting:
    """Goes back to the release's own weights."""
    yield from _await_turn(c, model)
    try:
        yield from _hold(c, model)
        _declare(c, model, pushed=None)
    finally:
        _declare(c, model, is_pushing=False)
    yield from _await_ranks(c, model)
    return Done(f"{model.names[0]} has the weights {model.current_weights.name}")


# Calls of an engine's own routes.


def route_kind(call: CallEngines) -> RouteKind | None:
    """None if the call leaves the weights alone, as far as we know."""
    path, fields = call.path.partition("?")[0].rstrip("/"), _fields(call)
    if path != "/collective_rpc":
        return _ROUTES.get(path)
    if fields.get("method") == "reload_weights" and _checkpoint(fields):
        return "load"
    return "whole" if _LOADING_METHOD.search(str(fields.get("method"))) else None


def call_route(
    c: Context, model: Model, command_id: str, call: CallEngines
) -> Generator[None, None, EngineAnswers | Failed]:
    """For a call that has a `route_kind`."""
    kind, fields = route_kind(call), _fields(call)
    ranks = [member.rank for member in c.fleet.members if member.model == model.key]
    if call.rank is not None and len(ranks) > 1:
        raise OperationError(f"all ranks must have the same weights; use `call --all` for {call.path}")
    if kind in ("load", "name"):
        outcome = yield from (
            update_weights(c, model, command_id, control.UpdateWeights(_checkpoint(fields), None))
            if kind == "load"
            else name_weights(c, model, fields.get("new_version", ""))
        )
        if isinstance(outcome, Failed):
            return outcome
        return EngineAnswers(
            dict.fromkeys(ranks, EngineAnswer(0, 200, json.dumps({"message": outcome.text}).encode()))
        )
    if not model.cfg.is_external:
        raise OperationError("the built-in engine takes weights only from disk; use `update-weights`")
    _check_name(fields.get("weight_version"))
    yield from _await_turn(c, model)
    if kind == "join":
        return EngineAnswers((yield from _join(c, model, command_id, call)))
    try:
        yield from _hold(c, model)
        answers = yield from _push(c, model, command_id, call, kind)
    finally:
        _declare(c, model, is_pushing=False)
    yield from _await_ranks(c, model)
    return EngineAnswers(answers)


def _join(
    c: Context, model: Model, command_id: str, call: CallEngines
) -> Generator[None, None, dict[int, EngineAnswer]]:
    """Each replica's workers follow those of the replicas before it. vLLM offsets a group's ranks itself."""
    members, fields = _engines(c, model), _fields(call)
    bodies = dict.fromkeys((member.rank for member in members), call.body)
    if isinstance(info := fields.get("init_info"), dict) and isinstance(info.get("rank_offset"), int):
        asking = {member.rank: EngineCall(0, "GET", "/get_world_size") for member in members}
        sizes = yield from _call(c, command_id, members, asking)
        if not all(answer.status == 200 for answer in sizes.values()):
            return sizes
        offset, offsets = info["rank_offset"], dict[int, int]()
        for member in members:
            replica = member.group if model.cfg.spreads_experts else member.rank
            if replica not in offsets:
                offsets[replica] = offset
                offset += json.loads(sizes[member.rank].body)["world_size"]
            own = fields | {"init_info": info | {"rank_offset": offsets[replica]}}
            bodies[member.rank] = json.dumps(own).encode()
        if offset > info.get("world_size", offset):
            raise OperationError("the ranks have changed since /get_world_size; ask for it again")
    calls = {rank: EngineCall(0, call.method, call.path, body) for rank, body in bodies.items()}
    answers = yield from _call(c, command_id, members, calls)
    _declare(c, model, transfer_group=tuple(m.id for m in members if answers[m.rank].status == 200))
    return answers


def _push(
    c: Context, model: Model, command_id: str, call: CallEngines, kind: RouteKind | None
) -> Generator[None, None, dict[int, EngineAnswer]]:
    assert model.release
    training, before, members = model.training, model.pushed, _engines(c, model)
    under_way = before if before and not before.is_whole and kind in ("part", "end") else None
    group = under_way.holders if under_way else training.transfer_group * (kind != "whole")
    if not set(group) <= {member.id for member in members} or (under_way and not group):
        # The trainer's broadcast would wait for that process for ever.
        raise OperationError(
            "a rank of the trainer's group has gone; begin again with /init_weight_transfer_engine"
        )
    members = [member for member in members if not group or member.id in group]
    pushed = under_way or Pushed(
        weights_id(model.release.version, f"pushed-{command_id}"),
        model.release.weights.id,
        (),
        keeps_cache=bool(training.pause and training.keeps_cache),
    )
    _declare(c, model, pushed=replace(pushed, holders=()))
    while not c.fleet.acknowledged:
        yield
    calls = {member.rank: EngineCall(0, call.method, call.path, call.body) for member in members}
    answers = yield from _call(c, command_id, members, calls)
    holders = tuple(m.id for m in members if m.id and 200 <= answers[m.rank].status < 300)
    if all(400 <= each.status < 500 for each in answers.values()) or (kind == "begin" and not holders):
        _declare(c, model, pushed=before)  # no engine has changed anything
        return answers
    is_whole = kind in ("end", "whole") or (kind == "part" and not under_way)
    _declare(c, model, pushed=replace(pushed, holders=holders, is_whole=is_whole))
    if name := _fields(call).get("weight_version"):
        _name(c, model, name)
    return answers


def _engines(c: Context, model: Model) -> list[Member]:
    members = [m for m in c.fleet.members if m.model == model.key and m.announcement and m.announcement.tasks]
    if not members:
        raise OperationError("no rank is running; see `status`")
    return members


def _call(
    c: Context, command_id: str, members: list[Member], calls: dict[int, EngineCall]
) -> Generator[None, None, dict[int, EngineAnswer]]:
    c.do(CallRanks(command_id, members, calls))
    while command_id not in c.answers:
        yield
    return c.answers.pop(command_id)


def _fields(call: CallEngines) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(call.body), dict):
            return fields
    return {}


def _checkpoint(fields: dict[str, Any]) -> str:
    return str(kwargs.get("weights_path") or "") if isinstance(kwargs := fields.get("kwargs"), dict) else ""


# Steps that the commands share.


def _declare(c: Context, model: Model, **changes: Any) -> None:
    c.edit(model, training=replace(model.training, **changes))


def _check_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and WEIGHTS_NAME.fullmatch(name)):
        raise ConfigError("a version's name must be 1 to 128 letters, digits or ._:@+/=-")


def _name(c: Context, model: Model, name: str) -> None:
    names = [*model.training.names.items(), (model.current_weights.id, name)]
    _declare(c, model, names=dict(names[-KEPT_NAMES:]))


def _await_turn(c: Context, model: Model) -> _Yielding:
    """Changes of the weights follow each other, since each starts from the outcome of the last."""
    check_head(c)
    model.check_fetched()
    if not c.state.node.plan.ranks:
        raise OperationError("a pool's weights cannot change; start a new pool")
    while model.rollout.is_under_way or model.training.is_pushing or _outdated_groups(c, model):
        for reason in filter(None, map(c.state.stuck.get, _outdated_groups(c, model))):
            raise OperationError(f"a rolling restart or its rollback is held up: {reason}")
        if model.rollout.canary:
            raise OperationError("a canary is running; run `promote` or `rollback` first")
        if model.is_leaving:
            raise OperationError(f"{model.names[0]} has been removed")
        yield


def _outdated_groups(c: Context, model: Model) -> set[int]:
    """Those that run another release, or may restart with it, as until a rollback has ended."""
    reports = c.fleet.reports_of(model.key).items()
    return {n for n, parts in reports for part in parts if part.is_outdated}


def _hold(c: Context, model: Model) -> _Yielding:
    _declare(c, model, is_pushing=True)
    while not (model.is_leaving or c.fleet.is_quiet(model)):
        yield


def _await_ranks(c: Context, model: Model) -> _Yielding:
    """Until the ranks that can have the current weights serve with them."""

    def is_awaited(member: Member) -> bool:
        pushed = model.pushed
        can_have = not pushed or (pushed.is_whole and member.id in pushed.holders)
        return member.model == model.key and member.lacks_weights and can_have

    while not c.fleet.acknowledged or any(map(is_awaited, c.fleet.members)):
        yield
