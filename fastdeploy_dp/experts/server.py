"""Takes other ranks' calls for this rank's experts, computes them in batches, and sends the answers."""

import logging
import mmap
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
import zmq

from fastdeploy_dp.experts.transports import (
    MAX_HEADER_BYTES,
    MAX_OUTPUT_BYTES,
    ComputeExperts,
    Floats,
    Memory,
    Request,
    outputs_in,
    request_bytes,
    request_in,
)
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
FEW_ROWS = 8  # per expert; with more, arithmetic takes the time, and sharing a pass saves nothing
MAX_PATIENCE = 0.05  # seconds; a caller whose call is held back meanwhile must not take us for frozen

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


class CallBatcher:
    """Computes the experts for this rank and for its callers, in one pass where they are at the same layer.

    In a decoding step each expert gets few rows, and the time goes into reading its weights. Ranks at the
    same layer can share that reading. So a rank that is just ahead of a caller gives it a moment to catch up,
    for as long as one pass takes. If that fails, it does not wait for that caller again until its next call.

    `layers` are those that have experts, and `held` is how many of a layer's experts the rank holds.
    """

    def __init__(
        self, server: ExpertServer, compute: ComputeExperts, layers: Sequence[int], held: int
    ) -> None:
        self._server, self._compute = server, compute
        self._positions = {layer: position for position, layer in enumerate(layers)}
        self._few_pairs = FEW_ROWS * held
        self._latest: dict[Hashable, int] = {}  # the position of each caller's latest small call
        self._patience = 0.0

    def serve(self) -> None:
        """Answers the calls that have arrived, without waiting for more."""
        self._answer(self._take_calls())

    def compute_own(self, layer: int, request: Request) -> Floats:
        """Other calls are answered first, so that their senders can go on meanwhile."""
        if not 0 < len(request.rows) <= self._few_pairs:
            self.serve()
            return self._compute(layer, *request) if len(request.rows) else request.x[:0]
        calls, began = self._gather(layer), time.monotonic()
        outputs = self._compute_with(layer, [request], calls)[0]
        self._patience = min(time.monotonic() - began, MAX_PATIENCE)
        return outputs

    def _gather(self, layer: int) -> list[PendingCall]:
        """The small calls for this layer. It answers all others."""
        gathered, deadline = [], time.monotonic() + self._patience
        while True:
            calls = self._take_calls()
            gathered += [call for call in calls if call.layer == layer and self._is_small(call)]
            self._answer([call for call in calls if call not in gathered])
            if not (behind := self._callers_behind(layer)):
                return gathered
            if not self._server.wait(deadline - time.monotonic()):
                for caller in behind:
                    del self._latest[caller]
                return gathered

    def _callers_behind(self, layer: int) -> list[Hashable]:
        """The layers form a ring, since one step follows another."""
        count, own = len(self._positions), self._positions[layer]
        return [caller for caller, theirs in self._latest.items() if 0 < (own - theirs) % count <= count / 2]

    def _is_small(self, call: PendingCall) -> bool:
        return len(call.request.rows) <= self._few_pairs

    def _take_calls(self) -> list[PendingCall]:
        calls = self._server.take_calls()
        for call in calls:
            if self._is_small(call) and call.layer in self._positions:
                self._latest[call.caller] = self._positions[call.layer]
            else:
                self._latest.pop(call.caller, None)
        return calls

    def _answer(self, calls: list[PendingCall]) -> None:
        for layer in dict.fromkeys(call.layer for call in calls):
            self._compute_with(layer, [], [call for call in calls if call.layer == layer])

    def _compute_with(self, layer: int, own: list[Request], calls: list[PendingCall]) -> list[Floats]:
        """Answers the calls, and returns the outputs for `own`."""
        try:
            outputs = self._compute_all(layer, [*own, *(call.request for call in calls)])
        except ValueError as error:
            if not calls:
                raise
            if own or calls[1:]:  # find out whose fault it is
                for call in calls:
                    self._compute_with(layer, [], [call])
                return self._compute_all(layer, own) if own else []
            self._server.refuse(calls[0], str(error))
            return []
        for call, rows in zip(calls, outputs[len(own) :], strict=True):
            self._server.answer(call, rows)
        return outputs[: len(own)]

    def _compute_all(self, layer: int, requests: list[Request]) -> list[Floats]:
        if len(requests) == 1:
            return [self._compute(layer, *requests[0])]
        first_rows = accumulate((len(each.x) for each in requests), initial=0)
        outputs = self._compute(
            layer,
            np.concatenate([each.x for each in requests]),
            np.concatenate([each.rows + first for each, first in zip(requests, first_rows, strict=False)]),
            np.concatenate([each.experts for each in requests]),
        )
        bounds = accumulate((len(each.rows) for each in requests), initial=0)
        return [outputs[start:stop] for start, stop in pairwise(bounds)]
