"""Random schedules of faults and overlapping commands. A schedule depends only on its layout and its number.

Every run plays the same ones. NEW_SCHEDULES=10000 plays that many others instead. A failure shows a shortened
schedule, which can be added to FOUND.
"""

import itertools
import math
import os
import random
import signal
from dataclasses import replace

import pytest

from fastdeploy_dp.gateway.proxy.placement import MAX_ATTEMPTS
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.cluster import SILENCE_LIMIT
from fastdeploy_dp.ipc.counters import GAUGES, Column, ShareColumn
from fastdeploy_dp.launcher import parent_link
from tests.simulation.engines import ENGINE_ERROR, FAILURES
from tests.simulation.processes import PROBE, FakeRank, true_token
from tests.simulation.world import LAYOUTS, World

NEW_SCHEDULES = int(os.environ.get("NEW_SCHEDULES", "0"))
PARTS = 5  # of each layout's schedules; the quick run plays the first
MAX_LAG = 0.8
SMALL, EITHER, MODES = range(6), (False, True), ("wait", "abort", "keep")
# The choices for each argument of each move.
MOVES = {
    "request": (range(1, 31), (0, 1)),
    "disconnect": (SMALL,),
    "kill": (SMALL,),
    "kill_all": (),
    "crash": (SMALL,),
    "send_poison": ((0, 3, 11), (0, 1)),
    "slow_down": (SMALL,),
    "freeze": (SMALL,),
    "kill_api_server": (SMALL, EITHER),
    "break_starts": (SMALL, (1, 6)),
    "delay_messages": ((0.01, 0.3, MAX_LAG),),
    "partition": ((1, 5),),
    "restart": (SMALL, EITHER),
    "roll": (("old", "new", "newer", "absent", "broken", "broken on one"), EITHER),
    "roll_setting": (SMALL, (1, 2), EITHER),
    "scale": (range(1, 5), EITHER, SMALL),
    "set_role": (SMALL, ("mixed", "prefill", "decode")),
    "replace_controller": (SMALL,),
    "set_enabled": (SMALL, EITHER, EITHER),
    "upgrade": (SMALL,),
    "edit_and_reload": (("old", "new", "broken"), (1, 2, 3), (0, 1, 2)),
    "update_weights": (("good", "good", "good", "bad", "bad_on_one", "absent"), MODES),
    "pause": ((*MODES, None, None),),
    "canary": (("old", "new", "broken"), (1, 2)),
    "decide": (EITHER,),
}
ENGINE_MOVES = MOVES | {"fail_requests": (SMALL, (0.3, 2, 20), list(FAILURES)), "push_weights": ()}
ROLES = "prefill", "decode"
PAUSES = 0.0, 0.1, 0.4, 1.5
SMALL_LAYOUTS = [name for name in LAYOUTS if name != "64 ranks"]
MODEL_IS_GONE = "the model that accepted this request is gone; send it again"


