import random
from dataclasses import dataclass

import pytest

from fastdeploy_dp.gateway.http.connection import STALLED_UPLOAD_SECONDS, ConnectionLimit
from fastdeploy_dp.host import IDLE_CONNECTIONS

BUSY = 8
LIMIT = IDLE_CONNECTIONS + BUSY


@dataclass(eq=False)
class Connection:
    state: str = "idle"
    has_unsent_data: bool = False

    def evict(self):
        assert self.state in ("idle", "uploading") and not self.has_unsent_data
        self.state = "closed"


def opened(limit, count):
    connections = [Connection() for _ in range(count)]
    for connection in connections:
        limit.on_open(connection)
    return connections


def test_the_longest_idle_connection_goes_first_unless_its_response_is_still_being_sent():
    limit = ConnectionLimit(LIMIT, lambda: 0)
    slow_reader, used_again, oldest, second, *_ = opened(limit, LIMIT)
    slow_reader.has_unsent_data = True
    assert limit.on_request(used_again)
    limit.on_idle(used_again)
    opened(limit, 1)
    assert [each.state for each in (slow_reader, used_again, oldest, second)].index("closed") == 2
    limit.resize(LIMIT - 1)
    assert second.state == "closed" and used_again.state == "idle"


def test_only_an_upload_that_has_stalled_makes_way_for_a_request():
    now = 0
    limit = ConnectionLimit(LIMIT, lambda: now)
    *uploads, early, late = opened(limit, BUSY + 2)
    for upload in uploads:
        assert limit.on_request(upload)
        limit.on_partial_body(upload)
    assert not limit.on_request(early)
    limit.on_idle(early)
    now += STALLED_UPLOAD_SECONDS
    limit.on_partial_body(uploads[0])
    limit.on_whole_body(uploads[1])
    assert limit.on_request(late)
    assert [upload for upload in uploads if upload.state == "closed"] == [uploads[2]]


@pytest.mark.parametrize("seed", range(10))
def test_the_limit_holds_and_a_new_client_always_finds_room(seed):
    rng, now, connections = random.Random(seed), 0, []
    limit = ConnectionLimit(LIMIT, lambda: now)
    for _ in range(2000):
        now += rng.random() / 10
        if not connections or rng.random() < 0.3:
            connections += opened(limit, 1)
            assert connections[-1].state == "idle"
        elif (chosen := rng.choice(connections)).state == "idle" and limit.on_request(chosen):
            chosen.state = "uploading"
            limit.on_partial_body(chosen)
        elif chosen.state == "uploading":
            chosen.state = "serving"
            limit.on_whole_body(chosen)
        elif rng.random() < 0.9:
            chosen.state = "idle"
            limit.on_idle(chosen)
        else:
            chosen.state = "closed"
            limit.on_close(chosen)
        connections = [each for each in connections if each.state != "closed"]
        assert len(connections) <= LIMIT
        assert sum(each.state != "idle" for each in connections) <= BUSY
