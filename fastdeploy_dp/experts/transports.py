"""The two ways to another rank's experts, shared memory and TCP: a call's layout, and the calling end.

A request is the input rows, then each pair's row number, then each pair's expert. In shared memory, the
outputs follow it. A transport carries one call at a time, so a peer that answers late can never overwrite a
newer call's memory.
"""

import mmap
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
import zmq
from numpy.typing import NDArray

from fastdeploy_dp.ipc.experts import Connected, ExpertAnswer, ExpertCall, decode_response
from fastdeploy_dp.ipc.messages import encode
from fastdeploy_dp.ipc.sockets import Socket, ZmqContext

MAX_OUTPUT_BYTES = 32 << 20  # of one call

Floats = NDArray[np.float32]
Integers = NDArray[Any]
Memory = bytes | bytearray | memoryview | mmap.mmap
# Takes a layer, input rows, and each pair's row number and expert. Returns an output row for each pair.
ComputeExperts = Callable[[int, Floats, Integers, Integers], Floats]
MAX_HEADER_BYTES = 4096
_MIN_MEMORY_BYTES = 1 << 20


class Request(NamedTuple):
    x: Floats
    rows: Integers
    experts: Integers


def request_bytes(call: ExpertCall, width: int) -> int:
    return 4 * (call.rows * width + 2 * call.pairs)


def output_bytes(call: ExpertCall, width: int) -> int:
    return 4 * call.pairs * width


def request_in(memory: Memory, call: ExpertCall, width: int) -> Request:
    """Views, not copies. Raises ValueError if the memory is too small."""
    x = np.frombuffer(memory, np.float32, call.rows * width).reshape(call.rows, width)
    rows, experts = np.frombuffer(memory, np.int32, 2 * call.pairs, x.nbytes).reshape(2, call.pairs)
    return Request(x, rows, experts)


def write_request(memory: Memory, call: ExpertCall, request: Request) -> None:
    for view, values in zip(request_in(memory, call, request.x.shape[1]), request, strict=True):
        view[:] = values


def outputs_in(memory: Memory, call: ExpertCall, width: int, offset: int) -> Floats:
    return np.frombuffer(memory, np.float32, call.pairs * width, offset).reshape(call.pairs, width)


class CallRefused(Exception):
    pass


class Transport(Protocol):
    call: ExpertCall | None  # the open one; None again once it is answered or lost

    @property
    def is_connected(self) -> bool: ...

    @property
    def pollable(self) -> int | Socket | None:
        """It becomes readable when `receive` has something to do."""

    def send(self, call: ExpertCall, request: Request) -> None:
        """Never waits. If the connection has broken, `call` stays None."""

    def receive(self) -> Floats | None:
        """The open call's outputs if they have come, valid until the next `send`. Raises CallRefused.

        It also connects again, so call it now and then while there is no connection.
        """

    def close(self) -> None: ...


def _answers(answer: object, call: ExpertCall) -> bool:
    if not isinstance(answer, ExpertAnswer) or answer.id != call.id:
        return False
    if answer.refusal:
        raise CallRefused(answer.refusal)
    return True


class SharedMemoryTransport:
    """The arrays lie in memory that both ranks map, and a Unix socket says when they are complete.

    The memory has no name, so it needs no room in /dev/shm and goes with its last process.
    """

    def __init__(self, path: str, width: int) -> None:
        self.call: ExpertCall | None = None
        self._path, self._width = path, width
        self._socket: socket.socket | None = None
        self._memory: mmap.mmap | None = None
        self._connect()

    @property
    def is_connected(self) -> bool:
        return self._socket is not None

    @property
    def pollable(self) -> int | None:
        return self._socket.fileno() if self._socket else None

    def _connect(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        if self._socket.connect_ex(self._path):
            self.close()

    def send(self, call: ExpertCall, request: Request) -> None:
        assert self._socket
        size, descriptors = request_bytes(call, self._width) + output_bytes(call, self._width), []
        if self._memory is None or len(self._memory) < size:
            size = max(2 * size, _MIN_MEMORY_BYTES)
            descriptors.append(os.memfd_create("expert-calls"))
            os.ftruncate(descriptors[0], size)
            self._memory = mmap.mmap(descriptors[0], size)
        write_request(self._memory, call, request)
        try:
            socket.send_fds(self._socket, [encode(call)], descriptors)
            self.call = call
        except OSError:
            self.close()
        for descriptor in descriptors:
            os.close(descriptor)

    def receive(self) -> Floats | None:
        if self._socket is None:
            self._connect()
            return None
        try:
            header = self._socket.recv(MAX_HEADER_BYTES)
        except BlockingIOError:
            return None
        except ConnectionError:
            header = b""
        if not header:
            self.close()
        elif (call := self.call) and self._memory and _answers(decode_response(header), call):
            self.call = None
            return outputs_in(self._memory, call, self._width, request_bytes(call, self._width))
        return None

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = self._memory = self.call = None


class TcpTransport:
    def __init__(self, context: ZmqContext, address: str, width: int) -> None:
        self.call: ExpertCall | None = None
        self.is_connected = False
        self._width = width
        # PROBE_ROUTER makes the peer greet each new connection. Only with IMMEDIATE does that include the
        # connections that ZMQ makes by itself after one has broken.
        self.pollable = context.connect(zmq.DEALER, address, {zmq.PROBE_ROUTER: 1, zmq.IMMEDIATE: 1})

    def send(self, call: ExpertCall, request: Request) -> None:
        payload = bytearray(request_bytes(call, self._width))
        write_request(payload, call, request)
        try:
            self.pollable.send_multipart([encode(call), payload], zmq.NOBLOCK, copy=False)
            self.call = call
        except zmq.Again:
            self.is_connected = False

    def receive(self) -> Floats | None:
        with suppress(zmq.Again):
            while True:
                header, *payload = self.pollable.recv_multipart(zmq.NOBLOCK, copy=False)
                message = decode_response(header.bytes)
                if isinstance(message, Connected):
                    self.is_connected, self.call = True, None
                elif (call := self.call) and _answers(message, call):
                    self.call = None
                    return outputs_in(payload[0].buffer, call, self._width, 0)
        return None

    def close(self) -> None:
        self.pollable.close()
        self.is_connected, self.call = False, None
