"""Random schedules of faults and overlapping commands. Hypothesis shrinks a failing one to a short case.

Every run plays the same schedules. NEW_SCHEDULES=10000 plays that many others instead.
"""

import math
import os
import signal

from hypothesis import example, given, note, settings
from hypothesis import strategies as st

from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.counters import GAUGES, Column
from fastdeploy_dp.launcher import events
from fastdeploy_dp.launcher.cluster.discovery import SILENCE_LIMIT
from tests.simulation.processes import FakeRank, true_token
from tests.simulation.world import LAYOUTS, World

NEW_SCHEDULES = int(os.environ.get("NEW_SCHEDULES", "0"))
SCHEDULES = NEW_SCHEDULES or 1000
SMALL = st.integers(0, 5)
MOVES = {
    "request": st.tuples(st.integers(1, 30), st.integers(0, 1)),
    "disconnect": st.tuples(SMALL),
    "kill": st.tuples(SMALL),
    "kill_all": st.tuples(),
    "crash": st.tuples(SMALL),
    "send_poison": st.tuples(st.sampled_from([0, 3, 11]), st.integers(0, 1)),
    "slow_down": st.tuples(SMALL),
    "freeze": st.tuples(SMALL),
    "kill_api_server": st.tuples(SMALL, st.booleans()),
    "break_starts": st.tuples(SMALL, st.sampled_from([1, 6])),
    "delay_messages": st.tuples(st.sampled_from([0.01, 0.3, 0.8])),
    "partition": st.tuples(st.sampled_from([1, 5])),
    "restart": st.tuples(SMALL, st.booleans()),
    "roll": st.tuples(
        st.sampled_from(["old", "new", "newer", "absent", "broken", "broken on one"]), st.booleans()
    ),
    "roll_setting": st.tuples(SMALL, st.integers(1, 2), st.booleans()),
    "scale": st.tuples(st.integers(1, 4), st.booleans(), SMALL),
    "set_role": st.tuples(SMALL, st.sampled_from(["mixed", "prefill", "decode"])),
    "replace_controller": st.tuples(SMALL),
    "set_enabled": st.tuples(SMALL, st.booleans(), st.booleans()),
    "upgrade": st.tuples(SMALL),
    "edit_and_reload": st.tuples(
        st.sampled_from(["old", "new", "broken"]), st.integers(1, 3), st.integers(0, 2)
    ),
}
MOVE = st.one_of(st.tuples(st.just(name), arguments) for name, arguments in MOVES.items())
MODEL_IS_GONE = "the model that began this answer is gone; send it again"
PROBE = [0]  # its prompt; a slow rank gets one from time to time
PAUSE = st.sampled_from([0.0, 0.1, 0.4, 1.5])


