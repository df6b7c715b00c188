"""Restarting and scaling while requests are being served."""

import signal
from collections.abc import Callable
from dataclasses import replace

from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.plan import Plan, make_plan
from fastdeploy_dp.config.settings import ROLLING_SETTINGS, Config, flag
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.control import Harm, Restart, RollingRestart, Scale, SetRole
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.group import Group, StartFailure
from fastdeploy_dp.launcher.node import Node
from fastdeploy_dp.launcher.rank import Rank
from fastdeploy_dp.launcher.release import Release, fetch, make_release, resized

# Requests get this long to finish where they are. Moving the rest loses nothing, but recomputes them.
FINISH_IN_PLACE = 3.0

Say = Callable[[str], None]


class Operations:
    """Each method returns what it did, or raises a UserError."""

    def __init__(self, node: Node, fleet: Fleet, host: Host, plan: Plan, release: Release) -> None:
        self._node = node
        self._fleet = fleet
        self._host = host
        self._plan = plan
        self._release = release

    def harm(self, command: Harm) -> str:
        group, rank = self._find(command.rank)
        if rank.child is None or group.state != "ready":
            raise OperationError(f"rank {command.rank} is {group.state}; choose a ready one")
        rank.child.send_signal(signal.SIGKILL if command.how == "kill" else signal.SIGSTOP)
        return f"drill: {command.how} rank {command.rank}"

    async def restart(self, command: Restart, say: Say) -> str:
        group, _ = self._find(command.rank)
        self._check_cover([group], command.force)
        if failure := await self._replace(group, self._release, say):
            raise OperationError(f"{failure.summary}; the launcher keeps trying{failure.log_tail}")
        return f"restarted {group}"

    async def roll(self, command: RollingRestart, say: Say) -> str:
        fleet, old = self._fleet, self._release
        # Those that are down go first: they cost no capacity, and may come back to cover for the others.
        groups = sorted(fleet.groups, key=lambda group: group.state == "ready")
        self._check_cover(groups[-1:], command.force)
        new = await self._revised(command.settings)
        fleet.changing_model = new.version != old.version
        try:
            for count, group in enumerate(groups, 1):
                was_ready = group.state == "ready"
                failure = await self._replace(group, new, say)
                if failure and was_ready:
                    say(f"{failure.summary}; rolling back")
                    for changed in reversed(groups[:count]):
                        await self._replace(changed, old, say)
                    raise OperationError(f"{failure.summary}; rolled back{failure.log_tail}")
            if not fleet.ready_ranks:
                for group in groups:
                    await self._replace(group, old, say)
                raise OperationError("no rank came up; rolled back. See `status` for each rank's error")
            self._release = new
            # Earlier names stay valid, or clients that have not heard of the change would fail.
            fleet.names = list(dict.fromkeys([new.name, *fleet.names]))
        finally:
            fleet.changing_model = False
            self._node.changed()
        await self._node.until(lambda: fleet.acknowledged)
        return f"restarted all ranks; {fleet.ready_ranks} of {len(fleet.ranks)} are ready"

    async def scale(self, command: Scale, say: Say) -> str:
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
            self._check_cover(surplus, command.force)
            await self._retire(surplus, say)
        self._plan = replace(self._plan, ranks=plan.ranks)
        await self._node.until(lambda: fleet.acknowledged)
        return f"scaled from {count} to {command.ranks} ranks"

    async def set_role(self, command: SetRole, say: Say) -> str:
        """A role only tells API servers what to send, so a rank that has a cache manager takes it at once."""
        if not self._set_guest_role(command):
            group, rank = self._find(command.rank)
            lacks_manager = command.role != "mixed" and not (rank.announcement and rank.announcement.kv_peer)
            if lacks_manager:
                self._check_cover([group], command.force)
            rank.plan = replace(rank.plan, role=command.role)
            if lacks_manager and (failure := await self._replace(group, group.release, say)):
                raise OperationError(f"{failure.summary}; the launcher keeps trying{failure.log_tail}")
        self._node.changed()
        await self._node.until(lambda: self._fleet.acknowledged)
        return f"rank {command.rank} is now {command.role}"

    def _set_guest_role(self, command: SetRole) -> bool:
        for guest in self._fleet.guests.values():
            for member in guest.report.members:
                if guest.numbers.get(member.rank) == command.rank:
                    if not (member.announcement and member.announcement.kv_peer):
                        raise OperationError(
                            f"rank {command.rank} has no cache manager; change it at its own launcher"
                        )
                    guest.roles[member.rank] = command.role
                    return True
        return False

    def _plan_for(self, ranks: int) -> Plan:
        if ranks < 1:
            raise OperationError("a deployment needs at least 1 rank; to end it, send its launcher SIGTERM")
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
        reset = {"revision": "main"} if "model" in settings else {}
        cfg = Config(**{**vars(old.asked), **reset, **settings})
        # The hub is asked again only on request; a local folder is always checked again.
        source = cfg if settings.keys() & {"model", "revision"} else old.rank_cfg
        return make_release(cfg, await fetch(self._node, source), self._plan, self._host.free_memory)

    def _find(self, number: int) -> tuple[Group, Rank]:
        for group in self._fleet.groups:
            for rank in group.ranks:
                if rank.plan.rank == number:
                    return group, rank
        if any(member.rank == number for member in self._fleet.guest_members):
            raise OperationError(f"rank {number} belongs to a launcher that has joined; run this on its host")
        raise OperationError(f"there is no rank {number}; ranks are 0 to {len(self._fleet.ranks) - 1}")

    def _check_cover(self, leaving: list[Group], force: bool) -> None:
        ready = [group for group in self._fleet.groups if group.state == "ready"]
        if (
            ready
            and not force
            and not self._fleet.has_outside_cover
            and all(group in leaving for group in ready)
        ):
            raise OperationError(
                f"no other rank is ready to cover for {ready[-1]}, so requests would have to wait; "
                "scale up first, or pass --force"
            )

    async def _retire(self, groups: list[Group], say: Say) -> None:
        for group in reversed(groups):
            await self._drain(group, self._release, say)
            await self._fleet.remove(group)

    async def _replace(self, group: Group, release: Release, say: Say) -> StartFailure | None:
        await self._drain(group, release, say)
        await group.stop()
        say(f"starting {group}")
        group.start(release)
        self._node.changed()
        await self._node.until(lambda: group.settled and self._fleet.acknowledged)
        return group.start_failure

    async def _drain(self, group: Group, successor: Release, say: Say) -> None:
        fleet, version = self._fleet, group.release.version
        numbers = {rank.plan.rank for rank in group.ranks}

        def emptied() -> bool:
            return fleet.acknowledged and not any(numbers.intersection(p.busy_ranks) for p in fleet.pulses)

        def can_go() -> bool:
            if group.state == "ready":  # also if it crashed and came back while we waited
                group.advance("draining")
            heirs = (g for g in fleet.groups if g.state == "ready" and g.release.version == version)
            if successor.version == version or any(heirs) or group.start_failure:
                return True
            return fleet.acknowledged and not any(version in p.models_in_use for p in fleet.pulses)

        if group.state == "ready":
            say(f"draining {group}")
        # A stream cannot move to another model, so that model's last rank stays until they have ended.
        # They will: no new one begins, each has a token limit, and a stuck rank is replaced.
        await self._node.until(can_go)
        if group.state == "draining":
            await self._node.until(emptied, FINISH_IN_PLACE)