class CheckedWorld(World):
    def __init__(self, layout, seed):
        # The harm that has been done, which alone can excuse a failure.
        self.harmed_servers = set()
        self.failed_starts = []  # the FakeRank, and when
        self.partitions = []  # from when to when
        self.harmed_trials = set()  # the clients that were on trial when a rank was harmed
        self.drained = set()  # the ranks that were stopped as planned, before --drain-timeout
        self.disabled_while_down = []  # the FakeRank, and when. It is not started again for its answers
        self.disabled_unloaded = set()  # the versions of the ranks that were disabled before they had loaded
        self.lost_to_a_change = set()  # the versions that were replaced while they waited for a trainer
        self.had_untried_engine = set()  # the clients that got an error although another could have answered
        self.paired = {}  # by a prefill rank's id and a decode rank's devices: the first decode rank there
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
        if _group_of(rank).phase in ("loading", "loaded"):
            self.failed_starts.append((rank, self.timeline.now))

    def slow_down(self, which):
        if self.ranks:
            self.ranks[which % len(self.ranks)].slowdown = 4

    def fail_requests(self, which, seconds, how):
        if self.ranks:
            engine = self.ranks[which % len(self.ranks)]
            engine.failure, engine.fails_until = how, self.timeline.now + seconds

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

    def update_weights(self, name, mode):
        self.send(control.UpdateWeights("/checkpoint", name, mode, self._first_model))

    def push_weights(self):
        self.send(control.CallEngines(None, "POST", "/update_weights"))

    def pause(self, mode):
        self.send(control.SetPause(mode))

    def canary(self, model, ranks):
        self.send(control.RollingRestart({"model": model}, canary=ranks))

    def decide(self, promotes):
        self.send((control.Promote if promotes else control.RollBack)(name=self._first_model))

    @property
    def _first_model(self):
        return self.head.state.model.names[0]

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
        unloaded = (m for m in self.head.fleet.members if m.rank == rank and m.pid is None and not enabled)
        self.disabled_unloaded |= {member.model_version for member in unloaded}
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
        owners, on_demand = {}, {model.key for model in after.served if model.loads_on_demand}
        for member in (m for m in after.members if m.model in on_demand and m.pid):
            assert owners.setdefault(member.devices, member.model) == member.model, (
                "two models share a device"
            )
        if launcher.state.model.maps_decode_memory:
            prefill, decode = (
                [m for m in after.members if m.announcement and m.role == role] for role in ROLES
            )
            for one, other in itertools.product(prefill, decode):
                assert self.paired.setdefault((one.id, other.devices), other.id) == other.id, "stale pointers"
        for member in after.members:
            if member.state == "disabled" and member.node == launcher.name and member not in before.members:
                rank = launcher.processes.get(parent_link.ProcessKey("rank", member.id.slot))
                is_last_copy = launcher.state.model.cfg.expert_replicas == 1  # which takes --force
                if rank and (rank not in self.drained or is_last_copy):  # it may never have started
                    self.disabled_while_down.append((rank, self.timeline.now))
        for served in (each for each in after.served if each.trial):
            lost = {v for v, weights in served.weights.items() if weights not in served.known_weights}
            self.lost_to_a_change |= lost
        if not before or launcher.state.head:
            return  # its head may have given the numbers to other ranks during a partition
        earlier = {(m.id.node, m.id.slot): m.rank for m in before.members if m.id}
        for member in (member for member in after.members if member.id):
            assert earlier.get((member.id.node, member.id.slot), member.rank) == member.rank, "renumbered"

    def on_stop(self, launcher, process):
        """Nothing takes down the last ready rank, unless it was forced."""
        if not isinstance(process, FakeRank):
            return
        fleet, group = launcher.fleet, _group_of(process)
        if process.runs and group.drained_for and self.timeline.now < (group.deadline or math.inf):
            self.drained.add(process)
        if launcher is not self.head:
            return  # a worker acts on news of the head that may be old
        own = (m for m in launcher.membership.members if m.group == group.number)
        was_serving = any(m.announcement and "the trainer" not in (m.phase or "") for m in own)
        was_serving &= process.is_loaded  # or it replaces one that has crashed since that membership
        is_forced = any(part.force for parts in fleet.reports_of(group.model).values() for part in parts)
        is_held = launcher.state.models[group.model].training.is_pushing  # then no rank serves anyway
        if was_serving and group.drained_for and not (is_forced or is_held):
            ready = {m.model for m in fleet.members if m.state == "ready" or "loading the" in (m.phase or "")}
            if launcher.state.model.maps_decode_memory:  # its prefill ranks have gone down in the same step
                ready |= {
                    m.model for m in launcher.membership.members if (m.role, m.state) == ("prefill", "ready")
                }
            assert group.model in ready, "the last ready rank is stopped"

    def on_answer(self, launcher, command, reply):
        """A failure has a cause."""
        if isinstance(reply, control.Failed):
            assert "the command failed" not in reply.message
            assert "exited with" not in reply.message or self.failed_starts
            assert "gone silent" not in reply.message or self.partitions

    def on_failure(self, client, error):
        backend, failed = client.server.dispatcher.backends.get(client.version), self.engine_failures
        weights = client.binding.needed if client.binding.first else ""
        links = (
            [e for e in backend.pool.usable_links(None, weights) if e.role != "prefill"] if backend else ()
        )
        if {link.channel.rank for link in links} - set(failed[client.prompt[0]]):
            self.had_untried_engine.add(client)

    # Invariants that hold once the faults have ended.

    def check_end(self):
        self.timeline.max_lag = 0.01
        self.pause(None)
        # Poison requests are found one after the other, and a slow rank may have only one place.
        patience = max(120, 30 * len(self.poison), 15 * sum(not client.endings for client in self.clients))
        self.wait_until(self._has_no_command_left, patience)
        # The model "broken" stays so, unless a reload could not try it, because its rank had been disabled.
        disabled = (self.head.state.models[m.model] for m in self.head.fleet.members if m.state == "disabled")
        is_untried = any(model.cfg.model == "broken" for model in disabled)
        del self.start_faults[0 if is_untried else 1 :]
        for rank in self.ranks:
            rank.fails_until = 0.0
        self._enable_all()
        self._replace_pushed_weights()
        self._restore_a_pair()
        for _ in range(2):
            self.wait_until(lambda: self._has_settled() or self._has_given_up(), patience)
            self.timeline.run(1)  # for the last aborts, and for a worker to hear that it must catch up
        for client in self.clients:
            assert len(client.endings) == 1
            assert client.tokens == [
                true_token(each, client.prompt, n) for n, each in enumerate(client.weights)
            ]
            assert len(set(client.weights)) <= 1 or client.was_kept, (
                "only `keep` lets an answer span versions"
            )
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
                least = model.spec.ranks if model.cfg.min_dp is None else model.cfg.min_dp
                assert len(running) == least
                # A rank that has changed its weights in place may have an older `dp`.
                assert all(replace(cfg, dp=model.release.asked.dp) == model.release.asked for cfg in running)
        models = self.head.state.models.values()
        versions = {model.release.version for model in models if model.cfg.min_dp != 0}
        assert {rank.release.version for rank in self.ranks} == versions
        assert {rank.tensors for rank in self.ranks} <= {model.current_weights.id for model in models}

    def _has_no_command_left(self):
        rollout, members = self.head.state.model.rollout, self.head.fleet.members
        if rollout.canary and not self._is_busy(self.head):
            self.decide(len(self.clients) % 2)
        disabled = [m.rank for m in members if m.state == "disabled" and m.model == self.head.state.model.key]
        is_held = (rollout.hold and rollout.requested) or self.head.state.model.training.is_pushing
        if is_held and disabled:  # it waits for answers that may have no rank
            self.send(control.SetEnabled(disabled[0], True))
        if is_held and self._has_one_role():
            self.send(control.SetRole(0, "mixed", force=True))
        if rollout.requested and rollout.requested.canary and not self.head.state.is_stopping:
            return False  # its command has gone with a controller
        return not any(each.is_cut_off or self._is_busy(each) for each in self.launchers)

    def _replace_pushed_weights(self):
        """Ranks that have missed them wait for the next update."""
        if self.head.state.model.training.pushed:  # a rollback would bring them back
            self.wait_until(
                lambda: self._has_no_command_left() and not self.head.state.model.rollout.is_under_way
            )
        if self.head.state.model.pushed:
            self.wait_until(self._force_what_has_no_cover)
            self.update_weights("good", "wait")
            self.wait_until(self._has_no_command_left)

    def _is_excused(self, client):
        ending = client.endings[0]
        if ending == "its API server has gone":
            # An upgrade waits only for --drain-timeout, which a slow rank's queue can outlast.
            is_overdue = client.ended_at - client.began_at > self.head.cfg.drain_timeout - 5
            return client.server in self.harmed_servers or (
                is_overdue and any(r.slowdown > 1 for r in self.ranks_by_address.values())
            )
        if ending == MODEL_IS_GONE:
            if client.version in self.lost_to_a_change and not client.tokens:
                return True
            return (
                self._was_partitioned(client) or self._could_not_start(client) or self._was_disabled(client)
            )
        if ending == "aborted":
            return any(getattr(command, "mode", None) == "abort" for command in self.commands.values())
        if "no rank has the weights" in ending:
            if "pushed" in client.binding.needed:
                return bool(client.tokens) and not client.job.can_start_over
            return (
                self._was_partitioned(client) or self._could_not_start(client) or self._was_disabled(client)
            )
        if "the model cannot be loaded" in ending:
            return any(rank.release.version == client.version for rank, _ in self.failed_starts)
        if "ranks crashed while they ran" in ending:
            return client.prompt[0] in self.poison or client in self.harmed_trials or self._met_poison(client)
        is_cut_for_good = client.protection == "none" and client.tokens
        if "lost in the middle of this answer" in ending:
            was_harmed = not client.last_rank.runs and client.last_rank not in self.drained
            return is_cut_for_good and (was_harmed or self._was_partitioned(client))
        if ending == ENGINE_ERROR and (failures := self.engine_failures[client.prompt[0]]):
            return is_cut_for_good or len(failures) >= MAX_ATTEMPTS or client not in self.had_untried_engine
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

    def _was_disabled(self, client):
        """Whether a rank of its model was disabled while it was down, and the request was open."""
        if client.version in self.disabled_unloaded and not client.job.attempts:
            return True
        return any(
            rank.release.version == client.version and client.began_at - MAX_LAG <= when <= client.ended_at
            for rank, when in self.disabled_while_down
        )

    def _met_poison(self, client):
        """A node cannot see other nodes' requests, so those may have crashed all three of its trials."""
        return self.foreign_poison_crashes[client.prompt[0]] >= 3

    def _check_gauges(self, launcher):
        """All are back at zero, but a rank that is still slow may be marked so."""
        gauges = launcher.counters[..., GAUGES].copy()
        slow = {rank.pid for rank in self.ranks if rank.slowdown > 1}
        gauges[:, [m.rank for m in launcher.membership.members if m.pid in slow], Column.SLOW] = 0
        assert not gauges.any() and not launcher.shares[..., : ShareColumn.CLAIMED_AT + 1].any()

    def _is_busy(self, launcher):
        """An upgrade does not count, since it waits for requests that may need the next command."""
        commands = (self.commands[launcher, each] for each in launcher.context.commands)
        return not all(isinstance(command, control.Upgrade) for command in commands)

    def _enable_all(self):
        def are_enabled():
            disabled = [
                n for n, parts in self.head.fleet.reports.items() if any(p.spec.disabled for p in parts)
            ]
            if disabled and not self._is_busy(self.head):
                self.send(control.SetEnabled(self.head.fleet.members_of(disabled[0])[0].rank, True))
            specs = [group.spec for each in self.launchers for group in each.state.groups.values()]
            specs += [
                spec for worker in self.head.state.workers.values() for spec in worker.group_specs.values()
            ]
            return not any(spec.disabled for spec in specs) or any(
                each.state.is_stopping for each in self.launchers
            )

        self.wait_until(are_enabled)

    def _has_one_role(self):
        return {plan.role for plan in self.head.state.plans} in ({"prefill"}, {"decode"})

    def _restore_a_pair(self):
        """FastDeploy's ranks cannot answer if commands have given them all the same role."""

        def can_answer():
            if self.head.cfg.engine != "fastdeploy" or self.head.state.is_stopping:
                return True
            lacks_pair = self.head.state.stuck or self._has_one_role()
            if lacks_pair and not self._is_busy(self.head):
                for rank in range(2):
                    self.send(control.SetRole(rank, "mixed", force=True))
            return self.is_healthy()

        self.wait_until(can_answer)

    def _force_what_has_no_cover(self):
        """It takes --force to roll back a group without cover, or to restart one whose cover has gone."""
        state, fleet = self.head.state, self.head.fleet
        all_are_up = all(
            member.state in ("ready", "idle") or member.lacks_weights for member in fleet.members
        )
        was_asked = state.model.rollback or any(
            p.pending == "restart" for n in state.stuck for p in fleet.reports[n]
        )
        if state.stuck and was_asked and all_are_up and not self._is_busy(self.head):
            self.send(control.Restart(fleet.members_of(min(state.stuck))[0].rank, force=True))
        return not (state.stuck and was_asked)

    def _has_settled(self):
        """Ranks that are well again must have got their share of requests back."""
        self._force_what_has_no_cover()
        links = (link for server in self.api_servers for link in server.dispatcher.links.values())
        is_fair = all(
            link.health == "ok" or (link.health == "slow" and link.channel.rank.slowdown > 1)
            for link in links
        )
        groups = self.head.state.groups.values()
        has_shrunk = all(group.spec.idle for group in groups if group.plans[0].is_elastic)
        return is_fair and has_shrunk and self.is_healthy() and all(client.endings for client in self.clients)

    def _has_given_up(self):
        """A launcher may exit, but only because none of its ranks or API servers can start."""
        stopped = [each for each in self.launchers if each.state.stage == "stopped"]
        for launcher in stopped:
            assert any(words in launcher.state.failure.message for words in ("no rank is left", "API server"))
            assert not any(process.alive for process in launcher.processes.values())
        return bool(stopped) and all(client.endings for client in self.clients)

    def check_shutdown(self):
        for launcher in self.launchers:
            launcher.post(parent_link.Signalled(signal.SIGTERM))
        self.wait_until(lambda: all(each.state.stage == "stopped" for each in self.launchers))
        assert not any(process.alive for each in self.launchers for process in each.processes.values())


