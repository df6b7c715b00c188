"""Keeps one API server running on a socket that the launcher holds.

Since the socket outlives the process, clients that connect during a restart wait instead of being refused.
"""

import asyncio
import socket
import time
from collections.abc import Callable

import msgspec

from fastdeploy_dp.config.launch_spec import ApiServerLaunchSpec
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.ipc.control import ApiServerInfo, GatewayHeartbeat, SetAdapter, decode_from_child
from fastdeploy_dp.launcher.node import STOP_GRACE, Node, cancel
from fastdeploy_dp.launcher.policy import WATCH_INTERVAL, Silence, backoff, strikes_after
from fastdeploy_dp.procs.child import Child

REPEAT_INTERVAL = 2.0


class ApiServer:
    def __init__(
        self,
        node: Node,
        orders: ApiServerLaunchSpec,
        listener: socket.socket,
        set_adapter: Callable[[SetAdapter], None],
    ) -> None:
        self._set_adapter = set_adapter
        self.port: int = listener.getsockname()[1]
        self.pulse: GatewayHeartbeat | None = None  # None while no process is up
        self._node = node
        self._orders = orders
        self._log = node.open_log(f"api {orders.index}")
        self._child: Child | None = None
        self._restarts = 0
        self._membership = b""
        self._silence = Silence(time.monotonic())
        self.task = node.start_task(self._supervise())

    def info(self) -> ApiServerInfo:
        return ApiServerInfo(self._child.live_pid if self._child else None, self.port, self._restarts)

    def tell(self, membership: bytes) -> None:
        self._membership = membership
        if self._child:
            self._child.send_newest(membership)

    async def stop(self) -> None:
        await cancel(self.task)
        if self._child:
            await self._child.stop(STOP_GRACE)

    def _on_message(self, line: bytes) -> None:
        message = decode_from_child(line)
        self._silence.heard(time.monotonic())
        if isinstance(message, GatewayHeartbeat) and message != self.pulse:
            self.pulse = message
            self._node.wake()
        elif isinstance(message, SetAdapter):
            self._set_adapter(message)

    async def _supervise(self) -> None:
        strikes = 0
        while strikes < self._orders.cfg.crash_budget:
            await asyncio.sleep(backoff(strikes))
            began = time.monotonic()
            child = self._child = self._node.spawn(
                "fastdeploy_dp.gateway",
                msgspec.json.encode(self._orders),
                self._on_message,
                self._log,
                (self._orders.listener_fd, *self._orders.rank_listener_fds),
            )
            child.send_newest(self._membership)
            cause = await self._await_fault(child)
            self._node.log.write(f"API server {self._orders.index} {cause}")
            uptime = time.monotonic() - began if self.pulse else None
            strikes = strikes_after(strikes, uptime=uptime, has_served=False, killed=child.killed)
            await child.stop(grace=0)
            self.pulse = None
            self._restarts += 1
            self._node.changed()
        raise StartupError(f"API server {self._orders.index} keeps failing. {self._log.excerpt()}")

    async def _await_fault(self, child: Child) -> str:
        cfg = self._orders.cfg
        self._silence.heard(time.monotonic())
        repeat_at = 0.0
        while not await self._node.until(lambda: child.ending, WATCH_INTERVAL):
            if time.monotonic() > repeat_at:  # shows the server, and so /live, that the launcher works
                repeat_at = time.monotonic() + min(REPEAT_INTERVAL, cfg.stall_timeout / 4)
                child.send_newest(self._membership)
            limit = cfg.stall_timeout if self.pulse else cfg.startup_timeout
            if self._silence.look(time.monotonic()) > limit:
                return f"did not respond for {limit:g} s"
        return str(child.ending)
