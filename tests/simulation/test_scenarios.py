"""Particular orders of events, on the simulated deployment."""

import pytest
from msgspec.structs import replace

from fastdeploy_dp.ipc import control
from fastdeploy_dp.launcher import head, parent_link, rollout
from fastdeploy_dp.launcher.controller import TICK
from fastdeploy_dp.launcher.parent_link import ProcessKey
from tests.simulation.world import JOINS, LAYOUTS, World

ROLL = control.RollingRestart({"model": "new"})


def versions(world):
    return {m.rank: m.announcement and m.announcement.model_version for m in world.head.fleet.members}


def test_a_rollback_waits_for_a_rank_that_does_not_come_back_and_then_goes_on():
    world = World("three ranks")
    world.start_faults.append(lambda rank: rank.plan.rank == 2 or rank.release.version == "old")
    assert "The rollback is held up: rank 2 exited" in world.run(ROLL).message
    client = world.request(5)
    world.timeline.run(30)
    assert (client.endings, versions(world)) == (["complete"], {0: "new", 1: "new", 2: None})
    world.start_faults.clear()
    world.wait_until(world.is_healthy)
    assert set(versions(world).values()) == {"old"}


def test_a_rank_that_is_down_for_good_holds_up_no_rollout():
    world = World("three ranks")
    world.start_faults.append(lambda rank: rank.plan.rank == 2)
    assert "the launcher keeps trying" in world.run(control.Restart(2)).message
    assert world.run(ROLL).text == "restarted all ranks; 2 of 3 are ready"


def test_other_commands_work_while_a_long_answer_holds_up_a_rollout():
    world = World("three ranks")
    clients = [world.request(400) for _ in range(3)]
    rolling = world.send(ROLL)
    world.wait_until(lambda: versions(world) == {0: "new", 1: "new", 2: "old"})
    assert world.reload(keys={"digest": "alice"}).text == "reloaded"
    for command in (control.Scale(4), control.SetEnabled(0, False), control.Restart(1)):
        assert isinstance(world.run(command), control.Done)
    assert not rolling
    world.wait_until(lambda: rolling)
    assert versions(world) == {0: None, 1: "new", 2: "new", 3: "new"}
    assert all(client.endings == ["complete"] for client in clients)


def test_overlapping_rolling_restarts_add_up_and_the_later_value_wins():
    world = World("two nodes")
    first = world.send(control.RollingRestart({"model": "new", "max_num_seqs": "5"}))
    world.timeline.run(1.5)
    assert isinstance(world.run(control.RollingRestart({"max_num_seqs": "7"})), control.Done)
    assert isinstance(first[0], control.Done)
    assert {(rank.release.version, rank.release.asked.max_num_seqs) for rank in world.ranks} == {("new", 7)}


def test_two_restarts_at_once_on_two_nodes_leave_a_rank_ready():
    world = World("two nodes")
    before, answers = world.ranks, [world.send(control.Restart(rank)) for rank in (1, 0)]
    assert not world.timeline.run(20, until=lambda: not any(rank.is_loaded for rank in world.ranks))
    assert [answer.text for (answer,) in answers] == ["restarted rank 1", "restarted rank 0"]
    assert not any(rank.alive for rank in before)


def test_an_upgrade_waits_for_a_long_answer_until_the_drain_timeout_and_keeps_the_history():
    world = World("one rank")
    world.ranks[0].die()
    world.reload(drain_timeout=5)
    client = world.request(10_000)
    assert world.run(control.Upgrade()).text == "upgraded from 1 to 2" and client.endings
    told = [event.text for event in world.head.membership.events]
    assert "was killed by SIGKILL" in told and "the launcher went from version 1 to 2" in told


def test_the_head_keeps_a_worker_that_is_silent_during_its_upgrade():
    world = World("two nodes")
    worker = world.launchers[1]
    world.send(control.Upgrade(), worker)
    world.timeline.run(0.55)
    worker.is_cut_off = True
    assert not world.timeline.run(5, until=lambda: not world.head.state.workers)


def test_a_worker_that_starts_with_the_old_model_catches_up():
    world = World("two nodes")
    world.run(ROLL)
    world.restart_launcher(1)
    world.wait_until(world.is_healthy)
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


