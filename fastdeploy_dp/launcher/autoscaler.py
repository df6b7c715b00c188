"""With --min-dp: decides which elastic ranks run, and on which devices. groups.py starts and stops them.

Each elastic rank is a group that is either idle or awake. An awake one may still have to wait for devices.
"""

import dataclasses
import math
from collections import Counter

from msgspec.structs import replace

from fastdeploy_dp.config.plan import usable_pool
from fastdeploy_dp.ipc.control import Demand
from fastdeploy_dp.launcher.context import Context
from fastdeploy_dp.launcher.state import Group, Model, Process, State

# Ranks are added when the others are full, but one is spare only if the others would be no fuller than this.
SPARE_BELOW = 0.8
SHORTEST_STAY = 10.0  # seconds that a rank serves before it yields its devices; at least as long as it loaded


def converge(c: Context) -> None:
    state = c.state
    models = {group.model for group in state.groups.values() if group.plans[0].is_elastic}
    if not models or state.is_stopping:
        return
    for group in (group for group in state.groups.values() if group.phase == "waiting"):
        process = _process(state, group)
        if group.spec.is_off and group.plans[0].device_pool and (process is None or process.gone):
            c.update(group, lacks_devices=True)
        for other in (other for other in state.borrowers(group) if not other.spec.idle):
            _make_idle(c, other, f"makes way for rank {group.plans[0].rank}")
    demands = {key: _demand(state, key) for key in models}
    for key, demand in demands.items():
        _follow_load(c, state.models[key], demand)
    _Devices(c, demands).hand_out()


def _demand(state: State, model: int) -> Demand | None:
    """None if the model has had no request lately."""
    beats = (process.gateway_heartbeat for process in state.api_processes.values() if not process.exit)
    if not (parts := [beat.demand[model] for beat in beats if beat and model in beat.demand]):
        return None
    longest = max(part.longest_wait for part in parts)
    return Demand(sum(part.running for part in parts), sum(part.waiting for part in parts), longest)


def _follow_load(c: Context, model: Model, demand: Demand | None) -> None:
    """Ranks that are still starting count, so a long start does not bring more and more of them."""
    state, cfg = c.state, model.cfg
    own = [group for group in state.groups_of(model.key) if not group.spec.disabled]
    # A model that leaves keeps the ranks that its last requests need.
    own = [group for group in own if model.is_leaving or state.pending(group) != "remove"]
    working = [group for group in own if not (group.spec.idle or group.has_failed)]
    working.sort(key=lambda group: (group.lacks_devices, group.plans[0].replica))
    ready = [group for group in working if group.phase == "ready"]

    # The ranks are full if requests are late, and not just for lack of one that has only now come up.
    newest = max((group.ready_at for group in ready), default=c.now)
    is_full = demand is not None and min(demand.longest_wait, c.now - newest) > cfg.target_queue_time
    if demand and is_full and demand.running:
        model.jobs_per_rank = demand.running / sum(group.phase in ("ready", "draining") for group in own)
    load = (demand.running + demand.waiting) / (model.jobs_per_rank or math.inf) if demand else 0
    # A rolling restart needs a rank to try the new release on, and a second one to cover for the first.
    # Requests for the earlier model version also need a rank of their own.
    versions = {state.release_of(group).version for group in own} & c.fleet.versions_in_use
    versions |= {state.release_of(group).version for group in working}
    needs_two = len(versions) > 1 or any(state.pending(group) in ("restart", "update") for group in ready)
    least = max(cfg.min_dp or 0, 1 if demand or model.rollout.previous else 0, 2 if needs_two else 0)
    wanted = max(least, math.ceil(load) if is_full else 0)

    # One that has made way must give its devices up before it asks again.
    stopped = (group for group in own if group.spec.idle and group.phase == "waiting")
    idle = (group for group in stopped if group.lacks_devices or not group.plans[0].device_pool)
    if len(working) < wanted and (group := min(idle, key=lambda group: group.has_failed, default=None)):
        c.log(f"rank {group.plans[0].rank}{state.of(model)} is needed")
        c.update(group, spec=replace(group.spec, idle=False), needed_at=c.now, has_stopped=False)
        return
    for group in working[: max(least, math.ceil(load / SPARE_BELOW))]:
        group.needed_at = c.now
    for group in (group for group in own if group.plans[0].is_elastic and not group.spec.idle):
        is_wanted = group in working[:wanted] or (group.has_failed and len(working) < wanted)
        has_timed_out = c.now - max(group.needed_at, group.ready_at) > cfg.idle_timeout
        if not is_wanted and (group.lacks_devices or (has_timed_out and _can_stop(state, group))):
            _make_idle(c, group, "is not needed")


