"""Keeps responses for `previous_response_id` on this node, and finds those of other nodes."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import zmq
import zmq.asyncio

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.ipc.response_store import DamagedEntry, StoreFolder, StoreQuery
from fastdeploy_dp.ipc.sockets import ZmqContext

DISK_TIMEOUT = 3.0  # seconds, the wait for a thread included
PEER_TIMEOUT_MS = 3000
MAX_PEER_SOCKETS = 64  # open at once

T = TypeVar("T")
log = logging.getLogger(__name__)


class ResponseStore:
    """`max_bytes` and `peers`, the addresses of the other nodes' stores, may be changed at any time."""

    def __init__(self, folder: StoreFolder, max_bytes: int, context: ZmqContext) -> None:
        self.max_bytes = max_bytes
        self.peers: list[str] = []
        self._folder = folder
        self._context = context
        self._threads = ThreadPoolExecutor(4, "response-store")  # a disk that hangs takes no others
        self._peer_sockets = asyncio.Semaphore(MAX_PEER_SOCKETS)
        self._is_failing = False

    async def put(self, response_id: str, owner: str, response: bytes, messages: bytes) -> bool:
        """False if the entry is larger than the store, or cannot be written."""
        try:
            return await self._run(self._folder.put, response_id, owner, response, messages, self.max_bytes)
        except ApiError:
            return False

    async def ask(self, query: StoreQuery) -> bytes:
        """Empty if no node within reach has such an entry. Raises ApiError."""
        if found := await self._run(self._folder.answer, query):
            return found
        asking = [asyncio.create_task(self._ask_peer(address, query)) for address in self.peers]
        try:
            for answer in asyncio.as_completed(asking):
                if found := await answer:
                    return found
            return b""
        finally:
            for task in asking:
                task.cancel()

    async def _ask_peer(self, address: str, query: StoreQuery) -> bytes:
        async with self._peer_sockets:
            with self._context.connect(zmq.REQ, address) as socket:
                socket.send(msgspec.json.encode(query))
                poller = zmq.asyncio.Poller()
                poller.register(socket, zmq.POLLIN)
                return socket.recv() if await poller.poll(PEER_TIMEOUT_MS) else b""

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            running = asyncio.wrap_future(self._threads.submit(work, *arguments))
            result = await asyncio.wait_for(running, DISK_TIMEOUT)
        except DamagedEntry as error:
            log.warning("%s", error)
            message = "the stored response is damaged; send the whole conversation instead"
            raise ApiError(410, message, code="response_damaged") from None
        except (OSError, asyncio.TimeoutError) as error:
            cause = getattr(error, "strerror", None) or f"no answer in {DISK_TIMEOUT:g} s"
            message = f"the response store cannot be used ({cause}); check its disk, or set XDG_STATE_HOME"
            if not self._is_failing:
                log.warning("%s", message)
            self._is_failing = True
            raise ApiError(503, message) from None
        self._is_failing = False
        return result
