"""Commands and faults on simulated ranks that share 8 experts."""

import signal

import pytest

from fastdeploy_dp.ipc import control
from fastdeploy_dp.launcher import parent_link
from tests.simulation import world as layouts
from tests.simulation.processes import true_token
from tests.simulation.world import EXPERTS, NODES, World

ROLL = control.RollingRestart({"model": "new"})
# Too many to add to the random schedules.
MORE_LAYOUTS = {
    "three ranks of experts": [{"dp": 3, **EXPERTS}],
    "six ranks on three nodes": [
        {"dp": 6, **EXPERTS, **NODES, "nnodes": 3, "node_rank": n} for n in range(3)
    ],
    "one copy on two nodes": [
        {"dp": 2, **EXPERTS, **NODES, "expert_replicas": 1, "node_rank": n} for n in (0, 1)
    ],
    "experts and an API on each node": [
        {"dp": 4, **EXPERTS, **NODES, "serve_api": True, "node_rank": n} for n in (0, 1)
    ],
    "one rank may do": [{"dp": 2, **EXPERTS, "expert_replicas": 1, "min_ready_ranks": 1}],
}
WITH_TWO_SETS = [
    "two copies of experts",
    "experts on two nodes",
    "six ranks on three nodes",
    "experts and an API on each node",
]


@pytest.fixture(autouse=True)
def more_layouts(monkeypatch):
    monkeypatch.setattr(layouts, "LAYOUTS", layouts.LAYOUTS | MORE_LAYOUTS)


def run_under_load(world, command):
    """At each moment some rank is ready, and no request is on a rank that lacks an expert."""
    answers = world.send(command)
    while not answers:
        assert world.timeline.now < 300
        world.request(12, len(world.clients))
        world.timeline.run(0.25)
        assert world.head.fleet.ready_ranks
        running = (rank for rank in world.ranks if rank.key.index in rank.launcher.fleet.expert_peers)
        assert all(rank.has_every_expert for rank in running if rank.sequences)
    world.wait_until(lambda: all(client.endings for client in world.clients))
    for client in world.clients:
        assert client.endings == ["complete"]
        assert client.tokens == [true_token(f"{client.version}@", client.prompt, n) for n in range(12)]
    return answers[0]


def versions(world):
    world.wait_until(world.is_healthy)
    return {rank.release.version for rank in world.ranks}


@pytest.mark.parametrize("layout", WITH_TWO_SETS)
def test_a_change_of_weights_serves_throughout(layout):
    world = World(layout)
    count = len(world.ranks)
    assert run_under_load(world, ROLL).text == f"restarted all ranks; {count} of {count} are ready"
    assert versions(world) == {"new"}


@pytest.mark.parametrize("layout", WITH_TWO_SETS[:2])
@pytest.mark.parametrize("broken", range(4))
def test_a_change_of_weights_is_rolled_back_from_any_rank(layout, broken):
    world = World(layout)
    world.start_faults.append(lambda rank: (rank.plan.rank, rank.release.version) == (broken, "new"))
    assert "rolled back" in run_under_load(world, ROLL).message
    assert versions(world) == {"old"}


def test_a_warm_up_that_fails_after_its_step_rolls_back_at_once():
    world = World("two copies of experts")
    answers = world.send(ROLL)
    world.wait_until(lambda: world.ranks[1].release.version == "new")
    world.start_faults.append(lambda rank: (rank.plan.rank, rank.release.version) == (0, "new"))
    world.ranks[0].die("exited with code 1")
    world.wait_until(lambda: answers)
    assert answers[0].message.startswith("rank 0 exited with code 1") and versions(world) == {"old"}


def test_without_two_separate_sets_the_weights_change_only_by_force():
    world = World("three ranks of experts")
    assert run_under_load(world, control.RollingRestart()).text.endswith("3 of 3 are ready")
    before = world.ranks
    assert "two separate sets of ranks" in run_under_load(world, ROLL).message
    assert world.ranks == before and not world.head.state.model.rollout.is_under_way
    client = world.request(100)
    assert world.run(control.RollingRestart({"model": "new"}, force=True)).text.endswith("3 of 3 are ready")
    assert (client.endings, versions(world)) == (["complete"], {"new"})


def test_a_reload_that_would_change_the_shares_changes_nothing():
    world = World("two copies of experts")
    before = world.ranks
    assert (
        "nothing was changed: dp: the experts are spread over 4" in world.reload(dp=6, max_num_seqs=3).message
    )
    assert world.ranks == before


def test_ranks_are_not_judged_by_a_pace_that_depends_on_their_peers():
    world = World("two copies of experts")
    world.ranks[0].slowdown = 10
    for _ in range(200):
        world.request(4)
        world.timeline.run(0.25)
        assert {link.health for link in world.api_servers[0].dispatcher.links.values()} == {"ok"}


def test_a_restart_goes_back_when_the_other_copy_fails_meanwhile():
    world = World("two copies of experts")
    draining, twin = world.ranks[0], world.ranks[2]
    for _ in range(8):
        world.request(200)
    answers = world.send(control.Restart(0))
    world.wait_until(lambda: world.head.fleet.members[0].state == "draining")
    world.start_faults.append(lambda rank: True)
    twin.die()
    world.wait_until(lambda: answers)
    assert "no other rank holds experts 0-3 to cover for rank 0" in answers[0].message and draining.alive


def test_a_node_with_the_only_copy_drains_until_other_nodes_requests_have_ended():
    world = World("one copy on two nodes")
    worker, short, client = world.launchers[1], world.request(2), world.request(40)
    assert (short.job.rank, client.job.rank) == (1, 0)
    worker.post(parent_link.Signalled(signal.SIGTERM))
    world.wait_until(lambda: worker.state.stage == "stopped")
    assert client.endings == ["complete"]
    world.wait_until(lambda: world.head.fleet.members[0].state == "waiting")


def test_requests_that_wait_for_an_expert_have_the_usual_deadline():
    world = World("one copy of experts")
    survivor, client = world.ranks[0], world.request(40)
    world.start_faults.append(lambda rank: True)
    world.ranks[1].die()
    world.wait_until(lambda: client.endings, 1000)
    assert "--failover-timeout" in client.endings[0] and survivor.alive


def test_a_start_ends_if_an_expert_can_never_be_loaded():
    class Broken(World):
        def fails_to_start(self, rank):
            return rank.plan.rank == 1

        def is_healthy(self):
            return self.head.state.stage == "stopped"

    failure = Broken("one rank may do").head.state.failure
    assert failure.message.startswith("no rank holds experts 4-7: rank 1 exited with code 1")


def test_a_rollback_converges_although_the_only_copy_cannot_start_for_a_while():
    world = World("one copy of experts")
    end = world.timeline.now + 6
    world.start_faults.append(lambda rank: rank.plan.rank == 1 and world.timeline.now < end)
    assert "rank 1 exited" in world.run(control.RollingRestart({"model": "new"}, force=True)).message
    assert versions(world) == {"old"}


def test_a_worker_catches_up_with_a_setting_that_the_head_got_by_a_restart():
    world = World("experts on two nodes")
    worker, keys = world.launchers[1], {"digest": "alice"}
    world.restart_launcher(0, max_num_seqs=7)
    world.wait_until(world.is_healthy)
    answers = world.send_reload(launcher=worker, keys=keys, max_num_seqs=7)
    assert worker.state.credentials.key_names == keys
    world.wait_until(lambda: answers)
    assert answers[0].text == "reloaded" and {rank.release.asked.max_num_seqs for rank in world.ranks} == {7}
