"""The parts of a group agree on one attempt, however late they hear of each other."""

import random

import pytest

from fastdeploy_dp.ipc.cluster import NodeLayout
from fastdeploy_dp.launcher.group_barrier import Barrier, first_part, nodes_of


def layout(node=0, nnodes=3, ranks=6, group_size=6):
    return NodeLayout("paddle", nnodes, node, ranks, group_size, ())


def test_groups_need_not_end_where_nodes_do():
    spans = [list(nodes_of(group, layout(nnodes=2, ranks=6, group_size=2))) for group in range(3)]
    assert spans == [[0], [0, 1], [1]]


@pytest.mark.parametrize("seed", range(40))
def test_parts_settle_after_crashes_and_never_serve_with_a_stranger(seed):
    chance = random.Random(seed)
    views = [{} for _ in range(3)]
    parts = [first_part(0, layout(node)) for node in range(3)]
    partners = {}  # of each attempt that has served

    def barrier_at(node):
        return Barrier.of(parts[node], views[node].values(), layout(node))

    def next_part(barrier, turn):
        if not barrier.own.attempt:
            return barrier.offer(f"attempt {turn}", "v")
        if not barrier.own.started_with:
            return barrier.try_start() or barrier.own
        if barrier.ended_part:
            return barrier.end(None)
        if barrier.all_loaded:
            for attempt in barrier.own.started_with:
                assert partners.setdefault(attempt, barrier.own.started_with) == barrier.own.started_with
        return barrier.finish_loading()

    for turn in range(1500):
        node, other = chance.sample(range(3), 2)
        if turn < 1000 and chance.random() < 0.02:
            parts[node] = barrier_at(node).end("crashed")
        elif turn < 1000 and chance.random() < 0.02:
            views[node].clear()
        elif chance.random() < 0.5:
            views[node][other] = parts[other]
        else:
            parts[node] = next_part(barrier_at(node), turn)
    assert all(barrier.all_loaded and not barrier.ended_part for barrier in map(barrier_at, range(3)))
    assert len({part.started_with for part in parts}) == 1
