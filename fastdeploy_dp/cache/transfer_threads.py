"""Runs blocking KV transfers in threads, and calls their callbacks in the token loop."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from fastdeploy_dp.cache.messages import TransferError

TransferOutcome = str | TransferError  # the name of the protocol that was used, or why the transfer failed
TransferCallback = Callable[[TransferOutcome], None]


class TransferThreads:
    """The queues need no limit: each holds at most one entry per running sequence, evicted block or peer."""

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