def _can_stop(state: State, group: Group) -> bool:
    is_settled = group.phase == "ready" or group.start_failure is not None
    return is_settled and not state.models[group.model].rollout.previous


def _make_idle(c: Context, group: Group, why: str) -> None:
    c.log(f"rank {group.plans[0].rank}{c.state.of(c.state.models[group.model])} {why}")
    c.update(group, spec=replace(group.spec, idle=True))


def _process(state: State, group: Group) -> Process | None:
    return state.slots[group.plans[0].local_rank].process


class _Devices:
    """A model without a rank has the first claim, and then the one whose requests have waited longest."""

    def __init__(self, c: Context, demands: dict[int, Demand | None]) -> None:
        self._c, self._state, self._demands = c, c.state, demands
        self._holders = [group for group in c.state.groups.values() if not group.lacks_devices]
        self._ranks = Counter(group.model for group in self._holders if not group.spec.is_off)

    def hand_out(self) -> None:
        """It makes one change at most. The rules then run again."""
        state, promised = self._state, set[tuple[str, str]]()
        claimants = (
            group for group in state.groups.values() if group.lacks_devices and not group.spec.is_off
        )
        for group in sorted(claimants, key=lambda group: self._claim(group.model), reverse=True):
            plan, size = group.plans[0], len(group.plans[0].devices)
            pool = [each for each in usable_pool(plan, state.plans) if (plan.device, each) not in promised]
            costs = {device: cost for device in pool if (cost := self._cost(group, device))}
            chosen = tuple(sorted(costs, key=costs.__getitem__)[:size])
            if len(chosen) == size and self._take(group, chosen):
                return
            if len(chosen) == size or not self._ranks[group.model]:
                promised.update((plan.device, device) for device in chosen)

    def _take(self, group: Group, devices: tuple[str, ...]) -> bool:
        """False if it can only wait for others to stop."""
        rivals = [other for device in devices for other in self._rivals(group, device)]
        staying = [other for other in rivals if not other.spec.is_off]
        if staying:
            _make_idle(self._c, staying[0], f"makes way for {self._state.models[group.model].names[0]}")
        elif not rivals:
            plan = dataclasses.replace(group.plans[0], devices=devices)
            self._c.update(group, plans=(plan,), lacks_devices=False, placed_at=self._c.now)
        return bool(staying) or not rivals

    def _claim(self, model: int) -> tuple[bool, float]:
        demand = self._demands.get(model)
        return not self._ranks[model], demand.longest_wait if demand else -1.0

    def _users(self, group: Group, device: str) -> list[Group]:
        alike = (other for other in self._holders if other.plans[0].device == group.plans[0].device)
        return [other for other in alike if device in other.plans[0].devices]

    def _rivals(self, group: Group, device: str) -> list[Group]:
        """The elastic ranks that must have ended before the group can use the device."""
        users = (other for other in self._users(group, device) if other.plans[0].device_pool)
        return [other for other in users if other.model != group.model or other.spec.is_off]

    def _cost(self, group: Group, device: str) -> tuple[float, ...] | None:
        """The lowest is that of a free device. None if the group cannot have this one."""
        plan, rivals = group.plans[0], self._rivals(group, device)
        own = sum(other.model == group.model and other not in rivals for other in self._users(group, device))
        staying = [other for other in rivals if not other.spec.is_off]
        # A model that has more ranks than there are cores shares them, as it would without --min-dp.
        if own >= len(self._state.plans_of(group.model)) * len(plan.devices) / len(plan.device_pool):
            return None
        if staying and (group.has_failed or not all(self._must_yield(each, group.model) for each in staying)):
            return None
        needed_at = max((other.needed_at for other in staying), default=0)
        return bool(staying), any(map(self._is_vital, staying)), needed_at, own, len(rivals)

    def _is_vital(self, group: Group) -> bool:
        """Whether its model would have fewer ranks than its minimum without it, or none for its requests."""
        least = self._state.models[group.model].cfg.min_dp or (1 if self._demands[group.model] else 0)
        return self._ranks[group.model] <= least

    def _must_yield(self, group: Group, model: int) -> bool:
        process, (has_no_rank, wait) = _process(self._state, group), self._claim(model)
        stay = max(SHORTEST_STAY, group.ready_at - process.started_at) if process else 0
        if not _can_stop(self._state, group) or self._c.now - max(group.ready_at, group.placed_at) < stay:
            return False
        return has_no_rank or (not self._is_vital(group) and wait > self._claim(group.model)[1])
