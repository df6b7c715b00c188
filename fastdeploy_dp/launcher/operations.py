"""Restarting and scaling while requests are being served. At a head, restarts cover all launchers."""

import asyncio
import signal
from collections.abc import Awaitable
from dataclasses import replace

from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.plan import Plan, make_plan
from fastdeploy_dp.config.settings import ROLLING_SETTINGS, Config, flag
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc import control
from fastdeploy_dp.launcher.errands import Say, ask
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.group import Group, StartFailure
from fastdeploy_dp.launcher.guests import Guest
from fastdeploy_dp.launcher.node import Node
from fastdeploy_dp.launcher.release import Release, fetch, make_release, resized
from fastdeploy_dp.launcher.turnover import drain_group, replace_group
from fastdeploy_dp.launcher.units import Unit, Units


class Operations:
    def __init__(self, node: Node, fleet: Fleet, host: Host, plan: Plan, release: Release) -> None:
        self._node = node
        self._fleet = fleet
        self._units = Units(fleet, joined=node.joined)
        self._host = host
        self._plan = plan
        self._release = release
        self._revision = release  # what a rolling restart is changing to

    async def run(self, command: control.Command, say: Say) -> str:
        """Returns what it did, or raises a UserError."""
        match command:
            case control.InjectFault():
                return await self._harm(command, say)
            case control.Restart():
                unit = self._units.of_rank(command.rank)
                self._units.check_cover([unit.number], command.force)
                if failure := await self._renew(unit, say, revised=False):
                    raise OperationError(f"{failure.summary}; the launcher keeps trying{failure.log_tail}")
                return f"restarted {unit}"
            case control.RollingRestart():
                return await self._roll(command, say)
            case control.Scale():
                return await self._scale(command, say)
            case control.SetRole():
                return await self._set_role(command, say)
            case control.PrepareRelease():
                self._revision = await self._revised(command.settings)
                return f"prepared model {self._revision.version}"
            case control.RestartGroup():
                unit = self._units.of_rank(command.rank)
                if failure := await self._renew(unit, say, revised=command.use_prepared):
                    raise OperationError(failure.summary + failure.log_tail)
                return f"restarted {unit} for the head"
            case control.CommitRelease():
                if self._revision.name != self._release.name:
                    # Earlier names stay valid, or clients that have not heard of the change would fail.
                    self._fleet.names = list(dict.fromkeys([self._revision.name, *self._fleet.names]))
                self._release = self._revision
                return "the rolling restart is complete"
        raise OperationError(f"{type(command).__name__} is no operation")

    async def _harm(self, command: control.InjectFault, say: Say) -> str:
        if found := self._fleet.roster.find(command.rank):
            await self._ask(found[0], control.InjectFault(found[1], command.how), say)
        else:
            group, rank = self._units.own_rank(command.rank)
            if rank.child is None or group.state != "ready":
                raise OperationError(f"rank {command.rank} is {group.state}; choose a ready one")
            rank.child.send_signal(signal.SIGKILL if command.how == "kill" else signal.SIGSTOP)
        return f"drill: {command.how} rank {command.rank}"

    async def _roll(self, command: control.RollingRestart, say: Say) -> str:
        fleet, old = self._fleet, self._release
        if command.settings and self._node.joined and any(group.span for group in fleet.groups):
            raise OperationError("this node shares a group with others; run this on the head")
        guests = list(fleet.roster.guests.values())
        # Those that are down go first: they cost no capacity, and may come back to cover for the others.
        ready = self._units.ready()
        units = sorted(self._units.within_reach(), key=lambda unit: unit.number in ready)
        self._units.check_cover([unit.number for unit in units[-1:]], command.force)
        new = await self._prepare(guests, command.settings, say)
        if new.version != old.version:
            fleet.changing_model = True
            fleet.spare_models = {release.version: str(release.folder) for release in (old, new)}
        try:
            await self._renew_in_turn(units, say)
            await self.run(control.CommitRelease(), say)
            await asyncio.gather(*(self._keep_revision(guest, say) for guest in guests))
        finally:
            if fleet.changing_model:
                fleet.changing_model, fleet.spare_models = False, {}
            self._node.changed()
        await self._node.until(lambda: fleet.acknowledged)
        which = "all ranks within reach" if fleet.roster.vacancies else "all ranks"
        return f"restarted {which}; {fleet.ready_ranks} of {len(fleet.members)} are ready"

    async def _prepare(self, guests: list[Guest], settings: dict[str, str], say: Say) -> Release:
        """Has every launcher fetch and check the model before any rank is touched."""
        self._revision = await self._revised(settings)
        asked = (self._ask(guest, control.PrepareRelease(settings), say) for guest in guests)
        for guest, outcome in zip(guests, await asyncio.gather(*asked, return_exceptions=True), strict=True):
            if isinstance(outcome, BaseException):
                raise outcome
            if self._fleet.groups and not outcome.endswith(f" {self._revision.version}"):
                raise OperationError(
                    f"{guest} {outcome}, but the head {self._revision.version}; "
                    "give both the same files, and pass --max-model-len"
                )
        return self._revision

    async def _keep_revision(self, guest: Guest, say: Say) -> None:
        try:
            await self._ask(guest, control.CommitRelease(), say)
        except OperationError as error:
            say(str(error))  # its ranks already run the revision, so there is nothing to undo

    async def _renew_in_turn(self, units: list[Unit], say: Say) -> None:
        for count, unit in enumerate(units, 1):
            was_ready = unit.number in self._units.ready()
            failure = await self._renew(unit, say, revised=True)
            if failure and was_ready:
                say(f"{failure.summary}; rolling back")
                for changed in reversed(units[:count]):
                    await self._renew(changed, say, revised=False)
                raise OperationError(f"{failure.summary}; rolled back{failure.log_tail}")
        if not self._fleet.ready_ranks:
            for unit in units:
                await self._renew(unit, say, revised=False)
            raise OperationError("no rank came up; rolled back. See `status` for each rank's error")

    async def _renew(self, unit: Unit, say: Say, *, revised: bool) -> StartFailure | None:
        """Replaces all parts of a group at once."""

        async def elsewhere(guest: Guest, rank: int) -> StartFailure | None:
            try:
                await self._ask(guest, control.RestartGroup(rank, revised), say)
            except OperationError as error:
                summary, newline, log_tail = str(error).partition("\n")
                return StartFailure(summary, newline + log_tail)
            return None

        work: list[Awaitable[StartFailure | None]] = [elsewhere(*place) for place in unit.elsewhere]
        if unit.own:
            release = self._revision if revised else self._release
            work.append(replace_group(self._node, self._fleet, unit.own, release, say))
        failures = filter(None, await asyncio.gather(*work))
        return max(failures, key=lambda failure: bool(failure.log_tail), default=None)

    async def _scale(self, command: control.Scale, say: Say) -> str:
        fleet, count = self._fleet, len(self._fleet.ranks)
        plan = self._plan_for(command.ranks)
        if command.ranks > count:
            added = plan.ranks[count:]
            release = resized(self._release, plan, self._host.free_memory)
            say(f"starting {len(added)} more")
            groups = fleet.add(added, release)
            await self._node.until(lambda: all(group.settled for group in groups))
            if failure := next((group.start_failure for group in groups if group.start_failure), None):
                await self._retire(groups, say)
                raise OperationError(f"{failure.summary}; staying at {count} ranks{failure.log_tail}")
            self._release = release
        else:
            surplus = [group for group in fleet.groups if group.ranks[0].plan.rank >= command.ranks]
            self._units.check_cover([group.ranks[0].plan.group for group in surplus], command.force)
            await self._retire(surplus, say)
        self._plan = replace(self._plan, ranks=plan.ranks)
        await self._node.until(lambda: fleet.acknowledged)
        return f"scaled from {count} to {command.ranks} ranks"

    async def _set_role(self, command: control.SetRole, say: Say) -> str:
        """To the built-in engine a role only says what API servers send, if the rank has a cache manager."""
        if found := self._fleet.roster.find(command.rank):
            await self._ask(found[0], control.SetRole(found[1], command.role, command.force), say)
        else:
            group, rank = self._units.own_rank(command.rank)
            lacks_manager = command.role != "mixed" and not (rank.announcement and rank.announcement.kv_peer)
            restarts = lacks_manager or group.release.rank_cfg.is_external
            if restarts:
                self._units.check_cover([rank.plan.group], command.force)
            rank.plan = replace(rank.plan, role=command.role)
            if restarts and (
                failure := await replace_group(self._node, self._fleet, group, group.release, say)
            ):
                raise OperationError(f"{failure.summary}; the launcher keeps trying{failure.log_tail}")
        self._node.changed()
        await self._node.until(lambda: self._fleet.acknowledged)
        return f"rank {command.rank} is now {command.role}"

    def _plan_for(self, ranks: int) -> Plan:
        if ranks < 1:
            raise OperationError("a deployment needs at least 1 rank; to end it, send its launcher SIGTERM")
        if self._fleet.layout.numbers is not None:
            raise OperationError(
                "ranks that are planned over several nodes cannot scale; "
                "to add some, join another launcher with --head and without --nnodes"
            )
        if self._release.asked.prefill:
            raise OperationError(
                "a launcher with both roles cannot scale; use `role`, or join another with --head"
            )
        # API servers stay as they are, and groups keep their size.
        fixed = {"ports": (), "multi_api_server": False, "port": 0, "min_ready_ranks": None}
        size = len(self._fleet.groups[0].ranks)
        return make_plan(
            Config(**{**vars(self._release.asked), **fixed, "dp": ranks, "group_size": size}), self._host
        )

    async def _revised(self, settings: dict[str, str]) -> Release:
        if fixed := [flag(name) for name in settings if name not in ROLLING_SETTINGS]:
            raise OperationError(f"{', '.join(fixed)} cannot change in a rolling restart; start anew")
        old = self._release
        if not self._fleet.groups:
            if settings:
                raise OperationError("a pool's settings cannot change in a rolling restart; start anew")
            return old
        reset = {"revision": "main"} if "model" in settings else {}
        cfg = Config(**{**vars(old.asked), **reset, **settings})
        # The hub is asked again only on request; a local folder is always checked again.
        folder = await fetch(self._node, cfg if settings.keys() & {"model", "revision"} else old.rank_cfg)
        return await asyncio.to_thread(make_release, cfg, folder, self._plan, self._host.free_memory)

    async def _ask(self, guest: Guest, command: control.Command, say: Say) -> str:
        return await ask(self._node, self._fleet.roster, guest, command, say)

    async def _retire(self, groups: list[Group], say: Say) -> None:
        for group in reversed(groups):
            await drain_group(self._node, self._fleet, group, self._release, say)
            await self._fleet.remove(group)
