from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.routing.policies import least_load, round_robin

loads = st.lists(st.integers(0, 5), min_size=1, max_size=16)


@given(loads, st.integers(0, 1000))
def test_least_load_takes_turns_among_the_least_loaded(loads, first):
    least = {index for index, load in enumerate(loads) if load == min(loads)}
    assert {least_load(loads, turn) for turn in range(first, first + len(loads))} == least


@given(loads, st.integers(0, 1000))
def test_round_robin_reaches_every_rank_whatever_its_load(loads, first):
    assert {round_robin(loads, turn) for turn in range(first, first + len(loads))} == set(range(len(loads)))
