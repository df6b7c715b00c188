"""Moves KV blocks between a rank's pool, its host tier and other ranks.

All of this runs in the token loop and never waits. The cache manager does the copying. A block that is being
filled, or is leased to another rank, has an extra reference in the pool so that it cannot be evicted.
"""

import logging
import os
import secrets
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from fastdeploy_dp.cache.block_pool import BlockPool, CachedHashes
from fastdeploy_dp.cache.manager_handle import CacheManagerHandle
from fastdeploy_dp.cache.messages import RestoreBlocks, SaveBlocks, TransferError
from fastdeploy_dp.cache.shared_blocks import KvStaging
from fastdeploy_dp.cache.splitwise import SplitwiseReceiver
from fastdeploy_dp.ipc.messages import KvPeer, Ticket

TransferOutcome = str | TransferError  # the name of the protocol that was used, or why the transfer failed
TransferCallback = Callable[[TransferOutcome], None]
# Normally the API server ends a lease. This limit frees the blocks if the decode rank has no room for long.
LEASE_SECONDS = 60.0
MAX_SAVED_AHEAD = 256  # blocks

OnFilled = Callable[[int], None]  # called with the number of blocks that arrived, which is 0 after a failure

log = logging.getLogger(__name__)


class HostTier:
    """The index of the blocks that the pool has evicted to numbered slots in the cache manager's memory."""

    def __init__(self, size: int, cached_hashes: CachedHashes) -> None:
        self.size = size
        self._cached_hashes = cached_hashes
        self._empty = list(reversed(range(size)))
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # by block hash, least recently used first

    def __len__(self) -> int:
        return len(self._slots)

    def touch(self, block_hash: bytes) -> bool:
        """Returns whether the block is here, and if so marks it as the most recently used."""
        if block_hash in self._slots:
            self._slots.move_to_end(block_hash)
        return block_hash in self._slots

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the slots of the longest prefix of `hashes` that is here, and touches them."""
        return [self._slots[block_hash] for block_hash in takewhile(self.touch, hashes)]

    def demote(self, hashes: Iterable[bytes]) -> None:
        """Makes these blocks the next to be overwritten. For blocks that the pool has a copy of again."""
        for block_hash in hashes:
            if block_hash in self._slots:
                self._slots.move_to_end(block_hash, last=False)

    def take_slot(self) -> int | None:
        """Returns a slot to write to, evicting a block if need be, or None if every slot is being written."""
        if self._empty:
            return self._empty.pop()
        if not self._slots:
            return None
        block_hash, slot = self._slots.popitem(last=False)
        self._cached_hashes.remove(block_hash)
        return slot

    def return_slot(self, slot: int, block_hash: bytes | None) -> None:
        """Ends a write. `block_hash` names the block that the slot now holds, or is None after a failure."""
        if block_hash is None or block_hash in self._slots:
            self._empty.append(slot)
        else:
            self._slots[block_hash] = slot
            self._cached_hashes.add(block_hash)

    def clear(self) -> None:
        while self._slots:
            block_hash, slot = self._slots.popitem()
            self._cached_hashes.remove(block_hash)
            self._empty.append(slot)


class TransferThreads:
    """Runs blocking KV transfers in threads, and calls their callbacks in the token loop.

    The queues need no limit: each holds at most one entry per running sequence, evicted block or peer.
    """

    def __init__(self) -> None:
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # readable when a transfer has ended
        # A single thread keeps commands in order, so a slot is read before a later command overwrites it.
        self.host_copies = ThreadPoolExecutor(1, "host-tier")
        self.peer_pulls = ThreadPoolExecutor(8, "kv-pull")
        self.peer_checks = ThreadPoolExecutor(8, "kv-check")
        self._ended: deque[tuple[TransferCallback, Future[str]]] = deque()

    def submit(
        self, executor: ThreadPoolExecutor, transfer: Callable[[], str], callback: TransferCallback
    ) -> None:
        """Runs `transfer` on one of this object's executors. `run_callbacks` later passes on its outcome."""

        def on_end(future: "Future[str]") -> None:
            self._ended.append((callback, future))
            os.eventfd_write(self.wakeup, 1)

        executor.submit(transfer).add_done_callback(on_end)

    def run_callbacks(self) -> None:
        """Calls the callback of every transfer that has ended."""
        with suppress(BlockingIOError):
            os.eventfd_read(self.wakeup)
        while self._ended:
            callback, future = self._ended.popleft()
            error = future.exception()
            callback(error if isinstance(error, TransferError) else future.result())

    def close(self) -> None:
        for executor in (self.host_copies, self.peer_pulls, self.peer_checks):
            executor.shutdown(cancel_futures=True)
        os.close(self.wakeup)


@dataclass(frozen=True)
class _Lease:
    number: int
    blocks: list[int]
    deadline: float


