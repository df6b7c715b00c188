import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.cache.block_pool import CachedHashes
from fastdeploy_dp.routing import Candidates, PrefixIndex, Router

NAMES = [bytes([number]) for number in range(40)]
loads = st.lists(st.integers(0, 5), min_size=1, max_size=16)


def choose(router, sequences, names=(), ranks=None, backlog=None):
    sequences = np.array(sequences, float)
    backlog = np.zeros_like(sequences) if backlog is None else np.array(backlog, float)
    return router.choose(names, Candidates.of(ranks or range(len(sequences))), sequences, backlog)


@given(loads, st.sampled_from(["least-load", "cache-aware"]))
def test_without_a_hit_the_least_loaded_take_turns(loads, policy):
    router = Router(policy, PrefixIndex())
    least = {rank for rank, load in enumerate(loads) if load == min(loads)}
    assert {choose(router, loads, NAMES) for _ in loads} == least


@given(loads)
def test_round_robin_reaches_every_rank_whatever_its_load(loads):
    router = Router("round-robin", PrefixIndex())
    assert {choose(router, loads) for _ in loads} == set(range(len(loads)))


def test_a_hit_is_weighed_against_load_and_counts_only_among_the_candidates():
    index = PrefixIndex()
    index.store(1, NAMES[:10])
    index.store(2, NAMES)

    def chosen(sequences, **options):
        return choose(Router("cache-aware", index), sequences, NAMES, **options)

    assert chosen([0, 0, 10]) == 2
    assert chosen([0, 0, 40]) == 1
    assert chosen([0, 0, 0], backlog=[0, 0, 5000]) == 1
    assert chosen([0, 40, 40]) == 0
    assert chosen([0, 0, 0], ranks=[0, 1]) == 1


def test_a_rank_that_can_copy_the_prefix_takes_over_much_sooner_than_one_on_another_node():
    index = PrefixIndex()
    index.store(0, NAMES)
    index.stores = [0b011, 0b100]

    def chosen(sequences, **options):
        return choose(Router("cache-aware", index), sequences, NAMES, **options)

    assert [chosen(loads) for loads in ([1, 0, 0], [8, 4, 0], [60, 60, 0])] == [0, 1, 2]
    assert chosen([0, 4, 0], ranks=[1, 2]) == 1


@given(st.dictionaries(st.integers(0, 1023), st.sets(st.integers(0, 5)), max_size=6), st.integers(0, 1023))
def test_levels_give_each_ranks_longest_unbroken_prefix(held, forgotten):
    index = PrefixIndex()
    for rank, blocks in held.items():
        index.store(rank, NAMES[:8])
        index.drop(rank, [name for number, name in enumerate(NAMES) if number not in blocks])
    index.forget(forgotten)
    levels = index.levels(NAMES, (1 << 1024) - 1)
    for rank, blocks in held.items():
        expected = 0 if rank == forgotten else min(set(range(7)) - blocks)
        assert max((depth for depth, ranks in levels if ranks >> rank & 1), default=0) == expected


def test_a_full_index_forgets_the_oldest():
    index = PrefixIndex(capacity=10)
    index.store(0, NAMES)
    assert len(index) == 10
    assert (index.levels(NAMES, 1), index.levels(NAMES[30:], 1)) == ([], [(10, 1)])


@given(st.lists(st.tuples(st.sampled_from(["add", "remove", "tell", "greet"]), st.sampled_from(NAMES[:3]))))
def test_news_keeps_every_listener_exact_whenever_it_joined(steps):
    holdings, copies, listeners = CachedHashes(), [], [set()]
    for action, name in [*steps, ("tell", None)]:
        if action == "add":
            holdings.add(name)
            copies.append(name)
        elif action == "remove" and name in copies:
            holdings.remove(name)
            copies.remove(name)
        elif action == "greet":
            listeners.append(set(holdings.reported()))
        elif action == "tell":
            stored, dropped = holdings.take_changes()
            listeners = [known - set(dropped) | set(stored) for known in listeners]
            assert all(known == set(copies) for known in listeners)


@given(
    st.lists(st.tuples(st.sampled_from(["store", "drop", "forget"]), st.integers(0, 3), st.integers(0, 5)))
)
def test_a_lost_ranks_blocks_stay_forgotten_whatever_is_stored_later(steps):
    index, held = PrefixIndex(), {rank: set() for rank in range(4)}
    for step, rank, block in steps:
        if step == "forget":
            index.forget(rank)
            held[rank].clear()
        else:
            getattr(index, step)(rank, [NAMES[block]])
            (held[rank].add if step == "store" else held[rank].discard)(block)
    for block in range(6):
        holders = sum(1 << rank for rank in held if block in held[rank])
        assert index.levels([NAMES[block]], 0b1111) == ([(1, holders)] if holders else [])


def test_losing_a_rank_touches_no_entry_of_the_index():
    index = PrefixIndex()
    index.store(0, NAMES)
    entries, index._entries = index._entries, None
    index.forget(0)
    index._entries = entries
    assert index.levels(NAMES, 1) == []


def test_a_system_prompt_spreads_although_most_requests_match_more_than_it():
    """Only a conversation's first turn ends its match at the system prompt, and here that is one in six."""
    index = PrefixIndex()
    router, homes = Router("cache-aware", index), []
    for conversation in range(24):
        names, ranks = NAMES[:20], set()
        for turn in range(6):
            names = [*names, f"{conversation} {turn}".encode()]
            ranks.add(rank := choose(router, [0, 0, 0, 0, 0], names))
            index.store(rank, names)
        homes += ranks
    assert len(homes) == 24 and set(homes) == {0, 1, 2, 3, 4}
