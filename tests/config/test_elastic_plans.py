import pytest

from fastdeploy_dp import Config
from fastdeploy_dp.config.plan import Host, make_plan
from fastdeploy_dp.errors import ConfigError

TWO_GPUS = Host("host", ("0", "1", "2", "3"), 4, 1 << 40, ("0", "1"))


def plan(**settings):
    return make_plan(Config(engine="vllm", **settings), TWO_GPUS).ranks


def test_models_may_ask_for_more_gpus_than_there_are_if_their_minimums_fit():
    ranks = plan(dp=2, min_dp=0, models=[{"model": "a"}, {"model": "b", "min_dp": 1}, {"model": "c"}])
    assert [rank.devices for rank in ranks if not rank.is_elastic] == [("0",)]
    assert {(rank.device_pool, rank.ranks_on_gpu) for rank in ranks if rank.is_elastic} == {(("0", "1"), 1)}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dp": 2, "min_dp": 3}, "above the 2 ranks"),
        ({"dp": 3, "min_dp": 1}, "3 ranks need 3 devices"),
        ({"dp": 2, "min_dp": 1, "group_size": 2}, "can only run together"),
        ({"dp": 2, "min_dp": 1, "enable_expert_parallel": True}, "can only run together"),
        ({"prefill": 1, "decode": 1, "min_dp": 1}, "which role is short"),
        ({"dp": 2, "min_dp": 1, "head": "head:7000"}, "only part of the load"),
        ({"attach": "a:1,b:1", "min_dp": 1}, "cannot start or stop"),
        ({"models": [{"model": "a", "min_dp": 0}, {"model": "b", "dp": 2}]}, "a could never load"),
        ({"dp": 2, "min_dp": 1, "models": [{"model": name} for name in "abc"]}, "other models leave 0"),
    ],
)
def test_a_layout_that_cannot_follow_the_load_is_refused_with_the_reason(settings, reason):
    with pytest.raises(ConfigError, match=reason):
        plan(**settings)
