"""Ranks that follow the load, and models that take turns on the devices."""

import pytest

from fastdeploy_dp.ipc import control
from fastdeploy_dp.launcher.autoscaler import SHORTEST_STAY
from tests.simulation.test_queue import check_all_end_whole, flood
from tests.simulation.world import World


class SlowWorld(World):
    load_seconds = 30


def elastic(kind=World, **settings):
    return kind("one rank", **{"dp": 6, "min_dp": 1, "max_num_seqs": 4, "idle_timeout": 20, **settings})


def models(*names, **settings):
    """On two devices. A test's own settings must be hashable, so the list is made here."""
    entries = tuple(_Entry(model=name) for name in names)
    return World(
        "one rank", models=entries, **{"min_dp": 0, "device_ids": "0,1", "max_num_seqs": 2, **settings}
    )


class _Entry(dict):
    def __hash__(self):
        return hash(self["model"])


def keep_busy(world, streams, seconds):
    """Keeps this many requests open."""
    for _ in range(4 * seconds):
        flood(world, streams - sum(not client.endings for client in world.clients), 20, key_name="a")
        world.timeline.run(0.25)


def starts(world):
    return len(world.ranks_by_address)


def test_a_slow_start_brings_only_the_ranks_that_the_load_needs_and_they_go_after_the_idle_timeout():
    world = elastic(SlowWorld, startup_timeout=60)
    keep_busy(world, 4, 30)
    assert starts(world) == 1
    keep_busy(world, 12, 120)
    assert len(world.ranks) == starts(world) == 3
    keep_busy(world, 6, 15)
    assert len(world.ranks) == 3
    keep_busy(world, 6, 60)
    assert (len(world.ranks), starts(world)) == (2, 3)
    check_all_end_whole(world)
    world.timeline.run(25)
    assert [member.state for member in world.head.membership.members] == ["ready"] + ["idle"] * 5


def test_a_load_that_swings_within_the_idle_timeout_starts_each_rank_once():
    world = elastic()
    for _ in range(8):
        keep_busy(world, 8, 8)
        check_all_end_whole(world)
        world.timeline.run(8)
    assert starts(world) == 2


@pytest.mark.parametrize("engine", ["paddle", "vllm"])
def test_with_no_minimum_each_request_after_a_pause_loads_the_model_and_waits_for_it(engine):
    world = elastic(min_dp=0, idle_timeout=3, engine=engine)
    for round_ in range(12):  # some come while the rank is on its way down
        assert round_ or not world.ranks
        world.request(4)
        check_all_end_whole(world)
        world.timeline.run(2.5 + round_ / 8)
    world.timeline.run(5)
    assert not world.ranks and 1 < starts(world) < 12


def test_another_rank_stands_in_for_a_disabled_one_and_covers_a_rolling_restart():
    world = elastic()
    assert isinstance(world.run(control.RollingRestart({"model": "new"})), control.Done)
    assert isinstance(world.run(control.SetEnabled(0, False)), control.Done)
    world.timeline.run(60)
    assert [(rank.plan.rank, rank.release.version) for rank in world.ranks] == [(1, "new")]


def test_a_rolling_restart_of_an_unloaded_model_tries_it_and_rolls_back():
    world = elastic(min_dp=0)
    world.start_faults.append(lambda rank: rank.release.version == "broken")
    assert "rolled back" in world.run(control.RollingRestart({"model": "broken"})).message
    world.request(4)
    check_all_end_whole(world)
    assert world.clients[0].version == "old"


def test_three_models_under_steady_load_take_turns_on_two_devices_without_thrashing():
    world, seconds = models("a", "b", "c"), 200
    for _ in range(seconds):
        for model in range(3):
            world.request(2, model=model)
        world.timeline.run(1)
        assert len({rank.plan.devices for rank in world.ranks}) == len(world.ranks) <= 2
    check_all_end_whole(world)
    assert max(client.first_token_at - client.began_at for client in world.clients) < 2 * SHORTEST_STAY
    assert starts(world) <= 2 + 2 * seconds / SHORTEST_STAY


def test_a_flood_takes_an_unused_models_device_but_not_the_last_of_one_in_use():
    world = models("a", "b", dp=2)
    world.request(2, model=1)
    flood(world, 400, 20, model=0, key_name="a")
    for _ in range(30):
        world.request(2, model=1)
        world.timeline.run(1 / 4)
        world.request(4, model=1)
        world.timeline.run(3 / 4)
    assert sorted(rank.plan.model for rank in world.ranks) == [0, 1] and starts(world) == 2
    world.timeline.run(10)
    assert [rank.plan.model for rank in world.ranks] == [0, 0]
    late = world.request(2, model=1)
    world.timeline.run(2 * SHORTEST_STAY)
    assert late.endings == ["complete"]
    check_all_end_whole(world)
