"""Keeps responses for `previous_response_id` on this node, and finds those of other nodes."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import zmq
import zmq.asyncio

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.ipc.response_store import StoreFile, StoreQuery
from fastdeploy_dp.ipc.sockets import ZmqContext

PEER_TIMEOUT_MS = 3000
MAX_PEER_SOCKETS = 64  # open at once

T = TypeVar("T")
log = logging.getLogger(__name__)


class ResponseStore:
    """`max_bytes` and `peers`, the addresses of the other nodes' stores, may be changed at any time."""

    def __init__(self, file: StoreFile, max_bytes: int, context: ZmqContext) -> None:
        self.max_bytes = max_bytes
        self.peers: list[str] = []
        self._file = file
        self._context = context
        self._thread = ThreadPoolExecutor(1, "response-store")  # it alone uses the file
        self._peer_sockets = asyncio.Semaphore(MAX_PEER_SOCKETS)
        self._is_failing = False

    async def put(self, response_id: str, owner: str, response: bytes, messages: bytes) -> bool:
        """False if the entry is larger than the store, or cannot be written."""
        try:
            return await self._run(self._file.put, response_id, owner, response, messages, self.max_bytes)
        except ApiError:
            return False

    async def ask(self, query: StoreQuery) -> bytes:
        """Empty if no node within reach has such an entry. Raises ApiError."""
        if found := await self._run(self._file.answer, query):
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
            result = await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except sqlite3.Error as error:
            message = f"the response store cannot be used ({error}); free disk space, or set TMPDIR"
            if not self._is_failing:
                log.warning("%s", message)
            self._is_failing = True
            raise ApiError(500, message) from None
        self._is_failing = False
        return result
