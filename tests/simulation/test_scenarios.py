"""Particular orders of events, on the simulated deployment."""

import msgspec
import pytest

from fastdeploy_dp.ipc import control
from fastdeploy_dp.launcher import controller, events
from fastdeploy_dp.launcher.admin import operations
from fastdeploy_dp.launcher.admin.steps import begin_step
from fastdeploy_dp.launcher.clock import TICK
from fastdeploy_dp.launcher.reconcile import reconcile
from fastdeploy_dp.launcher.state import ProcessKey
from tests.simulation.world import World

ROLL = control.RollingRestart({"model": "new"})


def versions(world):
    return {m.rank: m.announcement and m.announcement.model_version for m in world.head.fleet.members}


def test_a_rollback_stops_at_the_first_rank_that_does_not_come_back():
    world = World("three ranks")
    world.start_faults.append(lambda rank: rank.plan.rank == 2 or rank.release.version == "old")
    answer = world.run(ROLL).message
    assert "rolled back" not in answer and "The rollback has stopped" in answer
    assert "rank 0 is ready with the new settings, rank 1 is ready with the new settings" in answer
    assert "rank 2 is restarting with the old settings" in answer
    client = world.request(5)
    world.wait_until(lambda: client.endings)
    assert (client.endings, versions(world)) == (["complete"], {0: "new", 1: "new", 2: None})

    world.start_faults.clear()
    assert world.run(ROLL).text == "restarted all ranks; 3 of 3 are ready"
    assert set(versions(world).values()) == {"new"}


@pytest.mark.parametrize("layout", ["three ranks", "a worker joins", "a group spans nodes"])
def test_a_failure_on_the_last_rank_rolls_all_back(layout):
    world = World(layout)
    last = world.ranks[-1]
    world.start_faults.append(
        lambda rank: (rank.launcher, rank.plan, rank.release.version) == (last.launcher, last.plan, "new")
    )
    assert "rolled back" in world.run(ROLL).message
    world.wait_until(world.is_healthy)
    assert set(versions(world).values()) == {"old"}


def test_a_rollout_keeps_the_last_ready_rank_when_the_replaced_ones_fail():
    world = World("three ranks")
    survivor = world.ranks[2]
    answers = world.send(control.RollingRestart({"max_num_seqs": "7"}))
    for _ in range(3):
        world.request(200)
    world.wait_until(lambda: world.head.fleet.members[2].state == "draining")
    world.start_faults.append(lambda rank: rank.release.rank_cfg.max_num_seqs == 7)
    for rank in world.ranks[:2]:
        rank.die()
    world.wait_until(lambda: answers)
    assert "no other rank is ready to cover for rank 2" in answers[0].message
    assert "rolled back" in answers[0].message
    assert survivor.alive and world.head.fleet.ready_ranks == 3


def test_scaling_the_head_does_not_disturb_a_workers_ranks():
    world = World("a worker joins")
    clients = [world.request(100) for _ in range(3)]
    world.timeline.run(1)
    (on_worker,) = (client for client in clients if client.job.rank == 2)
    before, attempt = world.head.fleet.members[2], on_worker.job.key
    assert world.run(control.Scale(4)).text == "scaled from 2 to 4 ranks"
    assert [(m.rank, m.id.node) for m in world.head.fleet.members] == [
        (0, "node0"),
        (1, "node0"),
        (2, "node1"),
        (3, "node0"),
        (4, "node0"),
    ]
    assert world.run(control.Restart(3)).text == "restarted rank 3"
    assert world.run(control.Scale(1)).text == "scaled from 4 to 1 ranks"
    assert world.head.fleet.members[1:] == [before]
    assert on_worker.job.key == attempt and not on_worker.endings


def test_a_slot_that_is_scaled_away_and_back_gets_a_new_incarnation():
    world = World("three ranks")
    before = world.head.fleet.members[2].id
    world.run(control.Scale(2))
    world.run(control.Scale(3))
    after = world.head.fleet.members[2]
    assert (after.id.slot, after.id.incarnation, after.restarts) == (2, before.incarnation + 1, 0)


