"""Answers other ranks' calls for this rank's experts. The token loop does the work, in `serve`."""

import mmap
import os
import select
import socket
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import zmq

from fastdeploy_dp.experts.payload import (
    ComputeExperts,
    Floats,
    Memory,
    outputs_in,
    request_bytes,
    request_in,
)
from fastdeploy_dp.experts.reception import Reception, RemoteCall
from fastdeploy_dp.experts.transports import MAX_HEADER_BYTES
from fastdeploy_dp.ipc.experts import ExpertAnswer, ExpertCall, ExpertEndpoint, Pong, decode_request
from fastdeploy_dp.ipc.messages import encode
from fastdeploy_dp.ipc.sockets import ZmqContext, bound_address


@dataclass
class _LocalCaller:
    connection: socket.socket
    memory: Memory = b""


class ExpertServer:
    """Its Unix sockets' paths begin with `socket_prefix`. Raises OSError or ZMQError."""

    def __init__(
        self,
        version: str,
        width: int,
        compute: ComputeExperts,
        context: ZmqContext,
        socket_prefix: Path,
        tcp_address: str | None,
    ) -> None:
        self._version, self._width, self._compute = version, width, compute
        self._callers: dict[int, _LocalCaller] = {}  # by descriptor
        self._is_serving = False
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
        """Says which thread calls `serve` from now on. Callers judge the rank by that thread's progress."""
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())

    def fileno(self) -> int:
        """It is readable while `serve` has something to do."""
        return self._sources.fileno()

    def serve(self) -> None:
        """Answers the calls that have arrived, without waiting for more."""
        self._is_serving = True
        for descriptor, _ in self._sources.poll(0):
            if caller := self._callers.get(descriptor):
                self._serve_local(caller)
            elif descriptor == self._listener.fileno():
                connection, _ = self._listener.accept()
                connection.setblocking(False)
                self._callers[connection.fileno()] = _LocalCaller(connection)
                self._sources.register(connection, select.EPOLLIN)
            else:
                for remote in self._reception.calls.take_all():
                    self._serve_remote(remote)
        self._is_serving = False

    def _serve_local(self, caller: _LocalCaller) -> None:
        try:
            header, descriptors, *_ = socket.recv_fds(caller.connection, MAX_HEADER_BYTES, 1)
            for descriptor in descriptors:
                caller.memory = mmap.mmap(descriptor, 0)
                os.close(descriptor)
            if header and isinstance(call := decode_request(header), ExpertCall):
                answer, outputs = self._answer(call, caller.memory)
                if outputs is not None:
                    outputs_in(caller.memory, call, self._width, request_bytes(call, self._width))[:] = (
                        outputs
                    )
                caller.connection.send(answer)
                return
        except ConnectionError:
            pass
        self._sources.unregister(caller.connection)
        self._callers.pop(caller.connection.fileno()).connection.close()

    def _serve_remote(self, remote: RemoteCall) -> None:
        answer, outputs = self._answer(remote.call, remote.payload)
        self._reception.replies.put([remote.caller, answer, b"" if outputs is None else outputs])

    def _answer(self, call: ExpertCall, memory: Memory) -> tuple[bytes, Floats | None]:
        try:
            if call.version != self._version:
                raise ValueError(f"it holds the experts of model {self._version}, not {call.version}")
            outputs = self._compute(call.layer, *request_in(memory, call, self._width))
        except ValueError as error:
            return encode(ExpertAnswer(call.id, str(error))), None
        return encode(ExpertAnswer(call.id)), outputs

    def _pong(self) -> Pong:
        """Runs in the reception's thread."""
        unread = select.poll()
        unread.register(self._sources, select.POLLIN)
        return Pong(bool(unread.poll(0)) or self._is_serving, time.clock_gettime_ns(self._cpu_clock))

    def close(self) -> None:
        for caller in self._callers.values():
            caller.connection.close()
        self._resources.close()
