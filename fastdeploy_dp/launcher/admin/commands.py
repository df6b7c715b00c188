"""Checks an operator's command, and turns it into an operation: a list of steps in the desired state."""

import signal
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

import msgspec

from fastdeploy_dp.config.plan import RankPlan, make_plan
from fastdeploy_dp.config.settings import MAX_RANKS, ROLLING_SETTINGS, Config, flag
from fastdeploy_dp.errors import OperationError, UserError
from fastdeploy_dp.ipc import control
from fastdeploy_dp.launcher.actions import Action, AnswerCommand, Log, SetGroupSpec, SetOperation, SignalRank
from fastdeploy_dp.launcher.admin.operation import (
    AddGroups,
    AwaitApiServers,
    Commit,
    Forward,
    Operation,
    PrepareHere,
    PrepareWorkers,
    RemoveGroup,
    Replace,
    RequireReadyRank,
    SizeCaches,
    Step,
)
from fastdeploy_dp.launcher.fleet import Fleet

RESTARTED_SOME = "restarted all ranks within reach"


def accept_command(fleet: Fleet, command_id: str, command: control.Command) -> list[Action]:
    """A command that is refused changes nothing."""
    return answering_errors(command_id, lambda: _Planner(fleet, command_id, command).actions())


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


def no_backup_error(label: str) -> str:
    return (
        f"no other rank is ready to cover for {label}, so requests would have to wait; "
        "scale up first, or pass --force"
    )


class _Planner:
    """Its methods raise OperationError or ConfigError."""

    def __init__(self, fleet: Fleet, command_id: str, command: control.Command) -> None:
        self._fleet = fleet
        self._id = command_id
        self._command = command

    def actions(self) -> Iterator[Action]:
        fleet, command = self._fleet, self._command
        if fleet.observed.stage not in ("serving", "draining"):
            raise OperationError(f"the deployment is {fleet.observed.stage}; try again once it serves")
        if fleet.operation and not isinstance(command, control.InjectFault):
            raise OperationError("another restart or scale is under way; try again when it has ended")
        match command:
            case control.Restart():
                group = self._group_of(command.rank)
                self._check_backup([group], command.force)
                yield self._begin(f"restarted {fleet.label(group)}", Replace(group, force=command.force))
            case control.RollingRestart():
                yield self._rolling_restart(command)
            case control.Scale():
                yield self._scale(command)
            case control.SetRole():
                yield from self._set_role(command)
            case control.InjectFault():
                yield from self._inject_fault(command)
            case control.PrepareRelease():
                self._check_settings(command.settings)
                prepare = PrepareHere(command.rollout, command.settings)
                yield self._begin("prepared the model for a rolling restart", prepare)
            case control.RestartGroup():
                group = self._group_of(command.rank)
                if command.rollout not in (None, fleet.desired.model.rollout):
                    raise OperationError("it was out of reach when the model was prepared; try again")
                step = Replace(group, command.rollout is not None, command.force)
                yield self._begin(f"restarted {fleet.label(group)} for the head", step)

    def _begin(self, success: str, *steps: Step) -> Action:
        return SetOperation(Operation(self._id, self._command, steps, success))

    def _rolling_restart(self, command: control.RollingRestart) -> Action:
        fleet, rollout = self._fleet, f"{self._fleet.node.name}/{self._id}"
        if command.settings and fleet.node.is_worker and fleet.own_parts:
            raise OperationError("this node shares a group with others; run this on the head")
        # Groups that are down go first: that costs no capacity, and they may come back to cover for the rest.
        reachable = dict.fromkeys(member.group for member in fleet.members if member.id)
        groups = sorted(reachable, key=fleet.ready_groups.__contains__)
        self._check_backup(groups[-1:], command.force)
        self._check_settings(command.settings)
        return self._begin(
            RESTARTED_SOME if fleet.observed.registry.vacancies else "restarted all ranks",
            PrepareHere(rollout, command.settings),
            PrepareWorkers(rollout, command.settings),
            *(Replace(group, use_prepared=True, force=command.force) for group in groups),
            RequireReadyRank(),
            Commit(),
            AwaitApiServers(),
        )

    def _check_settings(self, settings: dict[str, str]) -> None:
        if fixed := [flag(name) for name in settings if name not in ROLLING_SETTINGS]:
            raise OperationError(
                f"{', '.join(fixed)} cannot change in a rolling restart; stop the launcher and start it again"
            )
        if settings and not self._fleet.desired.groups:
            raise OperationError("a pool's settings cannot change in a rolling restart; start a new pool")

    def _scale(self, command: control.Scale) -> Action:
        plans, count = self._plans_for(command.ranks), len(self._fleet.own_plans)
        success = f"scaled from {count} to {command.ranks} ranks"
        occupied = {plan.local_rank for plan in self._fleet.own_plans}
        if added := tuple(plan for plan in plans if plan.local_rank not in occupied):
            if len(self._fleet.members) + len(added) > MAX_RANKS:
                raise OperationError(f"a deployment holds at most {MAX_RANKS} ranks, with those of all nodes")
            return self._begin(success, SizeCaches(len(added)), AddGroups(added), AwaitApiServers())
        groups = self._fleet.desired.groups.items()
        surplus = [number for number, spec in groups if spec.plans[0].local_rank >= command.ranks]
        self._check_backup(surplus, command.force)
        removals = (RemoveGroup(group, command.force) for group in reversed(surplus))
        return self._begin(success, *removals, AwaitApiServers())

    def _plans_for(self, ranks: int) -> tuple[RankPlan, ...]:
        fleet, release = self._fleet, self._fleet.desired.model.release
        assert release
        if ranks < 1:
            raise OperationError("a deployment needs at least 1 rank; to end it, send its launcher SIGTERM")
        if fleet.node.layout.numbers is not None:
            raise OperationError(
                "ranks that are planned over several nodes cannot scale; "
                "to add some, join another launcher with --head and without --nnodes"
            )
        if release.asked.prefill:
            raise OperationError(
                "a launcher with both roles cannot scale; use `role`, or join another with --head"
            )
        # The API servers stay as they are, and groups keep their size.
        fixed = {"ports": (), "multi_api_server": False, "port": 0, "min_ready_ranks": None}
        cfg = Config(
            **{**vars(release.asked), **fixed, "dp": ranks, "group_size": fleet.node.plan.group_size}
        )
        return make_plan(cfg, fleet.node.host).ranks

    def _set_role(self, command: control.SetRole) -> Iterator[Action]:
        fleet, success = self._fleet, f"rank {command.rank} is now {command.role}"
        if forward := self._forward(command):
            yield self._begin(success, forward, AwaitApiServers())
            return
        plan = self._own_plan(command.rank)
        spec, process = fleet.desired.groups[plan.group], fleet.observed.ranks[plan.local_rank].process
        plans = tuple(replace(each, role=command.role) if each is plan else each for each in spec.plans)
        has_cache_manager = process and process.announcement and process.announcement.kv_peer
        if fleet.cfg.is_external or (command.role != "mixed" and not has_cache_manager):
            self._check_backup([plan.group], command.force)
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

    def _check_backup(self, leaving: Collection[int], force: bool) -> None:
        serving = self._fleet.ready_groups.intersection(leaving)
        if serving and not force and self._fleet.backup_for(leaving) != "ready":
            raise OperationError(no_backup_error(self._fleet.label(max(serving))))
