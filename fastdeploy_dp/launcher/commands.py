"""An operator's commands. Each checks that it may run, edits the spec, and then waits for a condition.

A command holds no lock and undoes nothing, so any number can wait at once. The spec converges whether or not
anyone waits. Of two edits to the same field, the later one counts. A refusal raises a UserError, and comes
before any edit.
"""

import traceback
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from msgspec.structs import replace

from fastdeploy_dp.config.settings import (
    ALSO_ENGINE_OPTIONS,
    ROLLED_SETTINGS,
    flag,
    model_configs,
    parse_setting,
)
from fastdeploy_dp.errors import ConfigError, OperationError, UserError, error_from
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.cluster import Changes, GroupReport, GroupSpec
from fastdeploy_dp.ipc.control import Done, EngineAnswers, Failed, Member
from fastdeploy_dp.launcher import lifecycle, rollout, updates
from fastdeploy_dp.launcher.changes import describe_engine_flags, read_engine_flags
from fastdeploy_dp.launcher.context import Context, Fleet, Waiting
from fastdeploy_dp.launcher.events import Answer, CommandReceived, SettingsFiles, TryInstalledVersion
from fastdeploy_dp.launcher.group_barrier import Barrier
from fastdeploy_dp.launcher.models import check_scale, scale
from fastdeploy_dp.launcher.reload import Reload
from fastdeploy_dp.launcher.state import Model, Upgrade
from fastdeploy_dp.launcher.turns import check_backup, name_ranks, waits_for_other_ranks


def begin(c: Context, event: CommandReceived) -> None:
    if isinstance(command := event.command, control.Stop):
        lifecycle.stop(c, now=command.now, forget_spec=True)
        done = Done("stopping now" if command.now else "stopping once open requests have ended")
        _answer(c, event.command_id, done)
    else:
        c.commands[event.command_id] = _Command(c, event).run()
        _resume(c, event.command_id)


def answer_finished(c: Context) -> None:
    for command_id in list(c.commands):
        if c.state.is_stopping:
            _answer(c, command_id, Failed("the launcher stopped before the command was done; see its log"))
        else:
            _resume(c, command_id)


def _resume(c: Context, command_id: str) -> None:
    try:
        next(c.commands[command_id])
    except StopIteration as end:
        _answer(c, command_id, end.value)
    except UserError as error:
        _answer(c, command_id, Failed(str(error), error.exit_code))
    except Exception as error:
        # A bug in one command must neither end the launcher nor leave its sender waiting.
        for line in traceback.format_exc().splitlines():
            c.log(line)
        _answer(c, command_id, Failed(f"the command failed: {error!r}; see the launcher's log"))


def _answer(c: Context, command_id: str, reply: Done | EngineAnswers | Failed) -> None:
    c.commands.pop(command_id, None)
    if not isinstance(reply, EngineAnswers):
        c.log(reply.summary if isinstance(reply, Failed) else reply.text)
    c.do(Answer(command_id, reply))


