"""What all parts of the launcher share: the run folder, logs, and a way to wait for each other."""

import asyncio
import itertools
import os
import socket
import time
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path

from fastdeploy_dp.ipc.run_folder import folder_path
from fastdeploy_dp.procs.child import Child
from fastdeploy_dp.procs.logs import LogWriter, log_path
from fastdeploy_dp.procs.orphans import OrphanReaper

STOP_GRACE = 2.0
_NOT_FOR_CHILDREN = ("FD_DP_API_KEY", "FD_DP_CLUSTER_SECRET", "FD_DP_ENGINE_API_KEY", "NOTIFY_SOCKET")


class Log:
    def __init__(self, folder: Path, name: str, writer: LogWriter) -> None:
        self.path = log_path(folder, name)
        self.write = partial(writer.write, name)
        self.excerpt = partial(writer.take_tail, name)


class Node:
    def __init__(self, suffix: str, log_dir: Path, console: LogWriter, *, joined: bool) -> None:
        self.joined = joined  # to another launcher's endpoint
        self.suffix = suffix
        self.log_dir = log_dir
        self.console = console
        self.log = self.open_log("launcher")
        self.rank_listeners: list[socket.socket] = []  # at `rank_ports`
        self.epochs = itertools.count(1)
        self.listeners: list[Callable[[], None]] = []
        self._orphanage = OrphanReaper()
        self._woken = asyncio.Event()

    def open_log(self, name: str) -> Log:
        return Log(self.log_dir, name, self.console)

    def spawn(
        self,
        module: str,
        orders: bytes,
        on_message: Callable[[bytes], None],
        log: Log | None,
        pass_fds: tuple[int, ...] = (),
    ) -> Child:
        env = {name: value for name, value in os.environ.items() if name not in _NOT_FOR_CHILDREN}
        return Child(
            module,
            orders,
            # numpy's BLAS would start a thread per core in every process, and none of them uses it.
            env={"OPENBLAS_NUM_THREADS": "1", **env},
            run_folder=folder_path(self.suffix),
            reaper=self._orphanage,
            on_message=on_message,
            on_output=log.write if log else None,
            on_change=self.changed,
            pass_fds=pass_fds,
        )

    def start_task(self, work: Coroutine[object, object, None]) -> "asyncio.Task[None]":
        """Its end wakes the supervisor, which raises whatever it failed with."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self.wake())
        return task

    def changed(self) -> None:
        """Something that API servers are told of has changed."""
        for listener in self.listeners:
            listener()
        self.wake()

    def wake(self) -> None:
        """Has every `until` look again."""
        self._woken.set()
        self._woken = asyncio.Event()

    async def until(self, condition: Callable[[], object], timeout: float = float("inf")) -> bool:
        """Whether `condition` came true in time."""
        deadline = time.monotonic() + timeout
        while not condition():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            woken = self._woken
            timer = asyncio.get_running_loop().call_later(min(left, 1.0), self.wake)
            try:
                await woken.wait()
            finally:
                timer.cancel()
        return True


async def cancel(task: "asyncio.Future[None] | None") -> None:
    if task and not task.done():
        task.cancel()
        await asyncio.wait([task])
