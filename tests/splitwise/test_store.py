"""The node's store with its real pool, tiers and copying, but with known bytes in place of a model's KV."""

import itertools
import os
import random
import signal
import sys
from hashlib import shake_128
from types import SimpleNamespace

import pytest

from fastdeploy_dp.cache import manager as manager_module
from fastdeploy_dp.cache.manager import CacheManager
from fastdeploy_dp.cache.messages import CopyBlocks, ManagerSetup
from fastdeploy_dp.cache.shared_pool import SharedPool
from fastdeploy_dp.cache.staging import KvStaging
from fastdeploy_dp.cache.store import KvStore, KvWeights
from fastdeploy_dp.cache.tiers import CacheTiers
from fastdeploy_dp.ipc.kv_file import _LABELS_SPAN, KvFile, blocks_offset, create_kv_file, free_slot

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
SIZE = 4096


def chain(name, length):
    return [shake_128(f"{name} {n}".encode()).digest(16) for n in range(length)]


class Rank:
    def __init__(self, file, slot, weights="old", pool=4, host=4, number_format="float32", model=0):
        self.store = KvStore(file, slot, model, number_format, KvWeights(weights), host)
        self.pool = SharedPool(pool, self.store, KvStaging(self.store.open, pool, SIZE, "test"))
        manager = CacheManager(ManagerSetup(0, self.store.file.descriptor, -1, None, None, "", None))
        self.tiers = CacheTiers(self.pool, SimpleNamespace(call=manager._copy), None)
        self.tiers.threads.close()
        self.tiers.threads.submit = lambda executor, transfer, callback: callback(transfer())

    def truth(self, block_hash):
        return shake_128(self.store.scope.weights.name.encode() + block_hash).digest(SIZE)

    def run(self, hashes):
        """Returns how many blocks it did not have to compute, and checks each of those."""
        pool, memory, filled = self.pool, self.pool.staging.memory, [0]
        blocks = pool.claim_prefix(hashes)
        own = len(blocks)
        assert self.tiers.make_room(len(hashes) - own, hashes[own:])
        blocks += pool.allocate(len(hashes) - own)
        self.tiers.fetch(hashes[own:], blocks[own:], filled.append)
        for index, (block, block_hash) in enumerate(zip(blocks, hashes, strict=True)):
            start, middle, end = (int((block + part) * SIZE) for part in (0, 0.5, 1))
            if index >= own + filled[-1]:
                memory[start:middle] = self.truth(block_hash)[: SIZE // 2]
                memory[middle:end] = self.truth(block_hash)[SIZE // 2 :]
            assert memory[start:end] == self.truth(block_hash)
            pool.publish(block, block_hash)
        self.store.keep_one_copy(hashes)
        pool.release(blocks)
        return own + filled[-1]

    def clear(self):
        self.pool.clear()
        self.tiers.host.clear()
        self.store.clear()


@pytest.fixture
def file():
    yield (descriptor := create_kv_file())
    os.close(descriptor)


def in_child(action):
    """Its exit code. A rank's lock on its slot ends with the process."""
    if not (pid := os.fork()):
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def life(file):
    """Blocks are written, published, saved, overwritten, restored and outdated."""
    writer = Rank(file, 0, pool=2, host=2)
    assert [writer.run(chain(name, 2)) for name in "aba"] == [0, 0, 2]
    assert writer.run(chain("a", 1) + chain("c", 1)) == 1
    writer.clear()
    writer.store.change_weights(KvWeights("new"))
    writer.run(chain("a", 2))


def die_after_change(number, file):
    """Looks at the file after each line of the product, and of `Rank.run`."""
    changes, states, view = itertools.count(), [None], KvFile(file)

    def trace(frame, event, _):
        places = [blocks_offset(region) - before for region in (0, 1) for before in (0, _LABELS_SPAN)]
        state = [view.regions[:2].tobytes(), *(os.pread(file, 2 * SIZE, place) for place in places)]
        if state != states[-1]:
            states.append(state)
            if next(changes) == number:
                os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_globals["__name__"].startswith(("fastdeploy_dp", __name__)) else None

    sys.settrace(trace)
    life(file)


@pytest.mark.slow
def test_a_writer_killed_after_any_write_leaves_only_right_blocks():
    found = set()
    for point, turn in ((n, turn) for n in itertools.count() for turn in (n % 2, 3 - n % 2)):
        file = create_kv_file()
        code = in_child(lambda point=point, file=file: die_after_change(point, file))
        readers = [Rank(file, slot, weights, pool=8) for slot, weights in ((1, "old"), (2, "new"))]
        heir = Rank(file, 0, ("old", "new")[turn % 2], pool=2, host=2)
        for reader in (heir, *readers) if turn < 2 else (*readers, heir):
            found |= {(reader.store.scope.weights.name, name, reader.run(chain(name, 2))) for name in "ab"}
        os.close(file)
        if code != -signal.SIGKILL:
            break
    assert code == 0 and point > 40
    assert found >= {("old", "a", 1), ("old", "a", 2), ("old", "b", 2), ("new", "a", 2)}


@pytest.mark.parametrize("seed", range(20))
def test_wild_writes_to_blocks_and_labels_cost_only_recomputation(file, seed):
    chance = random.Random(seed)

    def crash():
        rank = Rank(file, 0)
        for name in "ab":
            rank.run(chain(name, 4))
        for region in (rank.store.pool, rank.store.host):
            memory = chance.choice([rank.store.file.blocks(region), rank.store.labels(region).view("u1")])
            memory[chance.randrange(len(memory))] ^= 1 << chance.randrange(8)

    assert in_child(crash) == 0
    readers = [Rank(file, 0), Rank(file, 1)][:: chance.choice([1, -1])]
    for name in "ba":
        assert readers[0].run(chain(name, 4)) <= readers[1].run(chain(name, 4)) == 4


def test_blocks_belong_to_their_weights_format_and_model_until_a_reset(file):
    rank = Rank(file, 0)
    assert in_child(lambda: Rank(file, 1).run(chain("a", 3))) == 0
    others = Rank(file, 2, "new"), Rank(file, 3, number_format="int8"), Rank(file, 4, model=1)
    assert [each.run(chain("a", 3)) for each in (*others, rank)] == [0, 0, 0, 3]
    rank.store.file.count_resets(0, 1)
    assert rank.store.was_reset and not others[2].store.was_reset
    rank.clear()
    assert rank.run(chain("a", 3)) == 0


def test_the_host_tier_holds_a_prefix_once(file):
    ranks = [Rank(file, slot) for slot in range(3)]
    assert [rank.run(chain("shared", 4)) for rank in ranks] == [0, 4, 4]
    for number, rank in enumerate(ranks):
        rank.run(chain(number, 4))
    assert sum(len(rank.tiers.host) for rank in ranks) == 4
    assert ranks[0].run(chain("shared", 4)) == 4


def test_a_slot_is_freed_only_once_its_rank_has_gone(file):
    rank = Rank(file, 1, pool=64)
    assert in_child(lambda: Rank(file, 0, pool=64).run(chain("dead", 64))) == 0
    rank.run(chain("alive", 64))
    before = os.fstat(file).st_blocks * 512
    for slot in (0, 1):
        free_slot(file, slot)
    assert 64 * SIZE <= before - os.fstat(file).st_blocks * 512 + 2 * SIZE < 128 * SIZE
    assert (rank.run(chain("alive", 64)), rank.run(chain("dead", 64))) == (64, 0)


def test_a_transfer_that_is_slower_than_computing_ends_early(file, monkeypatch):
    rank, hashes = Rank(file, 0), chain("a", 4)
    rank.run(hashes)
    monkeypatch.setattr(manager_module, "BYTES_PER_READ", SIZE)
    monkeypatch.setattr(manager_module, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    sources = rank.store.locate(hashes, rank.store.scope)
    copies = (CopyBlocks(sources, [], SIZE, seconds_per_block=limit) for limit in (0.5, 1.5))
    assert [rank.tiers.manager.call(copy).copied for copy in copies] == [1, 4]
