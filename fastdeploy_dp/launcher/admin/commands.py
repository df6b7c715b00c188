"""Checks an operator's command, and turns it into an operation: a list of steps in the desired state."""

import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import msgspec

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import parse_setting
from fastdeploy_dp.errors import ConfigError, OperationError, UserError, error_from
from fastdeploy_dp.ipc import control
from fastdeploy_dp.launcher.actions import (
    Action,
    AnswerCommand,
    Log,
    SetGroupSpec,
    SetOperation,
    SetStop,
    SignalRank,
)
from fastdeploy_dp.launcher.admin.operation import (
    AwaitApiServers,
    Forward,
    HandOverTo,
    Operation,
    PrepareHere,
    Reading,
    Replace,
    SetDisabled,
    Step,
    SwapApiServer,
    Task,
)
from fastdeploy_dp.launcher.admin.reload import ReloadPlan
from fastdeploy_dp.launcher.admin.tasks import begin_task, check_backup, check_rolling_settings
from fastdeploy_dp.launcher.engine_args import merge_engine_args
from fastdeploy_dp.launcher.fleet import Fleet


def accept_command(
    fleet: Fleet, command_id: str, command: control.Command, reading: Reading | control.Failed | None = None
) -> list[Action]:
    """A command that is refused changes nothing."""
    return answering_errors(command_id, lambda: _Planner(fleet, command_id, command, reading).actions())


def answering_errors(command_id: str, decide: Callable[[], Iterable[Action]]) -> list[Action]:
    """The actions that `decide` gives, or else its error as the command's answer.

    That holds for a bug too: one command must neither end the launcher nor leave its sender waiting.
    """
    try:
        return list(decide())
    except UserError as error:
        return [AnswerCommand(command_id, control.Failed(str(error), error.exit_code))]
    except Exception as error:
        failed = control.Failed(f"the command failed: {error!r}; see the launcher's log")
        return [*map(Log, traceback.format_exc().splitlines()), AnswerCommand(command_id, failed)]


