"""Where blocks go when the pool evicts them, and where they come from other than computing.

All of this runs in the token loop and none of it waits: copies happen in the cache manager, and a block that
is being filled or lent is held in the pool until that has ended.
"""

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fastdeploy_dp.cache.background import Background, Outcome
from fastdeploy_dp.cache.block_pool import BlockPool
from fastdeploy_dp.cache.commands import Restore, Save, TransferError
from fastdeploy_dp.cache.host_tier import HostTier
from fastdeploy_dp.cache.manager_handle import ManagerHandle
from fastdeploy_dp.cache.shared_blocks import Window
from fastdeploy_dp.cache.splitwise import SplitwiseReceiver
from fastdeploy_dp.ipc.messages import KvPeer, Ticket

# A lease normally ends when its API server says so. This frees those whose decode rank stays full.
LEASE_SECONDS = 60.0
MAX_SAVED_AHEAD = 256  # blocks

log = logging.getLogger(__name__)

Filled = Callable[[int], None]  # told how many blocks arrived


@dataclass(frozen=True)
class _Lease:
    number: int
    blocks: list[int]
    deadline: float


class Tiers:
    def __init__(
        self,
        pool: BlockPool,
        window: Window,
        manager: ManagerHandle,
        receiver: SplitwiseReceiver,
        host_blocks: int,
    ) -> None:
        self.manager = manager
        self.background = Background()
        self.host = HostTier(host_blocks, pool.holdings)
        self._pool = pool
        self._window = window
        self._receiver = receiver
        self._life = manager.life
        self._saving: dict[int, int] = {}  # block to slot
        self._failing = False
        self._filling = 0
        self._leases: dict[int, _Lease] = {}  # by request, oldest first
        # What was being copied out of an evicted block may be torn, so it will not be kept.
        pool.on_evict = lambda block: self._saving.pop(block, None)

    @property
    def holds_blocks(self) -> bool:
        """Whether a request may be waiting for something here. All of it ends by a deadline."""
        return bool(self._saving or self._filling or self._leases)

    def catch_up(self) -> None:
        self.background.finish()
        if self._life != self.manager.life:
            self._life = self.manager.life
            self._saving.clear()
            self.host.clear()
        now = time.monotonic()
        while self._leases and self._leases[oldest := next(iter(self._leases))].deadline < now:
            self.end_lease(oldest)

    def save_ahead(self) -> None:
        """Decoding takes blocks without asking, and short prompts should not have to wait."""
        self.make_room(min(self._pool.size // 8, self.host.size // 8, MAX_SAVED_AHEAD), [])

    def make_room(self, count: int, wanted: list[bytes]) -> bool:
        """Whether the pool can hand out `count` blocks and lose nothing that there is room for.

        If not, it soon can. The host tier's copies of `wanted` are about to be restored, and are spared.
        """
        room = self.host.size - len(self.host.find(wanted))
        victims = self._pool.next_victims(count) if room else []
        victims = victims[-room:]  # where not all fit, the starts of prefixes, which go last
        unsaved = [(block, name) for block, name in victims if not self.host.keep(name)]
        batch = []
        for block, name in unsaved:
            if block not in self._saving and (slot := self.host.take_slot()) is not None:
                self._saving[block] = slot
                batch.append((block, slot, name))
        if batch:
            save = Save([block for block, _, _ in batch], [slot for _, slot, _ in batch])
            self._window.open(save.blocks, for_reading=True)
            work = partial(self.manager.call, save, self._life)
            self.background.run(self.background.host, work, partial(self._saved, batch))
        # A manager that has just failed is not waited for.
        return self._failing or not any(block in self._saving for block, _ in unsaved)

    def _saved(self, batch: list[tuple[int, int, bytes]], outcome: Outcome) -> None:
        self._window.close([block for block, _, _ in batch], written=False)
        self._failing = isinstance(outcome, TransferError)
        for block, slot, name in batch:
            intact = self._saving.get(block) == slot
            if intact:
                del self._saving[block]
            self.host.return_slot(slot, name if intact and not self._failing else None)

    def restore(self, names: list[bytes], blocks: list[int], filled: Filled) -> bool:
        """Fills the leading blocks whose names the host tier has. False if it has none."""
        slots = self.host.find(names)
        if slots:
            self.host.demote(names[: len(slots)])
            blocks = blocks[: len(slots)]
            work = partial(self.manager.call, Restore(blocks, slots), self._life)
            self.background.run(self.background.host, work, self._hold(blocks, filled))
        return bool(slots)

    def pull(self, ticket: Ticket, skip: int, blocks: list[int], filled: Filled) -> None:
        work = partial(self._receiver.pull, ticket, skip, blocks)
        self.background.run(self.background.peers, work, self._hold(blocks, filled))

    def _hold(self, blocks: list[int], filled: Filled) -> Callable[[Outcome], None]:
        self._pool.retain(blocks)
        self._window.open(blocks, for_reading=False)
        self._filling += 1

        def let_go(outcome: Outcome) -> None:
            failed = isinstance(outcome, TransferError)
            if failed:
                log.warning("computing %d blocks that could not be fetched: %s", len(blocks), outcome)
            self._window.close(blocks, written=not failed)
            self._filling -= 1
            filled(0 if failed else len(blocks))
            self._pool.release(blocks)

        return let_go

    def try_peer(self, peer: KvPeer, then: Callable[[Outcome], None]) -> None:
        self.background.run(self.background.trials, partial(self._receiver.try_peer, peer), then)

    def lend(self, key: int, blocks: list[int]) -> int:
        """Keeps a request's blocks for another rank to pull. Returns the lease's number."""
        lease = self._leases[key] = _Lease(secrets.randbits(63), blocks, time.monotonic() + LEASE_SECONDS)
        self._pool.retain(blocks)
        self._window.open(blocks, for_reading=True)
        self._receiver.offered[lease.number] = blocks
        return lease.number

    def end_lease(self, key: int) -> None:
        if lease := self._leases.pop(key, None):
            del self._receiver.offered[lease.number]
            self._window.close(lease.blocks, written=False)
            self._pool.release(lease.blocks)
