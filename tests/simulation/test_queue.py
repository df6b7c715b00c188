"""The real queue under overload, before fake ranks that make one token for each sequence in each step."""

from collections import Counter

import pytest

from fastdeploy_dp.gateway.dispatch.fair_queue import ROTATION_SECONDS
from fastdeploy_dp.gateway.dispatch.room import MIN_HEADROOM
from fastdeploy_dp.ipc.counters import Column
from tests.simulation.processes import STEP, true_token
from tests.simulation.world import World

SERVERS = pytest.mark.parametrize("servers", [1, 3])


class SilentWorld(World):
    ranks_announce_room = False


def overloaded(kind=World, places=4, servers=1, **settings):
    """With two ranks."""
    return kind("one rank", dp=2, max_num_seqs=places, api_server_count=servers, **settings)


def flood(world, count, max_tokens, server=0, **fields):
    return [world.request(max_tokens, server, **fields) for _ in range(count)]


def paused(world):
    return world.head.counters[..., Column.PAUSED].sum()


def check_all_end_whole(world):
    world.wait_until(lambda: all(client.endings for client in world.clients), 1000)
    for client in world.clients:
        expected = [true_token(f"{client.version}@", client.prompt, n) for n in range(client.max_tokens)]
        assert (client.endings, client.tokens) == (["complete"], expected)


@SERVERS
@pytest.mark.parametrize("kind", [World, SilentWorld])
def test_a_short_request_does_not_wait_for_another_keys_flood(kind, servers):
    world = overloaded(kind, servers=servers)
    flood(world, 40, 100, key_name="a")
    world.timeline.run(5)
    for _ in range(10):
        short = world.request(2, 1, key_name="b")
        world.timeline.run(6)  # its prompts must not make it the key with the most tokens
        assert short.endings == ["complete"] and short.first_token_at - short.began_at < 4 * STEP
    assert paused(world) > 0
    check_all_end_whole(world)


def test_a_short_request_does_not_wait_behind_sequences_that_the_engine_has_preempted():
    world = SilentWorld("one rank", max_num_seqs=6)
    flood(world, 12, 200, key_name="a")
    world.timeline.run(5)
    world.ranks[0].batch_size = 3  # as when its KV cache is full
    world.timeline.run(2)
    short = world.request(2, key_name="b")
    world.timeline.run(6)
    assert short.endings == ["complete"] and short.first_token_at - short.began_at < 4 * STEP
    check_all_end_whole(world)


def test_a_short_request_is_not_among_those_that_a_rank_has_in_hand():
    world = World("one rank", max_num_seqs=40)
    flood(world, 600, 40, key_name="a")
    for _ in range(8):
        world.timeline.run(2.7)
        short = world.request(2, key_name="b", prompt=[99])
        assert short.job.link is None or len(short.job.link.jobs) <= 40
        world.wait_until(lambda short=short: short.endings)
        assert short.first_token_at - short.began_at < 3 * STEP
    assert max(len(rank.sequences) for rank in world.ranks) <= 40


@SERVERS
def test_a_trickle_of_short_requests_pauses_the_flood_only_once(servers):
    world = overloaded(places=16, servers=servers)
    flood(world, 40, 200, key_name="a")
    world.timeline.run(5)
    for _ in range(10):
        short = world.request(2, 1, key_name="b", prompt=[99])
        world.timeline.run(2)
        assert short.endings == ["complete"]
    assert paused(world) == 1
    check_all_end_whole(world)


@pytest.mark.parametrize(
    ("weights", "ratio", "places", "servers"),
    [
        ("a=1", 1, 4, 1),
        ("a=3", 3, 4, 1),
        ("a=2,b=5", 0.4, 4, 1),
        pytest.param("a=1", 1, 1, 1, marks=pytest.mark.slow),
        pytest.param("a=3", 3, 1, 3, marks=pytest.mark.slow),
        pytest.param("a=2,b=5", 0.4, 4, 3, marks=pytest.mark.slow),
    ],
)
def test_keys_that_both_flood_get_tokens_by_their_weights(weights, ratio, places, servers):
    world, tokens = (
        overloaded(places=places, servers=servers, key_weights=weights, queue_timeout=9999),
        Counter(),
    )
    flood(world, 8, 400, key_name="a")  # what it gets while alone earns the other no credit
    world.timeline.run(100)
    before = {client: len(client.tokens) for client in world.clients}
    for server, (name, max_tokens) in enumerate({"a": 10, "b": 30}.items()):
        flood(world, 400, max_tokens, server, key_name=name)
    world.timeline.run(800 / places)
    for client in world.clients:
        prompt = len(client.prompt) * (client not in before and bool(client.tokens))
        tokens[client.job.key_name] += prompt + len(client.tokens) - before.get(client, 0)
    assert tokens["a"] / tokens["b"] == pytest.approx(ratio, rel=0.1)