def numbers(launcher):
    return [member.rank for member in launcher.fleet.members if member.node == launcher.name]


def test_a_workers_ranks_start_under_the_heads_numbers_and_keep_them_when_the_head_restarts():
    world = World("a worker joins")
    worker = world.launchers[1]
    world.run(control.Scale(2), worker)
    assert [rank.plan.rank for rank in worker.ranks] == numbers(worker) == [2, 3]
    assert world.run(control.Restart(3), worker).text == "restarted rank 3"
    ranks = worker.ranks
    world.restart_launcher(0, dp=1)
    world.wait_until(world.is_healthy)
    assert [member.rank for member in world.head.fleet.members] == [0, 2, 3] and worker.ranks == ranks


def test_a_worker_whose_number_was_given_away_takes_another_without_a_restart():
    world = World("a worker joins")
    worker, (rank,) = world.launchers[1], world.launchers[1].ranks
    worker.is_cut_off = True
    world.wait_until(lambda: not world.head.state.workers)
    world.run(control.Scale(3))
    worker.reconnect()
    world.wait_until(world.is_healthy)
    assert (numbers(world.head), numbers(worker), worker.ranks) == ([0, 1, 2], [3], [rank])
    assert world.run(control.Restart(3)).text == "restarted rank 3" and not rank.alive


def test_a_worker_for_which_there_are_no_numbers_is_refused(monkeypatch):
    monkeypatch.setitem(LAYOUTS, "too many", [JOINS | {"dp": 2}, JOINS])
    monkeypatch.setattr(head, "MAX_RANKS", 2)
    monkeypatch.setattr(World, "is_healthy", lambda world: world.launchers[1].state.stage == "stopped")
    assert "holds at most 2 ranks, and has 2" in World("too many").launchers[1].state.failure.message


FASTDEPLOY = JOINS | {"engine": "fastdeploy"}
PREFILL, DECODE = ({**FASTDEPLOY, "splitwise_role": role} for role in ("prefill", "decode"))
BOTH = {"engine": "fastdeploy", "prefill": 1, "decode": 1}


@pytest.mark.parametrize(
    "command", [None, control.Restart(1, True), control.RollingRestart(force=True)], ids=repr
)
def test_fastdeploys_prefill_rank_goes_down_in_the_same_membership_as_a_decode_rank(monkeypatch, command):
    monkeypatch.setitem(LAYOUTS, "roles", [BOTH])
    world, seen = World("roles"), []
    world.on_publish = lambda _, before, after: seen.append([m.announcement for m in after.members])
    if command:
        assert "or pass --force" in world.run(replace(command, force=False)).message
        assert isinstance(world.run(command), control.Done)
    else:
        world.ranks[1].die()
    world.wait_until(lambda: seen and world.is_healthy())
    assert next(each for each in seen if not each[1]) == [None, None]


@pytest.mark.parametrize(
    ("launchers", "restarts"),
    [
        ([PREFILL, DECODE], True),
        ([DECODE, PREFILL], True),
        ([BOTH | {"cache_transfer_protocol": "rdma"}], False),
        ([BOTH | {"engine": "vllm"}], False),
    ],
)
def test_only_a_prefill_rank_that_maps_a_decode_ranks_memory_restarts_with_it(
    monkeypatch, launchers, restarts
):
    monkeypatch.setitem(LAYOUTS, str(launchers), launchers)
    world = World(str(launchers))
    world.timeline.run(2)
    decode, prefill = sorted(world.ranks, key=lambda rank: rank.plan.role)
    world.start_faults.append(lambda rank: world.timeline.now < back)
    back = world.timeline.now + 2  # no engine loads faster than nodes report
    decode.die()
    world.wait_until(world.is_healthy)
    assert prefill.alive != restarts


def test_a_decode_rank_that_all_prefill_ranks_map_restarts_only_by_force():
    assert "protocol rdma, or pass --force" in World("FastDeploy's roles").run(control.Restart(3)).message


def test_fastdeploys_pairs_serve_throughout_a_change_of_weights():
    world = World("FastDeploy's roles over RDMA")
    answers = world.send(ROLL)
    while not answers:
        assert world.request(12).job.link and world.timeline.now < 100
        world.timeline.run(0.25)
    world.wait_until(lambda: all(client.endings == ["complete"] for client in world.clients))
    assert set(versions(world).values()) == {"new"}


