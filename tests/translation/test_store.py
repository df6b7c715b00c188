import asyncio
import random
from contextlib import closing

import pytest

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.translation.store import ResponseStore
from fastdeploy_dp.ipc.response_store import LIFETIME_HOURS, StoreFile, StoreQuery
from fastdeploy_dp.ipc.sockets import ZmqContext

LIMIT = 300_000


@pytest.fixture
def context():
    with closing(ZmqContext()) as context:
        yield context


def test_servers_share_one_file_that_keeps_the_newest_entries_within_its_limit(tmp_path, context):
    chance = random.Random(1)
    stores = [ResponseStore(StoreFile(tmp_path), LIMIT, context) for _ in range(3)]
    sizes = [chance.choice([10, 2100, 5000, 40_000]) for _ in range(300)]

    async def run():
        for start in range(0, len(sizes), 3):
            puts = (s.put(str(n), "me", b"r", bytes(sizes[n])) for n, s in enumerate(stores, start))
            assert all(await asyncio.gather(*puts))
            assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= LIMIT
        assert not await stores[0].put("huge", "me", b"r", bytes(LIMIT))
        return [await stores[0].ask(StoreQuery("messages", str(n), "me")) for n in range(len(sizes))]

    kept = asyncio.run(run())
    assert not any(kept[:200]) and kept[-3:] == [bytes(size) for size in sizes[-3:]]
    assert sum(map(len, kept)) > LIMIT / 2


def test_an_entry_expires_and_is_then_removed_from_the_file(tmp_path):
    now, old = 0, StoreQuery("response", "old", "me")
    file = StoreFile(tmp_path, lambda: now)
    file.put("old", "me", b"response", b"messages", LIMIT)
    now = LIFETIME_HOURS * 3600 - 1
    assert file.answer(old) == b"response"
    now += 2
    assert not file.answer(old) and not file.answer(StoreQuery("delete", "old", "me"))
    file.put("new", "me", b"response", b"messages", LIMIT)
    now = 0
    assert not file.answer(old)


def test_only_its_owner_can_read_or_delete_an_entry(tmp_path):
    file = StoreFile(tmp_path)
    file.put("a", "me", b"response", b"messages", LIMIT)
    file.put("a", "you", b"", b"", LIMIT)
    asked = ("response", "messages", "owner", "delete")
    assert [file.answer(StoreQuery(what, "a", "you")) for what in asked] == [b"", b"", b"me", b""]
    assert all(file.answer(StoreQuery(what, "a", "me")) for what in asked)


def test_a_store_that_cannot_be_written_warns_once_and_recovers(tmp_path, caplog, context):
    store = ResponseStore(StoreFile(tmp_path / "missing"), LIMIT, context)
    assert not asyncio.run(store.put("a", "me", b"r", b"m"))
    with pytest.raises(ApiError, match="the response store cannot be used"):
        asyncio.run(store.ask(StoreQuery("response", "a", "me")))
    assert len(caplog.records) == 1
    (tmp_path / "missing").mkdir()
    assert asyncio.run(store.put("a", "me", b"r", b"m"))