def test_idle_groups_do_not_wake_the_launcher():
    world = World("64 ranks")
    world.timeline.run(1)
    settles, lines = world.head.settles, len(world.log)
    world.timeline.run(10)
    assert world.head.settles - settles == 10 / TICK
    assert len(world.log) == lines


def test_nothing_starts_on_the_device_of_a_process_that_survives_sigkill():
    world = World("three ranks")
    stuck = world.ranks[1]
    stuck.frozen = True
    stuck.stop = lambda gracefully: world.timeline.after(12, stuck.tell, events.ProcessUnkillable(stuck.key))
    world.timeline.run(60)
    member = world.head.fleet.members[1]
    assert member.state == "failed" and "survives SIGKILL; reset device 1" in member.last_error
    assert world.head.processes[ProcessKey("rank", 1)] is stuck
    stuck.die()
    world.wait_until(world.is_healthy)


def test_an_api_server_that_keeps_failing_ends_the_launcher():
    world = World("one rank")
    world.timeline.every(0.1, lambda: world.api_servers[0].die("exited with code 1"))
    world.wait_until(lambda: world.head.fleet.observed.stage == "stopped")
    assert "API server 0 keeps failing" in world.head.fleet.observed.failure.message
    assert not world.ranks


def test_the_head_hears_of_an_unforeseen_failure_on_a_worker(monkeypatch):
    def fail_on_the_worker(fleet, operation):
        if fleet.node.is_worker:
            raise OSError("stale file handle")
        return begin_step(fleet, operation)

    world = World("two nodes")
    monkeypatch.setattr(operations, "begin_step", fail_on_the_worker)
    answer = world.run(ROLL)
    assert isinstance(answer, control.Failed) and "node 1: the command failed" in answer.message
    assert "stale file handle" in answer.message
    assert any("node1: Traceback" in line for line in world.log)


def test_a_worker_that_is_lost_in_a_rollout_rolls_back_when_it_returns():
    world = World("two nodes")
    worker, answers = world.launchers[1], world.send(ROLL)
    world.wait_until(lambda: worker.fleet.desired.groups[1].candidate)
    worker.is_cut_off = True
    world.wait_until(lambda: answers)
    # The head's rank is the last that is ready, so it cannot go back yet.
    assert "rank 0 is ready with the new settings, rank 1 is restarting with the old" in answers[0].message
    worker.reconnect()
    world.wait_until(lambda: versions(world) == {0: "new", 1: "old"} and world.is_healthy())


def test_a_worker_that_missed_its_turn_catches_up_and_the_operator_is_told():
    world = World("two nodes")
    worker, answers = (
        world.launchers[1],
        world.send(control.RollingRestart({"max_num_seqs": "7"}, force=True)),
    )
    for _ in range(2):  # the head's rank has to drain one, so its turn outlasts the worker's silence
        world.request(200)
    world.timeline.run(10, until=lambda: world.head.fleet.desired.groups[0].candidate)
    worker.is_cut_off = True
    world.wait_until(lambda: answers)
    assert answers[0].text.startswith("restarted all ranks within reach")
    worker.reconnect()
    world.wait_until(
        lambda: worker.fleet.desired.model.release.asked.max_num_seqs == 7 and world.is_healthy()
    )
    assert {rank.release.rank_cfg.max_num_seqs for rank in world.ranks} == {7}


def test_an_api_server_that_survives_sigkill_holds_up_no_command():
    world = World("three ranks")
    stuck = world.api_servers[1]
    stuck.frozen = True
    stuck.stop = lambda gracefully: world.timeline.after(10, stuck.tell, events.ProcessUnkillable(stuck.key))
    assert world.run(control.Restart(0)).text == "restarted rank 0"


def test_reconcile_changes_neither_state_and_always_decides_alike(monkeypatch):
    def checked(desired, observed, now):
        before = msgspec.json.encode([desired, observed])
        actions = reconcile(desired, observed, now)
        assert msgspec.json.encode([desired, observed]) == before
        assert reconcile(desired, observed, now) == actions
        decided.extend(actions)
        return actions

    decided = []
    monkeypatch.setattr(controller, "reconcile", checked)
    world = World("a group spans nodes")
    world.ranks[2].die()
    assert "restarted all" in world.run(ROLL).text
    assert len(decided) > 100
