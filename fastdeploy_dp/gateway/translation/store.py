"""Stores responses on this node, finds those of any node, and continues, quotes or deletes them."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import zmq
import zmq.asyncio

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.translation.chat_request import Json, NotCovered
from fastdeploy_dp.gateway.translation.responses_request import (
    Item,
    ItemReference,
    MessageItem,
    ResponsesRequest,
    chat_messages,
)
from fastdeploy_dp.gateway.translation.responses_writer import SaveResponse, place_of_item
from fastdeploy_dp.ipc.response_store import LIFETIME_HOURS, StoreFolder, StoreQuery, UnreadableEntry
from fastdeploy_dp.ipc.sockets import ZmqContext

DISK_TIMEOUT = 3.0  # seconds, the wait for a thread included
PEER_TIMEOUT_MS = 3000
MAX_PEER_SOCKETS = 64  # open at once

T = TypeVar("T")
log = logging.getLogger(__name__)
MAX_QUOTED_RESPONSES = 4096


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
        except (ApiError, UnreadableEntry):
            return False

    async def ask(self, query: StoreQuery) -> bytes:
        """Empty if no node within reach has such an entry. Raises ApiError."""
        try:
            return await self._run(self._folder.answer, query) or await self._ask_peers(query)
        except UnreadableEntry as error:
            raise ApiError(410, str(error), code="response_damaged") from None

    async def _ask_peers(self, query: StoreQuery) -> bytes:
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
                found, *problem = socket.recv_multipart() if await poller.poll(PEER_TIMEOUT_MS) else [b""]
        if problem:
            raise UnreadableEntry(problem[0].decode())
        return found

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            running = asyncio.wrap_future(self._threads.submit(work, *arguments))
            result = await asyncio.wait_for(running, DISK_TIMEOUT)
        except (OSError, asyncio.TimeoutError) as error:
            cause = getattr(error, "strerror", None) or f"no answer in {DISK_TIMEOUT:g} s"
            message = f"the response store cannot be used ({cause}); check its disk, or set XDG_STATE_HOME"
            if not self._is_failing:
                log.warning("%s", message)
            self._is_failing = True
            raise ApiError(503, message) from None
        self._is_failing = False
        return result


class _StoredOutput(msgspec.Struct):
    output: list[Item]


_decode_output = msgspec.json.Decoder(_StoredOutput).decode


class History:
    """The responses of one `owner`, the name of an API key. `store` is None if it is turned off.

    The methods raise ApiError.
    """

    def __init__(self, store: ResponseStore | None, owner: str, max_request_bytes: int) -> None:
        self._store = store
        self._owner = owner
        self._max_request_bytes = max_request_bytes

    def saver(self, messages: bytes) -> SaveResponse | None:
        """`messages` is the JSON of the conversation before the answer, without the instructions."""
        if not (store := self._store):
            return None
        return lambda response: store.put(
            response["id"], self._owner, msgspec.json.encode(response), messages
        )

    async def response(self, response_id: str, param: str | None = None) -> bytes:
        return await self._find(StoreQuery("response", response_id, self._owner), param)

    async def delete(self, response_id: str) -> None:
        await self._find(StoreQuery("delete", response_id, self._owner), None)

    async def claim(self, response_id: str) -> None:
        """Notes the owner of a response that an engine keeps itself."""
        if self._store:
            await self._store.put(response_id, self._owner, b"", b"")

    async def check_claim(self, response_id: str, param: str | None, *, is_only_owner: bool) -> None:
        """A response of an unknown owner is refused too, unless there is nobody else."""
        owner = await self._store.ask(StoreQuery("owner", response_id, self._owner)) if self._store else b""
        if owner != self._owner.encode() and (owner or not is_only_owner):
            raise self._not_found(response_id, param)

    async def _find(self, query: StoreQuery, param: str | None) -> bytes:
        if self._store and (found := await self._store.ask(query)):
            return found
        raise self._not_found(query.response_id, param)

    async def messages_until(self, response_id: str) -> list[Json]:
        """The conversation as chat messages, with that response's answer at its end."""
        response = await self.response(response_id, "previous_response_id")
        earlier = await self._find(StoreQuery("messages", response_id, self._owner), "previous_response_id")

        def read() -> list[Json]:
            return msgspec.json.decode(earlier, type=list[Json]) + chat_messages(
                _decode_output(response).output
            )

        return await asyncio.to_thread(read)

    async def input_items(self, request: ResponsesRequest) -> list[Item]:
        """With each reference replaced by the item that it names."""
        if isinstance(request.input, str):
            return [MessageItem("user", request.input)]
        outputs: dict[str, list[Item]] = {}
        items, quoted_bytes = [], 0
        for item in request.input:
            if isinstance(item, ItemReference):
                if not (place := place_of_item(item.id)):
                    raise NotCovered(
                        "input", f"a reference to {item.id!r:.100}, which is not an item of ours,"
                    )
                response_id, index = place
                if response_id not in outputs:
                    outputs[response_id] = _decode_output(await self.response(response_id, "input")).output
                if index >= len(outputs[response_id]):
                    raise ApiError(404, f"input: no stored response has the item {item.id!r:.100}", "input")
                item = outputs[response_id][index]
                # A short request could otherwise name one large item very many times.
                quoted_bytes += len(msgspec.json.encode(item))
                if quoted_bytes > self._max_request_bytes or len(outputs) > MAX_QUOTED_RESPONSES:
                    message = (
                        f"input: its references name over {self._max_request_bytes} bytes, "
                        f"or over {MAX_QUOTED_RESPONSES} responses; send fewer"
                    )
                    raise ApiError(413, message, "input")
            items.append(item)
        return items

    def _not_found(self, response_id: str, param: str | None) -> ApiError:
        why = (
            f"Responses are kept for {LIFETIME_HOURS} hours, unless they are deleted, have `store: false`, "
            "or must make room for newer ones (--response-store-bytes). Only keys of the same name can "
            "read them"
            if self._store
            else "The store is turned off (--response-store-bytes 0)"
        )
        message = (
            f"the response {response_id!r:.100} was not found. {why}; send the whole conversation instead"
        )
        code = "previous_response_not_found" if param == "previous_response_id" else "response_not_found"
        return ApiError(404, message, param, code)
