"""Takes other ranks' calls for this rank's experts, and sends the answers. It computes nothing itself."""

import logging
import mmap
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import zmq

from fastdeploy_dp.experts.payload import (
    MAX_OUTPUT_BYTES,
    Floats,
    Memory,
    Request,
    outputs_in,
    request_bytes,
    request_in,
)
from fastdeploy_dp.experts.transports import MAX_HEADER_BYTES
from fastdeploy_dp.ipc.experts import (
    Connected,
    ExpertAnswer,
    ExpertCall,
    ExpertEndpoint,
    Ping,
    Pong,
    decode_request,
)
from fastdeploy_dp.ipc.messages import encode
from fastdeploy_dp.ipc.sockets import Socket, ZmqContext, bound_address

Item = TypeVar("Item")

log = logging.getLogger(__name__)


class Mailbox(Generic[Item]):
    """A queue between two threads, with a descriptor that is readable while it holds something."""

    def __init__(self) -> None:
        self._items: deque[Item] = deque()
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def put(self, item: Item) -> None:
        self._items.append(item)
        os.eventfd_write(self.descriptor, 1)

    def take_all(self) -> Iterator[Item]:
        with suppress(BlockingIOError):
            for _ in range(os.eventfd_read(self.descriptor)):
                yield self._items.popleft()


class RemoteCall(NamedTuple):
    caller: bytes
    call: ExpertCall
    payload: memoryview