class CheckedWorld(World):
    def __init__(self, layout, seed):
        # The harm that has been done, which alone can excuse a failure.
        self.harmed_servers = set()
        self.failed_starts = []  # the FakeRank, and when
        self.partitions = []  # from when to when
        self.harmed_trials = set()  # the clients that were on trial when a rank was harmed
        super().__init__(layout, seed)
        self.start_faults += [
            lambda rank: rank.release.asked.model == "broken",
            lambda rank: rank.release.version == "broken on one" and rank.plan.rank == 1,
        ]

    def fails_to_start(self, rank):
        if fails := super().fails_to_start(rank):
            self.failed_starts.append((rank, self.timeline.now))
        return fails

    # The moves. A number picks one of whatever exists at the time.

    def disconnect(self, which):
        if self.clients:
            self.clients[which % len(self.clients)].disconnect()

    def kill(self, which):
        if self.ranks:
            self._end(self.ranks[which % len(self.ranks)], "SIGKILL")

    def kill_all(self):
        for rank in self.ranks:
            self._end(rank, "SIGKILL")

    def crash(self, which):
        """As a request could make it."""
        if self.ranks:
            self._end(self.ranks[which % len(self.ranks)], "SIGABRT")

    def _end(self, rank, signal):
        self._note_harm(rank)
        rank.die(f"was killed by {signal}")

    def _note_harm(self, rank):
        # If it comes during a suspect's trial, nothing tells it from the suspect's own doing.
        if any(each.counters[..., Column.TRIAL_SINCE].any() for each in self.launchers):
            self.harmed_trials |= {client for client in self.clients if not client.endings}
        if rank.launcher.state.groups[rank.plan.group].phase in ("loading", "loaded"):
            self.failed_starts.append((rank, self.timeline.now))

    def slow_down(self, which):
        if self.ranks:
            self.ranks[which % len(self.ranks)].slowdown = 4

    def send_poison(self, position, server):
        if client := self.request(12, server):
            self.poison[client.prompt[0]] = position

    def freeze(self, which):
        if self.ranks:
            rank = self.ranks[which % len(self.ranks)]
            self._note_harm(rank)
            rank.frozen = True

    def kill_api_server(self, which, only_freeze):
        server = self.api_servers[which % len(self.api_servers)]
        self.harmed_servers.add(server)
        server.frozen = True
        if not only_freeze:
            server.die()

    def break_starts(self, number, seconds):
        end = self.timeline.now + seconds
        self.start_faults.append(lambda rank: rank.plan.rank == number and self.timeline.now < end)

    def delay_messages(self, seconds):
        self.timeline.max_lag = seconds

    def partition(self, seconds):
        for worker in self.launchers[1:]:
            self.partitions.append((self.timeline.now, self.timeline.now + seconds + SILENCE_LIMIT))
            worker.is_cut_off = True
            self.timeline.after(seconds, worker.reconnect)

    def restart(self, rank, force):
        self.send(control.Restart(rank, force))

    def roll(self, model, force):
        self.send(control.RollingRestart({"model": model}, force))

    def roll_setting(self, which, value, force):
        self.send(
            control.RollingRestart({"max_num_seqs": value}, force),
            self.launchers[which % len(self.launchers)],
        )

    def scale(self, ranks, force, which):
        self.send(control.Scale(ranks, force), self.launchers[which % len(self.launchers)])

    def set_role(self, rank, role):
        self.send(control.SetRole(rank, role))

    def set_enabled(self, rank, enabled, force):
        self.send(control.SetEnabled(rank, enabled, force))

    def upgrade(self, which):
        self.send(control.Upgrade(), self.launchers[which % len(self.launchers)])

    def edit_and_reload(self, model, dp, others):
        if self.head.cfg.models:
            first = {"model": model, "served_model_name": "old", "dp": dp}
            self.send_reload(models=[first, *({"model": name} for name in ("second", "broken")[:others])])
        else:
            self.send_reload(model=model, **{"dp": dp} if others and not self.head.cfg.prefill else {})

    def replace_controller(self, which):
        self.launchers[which % len(self.launchers)].replace_controller()

    # Invariants that hold at every moment.

    def on_publish(self, launcher, before, after):
        numbers = [member.rank for member in after.members]
        assert len(set(numbers)) == len(numbers), "two ranks have one number"
        if not before or launcher.fleet.view:
            return  # its head may have given the numbers to other ranks during a partition
        earlier = {(m.id.node, m.id.slot): m.rank for m in before.members if m.id}
        for member in (member for member in after.members if member.id):
            assert earlier.get((member.id.node, member.id.slot), member.rank) == member.rank, "renumbered"

    def on_stop(self, launcher, process):
        """Nothing takes down the last ready rank, unless it was forced."""
        if launcher is not self.head or not isinstance(process, FakeRank):
            return  # a worker acts on news of the head that may be old
        fleet, group = launcher.fleet, launcher.state.groups[process.plan.group]
        was_serving = any(m.announcement and m.group == group.number for m in launcher.membership.members)
        is_forced = any(part.force for parts in fleet.reports_of(group.model).values() for part in parts)
        if was_serving and group.has_drained and not is_forced:
            assert fleet.ready_ranks_of(group.model), "the last ready rank is stopped"

    def on_answer(self, launcher, command, reply):
        """A failure has a cause."""
        if isinstance(reply, control.Failed):
            assert "the command failed" not in reply.message
            assert "exited with" not in reply.message or self.failed_starts
            assert "gone silent" not in reply.message or self.partitions

    # Invariants that hold once the faults have ended.

    def check_end(self):
        self.timeline.max_lag = 0.01
        self.wait_until(
            lambda: not any(each.is_cut_off or each.controller.commands for each in self.launchers)
        )
        del self.start_faults[1:]  # the model "broken" stays so
        self._enable_all()
        for _ in range(2):
            self.wait_until(lambda: self._has_settled() or self._has_given_up())
            self.timeline.run(1)  # for the last aborts, and for a worker to hear that it must catch up
        for client in self.clients:
            assert len(client.endings) == 1
            assert client.tokens == [
                true_token(client.version, client.prompt, n) for n in range(len(client.tokens))
            ]
            assert client.endings != ["complete"] or len(client.tokens) == client.max_tokens
        if self._has_given_up():
            return
        for client in self.clients:
            assert self._is_excused(client), f"request {client.prompt[0]}: {client.endings[0]}"
        assert all(len(launcher.answers[command_id]) == 1 for launcher, command_id in self.commands)
        prompts = [request.prompt for rank in self.ranks for request, _ in rank.sequences.values()]
        assert all(prompt == PROBE for prompt in prompts) and not any(rank.leases for rank in self.ranks)
        for launcher in self.launchers:
            self._check_gauges(launcher)
            for model in launcher.state.models.values():
                running = [rank.release.asked for rank in launcher.ranks if rank.plan.model == model.key]
                assert running == [model.release.asked] * model.spec.ranks
        models = self.head.state.models.values()
        assert {rank.release.version for rank in self.ranks} == {model.release.version for model in models}

    def _is_excused(self, client):
        ending = client.endings[0]
        if ending == "its API server has gone":
            return client.server in self.harmed_servers
        if ending == MODEL_IS_GONE:
            return self._was_partitioned(client) or self._could_not_start(client)
        if "ranks crashed while they ran" in ending:
            return client.prompt[0] in self.poison or client in self.harmed_trials or self._met_poison(client)
        return ending in ("complete", "disconnected")

    def _was_partitioned(self, client):
        """The last rank of its model may then have been out of its reach."""
        return any(start <= client.ended_at and client.began_at <= end for start, end in self.partitions)

    def _could_not_start(self, client):
        """Whether a rank of its model failed to start, and was not up again before the request began."""
        for failed, when in self.failed_starts:
            later = (r for r in self.ranks_by_address.values() if r.is_loaded and r.started_at > when)
            mended = min(
                (r.started_at + 1 for r in later if (r.launcher, r.key) == (failed.launcher, failed.key)),
                default=math.inf,
            )
            if (
                failed.release.version == client.version
                and when <= client.ended_at
                and client.began_at <= mended
            ):
                return True
        return False

    def _met_poison(self, client):
        """Two nodes may have to try their suspects on the one rank that still has their model."""
        others = [
            each for each in self.clients if each.prompt[0] in self.poison and each.version == client.version
        ]
        has_changed_model = len({rank.release.version for rank in self.ranks_by_address.values()}) > 1
        return has_changed_model and any(
            each.server.launcher is not client.server.launcher for each in others
        )

    def _check_gauges(self, launcher):
        """All are back at zero, but a rank that is still slow may be marked so."""
        gauges = launcher.counters[..., GAUGES].copy()
        slow = {rank.pid for rank in self.ranks if rank.slowdown > 1}
        gauges[:, [m.rank for m in launcher.membership.members if m.pid in slow], Column.SLOW] = 0
        assert not gauges.any()

    def _enable_all(self):
        def are_enabled():
            disabled = [
                n for n, parts in self.head.fleet.reports.items() if any(p.spec.disabled for p in parts)
            ]
            if disabled and not self.head.controller.commands:
                self.send(control.SetEnabled(self.head.fleet.members_of(disabled[0])[0].rank, True))
            specs = [group.spec for each in self.launchers for group in each.state.groups.values()]
            specs += [
                spec
                for worker in self.head.state.registry.workers.values()
                for spec in worker.group_specs.values()
            ]
            return not any(spec.disabled for spec in specs) or any(
                each.state.is_stopping for each in self.launchers
            )

        self.wait_until(are_enabled)

    def _has_settled(self):
        return self.is_healthy() and all(client.endings for client in self.clients)

    def _has_given_up(self):
        """A launcher may exit, but only because none of its ranks or API servers can start."""
        stopped = [each for each in self.launchers if each.state.stage == "stopped"]
        for launcher in stopped:
            assert any(words in launcher.state.failure.message for words in ("no rank is left", "API server"))
            assert not any(process.alive for process in launcher.processes.values())
        return bool(stopped) and all(client.endings for client in self.clients)

    def check_shutdown(self):
        for launcher in self.launchers:
            launcher.post(events.StopSignalled(signal.SIGTERM))
        self.wait_until(lambda: all(each.state.stage == "stopped" for each in self.launchers))
        assert not any(process.alive for each in self.launchers for process in each.processes.values())


