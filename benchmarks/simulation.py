"""A SIMULATION: the real router and block pool on a made-up trace, with no model and no network.

Each rank gets the same share of conversations, which all begin with one system prompt.
"""

import random
import statistics
import time
from collections import deque

import numpy as np

from benchmarks.rig import Verdicts
from fastdeploy_dp.cache.block_pool import BlockPool
from fastdeploy_dp.routing import Candidates, PrefixIndex, Router

SYSTEM_BLOCKS = 8
BLOCKS_PER_TURN = 6
TURNS = 6
CONVERSATIONS_PER_RANK = 8
OPEN_PER_RANK = 4
BLOCKS_PER_RANK = 400


def make_trace(ranks):
    """Each request's block names, in order of arrival."""
    generator = random.Random(0)
    system = [generator.randbytes(16) for _ in range(SYSTEM_BLOCKS)]
    histories = [list(system) for _ in range(ranks * CONVERSATIONS_PER_RANK)]
    for _ in range(TURNS):
        generator.shuffle(histories)
        for history in histories:
            history += (generator.randbytes(16) for _ in range(BLOCKS_PER_TURN))
            yield list(history)


def simulate(policy, ranks):
    """The share of blocks found cached, the busiest rank's load over the mean, and seconds per decision."""
    index, candidates = PrefixIndex(), Candidates.of(range(ranks))
    router, pools = Router(policy, index), [BlockPool(BLOCKS_PER_RANK) for _ in range(ranks)]
    sequences, backlog, served = np.zeros((3, ranks))
    under_way, costs, hits, blocks = deque(), [], 0, 0
    for names in make_trace(ranks):
        began = time.perf_counter()
        rank = router.choose(names, candidates, sequences, backlog)
        costs.append(time.perf_counter() - began)
        pool = pools[rank]
        cached = pool.claim_prefix(names)
        held = cached + pool.allocate(len(names) - len(cached))
        for block, name in zip(held, names, strict=True):
            pool.publish(block, name)
        pool.release(held)
        stored, dropped = pool.cached_hashes.take_changes()
        index.drop(rank, dropped)
        index.store(rank, stored)
        hits, blocks = hits + len(cached), blocks + len(names)
        served[rank] += 1
        sequences[rank] += 1
        under_way.append(rank)
        if len(under_way) > ranks * OPEN_PER_RANK:
            sequences[under_way.popleft()] -= 1
    return hits / blocks, served.max() / served.mean(), statistics.median(costs)


def main():
    print("SIMULATION\nranks  policy       cached  busiest/mean  per decision")
    cost = {}
    for ranks in (8, 64, 256, 1024):
        for policy in ("round-robin", "cache-aware"):
            hit, skew, cost[ranks] = simulate(policy, ranks)
            print(
                f"{ranks:5}  {policy:11}  {hit:6.0%}  {skew:12.2f}  {cost[ranks] * 1e6:9.1f} us", flush=True
            )
    verdicts, ratio = Verdicts(), cost[1024] / cost[8]
    verdicts.check(ratio <= 4, f"a decision at 1,024 ranks costs {ratio:.2f}x one at 8; at most 4")
    verdicts.exit()


if __name__ == "__main__":
    main()
