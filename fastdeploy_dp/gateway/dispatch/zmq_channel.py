"""The ZMQ socket behind a RankLink."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import zmq

from fastdeploy_dp.ipc.messages import FromRank, ToRank, decode_from_rank, encode
from fastdeploy_dp.ipc.sockets import ZmqContext

MAX_MESSAGES_PER_TURN = 16
# A TCP connection counts as broken after this many milliseconds of silence. ZMQ's own thread answers the
# pings, so a rank that is merely busy stays connected.
_HEARTBEATS = {zmq.HEARTBEAT_IVL: 1000, zmq.HEARTBEAT_TIMEOUT: 4000}
_POLLIN, _EVENTS, _NOBLOCK = int(zmq.POLLIN), int(zmq.EVENTS), int(zmq.NOBLOCK)  # enum arithmetic is slow


class ZmqChannel:
    def __init__(self, context: ZmqContext, address: str, on_message: Callable[[FromRank], None]) -> None:
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._is_receive_scheduled = False
        self._unsent: deque[bytes] = deque()  # while there is no connection
        # PROBE_ROUTER makes the rank greet a new connection, which is how a broken one is noticed. Only with
        # IMMEDIATE does ZMQ probe again when it reconnects.
        # --max-concurrency bounds what is queued. A high-water mark could only block or drop.
        options: dict[int, int] = {zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.PROBE_ROUTER: 1, zmq.IMMEDIATE: 1}
        if address.startswith("tcp://"):
            options.update(_HEARTBEATS.items())
        self._socket = context.connect(zmq.DEALER, address, options)
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._receive_soon()

    def is_connected(self) -> bool:
        events = int(self._socket.get(_EVENTS))
        if events & _POLLIN or self._unsent:
            self._receive_soon()  # reading the events can swallow an edge too
        return bool(events & int(zmq.POLLOUT))

    def send(self, message: ToRank) -> None:
        self._unsent.append(encode(message))
        self._flush()
        self._receive_soon()  # ZMQ's descriptor is edge-triggered, and a send can swallow an edge

    def _flush(self) -> None:
        with suppress(zmq.Again):
            while self._unsent:
                self._socket.send(self._unsent[0], _NOBLOCK)
                self._unsent.popleft()

    def _receive_soon(self) -> None:
        if not self._is_receive_scheduled:
            self._is_receive_scheduled = True
            self._loop.call_soon(self._receive)

    def _receive(self) -> None:
        self._is_receive_scheduled = False
        if self._unsent and not self._socket.closed:
            self._flush()
        for _ in range(MAX_MESSAGES_PER_TURN):
            if self._socket.closed or not int(self._socket.get(_EVENTS)) & _POLLIN:
                return
            self._on_message(decode_from_rank(self._socket.recv(_NOBLOCK)))
        self._receive_soon()

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
