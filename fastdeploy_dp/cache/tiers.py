"""Fills a rank's pool from its node's store and from peers, and saves evicted blocks to the host tier.

All of this runs in the token loop and never waits. The cache manager does the copying. A block that is being
filled, or is leased to another rank, has an extra reference in the pool so that it cannot be evicted.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np

from fastdeploy_dp.cache.block_pool import CachedHashes
from fastdeploy_dp.cache.manager_handle import CacheManagerHandle
from fastdeploy_dp.cache.messages import CopyBlocks, Location, ManagerReply, TransferError
from fastdeploy_dp.cache.shared_pool import SharedPool
from fastdeploy_dp.cache.splitwise import SplitwiseReceiver
from fastdeploy_dp.cache.store import UNUSABLE, KvStore, Scope
from fastdeploy_dp.ipc.messages import KvPeer

T = TypeVar("T")
# Normally the API server ends a lease. This limit frees the blocks if the decode rank has no room for long.
LEASE_SECONDS = 60.0
MAX_SAVED_AHEAD = 256  # blocks
SHARE_INTERVAL = 0.25  # for kernels whose blocks other ranks find only in the host tier
FETCH_ATTEMPTS = 3  # a block can move between its lookup and its copy

OnFilled = Callable[[int], None]  # called with the number of leading blocks that have arrived

log = logging.getLogger(__name__)


class HostTier:
    """This rank's part of the node's host tier."""

    def __init__(self, store: KvStore, cached_hashes: CachedHashes) -> None:
        self.size = store.host_size
        self._store, self._cached_hashes = store, cached_hashes
        self._used_at = store.file.labels(store.host)["used_at"]
        self._hashes = dict(store.inherited(store.host))  # by slot
        self._being_written: set[int] = set()
        for block_hash in self._hashes.values():
            cached_hashes.add(block_hash)

    def __len__(self) -> int:
        return len(self._hashes)

    def take_slots(self, count: int) -> list[int]:
        """As many as it can: empty ones, then those with spare copies, then the least recently used."""
        reach = min(len(self._store.labels(self._store.host)) + len(self._being_written) + count, self.size)
        used_at = self._used_at[:reach].copy()
        used_at[list(self._being_written)] = np.iinfo(np.int64).max
        count = min(count, reach - len(self._being_written))
        slots: list[int] = np.argpartition(used_at, count - 1)[:count].tolist() if count else []
        for slot in slots:
            self._empty(slot)
        self._being_written.update(slots)
        return slots

    def _empty(self, slot: int) -> None:
        self._used_at[slot] = UNUSABLE
        if block_hash := self._hashes.pop(slot, None):
            self._cached_hashes.remove(block_hash)

    def end_write(self, slot: int, block_hash: bytes | None, checksum: int) -> None:
        """`block_hash` is None after a failure."""
        self._being_written.remove(slot)
        self._store.label(self._store.host, slot, block_hash or bytes(16), checksum)
        if block_hash:
            self._hashes[slot] = block_hash
            self._cached_hashes.add(block_hash)
        else:
            self._empty(slot)

    def clear(self) -> None:
        for slot in list(self._hashes):
            self._empty(slot)


class TransferThreads:
    """Runs blocking KV transfers in threads, and calls their callbacks in the token loop.

    The queues need no limit: each holds at most one entry per running sequence, evicted block or peer.
    """

    def __init__(self) -> None:
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # readable when a transfer has ended
        # A single thread keeps commands in order, so a slot is read before a later command overwrites it.
        self.local_copies = ThreadPoolExecutor(1, "kv-copy")
        self.peer_pulls = ThreadPoolExecutor(8, "kv-pull")
        self.peer_checks = ThreadPoolExecutor(8, "kv-check")
        self._ended: deque[Callable[[], None]] = deque()

    def submit(
        self,
        executor: ThreadPoolExecutor,
        transfer: Callable[[], T],
        callback: Callable[[T | TransferError], None],
    ) -> None:
        """Runs `transfer` on one of this object's executors. `run_callbacks` later passes on its outcome."""

        def pass_on(future: "Future[T]") -> None:
            error = future.exception()
            callback(error if isinstance(error, TransferError) else future.result())

        def on_end(future: "Future[T]") -> None:
            self._ended.append(partial(pass_on, future))
            os.eventfd_write(self.wakeup, 1)

        executor.submit(transfer).add_done_callback(on_end)

    def run_callbacks(self) -> None:
        """Calls the callback of every transfer that has ended."""
        with suppress(BlockingIOError):
            os.eventfd_read(self.wakeup)
        while self._ended:
            self._ended.popleft()()

    def close(self) -> None:
        for executor in (self.local_copies, self.peer_pulls, self.peer_checks):
            executor.shutdown(cancel_futures=True)
        os.close(self.wakeup)