def play(world, schedule):
    for (move, arguments), pause in schedule:
        world.request(12)
        getattr(world, move)(*arguments)
        world.timeline.run(pause)
    world.check_end()
    world.check_shutdown()


@settings(max_examples=SCHEDULES, derandomize=not NEW_SCHEDULES)
@example(layout="every node serves", seed=0, schedule=[(("send_poison", (0, 1)), 0.0)])
@example(  # rank 0 comes up on the old model during its turn, as the only ready rank
    layout="every node serves",
    seed=404,
    schedule=[
        (("partition", (5,)), 1.5),
        (("slow_down", (1,)), 1.5),
        (("kill_api_server", (0, True)), 0.4),
        (("kill_all", ()), 0.1),
        (("edit_and_reload", ("new", 1, 2)), 1.5),
    ],
)
@example(  # a rollout finds most groups restarting, and they then fail with it
    layout="a group spans nodes",
    seed=26,
    schedule=[
        (("kill_all", ()), 0.0),
        (("edit_and_reload", ("broken", 1, 0)), 1.6),
        (("restart", (4, False)), 0.0),
    ],
)
@given(
    layout=st.sampled_from([name for name in LAYOUTS if name != "64 ranks"]),
    seed=st.integers(0, 1000),
    schedule=st.lists(st.tuples(MOVE, PAUSE), min_size=1, max_size=14),
)
def test_no_schedule_loses_a_request_and_the_fleet_converges(layout, seed, schedule):
    world = CheckedWorld(layout, seed)
    try:
        play(world, schedule)
    except AssertionError:
        note("\n".join(world.log))
        raise


@settings(max_examples=SCHEDULES // 10 + 1, derandomize=not NEW_SCHEDULES)
@given(
    layout=st.sampled_from(["one rank", "three ranks", "two groups", "prefill and decode", "two nodes"]),
    seed=st.integers(0, 1000),
    position=st.sampled_from([0, 3, 11]),
    innocents=st.tuples(st.integers(0, 12), st.integers(0, 12)),
)
def test_a_poison_request_among_innocent_ones_costs_three_crashes(layout, seed, position, innocents):
    world = CheckedWorld(layout, seed)
    for number in range(innocents[0]):
        world.request(12, number)
    world.send_poison(position, 0)
    poison = world.clients[-1]
    for number in range(innocents[1]):
        world.request(12, number)
        world.timeline.run(0.3)
    world.check_end()
    assert [client for client in world.clients if client.endings != ["complete"]] == [poison]
    assert world.poison_crashes[poison.prompt[0]] == 3