def _group_of(rank):
    """By its slot, since its number may have changed."""
    groups = rank.launcher.state.groups.values()
    return next(group for group in groups if rank.key.index in (plan.local_rank for plan in group.plans))


def failure_of(layout, seed, schedule):
    """None if every invariant holds."""
    world = CheckedWorld(layout, seed)
    try:
        for move, *arguments, pause in schedule:
            world.request(12)
            getattr(world, move)(*arguments)
            world.timeline.run(pause)
        world.check_end()
        world.check_shutdown()
    except AssertionError as error:
        error.log = "\n".join(world.log)
        return error
    return None


def play(layout, seed, schedule):
    if error := failure_of(layout, seed, schedule):
        for index in reversed(range(len(schedule))):
            shorter = schedule[:index] + schedule[index + 1 :]
            if remaining := failure_of(layout, seed, shorter):
                schedule, error = shorter, remaining
        raise AssertionError(f"{(layout, seed, schedule)}\n{error.log}") from error


def random_schedule(layout, seed):
    """It draws from a few kinds of move, so that the same kind often overlaps with itself."""
    chance, moves = (
        random.Random(f"{layout} {seed}"),
        ENGINE_MOVES if "engine" in LAYOUTS[layout][0] else MOVES,
    )
    kinds = chance.sample(list(moves), chance.randint(2, len(MOVES)))
    kinds += ["fail_requests"] * 2 * ("fail_requests" in kinds)
    chosen = chance.choices(kinds, k=chance.randint(1, 14))
    return [(move, *map(chance.choice, moves[move]), chance.choice(PAUSES)) for move in chosen]


