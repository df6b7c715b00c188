"""The parts of a group agree on one life, however late they hear of each other."""

import random

import pytest

from fastdeploy_dp.ipc.cluster import NodeLayout
from fastdeploy_dp.launcher.span import Span, nodes_of


def layout(node=0, nnodes=3, ranks=6, group_size=6):
    return NodeLayout("paddle", nnodes, node, ranks, group_size, ())


def test_groups_need_not_end_where_nodes_do():
    spans = [list(nodes_of(group, layout(nnodes=2, ranks=6, group_size=2))) for group in range(3)]
    assert spans == [[0], [0, 1], [1]]


@pytest.mark.parametrize("seed", range(40))
def test_parts_settle_after_crashes_and_never_serve_with_a_stranger(seed):
    chance = random.Random(seed)
    views = [{} for _ in range(3)]
    spans = [Span(0, layout(node), views[node].values) for node in range(3)]
    partners = {}  # of each life that has served

    def step(span):
        if not span.part.life:
            span.offer()
        elif not span.part.started_with:
            span.try_start()
        elif span.ended_part:
            span.end(None)
        elif not span.part.loaded:
            span.finish_loading()
        elif span.all_loaded:
            for life in span.part.started_with:
                assert partners.setdefault(life, span.part.started_with) == span.part.started_with

    for turn in range(1500):
        node, other = chance.sample(range(3), 2)
        if turn < 1000 and chance.random() < 0.02:
            spans[node].end("crashed")
        elif turn < 1000 and chance.random() < 0.02:
            views[node].clear()
        elif chance.random() < 0.5:
            views[node][other] = spans[other].part
        else:
            step(spans[node])
    assert all(span.all_loaded and not span.ended_part for span in spans)
    assert len({span.part.started_with for span in spans}) == 1