class _Planner:
    """Its methods raise OperationError or ConfigError."""

    def __init__(
        self,
        fleet: Fleet,
        command_id: str,
        command: control.Command,
        reading: Reading | control.Failed | None,
    ) -> None:
        self._fleet = fleet
        self._id = command_id
        self._command = command
        self._reading = reading

    def actions(self) -> Iterator[Action]:
        fleet, command = self._fleet, self._command
        if isinstance(command, control.Stop):
            yield SetStop("now" if command.now else fleet.desired.stop or "drain")
            yield AnswerCommand(
                self._id,
                control.Done("stopping now" if command.now else "stopping once open requests have ended"),
            )
            return
        if fleet.observed.stage not in ("serving", "draining"):
            raise OperationError(f"the deployment is {fleet.observed.stage}; try again once it serves")
        if fleet.operation and not isinstance(command, control.InjectFault):
            raise OperationError("another command is under way; try again when it has ended")
        match command:
            case control.Restart():
                group = self._enabled_group_of(command.rank)
                check_backup(fleet, [group], command.force)
                yield self._begin(f"restarted {fleet.label(group)}", Replace(group, force=command.force))
            case control.RollingRestart():
                yield from self._rolling_restart(command)
            case control.Scale():
                yield SetOperation(begin_task(fleet, self._id, Task(self._one_model(command.name), command)))
            case control.SetRole():
                yield from self._set_role(command)
            case control.SetEnabled():
                yield self._set_enabled(command)
            case control.Reload():
                yield from self._reload(command)
            case control.Upgrade():
                swaps = map(SwapApiServer, fleet.observed.api_servers)
                success = f"upgraded from {fleet.node.version}"
                yield self._begin(success, HandOverTo(installed=True), *swaps, AwaitApiServers())
            case control.InjectFault():
                yield from self._inject_fault(command)
            case control.PrepareRelease():
                check_rolling_settings(fleet, command.settings)
                prepare = PrepareHere(command.rollout, command.settings)
                yield self._begin("prepared the model for a rolling restart", prepare)
            case control.RestartGroup():
                group = self._enabled_group_of(command.rank)
                if command.rollout not in (None, fleet.desired.model.rollout):
                    raise OperationError("it was out of reach when the model was prepared; try again")
                step = Replace(group, command.rollout is not None, command.force)
                yield self._begin(f"restarted {fleet.label(group)} for the head", step)

    def _begin(self, success: str, *steps: Step) -> Action:
        return SetOperation(Operation(self._id, self._command, steps, success, self._fleet.desired.model.key))

    def _say(self, text: str) -> Action:
        return AnswerCommand(self._id, control.Progress(text))

    def _one_model(self, name: str | None) -> int:
        first, *others = self._fleet.models_named(name)
        if others:
            names = ", ".join(model.names[0] for model in (first, *others))
            raise OperationError(f"there are several models; choose one of {names} with --name")
        return first.key

    def _rolling_restart(self, command: control.RollingRestart) -> Iterator[Action]:
        fleet = self._fleet
        if "engine_args" in command.settings or command.remove_engine_args:
            cfg = fleet.desired.models[self._one_model(command.name)].cfg
            given = parse_setting("engine_args", command.settings.get("engine_args") or ())
            merged, changes = merge_engine_args(cfg, given, command.remove_engine_args)
            command = msgspec.structs.replace(command, settings=command.settings | merged)
            yield from map(self._say, changes)
        keys = [model.key for model in fleet.models_named(command.name) if model.release or command.name]
        first, *later = (
            Task(key, command) for key in ([self._one_model(command.name)] if command.settings else keys)
        )
        if fleet.desired.models.keys() - {first.model}:
            self._check_name_is_free(first.model, command.settings)
        for task in later:
            begin_task(fleet, self._id, task)  # so that it is refused before any rank has restarted
        yield SetOperation(begin_task(fleet, self._id, first, tuple(later)))
        if self._has_unread_changes():
            yield self._say("the config file has changes that this does not apply; run `reload` for those")

    def _check_name_is_free(self, key: int, settings: dict[str, str]) -> None:
        name = settings.get("served_model_name") or settings.get("model")
        if any(name in model.cfg.names for model in self._fleet.desired.models.values() if model.key != key):
            raise ConfigError(f"another model is named {name}; choose another --served-model-name")

    def _has_unread_changes(self) -> bool:
        loaded, reading = self._fleet.desired.loaded, self._reading
        if isinstance(reading, Reading) and reading.loaded and loaded:
            return reading.loaded.cfg != loaded.cfg
        return isinstance(reading, control.Failed)

    def _reload(self, command: control.Reload) -> Iterator[Action]:
        if isinstance(self._reading, control.Failed):
            problem = f"nothing was changed: {self._reading.message}"
            raise error_from(self._reading.exit_code, problem, OperationError)
        assert self._reading
        plan = ReloadPlan(self._fleet, self._reading, force=command.force)
        plan.check_backups()
        yield from map(self._say, [*plan.changes, *plan.masked])
        first, *later = plan.tasks
        if command.dry_run:
            yield AnswerCommand(self._id, control.Done(plan.summary()))
        else:
            operation = begin_task(self._fleet, self._id, first, tuple(later))
            idle = msgspec.structs.replace(operation, success="there is nothing to apply")
            yield SetOperation(operation if plan.changes else idle)

    def _set_enabled(self, command: control.SetEnabled) -> Action:
        fleet, group = self._fleet, self._group_of(command.rank)
        label, verb = fleet.label(group), "enabled" if command.enabled else "disabled"
        if all((member.state != "disabled") == command.enabled for member in fleet.members_of(group)):
            return AnswerCommand(self._id, control.Done(f"already {verb}: {label}"))
        if not command.enabled:
            check_backup(fleet, [group], command.force)
        return self._begin(
            f"{verb} {label}", SetDisabled(group, not command.enabled, command.force), AwaitApiServers()
        )

    def _set_role(self, command: control.SetRole) -> Iterator[Action]:
        fleet, success = self._fleet, f"rank {command.rank} is now {command.role}"
        self._enabled_group_of(command.rank)
        if forward := self._forward(command):
            yield self._begin(success, forward, AwaitApiServers())
            return
        plan = self._own_plan(command.rank)
        spec, process = fleet.desired.groups[plan.group], fleet.observed.ranks[plan.local_rank].process
        plans = tuple(replace(each, role=command.role) if each is plan else each for each in spec.plans)
        has_cache_manager = process and process.announcement and process.announcement.kv_peer
        if spec.release.asked.is_external or (command.role != "mixed" and not has_cache_manager):
            check_backup(fleet, [plan.group], command.force)
            yield self._begin(success, Replace(plan.group, force=command.force, plans=plans))
        else:  # to the built-in engine, a role only says which requests the API servers send
            yield SetGroupSpec(plan.group, msgspec.structs.replace(spec, plans=plans))
            yield self._begin(success, AwaitApiServers())

    def _inject_fault(self, command: control.InjectFault) -> Iterator[Action]:
        success = f"drill: {command.how} rank {command.rank}"
        if forward := self._forward(command):
            yield self._begin(success, forward)
            return
        plan = self._own_plan(command.rank)
        if (state := self._fleet.members_of(plan.group)[0].state) != "ready":
            raise OperationError(f"rank {command.rank} is {state}; choose a ready one")
        yield SignalRank(plan.local_rank, signal.SIGKILL if command.how == "kill" else signal.SIGSTOP)
        yield self._begin(success)

    def _forward(self, command: control.SetRole | control.InjectFault) -> Forward | None:
        """None unless a worker node runs the command's rank."""
        if found := self._fleet.observed.registry.find(command.rank):
            return Forward(found[0].report.name, msgspec.structs.replace(command, rank=found[1]))
        return None

    def _enabled_group_of(self, rank: int) -> int:
        group = self._group_of(rank)
        if any(member.state == "disabled" for member in self._fleet.members_of(group)):
            raise OperationError(f"rank {rank} is disabled; run `enable {rank}` first")
        return group

    def _group_of(self, rank: int) -> int:
        if self._fleet.observed.registry.find(rank):
            return next(member.group for member in self._fleet.members if member.rank == rank)
        return self._own_plan(rank).group

    def _own_plan(self, rank: int) -> RankPlan:
        fleet = self._fleet
        if plan := next((plan for plan in fleet.own_plans if plan.rank == rank), None):
            return plan
        if vacancy := fleet.observed.registry.vacancies.get(rank):
            raise OperationError(f"rank {rank} {vacancy.member.last_error}; start its launcher")
        numbers = [member.rank for member in fleet.members]
        there = f"ranks are {numbers[0]} to {numbers[-1]}" if numbers else "no launcher has joined"
        elsewhere = " here; run this on the head for the others" if fleet.node.is_worker else ""
        raise OperationError(f"there is no rank {rank}; {there}{elsewhere}")