class CacheTiers:
    def __init__(
        self,
        pool: BlockPool,
        staging: KvStaging,
        manager: CacheManagerHandle,
        receiver: SplitwiseReceiver,
        host_blocks: int,
    ) -> None:
        self.manager = manager
        self.threads = TransferThreads()
        self.host = HostTier(host_blocks, pool.cached_hashes)
        self._pool = pool
        self._staging = staging
        self._receiver = receiver
        self._incarnation = manager.incarnation
        self._saving: dict[int, int] = {}  # the host slot that each block is being copied to
        self._last_save_failed = False
        self._fills_in_flight = 0
        self._leases: dict[int, _Lease] = {}  # by request key, oldest first
        # An evicted block may be overwritten while it is still being saved, so that copy is thrown away.
        pool.on_evict = lambda block: self._saving.pop(block, None)

    @property
    def holds_blocks(self) -> bool:
        """Whether a copy or a lease is open, which a request may be waiting for. Each has a deadline."""
        return bool(self._saving or self._fills_in_flight or self._leases)

    def catch_up(self) -> None:
        """Handles what happened since the last step: ended copies, a dead manager and expired leases."""
        self.threads.run_callbacks()
        if self._incarnation != self.manager.incarnation:
            self._incarnation = self.manager.incarnation
            self.clear_host()
        now = time.monotonic()
        while self._leases and self._leases[oldest := next(iter(self._leases))].deadline < now:
            self.end_lease(oldest)

    def clear_host(self) -> None:
        self._saving.clear()
        self.host.clear()

    def save_ahead(self) -> None:
        """Starts to save the blocks that will be evicted next.

        A decoding sequence evicts a block without waiting for a copy, and a short prompt should not wait.
        """
        self.make_room(min(self._pool.size // 8, self.host.size // 8, MAX_SAVED_AHEAD), [])

    def make_room(self, count: int, wanted: list[bytes]) -> bool:
        """Starts to save to the host tier the blocks that allocating `count` blocks would evict.

        Returns True if the caller can allocate now, and False if it should wait for those copies.
        `wanted` are the hashes that the caller is about to restore, so their slots are not overwritten.
        """
        room = self.host.size - len(self.host.find_prefix(wanted))
        victims = self._pool.next_victims(count) if room else []
        # If not all fit, keep the last victims. They are the starts of prefixes, which are worth the most.
        victims = victims[-room:]
        unsaved = [(block, block_hash) for block, block_hash in victims if not self.host.touch(block_hash)]
        batch = []
        for block, block_hash in unsaved:
            if block not in self._saving and (slot := self.host.take_slot()) is not None:
                self._saving[block] = slot
                batch.append((block, slot, block_hash))
        if batch:
            save = SaveBlocks([block for block, _, _ in batch], [slot for _, slot, _ in batch])
            self._staging.stage(save.blocks, for_reading=True)
            transfer = partial(self.manager.call, save, self._incarnation)
            self.threads.submit(self.threads.host_copies, transfer, partial(self._on_saved, batch))
        # While saves are failing, it is better to lose cached blocks than to keep requests waiting.
        return self._last_save_failed or not any(block in self._saving for block, _ in unsaved)

    def _on_saved(self, batch: list[tuple[int, int, bytes]], outcome: TransferOutcome) -> None:
        self._staging.unstage([block for block, _, _ in batch], written=False)
        self._last_save_failed = isinstance(outcome, TransferError)
        for block, slot, block_hash in batch:
            intact = self._saving.get(block) == slot
            if intact:
                del self._saving[block]
            self.host.return_slot(slot, block_hash if intact and not self._last_save_failed else None)

    def restore(self, hashes: list[bytes], blocks: list[int], on_filled: OnFilled) -> bool:
        """Starts to copy the longest prefix of `hashes` that the host tier has into `blocks`.

        Returns False, and never calls `on_filled`, if the host tier does not have the first block.
        """
        slots = self.host.find_prefix(hashes)
        if slots:
            self.host.demote(hashes[: len(slots)])
            blocks = blocks[: len(slots)]
            transfer = partial(self.manager.call, RestoreBlocks(blocks, slots), self._incarnation)
            self.threads.submit(self.threads.host_copies, transfer, self._begin_fill(blocks, on_filled))
        return bool(slots)

    def pull(self, ticket: Ticket, skip: int, blocks: list[int], on_filled: OnFilled) -> None:
        """Starts to fill `blocks` from a prefill rank's lease, leaving out its first `skip` blocks."""
        transfer = partial(self._receiver.pull, ticket, skip, blocks)
        self.threads.submit(self.threads.peer_pulls, transfer, self._begin_fill(blocks, on_filled))

    def _begin_fill(self, blocks: list[int], on_filled: OnFilled) -> TransferCallback:
        """Keeps the blocks allocated, even if their request is aborted, until the returned callback runs."""
        self._pool.retain(blocks)
        self._staging.stage(blocks, for_reading=False)
        self._fills_in_flight += 1

        def end_fill(outcome: TransferOutcome) -> None:
            failed = isinstance(outcome, TransferError)
            if failed:
                log.warning("computing %d blocks that could not be fetched: %s", len(blocks), outcome)
            self._staging.unstage(blocks, written=not failed)
            self._fills_in_flight -= 1
            on_filled(0 if failed else len(blocks))
            self._pool.release(blocks)

        return end_fill

    def check_peer(self, peer: KvPeer, callback: TransferCallback) -> None:
        """Starts a small transfer from `peer`, to learn whether real ones would work."""
        self.threads.submit(self.threads.peer_checks, partial(self._receiver.check_peer, peer), callback)

    def start_lease(self, key: int, blocks: list[int]) -> int:
        """Keeps a request's blocks for a decode rank to pull. Returns the lease's number."""
        lease = self._leases[key] = _Lease(secrets.randbits(63), blocks, time.monotonic() + LEASE_SECONDS)
        self._pool.retain(blocks)
        self._staging.stage(blocks, for_reading=True)
        self._receiver.leased_blocks[lease.number] = blocks
        return lease.number

    def end_lease(self, key: int) -> None:
        if lease := self._leases.pop(key, None):
            del self._receiver.leased_blocks[lease.number]
            self._staging.unstage(lease.blocks, written=False)
            self._pool.release(lease.blocks)
