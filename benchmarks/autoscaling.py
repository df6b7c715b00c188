"""The real autoscaler on a made-up day, with no model, process or network.

Requests arrive at random, hold one of a rank's places for a random time, and wait in order of arrival.
"""

import heapq
import math
import random
from collections import deque
from itertools import pairwise

from benchmarks.rig import Verdicts
from fastdeploy_dp import Config
from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.plan import Host, make_plan
from fastdeploy_dp.ipc.cluster import GroupSpec
from fastdeploy_dp.ipc.control import Demand, GatewayHeartbeat
from fastdeploy_dp.launcher import autoscaler
from fastdeploy_dp.launcher.context import Context
from fastdeploy_dp.launcher.network import layout_of
from fastdeploy_dp.launcher.state import Group, Node, Process, Slot, initial_state

DAY, START_SECONDS, PLACES, MEAN_SECONDS = 86_400, 120, 32, 10
CFG = Config(dp=8, min_dp=1, device="cpu")
HOST = Host("host", tuple(map(str, range(8))), 8, 1 << 40)


def ranks_worth_of_load(now):
    """From 0.4 at night to about 6, with a peak before noon and one in the afternoon."""
    peaks = (
        height * math.exp(-(((now / 3600 - hour) / width) ** 2))
        for hour, height, width in ((10, 5, 2.5), (16, 5.5, 3))
    )
    return 0.4 + sum(peaks)


def arrivals(seed):
    chance, now = random.Random(seed), 0.0
    while (now := now + chance.expovariate(ranks_worth_of_load(now) * PLACES / MEAN_SECONDS)) < DAY:
        yield now, chance.expovariate(1 / MEAN_SECONDS)


class Ranks:
    """Stands in for the launcher's other rules."""

    def __init__(self):
        plan = make_plan(CFG, HOST)
        node = Node("node", HOST, plan, layout_of(CFG, plan), False, ())
        self.state = state = initial_state(node, None, CFG, Credentials(), None, 0.0)
        state.model.planned, state.api_processes[0] = (), Process(0, 0, None)
        for rank in plan.ranks:
            spec, phase = GroupSpec(idle=rank.is_elastic), "waiting" if rank.is_elastic else "ready"
            release = state.model.rollout.release.id
            state.groups[rank.group] = Group(
                (rank,), spec, release, phase=phase, lacks_devices=rank.is_elastic
            )
            state.slots[rank.local_rank] = Slot()
        self._context, self.seconds, self.starts = Context(state), 0, 0

    def step(self, now, demand):
        """Returns the number of ready ranks."""
        c, groups = self._context, self.state.groups.values()
        c.now, c.is_dirty, c.effects = now, True, []
        self.state.api_processes[0].gateway_heartbeat = GatewayHeartbeat(0, 0, [], [], True, {0: demand})
        while c.is_dirty:
            c.is_dirty = False
            autoscaler.converge(c)
        for group in groups:
            if group.phase == "waiting" and not (group.spec.idle or group.lacks_devices):
                group.phase, group.deadline, self.starts = "loading", now + START_SECONDS, self.starts + 1
            elif group.phase == "loading" and now >= group.deadline:
                group.phase, group.ready_at = "ready", now
            elif group.phase == "ready" and group.spec.idle:  # until its longest request has ended
                group.phase, group.deadline = "draining", now + MEAN_SECONDS * math.log(PLACES)
            elif group.phase == "draining" and now >= group.deadline:
                group.phase = "waiting"
        self.seconds += sum(group.phase != "waiting" for group in groups)
        return sum(group.phase == "ready" for group in groups)


def play(requests, ready_ranks):
    """The share of requests that meet the target. `ready_ranks(now, demand)` is asked each second."""
    coming, waiting, ends, late = deque(requests), deque(), [], 0
    for tick in range(10 * DAY):
        now = tick / 10
        while coming and coming[0][0] <= now:
            waiting.append(coming.popleft())
        while ends and ends[0] <= now:
            heapq.heappop(ends)
        if tick % 10 == 0:
            places = PLACES * ready_ranks(
                now, Demand(len(ends), len(waiting), now - waiting[0][0] if waiting else 0)
            )
        while waiting and len(ends) < places:
            arrived, seconds = waiting.popleft()
            late += now - arrived > CFG.target_queue_time
            heapq.heappush(ends, now + seconds)
    return 1 - late / len(requests)


def best_in_hindsight(requests):
    """The rank-seconds of the least margin over the true load that meets the target, if starts are timely."""

    def schedule(margin):
        loads = (PLACES * ranks_worth_of_load(second) for second in range(DAY))
        return [math.ceil((load + margin * math.sqrt(load)) / PLACES) for load in loads]

    low, high = 0.0, 3.0
    for _ in range(7):
        ranks = schedule(middle := (low + high) / 2)
        is_met = play(requests, lambda now, _, ranks=ranks: ranks[int(now)]) >= 0.99
        low, high = (low, middle) if is_met else (middle, high)
    ranks = schedule(high)
    return sum(ranks) + START_SECONDS * sum(max(b - a, 0) for a, b in pairwise(ranks))


def main():
    verdicts = Verdicts()
    for seed in range(3):
        requests, ranks = list(arrivals(seed)), Ranks()
        share, ratio = play(requests, ranks.step), ranks.seconds / best_in_hindsight(requests)
        verdicts.check(
            share >= 0.99, f"{share:.2%} of {len(requests)} requests meet the target; at least 99%"
        )
        verdicts.check(
            ratio <= 1.3, f"{ratio:.2f}x the best rank-hours, with {ranks.starts} starts; at most 1.3"
        )
    verdicts.exit()


if __name__ == "__main__":
    main()
