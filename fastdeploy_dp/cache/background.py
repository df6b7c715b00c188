"""Runs blocking transfers in threads, and brings their outcomes back to the token loop."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from fastdeploy_dp.cache.commands import TransferError

Outcome = str | TransferError  # the protocol that was used, or why it failed


class Background:
    """Its queues hold no more than one entry per running sequence, evicted block or peer."""

    def __init__(self) -> None:
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # readable when `finish` has work
        # One thread, so that a slot is always read before a later command overwrites it.
        self.host = ThreadPoolExecutor(1, "host-tier")
        self.peers = ThreadPoolExecutor(8, "kv-pull")
        self.trials = ThreadPoolExecutor(8, "kv-trial")
        self._ended: deque[tuple[Callable[[Outcome], None], Future[str]]] = deque()

    def run(self, lane: ThreadPoolExecutor, work: Callable[[], str], then: Callable[[Outcome], None]) -> None:
        def on_end(future: "Future[str]") -> None:
            self._ended.append((then, future))
            os.eventfd_write(self.wakeup, 1)

        lane.submit(work).add_done_callback(on_end)

    def finish(self) -> None:
        """Calls `then` for all work that has ended."""
        with suppress(BlockingIOError):
            os.eventfd_read(self.wakeup)
        while self._ended:
            then, future = self._ended.popleft()
            error = future.exception()
            then(error if isinstance(error, TransferError) else future.result())

    def close(self) -> None:
        for lane in (self.host, self.peers, self.trials):
            lane.shutdown(cancel_futures=True)
        os.close(self.wakeup)
