"""The cache manager's process: it holds the host tier, and copies blocks while the engine computes.

It decides nothing. The rank keeps every index, so this process can die at any moment.
"""

import mmap
import os
import socket
import sys
import threading
from contextlib import suppress
from hmac import compare_digest

import msgspec
import zmq

from fastdeploy_dp.cache.commands import (
    PEER_TIMEOUT,
    Call,
    Command,
    Pull,
    Read,
    Result,
    Save,
    Setup,
    TransferError,
)
from fastdeploy_dp.cache.shared_blocks import trial_pattern
from fastdeploy_dp.ipc.wire import Frames, Wire

BYTES_PER_READ = 8 << 20


class Manager:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._memory = memoryview(mmap.mmap(setup.memory_fd, 0))
        host_bytes = max(setup.host_blocks * setup.block_bytes, 1)
        self._host = memoryview(mmap.mmap(-1, host_bytes, flags=mmap.MAP_PRIVATE))
        self._wire = Wire(setup.secret)
        if setup.data_address and setup.data_fd is not None:
            data = self._wire.bind(zmq.REP, setup.data_address, {zmq.USE_FD: setup.data_fd})
            self._wire.answer_forever(data, self._serve_read)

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
        blocks = [self._piece(self._memory, block) for block in command.blocks]
        if isinstance(command, Pull):
            if blocks:
                return self._pull(command, blocks)
            expected = trial_pattern(command.peer.token)
            received = bytearray(len(expected))
            protocol = self._pull(command, [memoryview(received)])
            if received != expected:
                raise TransferError("the trial block arrived changed")
            return protocol
        for block, slot in zip(blocks, command.slots, strict=True):
            if isinstance(command, Save):
                self._piece(self._host, slot)[:] = block
            else:
                block[:] = self._piece(self._host, slot)
        return "host"

    def _pull(self, pull: Pull, targets: list[memoryview]) -> str:
        """Returns the protocol that it used."""
        if "ipc" in pull.protocols and _read_on_this_host(pull, targets):
            return "ipc"
        if "tcp" not in pull.protocols or not pull.peer.data_address:
            raise TransferError(
                "its memory cannot be reached from here, and tcp is not allowed on both sides"
            )
        length = len(targets[0])
        batch = max(1, BYTES_PER_READ // length)
        with self._wire.asker(pull.peer.data_address, PEER_TIMEOUT) as source:
            for start in range(0, len(targets), batch):
                part = targets[start : start + batch]
                try:
                    source.send(
                        msgspec.msgpack.encode(
                            Read(pull.peer.token, pull.offsets[start : start + batch], length)
                        )
                    )
                    frames = source.recv_multipart(copy=False)
                except zmq.Again:
                    raise TransferError(f"no answer from {pull.peer.data_address}") from None
                if [len(frame) for frame in frames] != [length] * len(part):
                    raise TransferError(f"{pull.peer.data_address} refused the read")
                for target, frame in zip(part, frames, strict=True):
                    target[:] = frame.buffer
        return "tcp"

    def _serve_read(self, request: list[bytes]) -> Frames:
        read = msgspec.msgpack.decode(request[0], type=Read)
        if not compare_digest(read.token.encode(), self._setup.token.encode()) or not read.offsets:
            raise ValueError("it is meant for another rank")
        return [self._memory[offset : offset + read.length] for offset in read.offsets]


def _read_on_this_host(pull: Pull, targets: list[memoryview]) -> bool:
    """On another host the peer's pid means some other process, so the file's name is checked first."""

    def is_the_peers(path: str) -> bool:
        return pull.peer.token in os.readlink(path)

    try:
        if not is_the_peers(pull.peer.memory_path):
            return False
        source = os.open(pull.peer.memory_path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        pairs = zip(targets, pull.offsets, strict=True)
        return is_the_peers(f"/proc/self/fd/{source}") and all(
            os.preadv(source, [target], offset) == len(target) for target, offset in pairs
        )
    finally:
        os.close(source)


if __name__ == "__main__":
    manager = Manager(msgspec.json.decode(sys.stdin.buffer.readline(), type=Setup))
    threading.Thread(target=manager.accept_calls, daemon=True).start()
    sys.stdin.buffer.read()  # ends when the rank does
    os._exit(0)
