import asyncio
import errno
import random
import shutil
import socket
import threading
from contextlib import closing

import pytest

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.translation import store as store_module
from fastdeploy_dp.gateway.translation.store import ResponseStore
from fastdeploy_dp.ipc import response_store
from fastdeploy_dp.ipc.response_store import LIFETIME_HOURS, StoreFolder, StoreQuery, serve_store
from fastdeploy_dp.ipc.sockets import ZmqContext, tcp_address

LIMIT = 1_000_000
HOUR = 3600 * 10**9


@pytest.fixture
def new_store(tmp_path):
    with closing(ZmqContext()) as context:
        yield lambda: ResponseStore(StoreFolder(tmp_path / "state"), LIMIT, context)


def entries(folder):
    return [path for path in folder.glob("**/responses/*/*") if path.name != "size"]


def used(folder):
    return sum(path.stat().st_size for path in entries(folder))


def put(store, name, size=1):
    return asyncio.run(store.put(name, "me", b"r", bytes(size)))


def get(store, name):
    return asyncio.run(store.ask(StoreQuery("messages", name, "me")))


def test_servers_share_one_folder_that_keeps_the_newest_entries_within_its_limit(tmp_path, new_store):
    chance, stores = random.Random(1), [new_store() for _ in range(3)]
    sizes = [chance.choice([10, 2100, 5000, 40_000, 100_000]) for _ in range(200)]
    for number, size in enumerate(sizes):
        assert put(chance.choice(stores), str(number), size) and used(tmp_path) <= LIMIT
    assert not put(stores[0], "huge", LIMIT)
    kept = [get(stores[0], str(number)) for number in range(len(sizes))]
    count = sum(map(bool, kept))
    assert kept[-count:] == [bytes(size) for size in sizes[-count:]] and used(tmp_path) > LIMIT * 0.7


def test_an_entry_expires_and_is_then_removed_from_the_disk(tmp_path):
    now, old = 0, StoreQuery("response", "old", "me")
    folder = StoreFolder(tmp_path, lambda: now)
    folder.put("old", "me", b"response", b"messages", LIMIT)
    now = LIFETIME_HOURS * HOUR
    assert folder.answer(old) == b"response"
    now += 1
    assert not folder.answer(old) and not folder.answer(StoreQuery("delete", "old", "me"))
    now += HOUR
    folder.put("new", "me", b"response", b"messages", LIMIT)
    assert len(entries(tmp_path)) == 1


def test_only_its_owner_can_read_or_delete_an_entry(tmp_path):
    folder = StoreFolder(tmp_path)
    folder.put("a", "me", b"response", b"messages", LIMIT)
    folder.put("a", "you", b"", b"", LIMIT)
    asked = ("response", "messages", "owner", "delete")
    assert [folder.answer(StoreQuery(what, "a", "you")) for what in asked] == [b"", b"", b"me", b""]
    assert all(folder.answer(StoreQuery(what, "a", "me")) for what in asked) and not entries(tmp_path)


def test_on_a_full_disk_old_entries_make_room_unless_that_cannot_help(tmp_path, new_store, monkeypatch):
    def write_to_small_disk(path, data, size):
        if used(tmp_path) + len(data) > 100_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data, size)

    store, write = new_store(), response_store._write
    monkeypatch.setattr(response_store, "_write", write_to_small_disk)
    assert all(put(store, str(number), 20_000) for number in range(20))
    assert not put(store, "large", 200_000)
    assert [bool(get(store, str(number))) for number in range(20)] == [False] * 16 + [True] * 4


def test_a_deleted_folder_is_made_again_and_is_private(tmp_path, new_store):
    assert put(store := new_store(), "a")
    shutil.rmtree(tmp_path / "state")
    assert not get(store, "a") and put(store, "b") and get(new_store(), "b")
    assert (tmp_path / "state").stat().st_mode & 0o077 == entries(tmp_path)[0].stat().st_mode & 0o077 == 0


@pytest.fixture
def other_node(tmp_path):
    """A store that is empty, and asks the node of `new_store`."""
    with socket.create_server(("127.0.0.1", 0)) as listener, closing(ZmqContext()) as context:
        store = ResponseStore(StoreFolder(tmp_path / "other"), LIMIT, context)
        store.peers = [tcp_address(*listener.getsockname())]
        serve_store(context, store.peers[0], listener, tmp_path / "state")
        yield store


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "damaged; send the whole conversation"),
        (lambda data: data[:-1] + b"x", "damaged; send the whole conversation"),
        (lambda data: data.replace(b"format 1", b"format 2"), "later release; upgrade fastdeploy-dp"),
    ],
    ids=["empty", "changed", "newer"],
)
def test_an_unreadable_entry_is_refused_on_any_node_and_harms_no_other(
    tmp_path, new_store, other_node, damage, message
):
    put(own := new_store(), "a")
    (file,) = entries(tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    assert put(own, "b")
    for store in (own, other_node):
        with pytest.raises(ApiError, match=message) as refusal:
            get(store, "a")
        assert refusal.value.status == 410 and get(store, "b")


def test_a_stray_file_in_the_store_is_ignored(tmp_path, new_store):
    put(store := new_store(), "a")
    (tmp_path / "state/responses" / ("9" * 20)).touch()
    assert get(store, "a") and put(store, "b")


def test_a_store_that_is_no_folder_is_refused_with_a_remedy(tmp_path, new_store):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/responses").touch()
    store = new_store()
    assert not put(store, "a")
    with pytest.raises(ApiError, match=r"Not a directory.*set XDG_STATE_HOME"):
        get(store, "a")


def test_a_server_that_freezes_in_a_write_holds_up_no_other(new_store, monkeypatch):
    def freeze_then_rename(*paths):
        monkeypatch.undo()
        frozen.set()
        thawed.wait()
        response_store.os.replace(*paths)

    frozen, thawed = threading.Event(), threading.Event()
    monkeypatch.setattr(response_store.os, "replace", freeze_then_rename)
    (first := threading.Thread(target=put, args=[new_store(), "a"])).start()
    try:
        assert frozen.wait(60)
        assert put(other := new_store(), "b") and get(other, "b") and not get(other, "a")
    finally:
        thawed.set()
        first.join()


def test_requests_do_not_queue_behind_a_disk_that_hangs(new_store, monkeypatch, caplog):
    async def put_many():
        return await asyncio.gather(*(store.put(str(number), "me", b"r", b"m") for number in range(50)))

    store, thawed = new_store(), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "DISK_TIMEOUT", 0.05)
        patch.setattr(StoreFolder, "_segments", lambda folder: thawed.wait() and [])
        try:
            assert not any(asyncio.run(put_many()))
            with pytest.raises(ApiError, match="the response store cannot be used"):
                get(store, "a")
        finally:
            thawed.set()
    assert len(caplog.records) == 1 and put(store, "a") and get(store, "a")
