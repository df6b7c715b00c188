"""Blame and routing when several things go wrong at once, on the simulated deployment."""

import pytest

from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.counters import Column
from tests.simulation.world import World

CRASH = "was killed by SIGSEGV"


def finish(world):
    """The clients that did not get a whole answer."""
    world.wait_until(lambda: all(client.endings for client in world.clients))
    return [client for client in world.clients if client.endings != ["complete"]]


def rank_numbered(world, number):
    return next(rank for rank in world.ranks if rank.plan.rank == number)


@pytest.mark.parametrize("how", ["was killed by SIGKILL", CRASH])
@pytest.mark.parametrize("seed", range(5))
def test_nobody_is_blamed_when_all_ranks_die_together(how, seed):
    world = World("three ranks", seed)
    world.timeline.max_lag = 0.3  # so the deaths are noticed one by one
    for number in range(12):
        world.request(30, number)
    world.timeline.run(1)
    for rank in world.ranks:
        rank.die(how)
    assert not finish(world)


@pytest.mark.parametrize("how", ["was killed by SIGKILL", CRASH])
def test_two_crashes_do_not_make_a_queue_run_one_at_a_time(how):
    world = World("three ranks", max_num_seqs=512)
    for _ in range(900):
        world.request(20)
    began = world.timeline.now
    for number in (0, 1):
        rank_numbered(world, number).die(how)
        world.timeline.run(0.3)
    assert not finish(world) and world.timeline.now - began < 15  # an answer takes 5 s


def test_a_suspect_is_not_blamed_for_a_crash_that_another_job_causes_during_its_trial():
    world = World("one rank")
    innocent = world.request(30)
    for _ in range(2):
        world.timeline.run(10, until=lambda: world.ranks and world.ranks[0].sequences)
        world.ranks[0].die(CRASH)
    poison = world.request(30)
    world.poison[poison.prompt[0]] = 11
    assert finish(world) == [poison] and innocent.job.output_tokens == 30


def test_a_slow_rank_is_avoided_and_readmitted_but_never_restarted():
    world = World("three ranks")
    slow, link = rank_numbered(world, 1), world.api_servers[0].dispatcher.links[1]

    def share_of_slow_rank(seconds):
        before = link.counters._cells[Column.REQUESTS]
        for _ in range(2 * seconds):
            world.request(4)
            world.timeline.run(0.5)
        return (link.counters._cells[Column.REQUESTS] - before) / (2 * seconds)

    slow.slowdown = 10
    assert share_of_slow_rank(120) > 0
    assert link.health == "slow" and share_of_slow_rank(120) == 0
    slow.slowdown = 1
    share_of_slow_rank(120)
    assert link.health == "ok" and share_of_slow_rank(30) > 0.2
    assert slow.alive and not finish(world)


def test_a_slow_rank_is_readmitted_although_a_connection_broke_during_its_probe():
    world = World("three ranks")
    dispatcher, slow = world.api_servers[0].dispatcher, rank_numbered(world, 1)
    link, slow.slowdown = dispatcher.links[1], 10
    world.wait_until(lambda: world.request(4) and link.health == "slow")
    world.wait_until(lambda: dispatcher.probes.waits_for(link))
    slow.slowdown = 1
    link.channel.send(None)  # as ZMQ does when it has connected again
    world.wait_until(lambda: link.health == "ok")
    assert not finish(world)


def test_a_worker_that_missed_the_whole_of_a_new_models_rollout_catches_up():
    world = World("two nodes")
    worker, answers = world.launchers[1], world.send(control.RollingRestart({"model": "new"}, True))
    world.timeline.run(10, until=lambda: world.head.fleet.members[0].state != "ready")
    worker.is_cut_off = world.api_servers[0].frozen = True  # the latter delays the rollout
    world.wait_until(lambda: answers)
    worker.reconnect()
    world.wait_until(world.is_healthy)
    assert {rank.release.version for rank in world.ranks} == {"new"}