class _Command:
    def __init__(self, c: Context, event: CommandReceived) -> None:
        self._c = c
        self._id, self._command, self._files = event.command_id, event.command, event.files

    def run(self) -> Generator[None, None, Done | EngineAnswers | Failed]:
        c, command = self._c, self._command
        if c.state.stage not in ("serving", "draining"):
            raise OperationError(f"the deployment is {c.state.stage}; try again once it serves")
        match command:
            case control.Restart():
                waiting = self._restart(command)
            case control.RollingRestart():
                waiting = self._rolling_restart(command)
            case control.Promote():
                updates.check_head(c)
                waiting = rollout.promote(c, self._one_model(command.name))
            case control.RollBack():
                updates.check_head(c)
                model = self._one_model(command.name)
                if model.pushed and not model.rollout.is_under_way:
                    waiting = updates.drop_pushed(c, model)
                else:
                    waiting = rollout.undo(c, model, self._id, force=command.force)
            case control.UpdateWeights():
                waiting = updates.update_weights(c, self._one_model(command.name), self._id, command)
            case control.NameWeights():
                waiting = updates.name_weights(c, self._one_model(command.name), command.version)
            case control.AbortAnswers():
                waiting = updates.abort_answers(c, self._one_model(command.name))
            case control.ResetCache():
                waiting = updates.reset_cache(c, self._one_model(command.name))
            case control.SetPause():
                waiting = updates.set_pause(c, command)
            case control.CallEngines():
                return (yield from self._call_route(command))
            case control.Scale():
                model = self._one_model(command.name)
                check_scale(c.fleet, model, command.ranks, force=command.force)
                c.edit(model, is_scaled=True)
                waiting = scale(c, model, command.ranks, force=command.force)
            case control.SetRole():
                waiting = self._set_role(command)
            case control.SetEnabled():
                waiting = self._set_enabled(command)
            case control.InjectFault():
                return (yield from self._inject_fault(command))
            case control.Reload():
                waiting = self._reload(command)
            case control.Upgrade():
                waiting = self._upgrade(command)
        outcome = yield from waiting
        while not (c.fleet.acknowledged and c.state.has_probed_all):  # so that clients see the effect
            yield
        return outcome

    def _say(self, text: str) -> None:
        self._c.log(text)
        self._c.do(Answer(self._id, control.Progress(text)))

    # Commands for a model.

    def _one_model(self, name: str | None) -> Model:
        first, *others = self._c.state.models_named(name)
        if others:
            names = ", ".join(model.names[0] for model in (first, *others))
            raise OperationError(f"there are several models; choose one of {names} with --name")
        return first

    def _rolling_restart(self, command: control.RollingRestart) -> Waiting:
        c, changes = self._c, Changes()
        if command.canary:
            updates.check_head(c)
        if command.settings or command.remove_engine_args or command.canary:
            models = [self._one_model(command.name)]
            changes = self._read_changes(models[0], command)
        else:
            models = [
                model for model in c.state.models_named(command.name) if model.committed or command.name
            ]
        for model in models:
            rollout.check_roll(c.fleet, model, changes, force=command.force)
        for line in describe_engine_flags(rollout.wanted_cfg(models[0]), changes.engine_flags):
            self._say(line)
        if self._has_unread_changes():
            self._say("the config file has changes that this does not apply; run `reload` for those")
        start = partial(rollout.roll, force=command.force, canary=command.canary)
        return _all_of([start(c, model, self._id, changes) for model in models], self._say)

    def _call_route(self, call: control.CallEngines) -> Generator[None, None, EngineAnswers | Failed]:
        c = self._c
        model = (
            self._one_model(call.name) if call.rank is None else c.state.models[self._member(call.rank).model]
        )
        outcome = yield from updates.call_route(c, model, self._id, call)
        while not c.fleet.acknowledged:
            yield
        return outcome

    def _read_changes(self, model: Model, command: control.RollingRestart) -> Changes:
        settings = dict(command.settings)
        if fixed := [flag(name) for name in settings if name not in (*ROLLED_SETTINGS, *ALSO_ENGINE_OPTIONS)]:
            raise OperationError(
                f"{', '.join(fixed)} cannot change in a rolling restart; stop the launcher and start it again"
            )
        name = settings.get("served_model_name") or settings.get("model")
        if any(name in other.cfg.names for other in self._c.state.models.values() if other is not model):
            raise ConfigError(f"another model is named {name}; choose another --served-model-name")
        if "model" in settings:
            settings.setdefault("revision", "main")
        given = parse_setting("engine_args", settings.pop("engine_args", ()))
        removed = command.remove_engine_args
        flags = read_engine_flags(rollout.wanted_cfg(model), given, removed) if given or removed else {}
        return Changes(settings, flags)

    def _has_unread_changes(self) -> bool:
        state, files = self._c.state, self._files
        if not (isinstance(files, SettingsFiles) and files.loaded and state.loaded):
            return isinstance(files, Failed)
        as_read = [model.loaded for model in state.models.values()]
        is_new = any(cfg not in as_read for cfg in model_configs(files.loaded.cfg))
        return is_new or files.loaded.cfg != state.loaded.cfg

    def _reload(self, command: control.Reload) -> Waiting:
        if isinstance(self._files, Failed):
            raise error_from(
                self._files.exit_code, f"nothing was changed: {self._files.message}", OperationError
            )
        assert self._files
        reload = Reload(self._c, self._files, force=command.force)
        for line in (*reload.changes, *reload.masked):
            self._say(line)
        if command.dry_run:
            return Done(reload.summary())
        outcome = yield from _all_of(reload.apply(self._id), self._say, "reloaded")
        return outcome if reload.changes else Done(reload.summary())

    def _upgrade(self, command: control.Upgrade) -> Waiting:
        """One that is given during another waits for the same outcome."""
        state = self._c.state
        if not state.upgrade or (state.upgrade.outcome and not command.only_wait):
            self._c.update(state, upgrade=Upgrade(state.version))
            self._c.do(TryInstalledVersion())
        upgrade = state.upgrade
        assert upgrade
        while not upgrade.outcome:
            yield
        return upgrade.outcome

    # Commands for a rank.

    def _restart(self, command: control.Restart) -> Waiting:
        fleet, group = self._c.fleet, self._enabled_member(command.rank).group
        check_backup(fleet.state, fleet.members, [group], force=command.force)
        specs = self._edit_group(group, lambda part: _restarted(part, force=command.force))
        return self._await_group(group, specs, f"restarted {_label(fleet, group)}")

    def _set_enabled(self, command: control.SetEnabled) -> Waiting:
        fleet, group = self._c.fleet, self._member(command.rank).group
        label, verb = _label(fleet, group), "enabled" if command.enabled else "disabled"
        if all(spec.disabled != command.enabled for spec in self._specs_of(group)) and (
            command.enabled or all(member.state == "disabled" for member in fleet.members_of(group))
        ):
            return Done(f"already {verb}: {label}")
        if not command.enabled:
            check_backup(fleet.state, fleet.members, [group], force=command.force)
        specs = self._edit_group(group, lambda _: {"disabled": not command.enabled, "force": command.force})
        return (yield from self._await_group(group, specs, f"{verb} {label}"))

    def _set_role(self, command: control.SetRole) -> Waiting:
        c, member = self._c, self._enabled_member(command.rank)
        if any(plan.is_elastic for plan in c.state.plans_of(member.model)):
            raise OperationError(
                "the ranks of a model with --min-dp must be mixed; start without that setting"
            )
        # To the built-in engine, a role only says which requests the API servers send.
        restarts = c.state.models[member.model].cfg.is_external
        if restarts:
            check_backup(c.state, c.fleet.members, [member.group], force=command.force)

        def edit(part: GroupReport) -> dict[str, Any]:
            own = {member.id.slot: command.role} if member.id and member.id.node == part.node else {}
            return {"roles": part.spec.roles | own} | (
                _restarted(part, force=command.force) if restarts else {}
            )

        specs = self._edit_group(member.group, edit)
        return self._await_group(member.group, specs, f"rank {command.rank} is now {command.role}")

    def _inject_fault(self, command: control.InjectFault) -> Waiting:
        member = self._member(command.rank)
        if member.state != "ready" or not (target := member.id):
            raise OperationError(f"rank {command.rank} is {member.state}; choose a ready one")
        fault = {target.slot: (target.incarnation, command.how)}
        specs = self._edit_group(
            member.group,
            lambda part: {"faults": part.spec.faults | fault} if part.node == target.node else {},
        )
        yield
        yield from self._await_delivery(member.group, specs)
        return Done(f"drill: {command.how} rank {command.rank}")

    def _member(self, rank: int) -> Member:
        fleet = self._c.fleet
        member = next((member for member in fleet.members if member.rank == rank), None)
        if member and not member.id:
            raise OperationError(f"rank {rank} {member.last_error}; start its launcher")
        if not member:
            numbers = [member.rank for member in fleet.members]
            there = f"ranks are {numbers[0]} to {numbers[-1]}" if numbers else "no launcher has joined"
            elsewhere = " here; run this on the head for the others" if fleet.state.node.is_worker else ""
            raise OperationError(f"there is no rank {rank}; {there}{elsewhere}")
        return member

    def _enabled_member(self, rank: int) -> Member:
        member = self._member(rank)
        if any(spec.disabled for spec in self._specs_of(member.group)):
            raise OperationError(f"rank {rank} is disabled; run `enable {rank}` first")
        return member

    def _specs_of(self, group: int) -> list[GroupSpec]:
        return [part.spec for part in _as_declared(self._c.fleet, group)]

    def _edit_group(self, group: int, edit: Callable[[GroupReport], dict[str, Any]]) -> dict[str, GroupSpec]:
        """On each of the group's nodes. Returns the new specs, by node."""
        state, specs, parts = self._c.state, {}, _as_declared(self._c.fleet, group)
        if any(part.pending == "remove" for part in parts):
            raise OperationError("the rank is being removed; see `status`")
        for part in parts:
            specs[part.node] = replace(part.spec, edit=part.spec.edit + 1, **edit(part))
            if worker := state.workers.get(part.node):
                worker.group_specs[group] = specs[part.node]
            else:
                state.groups[group].spec = specs[part.node]
        self._c.changed()
        return specs

    def _await_delivery(
        self, group: int, specs: dict[str, GroupSpec]
    ) -> Generator[None, None, list[GroupReport]]:
        """Returns the group's reports once each of its nodes has heard of the edit."""
        while True:
            parts = [part for part in self._c.fleet.reports.get(group, ()) if part.node in specs]
            if len(parts) < len(specs) or any(part.pending == "remove" for part in parts):
                raise OperationError("the rank has been removed, or its node is out of reach; see `status`")
            if all(part.spec.edit >= specs[part.node].edit for part in parts):
                return parts
            yield

    def _await_group(self, group: int, specs: dict[str, GroupSpec], success: str) -> Waiting:
        while True:
            parts = yield from self._await_delivery(group, specs)
            if outcome := _outcome_for_group(self._c.fleet, group, parts, specs, success):
                return outcome
            yield


