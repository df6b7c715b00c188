"""The cache manager's process. It stores the host tier, and copies KV blocks while the engine computes.

It only carries out the rank's commands. The rank keeps every index, so if this process dies, the only loss
is that some blocks are computed again.
"""

import mmap
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from hmac import compare_digest
from typing import TYPE_CHECKING

import msgspec

from fastdeploy_dp.cache.messages import (
    PEER_TIMEOUT,
    CopyCommand,
    ManagerReply,
    ManagerRequest,
    ManagerSetup,
    PullBlocks,
    ReadRequest,
    SaveBlocks,
    TransferError,
    check_pattern,
)

if TYPE_CHECKING:
    from fastdeploy_dp.ipc.sockets import Frames

BYTES_PER_READ = 8 << 20  # over TCP


@dataclass(frozen=True)
class Destination:
    """Where a transfer writes: `length` bytes at each of `offsets` in a file.

    Writing through the file's mapping instead would fault in, and zero, each page that is still untouched.
    """

    descriptor: int
    offsets: list[int]
    length: int


def pull_on_this_host(pull: PullBlocks, destination: Destination) -> bool:
    """The `ipc` protocol. False if the peer's memory file cannot be read from here. Raises OSError."""

    def belongs_to_peer(path: str) -> bool:
        # The path is /proc/PID/fd/N. If the peer is on another host, that is some other process's file,
        # so we look for the peer's token in the file's name, both before and after opening it.
        return pull.peer.token in os.readlink(path)

    try:
        if not belongs_to_peer(pull.peer.memory_path):
            return False
        source = os.open(pull.peer.memory_path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False

    def copy(source_offset: int, destination_offset: int) -> int:
        os.lseek(destination.descriptor, destination_offset, os.SEEK_SET)
        return os.sendfile(destination.descriptor, source, source_offset, destination.length)

    try:
        if not belongs_to_peer(f"/proc/self/fd/{source}"):
            return False
        return all(count == destination.length for count in map(copy, pull.offsets, destination.offsets))
    finally:
        os.close(source)


class TcpTransfers:
    """Pulls blocks from peers and, if `setup` has a data socket, lets peers read this rank's `memory`."""

    def __init__(self, setup: ManagerSetup, memory: memoryview) -> None:
        import zmq

        from fastdeploy_dp.ipc.sockets import ZmqContext

        self._token, self._memory = setup.token, memory
        self._zmq_context = ZmqContext(setup.secret)
        if setup.data_address and setup.data_fd is not None:
            data = self._zmq_context.bind(zmq.REP, setup.data_address, {zmq.USE_FD: setup.data_fd})
            self._zmq_context.answer_forever(data, self._serve_read)

    def _serve_read(self, request: list[bytes]) -> "Frames":
        read = msgspec.msgpack.decode(request[0], type=ReadRequest)
        if not compare_digest(read.token.encode(), self._token.encode()) or not read.offsets:
            raise ValueError("the read is meant for another rank, or names no blocks")
        return [self._memory[offset : offset + read.length] for offset in read.offsets]

    def pull(self, address: str, pull: PullBlocks, destination: Destination) -> None:
        """Raises TransferError or OSError."""
        import zmq

        length = destination.length
        batch = max(1, BYTES_PER_READ // length)

        def request_batch(start: int) -> None:
            read = ReadRequest(pull.peer.token, pull.offsets[start : start + batch], length)
            source.send(msgspec.msgpack.encode(read))

        try:
            with self._zmq_context.request_socket(address, PEER_TIMEOUT) as source:
                request_batch(0)
                for start in range(0, len(pull.offsets), batch):
                    frames = source.recv_multipart(copy=False)
                    if start + batch < len(pull.offsets):
                        request_batch(start + batch)  # the next batch travels while this one is written
                    offsets = destination.offsets[start : start + batch]
                    written = [
                        os.pwrite(destination.descriptor, frame.buffer[:length], offset)
                        for frame, offset in zip(frames, offsets, strict=False)
                    ]
                    if written != [length] * len(offsets):
                        raise TransferError(f"{address} refused the read")
        except zmq.Again:
            raise TransferError(f"no answer from {address}") from None


class CacheManager:
    def __init__(self, setup: ManagerSetup) -> None:
        self._setup = setup
        self._pool = memoryview(mmap.mmap(setup.memory_fd, 0))
        host_bytes = max(setup.host_blocks * setup.block_bytes, 1)
        self._host = memoryview(mmap.mmap(-1, host_bytes, flags=mmap.MAP_PRIVATE))
        self._tcp: TcpTransfers | None = None
        self._tcp_lock = threading.Lock()
        if setup.data_address:
            self._start_tcp()

    def _start_tcp(self) -> TcpTransfers:
        """Loads ZMQ at the first call. A deployment on one host normally never needs it here."""
        with self._tcp_lock:
            if self._tcp is None:
                self._tcp = TcpTransfers(self._setup, self._pool)
            return self._tcp

    def serve_requests(self) -> None:
        listener = socket.socket(fileno=self._setup.commands_fd)
        while True:
            # One thread per request, so that a pull from a peer that hangs delays no other copy.
            threading.Thread(target=self._answer, args=(listener.accept()[0],), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with suppress(OSError, msgspec.DecodeError), connection, connection.makefile("rb") as incoming:
            request = msgspec.msgpack.decode(incoming.read(), type=ManagerRequest)
            try:
                if request.incarnation != self._setup.incarnation:
                    raise TransferError("the cache manager was replaced")
                reply = ManagerReply(self._execute(request.command))
            except (TransferError, OSError) as error:
                reply = ManagerReply(error=str(error))
            connection.sendall(msgspec.msgpack.encode(reply))

    def _block_in(self, memory: memoryview, index: int) -> memoryview:
        return memory[index * self._setup.block_bytes : (index + 1) * self._setup.block_bytes]

    def _execute(self, command: CopyCommand) -> str:
        """Returns the name of the protocol that was used. Raises TransferError or OSError."""
        if isinstance(command, PullBlocks):
            return self._pull_blocks(command) if command.blocks else self._check_transfer(command)
        for block, slot in zip(command.blocks, command.slots, strict=True):
            if isinstance(command, SaveBlocks):
                self._block_in(self._host, slot)[:] = self._block_in(self._pool, block)
            else:
                self._block_in(self._pool, block)[:] = self._block_in(self._host, slot)
        return "host"

    def _pull_blocks(self, pull: PullBlocks) -> str:
        size = self._setup.block_bytes
        # Opening the file again gives this thread a file position of its own.
        with open(f"/proc/self/fd/{self._setup.memory_fd}", "r+b", buffering=0) as pool:
            return self._pull(pull, Destination(pool.fileno(), [block * size for block in pull.blocks], size))

    def _check_transfer(self, pull: PullBlocks) -> str:
        expected = check_pattern(pull.peer.token)
        with open(os.memfd_create("transfer-check"), "r+b", buffering=0) as scratch:
            protocol = self._pull(pull, Destination(scratch.fileno(), [0], len(expected)))
            if os.pread(scratch.fileno(), len(expected), 0) != expected:
                raise TransferError("the test data arrived corrupted")
        return protocol

    def _pull(self, pull: PullBlocks, destination: Destination) -> str:
        if "ipc" in pull.protocols and pull_on_this_host(pull, destination):
            return "ipc"
        if "tcp" not in pull.protocols or not pull.peer.data_address:
            raise TransferError(
                "the peer's memory cannot be read from here, and tcp is not enabled on both ranks; "
                "start both with --cache-transfer-protocol tcp"
            )
        self._start_tcp().pull(pull.peer.data_address, pull, destination)
        return "tcp"


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the rank handles Ctrl-C, and then stops this process
    manager = CacheManager(msgspec.json.decode(sys.stdin.buffer.readline(), type=ManagerSetup))
    threading.Thread(target=manager.serve_requests, daemon=True).start()
    sys.stdin.buffer.read()  # returns when the rank exits, which closes the pipe
    os._exit(0)