# Each of these has shown a fault. A move is its name, its arguments and the pause after it.
FOUND = {
    "all ranks are killed while a withdrawn canary still answers": (
        "three ranks",
        1,
        [
            ("update_weights", "good", "wait", 7.0),
            ("canary", "old", 1, 6.0),
            *[("request", 30, 0, 0.0)] * 5,
            ("request", 30, 0, 0.4),
            ("decide", False, 0.1),
            ("kill_all", 0.1),
        ],
    ),
    "a canary's ranks crash just after its rollback": (
        "three ranks",
        204385807,
        [
            ("roll_setting", 0, 2, False, 0.4),
            ("slow_down", 0, 0.1),
            ("pause", "wait", 0.0),
            ("roll_setting", 4, 1, False, 1.5),
            ("decide", False, 1.5),
            ("set_enabled", 2, True, True, 1.5),
            ("send_poison", 3, 1, 1.5),
            ("update_weights", "good", "keep", 1.5),
            ("upgrade", 1, 1.5),
            ("replace_controller", 0, 1.5),
            ("canary", "old", 2, 1.5),
        ],
    ),
    "an answer that is not streamed is taken from the last rank with its weights": (
        "FastDeploy's roles",
        1953329280,
        [
            ("roll_setting", 0, 1, False, 0.1),
            ("restart", 3, False, 0.1),
            ("push_weights", 0.0),
            ("restart", 2, False, 0.1),
            ("slow_down", 2, 0.4),
            ("send_poison", 0, 0, 0.1),
        ],
    ),
    "a rollback's only cover waits for the trainer's weights": (
        "engines with little room",
        930341,
        [
            ("pause", "keep", 0.0),
            ("push_weights", 1.5),
            ("delay_messages", 0.01, 0.4),
            ("roll", "broken on one", False, 0.1),
        ],
    ),
    "a canary is rolled back while an answer is handed over": (
        "prefill and decode",
        930245,
        [
            ("freeze", 4, 1.5),
            ("kill_api_server", 0, False, 0.0),
            ("decide", False, 0.4),
            ("kill_all", 0.1),
            ("scale", 3, False, 2, 0.0),
            ("update_weights", "good", "wait", 0.4),
            ("kill", 1, 1.5),
            ("restart", 4, True, 0.4),
            ("delay_messages", 0.01, 0.1),
            ("canary", "old", 2, 1.5),
            ("crash", 4, 0.4),
            ("disconnect", 1, 1.5),
            ("slow_down", 2, 0.1),
        ],
    ),
    "the canary's only rank is scaled away": (
        "a worker joins",
        930896,
        [
            ("partition", 1, 0.1),
            ("request", 20, 1, 0.0),
            ("roll", "old", True, 1.5),
            ("canary", "old", 1, 1.5),
            ("send_poison", 0, 0, 0.4),
            ("edit_and_reload", "broken", 1, 1, 0.1),
        ],
    ),
    "a trainer sends weights while all ranks are decode ranks": (
        "FastDeploy's roles",
        930994,
        [
            ("set_role", 1, "decode", 1.5),
            ("kill_all", 0.1),
            ("push_weights", 0.4),
            ("set_role", 0, "decode", 0.4),
        ],
    ),
    "the ranks that a request needs get other weights while they drain": (
        "little room",
        920819,
        [
            ("update_weights", "good", "keep", 1.5),
            ("partition", 5, 1.5),
            ("edit_and_reload", "new", 3, 1, 1.5),
            ("roll", "old", False, 0.0),
            ("set_role", 1, "decode", 1.5),
            ("set_enabled", 3, True, True, 0.1),
            ("scale", 1, True, 3, 0.1),
        ],
    ),
    "a rank that is being removed is disabled": (
        "two groups",
        920146,
        [
            ("edit_and_reload", "new", 2, 1, 0.1),
            ("kill_api_server", 0, False, 0.0),
            ("canary", "new", 2, 0.0),
            ("set_enabled", 2, False, True, 0.0),
            ("partition", 5, 0.4),
            ("send_poison", 3, 0, 1.5),
        ],
    ),
    "another API server's poison takes long to crash its next rank": (
        "FastDeploy's roles over RDMA",
        920205,
        [
            ("pause", None, 0.1),
            ("send_poison", 3, 0, 0.4),
            ("update_weights", "bad_on_one", "wait", 0.1),
            ("partition", 5, 1.5),
            ("set_role", 2, "decode", 0.4),
            ("pause", "keep", 0.4),
            ("edit_and_reload", "old", 3, 2, 1.5),
            ("canary", "new", 2, 0.4),
            ("pause", None, 0.1),
            ("set_role", 2, "decode", 1.5),
            ("disconnect", 2, 0.0),
            ("send_poison", 11, 1, 1.5),
        ],
    ),
    "a trainer sends weights while a rank that is yet to be rolled back is down": (
        "engines with little room",
        910436,
        [
            ("kill_all", 1.5),
            ("roll", "new", False, 1.5),
            ("fail_requests", 0, 20, "cut", 1.5),
            ("roll", "absent", False, 0.0),
            ("fail_requests", 1, 20, "busy", 0.1),
            ("kill_all", 0.1),
            ("send_poison", 0, 0, 1.5),
            ("pause", None, 1.5),
            ("decide", False, 0.1),
            ("push_weights", 0.1),
        ],
    ),
    "a mixed rank's probe is slower than a health check of half a pair": (
        "FastDeploy's roles over RDMA",
        910566,
        [
            ("replace_controller", 0, 0.1),
            ("set_role", 1, "mixed", 0.4),
            ("edit_and_reload", "new", 3, 1, 0.0),
            ("scale", 3, True, 2, 0.0),
            ("kill_all", 1.5),
            ("fail_requests", 3, 2, "error", 0.4),
            ("fail_requests", 5, 2, "error", 0.4),
        ],
    ),
    "a model is removed while its pause takes hold": (
        "two models take turns",
        910800,
        [
            ("kill_api_server", 2, True, 0.0),
            ("pause", "keep", 0.1),
            ("edit_and_reload", "old", 1, 0, 0.4),
            ("kill_api_server", 2, False, 0.4),
        ],
    ),
    "a decode rank alone is left with the trainer's weights": (
        "FastDeploy's roles",
        910004,
        [
            ("push_weights", 1.5),
            ("set_role", 2, "prefill", 1.5),
            ("pause", None, 1.5),
            ("break_starts", 4, 1, 0.1),
            ("break_starts", 1, 6, 0.1),
            ("decide", False, 0.0),
            ("kill", 4, 0.1),
            ("kill", 3, 0.4),
        ],
    ),
    "ranks that wait for half an update cannot cover for each other": (
        "three engines",
        910078,
        [
            ("restart", 2, False, 0.4),
            ("kill_all", 0.0),
            ("push_weights", 0.0),
            ("roll", "absent", True, 1.5),
            ("restart", 0, True, 0.4),
            ("edit_and_reload", "broken", 2, 1, 1.5),
            ("replace_controller", 5, 0.4),
            ("edit_and_reload", "broken", 1, 1, 1.5),
            ("upgrade", 4, 1.5),
        ],
    ),
    "the only rank of a passing model is disabled": (
        "vLLM's roles",
        910342,
        [
            ("disconnect", 2, 0.1),
            ("replace_controller", 5, 0.4),
            ("partition", 5, 0.4),
            ("edit_and_reload", "new", 3, 2, 0.1),
            ("pause", "wait", 1.5),
            ("set_enabled", 0, False, False, 1.5),
            ("edit_and_reload", "broken", 2, 0, 0.4),
        ],
    ),
    "scaling down removes the last rank that is no canary": (
        "three engines",
        910423,
        [
            ("update_weights", "good", "keep", 1.5),
            ("send_poison", 3, 0, 0.4),
            ("roll", "new", True, 0.4),
            ("fail_requests", 5, 20, "cut", 0.0),
            ("update_weights", "good", "abort", 1.5),
            ("push_weights", 1.5),
            ("canary", "old", 1, 0.4),
            ("restart", 3, True, 1.5),
            ("canary", "old", 2, 0.1),
            ("scale", 2, True, 3, 0.0),
        ],
    ),
    "a suspect that has half a pair is first in line": (
        "FastDeploy's roles over RDMA",
        9000270,
        [
            ("update_weights", "good", "abort", 0.0),
            ("decide", True, 0.4),
            ("send_poison", 11, 0, 1.5),
            ("replace_controller", 5, 0.1),
            ("disconnect", 0, 0.4),
            ("request", 12, 1, 0.1),
            ("scale", 4, False, 0, 0.1),
            ("request", 4, 0, 0.1),
            ("pause", "abort", 0.4),
            ("update_weights", "bad_on_one", "wait", 0.4),
            ("crash", 0, 0.4),
        ],
    ),
    "a rollback passes ranks that wait for a trainer": (
        "FastDeploy's roles over RDMA",
        8000156,
        [
            ("freeze", 3, 0.1),
            ("freeze", 2, 1.5),
            ("freeze", 5, 0.1),
            ("push_weights", 1.5),
            ("crash", 1, 0.0),
            ("disconnect", 1, 1.5),
            ("crash", 0, 0.1),
            ("roll", "old", False, 0.1),
        ],
    ),
    "a draining rank takes on what a trainer has sent": (
        "engines with little room",
        8000068,
        [
            ("kill_all", 1.5),
            ("kill_api_server", 5, False, 0.1),
            ("restart", 3, True, 0.1),
            ("upgrade", 5, 1.5),
            ("push_weights", 1.5),
            ("send_poison", 0, 0, 0.1),
            ("kill_api_server", 2, True, 1.5),
            ("freeze", 3, 0.0),
            ("send_poison", 3, 1, 0.0),
            ("roll", "newer", True, 0.0),
        ],
    ),
    "the new model's only ranks are scaled away, and it is then rolled back": (
        "ranks follow the load",
        7000184,
        [
            ("edit_and_reload", "new", 1, 1, 0.0),
            ("slow_down", 3, 1.5),
            ("scale", 3, True, 4, 1.5),
            ("delay_messages", 0.8, 1.5),
            ("scale", 1, True, 0, 1.5),
        ],
    ),
    "a canary with only other weights is promoted while all ranks are down": (
        "prefill and decode",
        7000386,
        [
            ("update_weights", "good", "keep", 0.1),
            ("roll", "old", True, 1.5),
            ("canary", "old", 1, 0.0),
            ("break_starts", 2, 1, 0.0),
            ("delay_messages", 0.01, 0.1),
            ("request", 2, 1, 0.0),
            ("kill_all", 0.1),
            ("disconnect", 2, 0.4),
        ],
    ),
    "bad weights come while a worker node restarts for a setting": (
        "a group spans nodes",
        7000002,
        [
            ("kill", 1, 0.4),
            ("update_weights", "absent", "abort", 0.4),
            ("roll_setting", 1, 2, False, 0.4),
            ("update_weights", "bad", "keep", 0.1),
        ],
    ),
    "a reload comes during an update": (
        "two models",
        7000226,
        [("update_weights", "bad", "abort", 0.4), ("edit_and_reload", "old", 2, 2, 1.5)],
    ),
    "the model changes after a trainer's weights were lost": (
        "one engine",
        7000129,
        [
            ("push_weights", 0.1),
            ("decide", False, 0.1),
            ("request", 29, 1, 0.1),
            ("break_starts", 5, 1, 1.5),
            ("partition", 1, 1.5),
            ("kill_api_server", 2, False, 0.4),
            ("kill_all", 0.0),
            ("roll", "newer", True, 1.5),
        ],
    ),
    "a rank that is being removed keeps a trainer's weights": (
        "one engine",
        7000158,
        [
            ("push_weights", 1.5),
            ("edit_and_reload", "old", 2, 2, 1.5),
            ("pause", "keep", 1.5),
            ("edit_and_reload", "new", 1, 2, 1.5),
        ],
    ),
    "the model changes while a trainer's update is unfinished": (
        "one engine",
        7000438,
        [
            ("push_weights", 0.0),
            ("fail_requests", 1, 20, "busy", 0.0),
            ("upgrade", 3, 1.5),
            ("edit_and_reload", "new", 2, 1, 0.1),
            ("scale", 4, False, 4, 0.0),
        ],
    ),
    "an update waits for a poison request, whose bystanders it holds": (
        "vLLM's roles",
        7000160,
        [
            ("crash", 5, 1.5),
            ("edit_and_reload", "old", 2, 1, 0.1),
            ("delay_messages", 0.8, 0.4),
            ("send_poison", 3, 0, 1.5),
            ("roll_setting", 5, 2, False, 1.5),
            ("push_weights", 0.4),
        ],
    ),
    "the only rank is killed while it starts, before a change of model": (
        "one rank",
        20039,
        [
            ("kill", 3, 0.4),
            ("delay_messages", 0.3, 0.0),
            ("kill_all", 0.0),
            ("delay_messages", 0.8, 1.5),
            ("disconnect", 1, 0.4),
            ("roll", "newer", True, 0.4),
        ],
    ),
    "bad weights come while no rank has started yet": (
        "two models",
        8339,
        [("kill", 1, 1.5), ("kill_all", 0.4), ("kill_all", 0.4), ("update_weights", "bad", "wait", 0.1)],
    ),
    "a paused model is removed": (
        "two models",
        8426,
        [("pause", "wait", 0.0), ("scale", 1, False, 5, 1.5), ("edit_and_reload", "old", 2, 0, 0.1)],
    ),
    "an update drops the probe before a trial": (
        "a group spans nodes",
        7072,
        [
            ("send_poison", 0, 1, 1.5),
            ("roll_setting", 2, 1, False, 1.5),
            ("update_weights", "good", "keep", 1.5),
        ],
    ),
    "only a decode rank still has the weights that a trainer has sent": (
        "FastDeploy's roles",
        5008,
        [("push_weights", 0.4), ("send_poison", 3, 0, 1.5)],
    ),
    "a forced scaling takes the cover from a restart that is under way": (
        "three ranks",
        2391157682,
        [("break_starts", 4, 1, 0.4), ("restart", 0, False, 1.5), ("scale", 1, True, 5, 0.4)],
    ),
    "the poison is a stream that cannot move, on another API server": (
        "engines with little room",
        2788246060,
        [
            ("restart", 0, True, 0.4),
            ("send_poison", 3, 0, 0.4),
            ("disconnect", 1, 0.4),
            ("restart", 1, False, 0.4),
            ("freeze", 4, 1.5),
            ("send_poison", 3, 1, 0.0),
            ("freeze", 3, 0.1),
        ],
    ),
    "a new model's only rank is disabled before it can fail": (
        "two models",
        3891594696,
        [("edit_and_reload", "broken", 3, 2, 0.1), ("set_enabled", 4, False, True, 0.0)],
    ),
    "the poison is on another API server, and waits for its trial behind other suspects": (
        "one engine",
        110098531,
        [
            ("roll_setting", 2, 2, False, 0.1),
            ("crash", 3, 0.4),
            ("upgrade", 2, 0.4),
            ("edit_and_reload", "new", 3, 0, 0.0),
            ("upgrade", 0, 0.4),
            ("send_poison", 0, 1, 0.0),
            ("upgrade", 0, 0.1),
            ("upgrade", 2, 0.4),
        ],
    ),
    "the poison is on another API server, and its trial takes longer than the verdict's wait": (
        "an engine loads on demand",
        4079365142,
        [
            ("kill_all", 1.5),
            ("kill", 3, 0.0),
            ("kill", 1, 0.4),
            ("upgrade", 0, 1.5),
            ("set_enabled", 1, True, False, 0.0),
            ("send_poison", 11, 1, 0.0),
            ("freeze", 4, 0.0),
        ],
    ),
    "a model is removed before its only rank, which is disabled, has had a device": (
        "two models take turns",
        1438647891,
        [
            ("send_poison", 0, 1, 1.5),
            ("edit_and_reload", "new", 2, 0, 0.1),
            ("set_enabled", 1, False, True, 0.4),
        ],
    ),
    "requests wait for a model version that only an idle rank still has": (
        "an engine loads on demand",
        900137,
        [("roll", "new", True, 0.4), ("freeze", 5, 0.4)],
    ),
    "a rank that failed to start gets a device that another model waits for": (
        "two models take turns",
        900019,
        [
            ("roll", "new", True, 0.1),
            ("send_poison", 3, 1, 0.4),
            ("slow_down", 2, 0.4),
            ("freeze", 2, 0.4),
            ("disconnect", 2, 0.4),
            ("set_enabled", 3, True, True, 0.1),
            ("scale", 2, True, 5, 0.4),
            ("request", 20, 1, 1.5),
            ("roll", "absent", True, 1.5),
        ],
    ),
    "each node tries its own suspects": ("every node serves", 0, [("send_poison", 0, 1, 0.0)]),
    "the only ready rank comes up on the old model during its turn": (
        "every node serves",
        404,
        [
            ("partition", 5, 1.5),
            ("slow_down", 1, 1.5),
            ("kill_api_server", 0, True, 0.4),
            ("kill_all", 0.1),
            ("edit_and_reload", "new", 1, 2, 1.5),
        ],
    ),
    "a rollout finds most groups restarting, and they then fail with it": (
        "a group spans nodes",
        26,
        [("kill_all", 0.0), ("edit_and_reload", "broken", 1, 0, 1.6), ("restart", 4, False, 0.0)],
    ),
    "the old experts can never be whole again, so nothing must wait for their answers": (
        "one copy of experts",
        247,
        [("kill", 4, 0.1), ("roll", "broken on one", True, 0.1), ("kill", 4, 0.1)],
    ),
    "the same after two rolling restarts": (
        "one copy of experts",
        0,
        [("kill", 0, 0.1), ("roll", "old", True, 0.0), ("roll", "new", False, 0.0), ("kill", 0, 0.0)],
    ),
    "the same during an upgrade": (
        "one copy of experts",
        0,
        [
            ("kill", 0, 0.4),
            ("roll", "old", True, 0.0),
            ("roll", "newer", False, 0.0),
            ("request", 1, 0, 0.0),
            ("upgrade", 3, 0.0),
            ("freeze", 1, 0.0),
            ("crash", 2, 1.5),
            ("set_role", 2, "prefill", 1.5),
            ("freeze", 3, 0.0),
        ],
    ),
    "a restart must not take the force from a rollout": (
        "one rank",
        0,
        [("roll", "old", True, 0.2), ("restart", 0, False, 0.0)],
    ),
    "an old request needs an old prefill rank as well as an old decode rank": (
        "FastDeploy's roles",
        39,
        [("roll", "new", True, 0.4), ("slow_down", 1, 3.0), ("request", 1, 0, 1.5)],
    ),
    "the poison is a stream that cannot move, and ends during another's trial": (
        "one engine",
        53,
        [
            ("slow_down", 4, 0.0),
            ("slow_down", 1, 1.5),
            ("kill_api_server", 0, False, 0.4),
            ("send_poison", 0, 1, 0.0),
            ("delay_messages", 0.3, 0.0),
            ("send_poison", 11, 0, 0.4),
        ],
    ),
    "the only rank of a passing model version restarts on another node": (
        "every node serves",
        700063,
        [
            ("freeze", 0, 1.5),
            ("delay_messages", 0.8, 1.5),
            ("roll", "new", True, 0.4),
            ("slow_down", 3, 1.5),
            ("slow_down", 0, 1.5),
            ("freeze", 4, 1.5),
            ("replace_controller", 4, 0.4),
            ("request", 4, 1, 1.5),
            ("roll", "newer", False, 1.5),
            ("send_poison", 11, 1, 0.4),
            ("upgrade", 5, 1.5),
            ("kill", 2, 0.0),
        ],
    ),
    "a model version that a worker still runs is requested again": (
        "an engine and an API on each node",
        700048,
        [
            ("edit_and_reload", "new", 2, 2, 0.0),
            ("scale", 4, False, 4, 0.1),
            ("disconnect", 0, 1.5),
            ("disconnect", 3, 0.0),
            ("scale", 4, True, 1, 0.1),
            ("scale", 3, True, 1, 0.0),
            ("edit_and_reload", "broken", 3, 0, 0.0),
            ("scale", 3, False, 1, 1.5),
            ("edit_and_reload", "new", 2, 2, 0.1),
        ],
    ),
    "a suspect's prefill partner has frozen before the trial": (
        "FastDeploy's roles over RDMA",
        700072,
        [
            ("disconnect", 5, 0.1),
            ("freeze", 2, 0.4),
            ("freeze", 0, 0.4),
            ("fail_requests", 2, 20, "error", 0.4),
            ("upgrade", 0, 0.4),
            ("freeze", 2, 0.4),
            ("fail_requests", 0, 0.3, "error", 0.4),
            ("freeze", 1, 0.0),
        ],
    ),
    "another model is requested just as the only rank stops for a change of settings": (
        "one rank",
        100783,
        [("roll_setting", 1, 1, True, 1.5), ("upgrade", 3, 1.5), ("edit_and_reload", "new", 1, 2, 0.0)],
    ),
    "the only rank is updated while it is down, and the rollout then fails": (
        "one rank",
        3387964878,
        [("kill_all", 0.1), ("roll_setting", 1, 1, False, 0.1), ("edit_and_reload", "broken", 1, 2, 0.4)],
    ),
    "a request that failed on the mixed rank has only a decode rank without a partner left": (
        "FastDeploy's roles over RDMA",
        3365505856,
        [
            ("set_role", 1, "mixed", 1.5),
            ("roll", "broken on one", False, 0.0),
            ("fail_requests", 5, 2, "busy", 0.0),
        ],
    ),
    "another API server's poison is present at three trials in a row": (
        "FastDeploy's roles",
        4201585136,
        [
            ("set_role", 3, "prefill", 0.1),
            ("replace_controller", 3, 0.4),
            ("send_poison", 3, 1, 0.1),
            ("send_poison", 3, 0, 0.4),
            ("break_starts", 4, 1, 0.0),
            ("edit_and_reload", "old", 1, 2, 0.4),
            ("send_poison", 11, 0, 0.1),
            ("send_poison", 3, 1, 1.5),
            ("kill_api_server", 2, False, 0.1),
            ("restart", 3, False, 0.4),
            ("set_enabled", 5, False, True, 0.0),
        ],
    ),
    "a surplus rank crashes while the rollout needs it as cover": (
        "one rank",
        1568167389,
        [
            ("set_enabled", 5, True, True, 0.1),
            ("slow_down", 5, 1.5),
            ("freeze", 5, 0.4),
            ("restart", 5, False, 1.5),
            ("edit_and_reload", "new", 2, 1, 0.1),
            ("crash", 3, 0.1),
            ("edit_and_reload", "new", 1, 1, 0.4),
            ("send_poison", 0, 0, 0.1),
        ],
    ),
    "the only copy of some experts is updated while it is down, and the rollout then fails": (
        "one copy of experts",
        1343339144,
        [("break_starts", 0, 6, 0.1), ("kill_all", 0.4), ("roll_setting", 5, 2, False, 1.5)],
    ),
    "each node hears late that the other's ranks with the old model have died too": (
        "experts on two nodes",
        836,
        [("kill_all", 1.5), ("kill_all", 1.5), ("edit_and_reload", "new", 3, 0, 1.5), ("kill_all", 1.5)],
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_schedules_that_once_failed(name):
    play(*FOUND[name])


@pytest.mark.timeout(300 + NEW_SCHEDULES)
@pytest.mark.parametrize("part", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, PARTS))])
@pytest.mark.parametrize("layout", SMALL_LAYOUTS)
def test_no_schedule_loses_a_request_and_the_fleet_converges(layout, part):
    first = random.SystemRandom().randrange(1 << 32) if NEW_SCHEDULES else 0
    for seed in range(first + part, first + math.ceil((NEW_SCHEDULES or 500) / len(SMALL_LAYOUTS)), PARTS):
        play(layout, seed, random_schedule(layout, seed))


@pytest.mark.parametrize(
    "layout", ["one rank", "three ranks", "two groups", "prefill and decode", "two nodes"]
)
@pytest.mark.parametrize("position", [0, 3, 11])
@pytest.mark.parametrize("seed", range(6))
def test_a_poison_request_among_innocent_ones_costs_three_crashes(layout, position, seed):
    world = CheckedWorld(layout, seed)
    innocents = random.Random(f"{layout} {position} {seed}").choices(range(13), k=2)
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