def _label(fleet: Fleet, group: int) -> str:
    return name_ranks(member.rank for member in fleet.members_of(group))


def _restarted(part: GroupReport, *, force: bool) -> dict[str, Any]:
    """It does not take the force from a restart that is still pending."""
    return {
        "generation": part.spec.generation + 1,
        "force": force or (part.pending == "restart" and part.force),
    }


def _as_declared(fleet: Fleet, group: int) -> list[GroupReport]:
    """The group's reports, with the edits that are still on their way to worker nodes."""
    parts = []
    for part in fleet.reports[group]:
        worker = fleet.state.workers.get(part.node)
        sent = worker.group_specs.get(group) if worker else None
        parts.append(replace(part, spec=sent or part.spec))
    return parts


def _outcome_for_group(
    fleet: Fleet, group: int, parts: list[GroupReport], specs: dict[str, GroupSpec], success: str
) -> Done | Failed | None:
    label = _label(fleet, group)
    for part in parts:
        now, asked = part.spec, specs[part.node]
        if (now.disabled, now.roles) != (asked.disabled, asked.roles) or now.generation < asked.generation:
            return Failed(f"a later command has changed {label}; see `status`")
    if any(part.pending in ("disable", "restart") for part in parts):
        reason = fleet.state.stuck.get(group)
        return Failed(f"{reason}. It keeps serving, and follows once it has cover") if reason else None
    is_up = all(part.phase in ("ready", "draining") for part in parts)
    if is_up or parts[0].spec.is_off or waits_for_other_ranks(group, fleet.everyone):
        return Done(success)
    if failures := [(part.start_failure, part.node) for part in parts if part.start_failure]:
        # In a group that spans nodes, the node with a log to show is the one at fault.
        failure, node = max(failures, key=lambda pair: pair[0].message != pair[0].summary)
        return failure.reworded(fleet.state.prefix_for(node), "; the launcher keeps trying")
    own = next(filter(None, (part.part for part in parts)), None)
    absent = Barrier.of(own, fleet.other_parts, fleet.state.node.layout).missing_node if own else None
    if absent is not None:
        return Failed(f"{label} cannot start without node {absent}, which is out of reach")
    return None


def _all_of(waiting: list[Waiting], say: Callable[[str], None], success: str | None = None) -> Waiting:
    """Waits for all. The outcome is the first failure, or else `success`, or else the last outcome."""
    outcomes: list[Done | Failed] = []
    while waiting:
        for each in list(waiting):
            try:
                next(each)
            except StopIteration as end:
                waiting.remove(each)
                outcomes.append(end.value)
        if waiting:
            yield
    outcomes += [Done(success)] if success else []
    result = next((outcome for outcome in outcomes if isinstance(outcome, Failed)), outcomes[-1])
    for outcome in outcomes[: -1 if success else None]:
        if outcome is not result:
            say(outcome.summary if isinstance(outcome, Failed) else outcome.text)
    return result
