from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_dp.cache.block_pool import BlockPool


def cached(pool: BlockPool, names: list[bytes]) -> list[int]:
    blocks = pool.allocate(len(names))
    for block, name in zip(blocks, names, strict=True):
        pool.publish(block, name)
    pool.release(blocks)
    return blocks


def test_a_released_prefix_is_found_again_up_to_the_first_miss():
    pool = BlockPool(4)
    blocks = cached(pool, [b"a", b"b", b"c"])
    assert pool.used == 0
    assert pool.claim_prefix([b"a", b"b", b"x", b"c"]) == blocks[:2]
    assert pool.used == 2


def test_empty_blocks_go_first_and_then_the_tail_of_the_oldest_prefix():
    pool = BlockPool(5)
    old, new = cached(pool, [b"a", b"b"]), cached(pool, [b"c", b"d"])
    assert pool.allocate(2)[1] == old[1]
    assert pool.claim_prefix([b"a", b"b"]) == old[:1]
    assert pool.claim_prefix([b"c", b"d"]) == new


def test_a_second_copy_of_a_block_is_not_kept():
    pool = BlockPool(2)
    first = cached(pool, [b"a"])
    second = cached(pool, [b"a"])
    assert pool.allocate(1) == second
    assert pool.claim_prefix([b"a"]) == first


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab", min_size=1, max_size=4) | st.integers(0, 5), max_size=40))
def test_a_block_is_never_rewritten_while_it_is_in_use_or_cached(actions):
    pool, contents, held = BlockPool(6), {}, []
    for action in actions:
        if isinstance(action, int):
            if held:
                pool.release(held.pop(action % len(held))[0])
        else:
            names = [action[: n + 1].encode() for n in range(len(action))]
            blocks = pool.claim_prefix(names)
            for name in names[len(blocks) :][: pool.free]:
                blocks += pool.allocate(1)
                contents[blocks[-1]] = name
                pool.publish(blocks[-1], name)
            held.append((blocks, names[: len(blocks)]))
        assert all([contents[block] for block in blocks] == names for blocks, names in held)
        assert pool.used == len({block for blocks, _ in held for block in blocks})