def test_places_that_come_free_together_are_divided_by_weight():
    world = World("one rank", max_num_seqs=30, key_weights="a=2")
    flood(world, 30, 4)
    for name in "ab":
        flood(world, 60, 40, key_name=name, prompt=[99])
    world.timeline.run(12)
    running = Counter(job.key_name for job in world.api_servers[0].dispatcher.links[0].jobs.values())
    assert running["a"] / running["b"] == pytest.approx(2, rel=0.2)


@SERVERS
@pytest.mark.parametrize("kind", [World, SilentWorld])
@pytest.mark.parametrize("fields", [{"key_name": "a"}, {"is_flex": True}])
def test_one_key_keeps_every_batch_full_and_is_never_paused(kind, servers, fields):
    world = overloaded(kind, servers=servers)
    for number in range(160):
        world.request(40, number, **fields)
    check_all_end_whole(world)
    seconds = max(client.ended_at for client in world.clients) - world.clients[0].began_at
    assert 160 * 40 * STEP / 8 / seconds > 0.95 and not paused(world)


@SERVERS
def test_within_a_key_priority_comes_first_and_then_arrival_on_any_server(servers):
    world = World("one rank", max_num_seqs=1, api_server_count=servers)
    for number, priority in enumerate([0, 5, 0, 0, -1, 0]):
        world.request(4, number, priority=priority)
        world.timeline.run(0.01)
    check_all_end_whole(world)
    assert sorted(range(6), key=lambda n: world.clients[n].first_token_at) == [0, 4, 2, 3, 5, 1]


def test_flex_requests_give_up_all_places_at_once():
    world = overloaded()
    flex = flood(world, 20, 60, is_flex=True)
    world.timeline.run(2)
    others = flood(world, 8, 40, key_name="a")
    world.timeline.run(3)
    so_far = [len(client.tokens) for client in flex]
    assert all(client.tokens for client in others)
    world.timeline.run(3)
    assert [len(client.tokens) for client in flex] == so_far
    check_all_end_whole(world)


def test_a_stream_ends_however_often_other_keys_interrupt_it():
    world = World("one rank", max_num_seqs=1)
    flex = world.request(100, is_flex=True)
    for _ in range(200):
        world.request(1, key_name="a")
        world.timeline.run(3 * STEP)
    assert flex.endings == ["complete"] and paused(world) > 3
    check_all_end_whole(world)


def test_a_request_that_waits_too_long_is_refused_and_one_that_leaves_frees_its_place():
    world = World("one rank", max_num_seqs=1, queue_timeout=5)
    held = world.head.counters[0, :, Column.BODY_BYTES]
    running, leaving, second, late = (world.request(n, body_bytes=100) for n in (12, 12, 40, 1))
    assert sum(held) == 300
    leaving.disconnect()
    world.timeline.run(20)
    assert running.endings == second.endings == ["complete"] and not leaving.tokens
    assert "--queue-timeout" in late.endings[0] and 5 < late.ended_at - late.began_at < 6
    assert sum(held) == 0


def test_the_room_of_an_engine_that_tells_nothing_is_learned_and_a_new_rank_gets_its_share():
    world = overloaded(SilentWorld)
    world.ranks[0].die()
    world.wait_until(lambda: len(world.api_servers[0].dispatcher.links) == 1)
    flood(world, 200, 80, key_name="a")
    world.wait_until(lambda: len(world.ranks) == 2 and all(rank.sequences for rank in world.ranks))
    world.timeline.run(60)
    assert all(len(rank.sequences) >= 4 for rank in world.ranks)
    assert min(len(rank.sequences) for rank in world.ranks) <= 4 + 2 * MIN_HEADROOM
    check_all_end_whole(world)


class SmallCacheWorld(World):
    kv_tokens = 3 * 1024 + 100


def test_a_key_with_several_requests_pauses_one_stream_for_each():
    world = SmallCacheWorld("one rank", max_num_seqs=12)
    for number in range(20):
        world.request(200, key_name="a", prompt=[number + 1] * 400)
    world.timeline.run(5)
    short = flood(world, 2, 8, key_name="b", prompt=[99])
    world.wait_until(lambda: all(client.endings for client in short))
    assert paused(world) == 2
    check_all_end_whole(world)


def test_conversations_that_fit_the_cache_go_on_before_new_ones_and_none_starves():
    world, turns = SmallCacheWorld("one rank"), {}
    for _ in range(2000):
        for number in range(6):
            if number not in turns or turns[number].endings:
                turns[number] = world.request(4, key_name="a", prompt=[number + 1] * 1024)
        world.timeline.run(0.1)
    settled = sorted((c for c in world.clients[30:] if c.tokens), key=lambda client: client.first_token_at)
    order = [client.prompt[0] for client in settled]
    # With a cache for three, a turn is computed again if three other conversations have run since the last.
    recent, misses = [], 0
    for number in order:
        misses += number not in recent[-3:]
        recent = [*(other for other in recent if other != number), number]
    assert misses < len(order) / 10 and len(order) > 400
    assert max(client.first_token_at - client.began_at for client in settled) < 5 * ROTATION_SECONDS