def test_fastdeploys_last_rank_of_a_role_goes_only_by_force():
    world = World("FastDeploy's roles over RDMA")
    assert isinstance(world.run(control.SetEnabled(0, False)), control.Done)
    for command in (control.SetEnabled(1, False), control.SetRole(1, "decode"), ROLL):
        assert "no other rank is ready to cover for rank 1" in world.run(command).message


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
    settles, lines = world.head.ticks, len(world.log)
    world.timeline.run(10)
    assert world.head.ticks - settles == 10 / TICK
    assert len(world.log) == lines


def test_nothing_starts_on_the_device_of_a_process_that_survives_sigkill():
    world = World("three ranks")
    stuck = world.ranks[1]
    stuck.frozen = True
    stuck.stop = lambda grace: world.timeline.after(12, stuck.tell, parent_link.Unkillable(stuck.key))
    world.timeline.run(60)
    member = world.head.fleet.members[1]
    assert member.state == "failed" and "survives SIGKILL; reset device 1" in member.last_error
    assert world.head.processes[ProcessKey("rank", 1)] is stuck
    stuck.die()
    world.wait_until(world.is_healthy)


def test_an_api_server_that_keeps_failing_ends_the_launcher():
    world = World("one rank")
    world.timeline.every(0.1, lambda: world.api_servers[0].die("exited with code 1"))
    world.wait_until(lambda: world.head.state.stage == "stopped")
    assert "API server 0 keeps failing" in world.head.state.failure.message
    assert not world.ranks


def test_an_api_server_that_keeps_failing_leaves_the_other_one_serving():
    world = World("three ranks")
    world.timeline.every(0.1, lambda: world.api_servers[0].die("exited with code 1"))
    world.timeline.run(60)
    client = world.request(5, server=1)
    world.wait_until(lambda: client.endings == ["complete"])


def test_a_bug_in_a_command_is_answered_and_logged(monkeypatch):
    monkeypatch.setattr(rollout, "check_roll", lambda *_, **__: 1 / 0)
    world = World("three ranks")
    assert "the command failed: ZeroDivisionError" in world.run(ROLL).message
    assert any("Traceback" in line for line in world.log)


def test_a_worker_that_is_lost_in_its_turn_rolls_back_when_it_returns():
    world = World("two nodes")
    worker, answers = world.launchers[1], world.send(ROLL)
    world.timeline.run(20, until=lambda: world.head.fleet.members[1].state == "restarting")
    worker.is_cut_off = True
    world.wait_until(lambda: answers)
    # The head's rank is the last that is ready, so it cannot go back yet.
    assert "node 1 has gone silent while its ranks restarted. The rollback is held up" in answers[0].message
    worker.reconnect()
    world.wait_until(lambda: versions(world) == {0: "old", 1: "old"} and world.is_healthy())


def test_a_worker_that_missed_its_turn_catches_up_and_the_operator_is_told():
    world = World("two nodes")
    worker, answers = (
        world.launchers[1],
        world.send(control.RollingRestart({"max_num_seqs": "7"}, force=True)),
    )
    for _ in range(2):  # the head's rank has to drain one, so its turn outlasts the worker's silence
        world.request(200)
    world.timeline.run(10, until=lambda: world.head.state.model.rollout.previous)
    worker.is_cut_off = True
    world.wait_until(lambda: answers)
    assert answers[0].text.startswith("restarted all ranks within reach")
    worker.reconnect()
    world.wait_until(lambda: worker.state.model.release.asked.max_num_seqs == 7 and world.is_healthy())
    assert {rank.release.rank_cfg.max_num_seqs for rank in world.ranks} == {7}


def test_an_api_server_that_survives_sigkill_holds_up_no_command():
    world = World("three ranks")
    stuck = world.api_servers[1]
    stuck.frozen = True
    stuck.stop = lambda grace: world.timeline.after(10, stuck.tell, parent_link.Unkillable(stuck.key))
    assert world.run(control.Restart(0)).text == "restarted rank 0"
