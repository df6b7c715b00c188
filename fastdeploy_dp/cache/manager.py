"""The cache manager's process: it holds the host tier, and copies blocks while the engine computes.

It decides nothing. The rank keeps every index, so this process can die at any moment.
"""

import mmap
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from hmac import compare_digest

import msgspec
import zmq

from fastdeploy_dp.cache.commands import (
    Call,
    Command,
    Pull,
    Read,
    Result,
    Save,
    Setup,
    TransferError,
)
from fastdeploy_dp.cache.fetch import Target, fetch
from fastdeploy_dp.cache.shared_blocks import trial_pattern
from fastdeploy_dp.ipc.sockets import Frames, ZmqContext


class Manager:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._memory = memoryview(mmap.mmap(setup.memory_fd, 0))
        host_bytes = max(setup.host_blocks * setup.block_bytes, 1)
        self._host = memoryview(mmap.mmap(-1, host_bytes, flags=mmap.MAP_PRIVATE))
        self._zmq_context = ZmqContext(setup.secret)
        if setup.data_address and setup.data_fd is not None:
            data = self._zmq_context.bind(zmq.REP, setup.data_address, {zmq.USE_FD: setup.data_fd})
            self._zmq_context.answer_forever(data, self._serve_read)

    def accept_calls(self) -> None:
        listener = socket.socket(fileno=self._setup.commands_fd)
        while True:
            # A thread each, so that a peer that has stopped answering holds up nothing else.
            threading.Thread(target=self._answer, args=(listener.accept()[0],), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with suppress(OSError, msgspec.DecodeError), connection, connection.makefile("rb") as incoming:
            call = msgspec.msgpack.decode(incoming.read(), type=Call)
            try:
                if call.life != self._setup.life:
                    raise TransferError("the cache manager was replaced")
                result = Result(self._execute(call.command))
            except (TransferError, OSError) as error:
                result = Result(error=str(error))
            connection.sendall(msgspec.msgpack.encode(result))

    def _piece(self, memory: memoryview, index: int) -> memoryview:
        return memory[index * self._setup.block_bytes : (index + 1) * self._setup.block_bytes]

    def _execute(self, command: Command) -> str:
        if isinstance(command, Pull):
            return self._pull(command) if command.blocks else self._try(command)
        for block, slot in zip(command.blocks, command.slots, strict=True):
            if isinstance(command, Save):
                self._piece(self._host, slot)[:] = self._piece(self._memory, block)
            else:
                self._piece(self._memory, block)[:] = self._piece(self._host, slot)
        return "host"

    def _pull(self, pull: Pull) -> str:
        size = self._setup.block_bytes
        # Opened anew, for a file position that no other thread moves.
        with open(f"/proc/self/fd/{self._setup.memory_fd}", "r+b", buffering=0) as pool:
            return fetch(
                self._zmq_context, pull, Target(pool.fileno(), [block * size for block in pull.blocks], size)
            )

    def _try(self, pull: Pull) -> str:
        expected = trial_pattern(pull.peer.token)
        with open(os.memfd_create("trial"), "r+b", buffering=0) as scratch:
            protocol = fetch(self._zmq_context, pull, Target(scratch.fileno(), [0], len(expected)))
            if os.pread(scratch.fileno(), len(expected), 0) != expected:
                raise TransferError("the trial block arrived changed")
        return protocol

    def _serve_read(self, request: list[bytes]) -> Frames:
        read = msgspec.msgpack.decode(request[0], type=Read)
        if not compare_digest(read.token.encode(), self._setup.token.encode()) or not read.offsets:
            raise ValueError("it is meant for another rank")
        return [self._memory[offset : offset + read.length] for offset in read.offsets]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the rank to act on
    manager = Manager(msgspec.json.decode(sys.stdin.buffer.readline(), type=Setup))
    threading.Thread(target=manager.accept_calls, daemon=True).start()
    sys.stdin.buffer.read()  # ends when the rank does
    os._exit(0)