class Reception:
    """A side thread, which answers pings and passes on other nodes' calls and their answers.

    It takes over `router`. The mailboxes need no bound, since each caller has one open call at most.
    """

    def __init__(self, router: Socket, pong: Callable[[], Pong]) -> None:
        self.calls: Mailbox[RemoteCall] = Mailbox()
        self.replies: Mailbox[list[Any] | None] = Mailbox()  # frames, the caller first; None ends the thread
        self._router, self._pong = router, pong
        self._thread = threading.Thread(target=self._run, name="expert-reception", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in (self._router, self.replies.descriptor):
            poller.register(source, zmq.POLLIN)
        with self._router:
            while True:
                if self._router in dict(poller.poll()):
                    self._receive(*self._router.recv_multipart(copy=False))
                for frames in self.replies.take_all():
                    if frames is None:
                        return
                    self._router.send_multipart(frames, copy=False)

    def _receive(self, caller: zmq.Frame, header: zmq.Frame, *payload: zmq.Frame) -> None:
        try:
            request = decode_request(header.bytes) if header.bytes else None
        except msgspec.DecodeError as error:
            log.warning("dropped a malformed expert call: %s", error)
            return
        if request is None:
            self._router.send_multipart([caller, encode(Connected())])
        elif isinstance(request, Ping):
            self._router.send_multipart([caller, encode(self._pong())])
        else:
            self.calls.put(RemoteCall(caller.bytes, request, (payload or [zmq.Frame()])[0].buffer))

    def close(self) -> None:
        self.replies.put(None)
        self._thread.join()
        for mailbox in (self.calls, self.replies):
            os.close(mailbox.descriptor)


@dataclass(eq=False)
class _LocalCaller:
    connection: socket.socket
    memory: Memory = b""


@dataclass(eq=False)
class PendingCall:
    caller: _LocalCaller | bytes  # or its identity on the TCP socket
    call: ExpertCall
    layer: int
    request: Request


class ExpertServer:
    """Its Unix sockets' paths begin with `socket_prefix`. Raises OSError or ZMQError."""

    def __init__(
        self,
        version: str,
        width: int,
        context: ZmqContext,
        socket_prefix: Path,
        tcp_address: str | None,
    ) -> None:
        self._version, self._width = version, width
        self._callers: dict[int, _LocalCaller] = {}  # by descriptor
        self._unanswered = 0
        self.use_this_thread()
        path, ping_address = f"{socket_prefix}.experts", f"ipc://{socket_prefix}.pings"
        with ExitStack() as resources, ExitStack() as until_started:
            kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
            self._listener = resources.enter_context(socket.socket(socket.AF_UNIX, kind))
            self._listener.bind(path)
            self._listener.listen()
            router = until_started.enter_context(context.bind(zmq.ROUTER, ping_address))
            if tcp_address:
                context.also_bind(router, tcp_address)
            self.endpoint = ExpertEndpoint(path, ping_address, bound_address(router) if tcp_address else None)
            self._sources = resources.enter_context(select.epoll())
            self._reception = Reception(router, self._pong)
            for source in (self._listener.fileno(), self._reception.calls.descriptor):
                self._sources.register(source, select.EPOLLIN)
            self._reception.start()
            resources.callback(self._reception.close)
            until_started.pop_all()
            self._resources = resources.pop_all()

    def use_this_thread(self) -> None:
        """Says which thread answers calls from now on. Callers judge the rank by that thread's progress."""
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())

    def fileno(self) -> int:
        """It is readable while `take_calls` has something to do."""
        return self._sources.fileno()

    def wait(self, seconds: float) -> bool:
        """Returns whether something has arrived in that time."""
        return seconds > 0 and bool(self._sources.poll(seconds))

    def take_calls(self) -> list[PendingCall]:
        """Those that have arrived. Each must get an `answer`, or be refused."""
        calls: list[PendingCall | None] = []
        for descriptor, _ in self._sources.poll(0):
            if caller := self._callers.get(descriptor):
                calls.append(self._read_local(caller))
            elif descriptor == self._listener.fileno():
                connection, _ = self._listener.accept()
                self._callers[connection.fileno()] = _LocalCaller(connection)
                self._sources.register(connection, select.EPOLLIN)
            else:
                calls += (self._accept(*remote) for remote in self._reception.calls.take_all())
        return [call for call in calls if call]

    def _read_local(self, caller: _LocalCaller) -> PendingCall | None:
        with suppress(ConnectionError):
            header, descriptors, *_ = socket.recv_fds(caller.connection, MAX_HEADER_BYTES, 1)
            for descriptor in descriptors:
                caller.memory = mmap.mmap(descriptor, 0)
                os.close(descriptor)
            if header and isinstance(call := decode_request(header), ExpertCall):
                return self._accept(caller, call, caller.memory)
        self._sources.unregister(caller.connection)
        self._callers.pop(caller.connection.fileno()).connection.close()
        return None

    def _accept(self, caller: _LocalCaller | bytes, call: ExpertCall, memory: Memory) -> PendingCall | None:
        self._unanswered += 1
        try:
            if call.version != self._version:
                raise ValueError(f"it holds the experts of model {self._version}, not {call.version}")
            if not 0 < call.rows <= call.pairs <= MAX_OUTPUT_BYTES // (4 * self._width):
                raise ValueError(f"a call cannot have {call.rows} rows and {call.pairs} pairs")
            return PendingCall(caller, call, call.layer, request_in(memory, call, self._width))
        except ValueError as error:
            self._reply(caller, ExpertAnswer(call.id, str(error)))
            return None

    def answer(self, pending: PendingCall, outputs: Floats) -> None:
        caller, call = pending.caller, pending.call
        if isinstance(caller, _LocalCaller):
            outputs_in(caller.memory, call, self._width, request_bytes(call, self._width))[:] = outputs
        self._reply(caller, ExpertAnswer(call.id), outputs)

    def refuse(self, pending: PendingCall, reason: str) -> None:
        self._reply(pending.caller, ExpertAnswer(pending.call.id, reason))

    def _reply(self, caller: _LocalCaller | bytes, answer: ExpertAnswer, *outputs: Floats) -> None:
        self._unanswered -= 1
        if isinstance(caller, bytes):
            self._reception.replies.put([caller, encode(answer), *outputs])
        else:
            with suppress(OSError):  # the caller has gone
                caller.connection.send(encode(answer), socket.MSG_DONTWAIT)

    def _pong(self) -> Pong:
        """Runs in the reception's thread."""
        unread = select.poll()
        unread.register(self._sources, select.POLLIN)
        return Pong(bool(unread.poll(0) or self._unanswered), time.clock_gettime_ns(self._cpu_clock))

    def close(self) -> None:
        for caller in self._callers.values():
            caller.connection.close()
        self._resources.close()