class CacheTiers:
    def __init__(self, pool: SharedPool, manager: CacheManagerHandle, receiver: SplitwiseReceiver) -> None:
        self.manager = manager
        self.threads = TransferThreads()
        self.store = pool.store
        self.host = HostTier(pool.store, pool.cached_hashes)
        self._pool = pool
        self._receiver = receiver
        self._saving: set[tuple[int, bytes]] = set()  # blocks of the pool, with their hashes
        self._last_save_failed = False
        self._next_share = 0.0
        self._fills_in_flight = 0
        self._leases: dict[int, tuple[float, list[int]]] = {}  # a deadline and blocks by key, oldest first

    @property
    def holds_blocks(self) -> bool:
        """Whether a copy or a lease is open, which a request may be waiting for. Each has a deadline."""
        return bool(self._saving or self._fills_in_flight or self._leases)

    def catch_up(self) -> None:
        """Handles what happened since the last step: ended copies, expired leases and new blocks."""
        self.threads.run_callbacks()
        now, pool = time.monotonic(), self._pool
        while self._leases and self._leases[oldest := next(iter(self._leases))][0] < now:
            self.end_lease(oldest)
        if pool.unshared and now >= self._next_share:
            self._next_share, unshared, pool.unshared = now + SHARE_INTERVAL, pool.unshared, []
            self._save([each for each in reversed(unshared) if pool.holds(*each)], are_victims=False)

    # Saving.

    def save_ahead(self) -> None:
        """Starts to save the blocks that will be evicted next.

        A decoding sequence evicts a block without waiting for a copy, and a short prompt should not wait.
        """
        if self._pool.next_victims(count := min(self._pool.size // 8, MAX_SAVED_AHEAD)):
            self._pool.evict_spare_blocks_first()
            unsaved = self._unsaved(self._pool.next_victims(count := min(count, self.host.size // 8)))
            if 4 * len(unsaved) >= count:  # a lookup costs the same for one block as for many
                self._save(unsaved)

    def make_room(self, count: int, wanted: list[bytes]) -> bool:
        """Starts to save to the host tier the blocks that allocating `count` blocks would evict.

        Returns True if the caller can allocate now, and False if it should wait for those copies.
        `wanted` are the hashes that the caller is about to fetch, so their slots are not overwritten.
        """
        if not self._pool.next_victims(count):
            return True
        self._pool.evict_spare_blocks_first()
        in_own_slots = np.count_nonzero(
            self.store.keep_one_copy(wanted, in_host_tier=True) == self.store.host
        )
        room = self.host.size - int(in_own_slots)
        # If not all fit, keep the last victims. They are the starts of prefixes, which are worth the most.
        victims = self._pool.next_victims(count)[-room:] if room else []
        self._save(self._unsaved(victims))
        # While saves are failing, it is better to lose cached blocks than to keep requests waiting.
        return self._last_save_failed or self._saving.isdisjoint(victims)

    def _unsaved(self, cached: list[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
        return [each for each in cached if not (self._pool.is_spare(each[0]) or each in self._saving)]

    def _save(self, cached: list[tuple[int, bytes]], *, are_victims: bool = True) -> None:
        """Leaves out those that any rank's part of the host tier has. The last of them are kept longest."""
        store, pool, scope = self.store, self._pool, self.store.scope
        regions = store.keep_one_copy([block_hash for _, block_hash in reversed(cached)], in_host_tier=True)
        missing = [each for each, region in zip(cached, regions[::-1], strict=True) if region < 0]
        for each in set(cached).difference(missing) if are_victims else ():
            pool.note_saved(*each)
        if not (slots := self.host.take_slots(len(missing))):
            return
        batch = missing[-len(slots) :]
        sources = pool.stage(batch)
        self._saving.update(batch)

        def on_saved(reply: ManagerReply | TransferError) -> None:
            pool.staging.unstage([block for block, _ in batch])
            self._saving.difference_update(batch)
            self._last_save_failed = isinstance(reply, TransferError)
            copied = reply.copied if isinstance(reply, ManagerReply) and scope is store.scope else 0
            for index, (slot, (block, block_hash)) in enumerate(zip(slots, batch, strict=True)):
                self.host.end_write(slot, block_hash if index < copied else None, sources[index].checksum)
                if are_victims and index <= copied:  # the one that has failed is not tried again
                    pool.note_saved(block, block_hash)

        copy = CopyBlocks(sources, [store.offset(store.host, slot) for slot in slots], store.block_bytes)
        self.threads.submit(self.threads.local_copies, partial(self.manager.call, copy), on_saved)

    # Fetching.

    def fetch(
        self,
        hashes: list[bytes],
        blocks: list[int],
        on_filled: OnFilled,
        peer: KvPeer | None = None,
        seconds_per_block: float | None = None,
    ) -> bool:
        """Starts to copy the longest prefix of `hashes` that `peer` or this node has into `blocks`.

        The blocks stay allocated until it has ended, even if their request is aborted. Returns False, and
        never calls `on_filled`, if there is nothing to copy.
        """
        store, pool, scope = self.store, self._pool, self.store.scope
        if peer and peer.store == store.file.name and "ipc" in self._receiver.protocols_with(peer):
            peer = None
        sources = [] if peer else store.locate(hashes, scope)
        if not (blocks := blocks[: len(hashes) if peer else len(sources)]):
            return False
        targets = [store.offset(store.pool, block) for block in blocks]
        arrived: list[Location] = []

        def transfer() -> None:
            if peer:
                try:
                    arrived.extend(self._receiver.pull(peer, hashes, targets, scope, seconds_per_block))
                except TransferError as error:
                    log.warning("cannot fetch KV from another rank: %s", error)
            self._copy_from_node(hashes[: len(blocks)], targets, scope, sources, arrived)

        def end_fill(error: TransferError | None) -> None:
            if error:
                log.warning("computing %d blocks that could not be fetched: %s", len(blocks), error)
            pool.staging.unstage(blocks, written=len(arrived))
            self._fills_in_flight -= 1
            pool.fetched_checksums = {
                block: each.checksum for block, each in zip(blocks, arrived, strict=False)
            }
            on_filled(len(arrived))
            pool.fetched_checksums = {}
            pool.release(blocks)

        pool.retain(blocks)
        pool.staging.stage(blocks, for_reading=False)
        self._fills_in_flight += 1
        self.threads.submit(
            self.threads.peer_pulls if peer else self.threads.local_copies, transfer, end_fill
        )
        return True

    def _copy_from_node(
        self,
        hashes: list[bytes],
        targets: list[int],
        scope: Scope,
        sources: list[Location],
        arrived: list[Location],
    ) -> None:
        """In a thread. Adds to `arrived`, beginning with `sources` if there are any. Raises TransferError."""
        for _ in range(FETCH_ATTEMPTS):
            if not (sources := sources or self.store.locate(hashes[len(arrived) :], scope)):
                return
            copy = CopyBlocks(sources, targets[len(arrived) :], self.store.block_bytes)
            copied = self.manager.call(copy).copied
            arrived += sources[:copied]
            if copied < len(sources):
                self.store.distrust([hashes[len(arrived)]], scope, sources[copied].offset)
            sources = []

    def check_peer(self, peer: KvPeer, callback: Callable[[str | TransferError], None]) -> None:
        """Starts a small transfer from `peer`, to learn by what protocol real ones would work."""
        self.threads.submit(self.threads.peer_checks, partial(self._receiver.check_peer, peer), callback)

    # Leases.

    def start_lease(self, key: int, hashes: list[bytes]) -> None:
        """Keeps a request's cached blocks in the pool for a decode rank to fetch."""
        self._leases[key] = time.monotonic() + LEASE_SECONDS, self._pool.lend(hashes)

    def end_lease(self, key: int) -> None:
        if lease := self._leases.pop(key, None):
            self._pool.take_back(lease[1], (block for _, blocks in self._leases.values() for block in blocks))
