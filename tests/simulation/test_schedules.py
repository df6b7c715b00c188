"""Random schedules of faults and commands. Hypothesis shrinks a failing one to a short case."""

import os

from hypothesis import example, given, note, settings
from hypothesis import strategies as st

from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.counters import GAUGES, Column
from fastdeploy_dp.launcher import events
from tests.simulation.processes import FakeRank, true_token
from tests.simulation.world import LAYOUTS, World

SCHEDULES = int(os.environ.get("SCHEDULES", "1000"))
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
    "roll": st.tuples(st.sampled_from(["old", "new", "broken", "broken on one"]), st.booleans()),
    "scale": st.tuples(st.integers(1, 4), st.booleans(), SMALL),
    "set_role": st.tuples(SMALL, st.sampled_from(["mixed", "prefill", "decode"])),
    "copy_states": st.tuples(),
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
        self.excuses = {"complete", "disconnected"}
        self.has_harmed_a_trial = False
        super().__init__(layout, seed)
        self.start_faults += [
            lambda rank: rank.release.asked.model == "broken",
            lambda rank: rank.release.version == "broken on one" and rank.plan.rank == 1,
        ]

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
        self._note_excuses(rank)
        rank.die(f"was killed by {signal}")

    def _note_excuses(self, rank):
        """For harm to this rank."""
        # If it comes during a suspect's trial, nothing tells it from the suspect's own doing.
        self.has_harmed_a_trial |= any(
            each.counters[..., Column.TRIAL_SINCE].any() for each in self.launchers
        )
        if rank.launcher.fleet.observed.groups[rank.plan.group].phase in ("loading", "loaded"):
            self.excuses.add(MODEL_IS_GONE)  # a rollout does not wait for a model that fails to start

    def slow_down(self, which):
        if self.ranks:
            self.ranks[which % len(self.ranks)].slowdown = 4

    def send_poison(self, position, server):
        if client := self.request(12, server):
            self.poison[client.prompt[0]] = position

    def freeze(self, which):
        if self.ranks:
            rank = self.ranks[which % len(self.ranks)]
            self._note_excuses(rank)
            rank.frozen = True

    def kill_api_server(self, which, only_freeze):
        server = self.api_servers[which % len(self.api_servers)]
        self.excuses.add("its API server has gone")
        server.frozen = True
        if not only_freeze:
            server.die()

    def break_starts(self, number, seconds):
        end = self.timeline.now + seconds
        self.excuses.add(MODEL_IS_GONE)
        self.start_faults.append(lambda rank: rank.plan.rank == number and self.timeline.now < end)

    def delay_messages(self, seconds):
        self.timeline.max_lag = seconds

    def partition(self, seconds):
        for worker in self.launchers[1:]:
            self.excuses.add(MODEL_IS_GONE)
            worker.is_cut_off = True
            self.timeline.after(seconds, worker.reconnect)

    def restart(self, rank, force):
        self.send(control.Restart(rank, force))

    def roll(self, model, force):
        self.send(control.RollingRestart({"model": model}, force))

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
            if others == 2:
                self.excuses.add(MODEL_IS_GONE)  # for the requests that wait for the model that fails
            first = {"model": model, "served_model_name": "old", "dp": dp}
            self.send_reload(models=[first, *({"model": name} for name in ("second", "broken")[:others])])
        else:
            self.send_reload(model=model, **{"dp": dp} if others and not self.head.cfg.prefill else {})

    def copy_states(self):
        for launcher in self.launchers:
            launcher.copy_states()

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
        """No command takes down the last ready rank, unless it was forced."""
        if launcher is not self.launchers[0] or not isinstance(process, FakeRank):
            return  # a worker decides on news of the head that may be old
        fleet, group = launcher.fleet, process.plan.group
        operation, observed = fleet.operation, fleet.observed
        if not operation or getattr(operation.command, "force", False) or fleet.is_stopping:
            return
        serving = [m for m in launcher.membership.members if m.announcement]
        is_planned = not observed.groups[group].crash and not observed.groups[group].part
        is_planned &= not fleet.desired.models[process.plan.model].is_leaving
        if is_planned and any(member.group == group for member in serving):
            # A crash that is found in this very round has come too late for the decision.
            crashed = {number for number, status in observed.groups.items() if status.crash}
            just_crashed = crashed & {member.group for member in serving}
            numbers = fleet.groups_of(process.plan.model).keys() - {group}
            others = ["ready" if n in just_crashed else observed.groups[n].phase for n in numbers]
            others += [member.state for member in observed.registry.members()]
            assert "ready" in others, f"{operation.command} stops the last ready rank"

    # Invariants that hold once the faults have ended.

    def check_end(self):
        self.timeline.max_lag = 0.01
        self.wait_until(
            lambda: not any(each.is_cut_off or each.fleet.desired.operations for each in self.launchers)
        )
        self.start_faults.clear()
        self._restart_refused_workers()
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
            if "ranks crashed while they ran" in client.endings[0]:
                assert client.prompt[0] in self.poison or self.has_harmed_a_trial or self._trials_may_meet()
            else:
                assert client.endings[0] in self.excuses
        assert all(len(launcher.answers[command_id]) == 1 for launcher, command_id in self.commands)
        prompts = [request.prompt for rank in self.ranks for request, _ in rank.sequences.values()]
        assert all(prompt == PROBE for prompt in prompts) and not any(rank.leases for rank in self.ranks)
        for launcher in self.launchers:
            self._check_gauges(launcher)
            specs = launcher.fleet.desired.groups.values()
            wanted = {plan.local_rank: spec.wanted_release for spec in specs for plan in spec.plans}
            assert {rank.plan.local_rank: rank.release for rank in launcher.ranks} == wanted
        if not any("The rollback has stopped" in line for line in self.log):
            assert {rank.release.version for rank in self.ranks} == {
                model.release.version for model in self.head.fleet.desired.models.values()
            }

    def _trials_may_meet(self):
        """Two nodes may have to try their suspects on the one rank that still has the old model."""
        has_rolled = any("prepared the model" in line for line in self.log)
        return self.head.cfg.serve_api and self.poison and has_rolled

    def _check_gauges(self, launcher):
        """All are back at zero, but a rank that is still slow may be marked so."""
        gauges = launcher.counters[..., GAUGES].copy()
        slow = {rank.pid for rank in self.ranks if rank.slowdown > 1}
        gauges[:, [m.rank for m in launcher.membership.members if m.pid in slow], Column.SLOW] = 0
        assert not gauges.any()

    def _restart_refused_workers(self):
        """One that was out of reach when a change of model began is refused, and its operator must act."""
        if not any("has gone silent" in line for line in self.log):
            return
        self.timeline.run(3)  # for each to report, and to hear the reply
        for index, worker in enumerate(self.launchers[1:], 1):
            if "give both the same --model" in (worker.fleet.observed.head.trouble or ""):
                self.restart_worker(index, self.head.fleet.desired.model.cfg.model)

    def _enable_all(self):
        def are_enabled():
            disabled = [m.rank for m in self.head.fleet.members if m.state == "disabled"]
            if disabled and not self.head.fleet.operation:
                self.send(control.SetEnabled(disabled[0], True))
            has_news = any(
                spec.disabled for each in self.launchers for spec in each.fleet.desired.groups.values()
            )
            return not has_news or any(each.fleet.is_stopping for each in self.launchers)

        self.wait_until(are_enabled)

    def _has_settled(self):
        return self.is_healthy() and all(client.endings for client in self.clients)

    def _has_given_up(self):
        """A launcher may exit, but only because none of its ranks or API servers can start."""
        stopped = [each for each in self.launchers if each.fleet.observed.stage == "stopped"]
        for launcher in stopped:
            assert any(
                words in launcher.fleet.observed.failure.message
                for words in ("no rank is left", "API server")
            )
            assert not any(process.alive for process in launcher.processes.values())
        return bool(stopped) and all(client.endings for client in self.clients)

    def check_shutdown(self):
        for launcher in self.launchers:
            launcher.post(events.StopSignalled(urgent=False))
        self.wait_until(lambda: all(each.fleet.observed.stage == "stopped" for each in self.launchers))
        assert not any(process.alive for each in self.launchers for process in each.processes.values())


def play(world, schedule):
    for (move, arguments), pause in schedule:
        world.request(12)
        getattr(world, move)(*arguments)
        world.timeline.run(pause)
    world.check_end()
    world.check_shutdown()


@settings(max_examples=SCHEDULES)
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


@settings(max_examples=SCHEDULES // 10)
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
