"""What `reload` and `disable` do to the ranks, with fake processes."""

import pytest

from fastdeploy_dp.ipc.control import Done, Failed, Restart, RollingRestart, Scale, SetEnabled
from tests.simulation.world import World


def settings(world, name):
    return {getattr(rank.release.rank_cfg, name) for rank in world.ranks}


def test_it_undoes_neither_a_scale_nor_a_rolling_restart():
    world = World("three ranks")
    world.run(Scale(2))
    world.run(RollingRestart({"max_num_seqs": "7"}))
    assert isinstance(world.reload(max_model_len=50), Done)
    assert (len(world.ranks), settings(world, "max_num_seqs"), settings(world, "max_model_len")) == (
        2,
        {7},
        {50},
    )


@pytest.mark.parametrize(
    ("changes", "new_starts"),
    [
        ({"routing": "least-load", "max_concurrency": 9, "api_key": "key", "reasoning_parser": "qwen3"}, 0),
        ({"engine_args": "--for-another-engine"}, 0),
        ({"dp": 4}, 1),
        ({"max_num_seqs": 7}, 3),
        ({"max_num_seqs": 7, "dp": 5}, 5),
        ({"max_num_seqs": 7, "dp": 2}, 2),
        ({"max_num_seqs": 7, "dp": 1}, 1),
    ],
)
def test_it_starts_as_few_ranks_as_it_can(changes, new_starts):
    world = World("three ranks")
    old = set(world.ranks_by_address)
    assert isinstance(world.reload(**changes), Done)
    assert len(world.ranks_by_address.keys() - old) == new_starts
    assert len(world.ranks) == changes.get("dp", 3) and settings(world, "max_num_seqs") == {
        changes.get("max_num_seqs")
    }
    assert world.reload(**changes).text == "there is nothing to apply"


def test_the_only_rank_rolls_only_with_force_or_a_second_rank():
    world = World("one rank")
    assert "pass --force" in world.reload(max_num_seqs=7, max_concurrency=9).message
    assert world.head.state.cfg.max_concurrency != 9
    assert isinstance(world.reload(max_num_seqs=7, dp=2), Done) and settings(world, "max_num_seqs") == {7}


@pytest.mark.parametrize("changes", [{"port": 1}, {"tp": 2}, {"engine": "vllm"}, {"device_ids": "5,6,7"}])
def test_a_change_that_needs_a_full_restart_changes_nothing(changes):
    world = World("three ranks")
    refusal = world.reload(max_num_seqs=7, max_concurrency=9, **changes)
    assert refusal.exit_code == 2 and next(iter(changes)) in refusal.message
    assert settings(world, "max_num_seqs") == {None} and world.head.state.cfg.max_concurrency != 9


def test_a_change_that_was_applied_before_a_failure_can_be_reverted():
    world = World("three ranks")
    world.start_faults.append(lambda rank: rank.plan.rank == 3)
    assert isinstance(world.reload(max_num_seqs=7, dp=4), Failed) and settings(world, "max_num_seqs") == {7}
    assert isinstance(world.reload(), Done) and settings(world, "max_num_seqs") == {None}


@pytest.mark.parametrize(
    ("layout", "rank"), [("three ranks", 0), ("two nodes", 1), ("a group spans nodes", 2)]
)
def test_a_disabled_rank_stays_out_and_returns_with_the_new_settings(layout, rank):
    world = World(layout)
    assert isinstance(world.run(SetEnabled(rank, False)), Done)
    assert "is disabled" in world.run(Restart(rank)).message
    assert isinstance(world.reload(force=True, model="new"), Done)
    world.timeline.run(10)
    assert world.head.fleet.members[rank].state == "disabled" and rank not in {
        r.plan.rank for r in world.ranks
    }
    assert isinstance(world.run(SetEnabled(rank, True)), Done)
    assert world.head.fleet.members[rank].state == "ready" and settings(world, "model") == {"new"}


def test_one_model_can_become_a_list_and_all_of_a_list_can_be_replaced():
    world = World("three ranks")
    before = world.ranks
    assert isinstance(world.reload(models=[{"model": "old"}, {"model": "b", "dp": 1}]), Done)
    assert world.ranks[:3] == before and len({rank.plan.devices for rank in world.ranks}) == 4
    assert isinstance(world.reload(dp=1, models=[{"model": "c"}, {"model": "d"}]), Done)
    assert settings(world, "model") == {"c", "d"}


def test_a_change_that_has_failed_is_tried_again_by_the_next_reload():
    world = World("three ranks")
    world.start_faults.append(lambda rank: rank.release.version == "new")
    assert "rolled back" in world.reload(model="new", max_concurrency=9).message
    assert world.head.state.cfg.max_concurrency == 9
    world.start_faults.clear()
    assert isinstance(world.reload(model="new"), Done) and settings(world, "model") == {"new"}


def test_swapping_a_name_and_its_alias_restarts_no_rank():
    def entries(*names):
        return [{"model": "old", "dp": 2, "served_model_name": list(names)}, {"model": "second"}]

    world = World("two models")
    before = world.ranks
    for names in (["old", "alias"], ["alias", "old"]):
        assert isinstance(world.reload(models=entries(*names)), Done)
        assert world.head.membership.served[0].names == names and world.ranks == before


def test_the_last_model_stays_if_its_successor_cannot_start_and_the_history_says_why():
    world = World("two models")
    world.start_faults.append(lambda rank: rank.release.asked.model == "c")
    assert "c was not added: rank" in world.reload(models=[{"model": "c"}]).message
    world.wait_until(world.is_healthy)
    assert settings(world, "model") == {"second"}
    errors = [event.text for event in world.head.membership.events if event.level == "error"]
    assert any(text.startswith("c cannot serve: rank") for text in errors)


def test_a_long_answer_delays_the_removal_of_its_model_by_the_drain_timeout_at_most():
    world = World("two models")
    client = world.request(10_000)
    assert client.version.startswith("second")
    assert isinstance(world.reload(models=[{"model": "old", "dp": 2}], drain_timeout=5), Done)
    assert client.endings and settings(world, "model") == {"old"}
