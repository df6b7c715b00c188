import asyncio
import random

import pytest

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.translation.store import LIFETIME_HOURS, ResponseStore

LIMIT = 300_000


def test_servers_share_one_file_that_keeps_the_newest_entries_within_its_limit(tmp_path):
    chance, path = random.Random(1), tmp_path / "store"
    stores = [ResponseStore(path, LIMIT) for _ in range(3)]
    sizes = [chance.choice([10, 2100, 5000, 40_000]) for _ in range(300)]

    async def run():
        for start in range(0, len(sizes), 3):
            puts = (s.put(str(n), b"r", bytes(sizes[n])) for n, s in enumerate(stores, start))
            assert all(await asyncio.gather(*puts))
            assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= LIMIT
        assert not await stores[0].put("huge", b"r", bytes(LIMIT))
        return [await stores[0].get(str(n), "messages") for n in range(len(sizes))]

    kept = asyncio.run(run())
    assert not any(kept[:200]) and kept[-3:] == [bytes(size) for size in sizes[-3:]]
    assert sum(map(len, filter(None, kept))) > LIMIT / 2


def test_an_entry_expires_and_is_then_removed_from_the_file(tmp_path):
    now = 0
    store = ResponseStore(tmp_path / "store", LIMIT, lambda: now)
    asyncio.run(store.put("old", b"response", b"messages"))
    now = LIFETIME_HOURS * 3600 - 1
    assert asyncio.run(store.get("old", "response")) == b"response"
    now += 2
    assert asyncio.run(store.get("old", "response")) is None and not asyncio.run(store.delete("old"))
    asyncio.run(store.put("new", b"response", b"messages"))
    now = 0
    assert asyncio.run(store.get("old", "response")) is None


def test_a_store_that_cannot_be_written_warns_once_and_recovers(tmp_path, caplog):
    store = ResponseStore(tmp_path / "missing/store", LIMIT)
    assert not asyncio.run(store.put("a", b"r", b"m"))
    with pytest.raises(ApiError, match="the response store cannot be used"):
        asyncio.run(store.get("a", "response"))
    assert len(caplog.records) == 1
    (tmp_path / "missing").mkdir()
    assert asyncio.run(store.put("a", b"r", b"m"))
