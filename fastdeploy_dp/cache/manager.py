"""The cache manager's process. It copies KV blocks while the engine computes, and lets peers read them.

It only carries out its rank's commands, and keeps nothing. If it dies, the blocks that it was copying are
computed again.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Generator
from contextlib import closing, suppress
from hmac import compare_digest
from typing import TYPE_CHECKING

import msgspec
from xxhash import xxh3_64_intdigest

from fastdeploy_dp.cache.messages import (
    PEER_TIMEOUT,
    CopyBlocks,
    ManagerReply,
    ManagerRequest,
    ManagerSetup,
    ReadRequest,
    TransferError,
)
from fastdeploy_dp.ipc.messages import KvPeer

if TYPE_CHECKING:
    from fastdeploy_dp.ipc.sockets import Frames

BYTES_PER_READ = 8 << 20  # over TCP
SETUP_SECONDS = 0.2  # that a transfer may take beyond its time for each block

Blocks = Generator[bytearray | memoryview, None, None]  # each is valid until the next is asked for


def read_file(descriptor: int, copy: CopyBlocks) -> Blocks:
    """Closes the descriptor."""
    block = bytearray(copy.length)
    with open(descriptor, "rb", buffering=0):
        for source in copy.sources:
            os.preadv(descriptor, [block], source.offset)
            yield block


def open_on_this_host(peer: KvPeer) -> int | None:
    """For the `ipc` protocol. None if the peer's KV file cannot be read from here."""
    with suppress(OSError):
        # The path is /proc/PID/fd/N. If the peer is on another host, that is some other process's file.
        if peer.store in os.readlink(peer.memory_path):
            return os.open(peer.memory_path, os.O_RDONLY | os.O_NONBLOCK)
    return None


class TcpTransfers:
    """Pulls blocks from peers and, if `setup` has a data socket, lets peers read this node's KV file."""

    def __init__(self, setup: ManagerSetup) -> None:
        import zmq

        from fastdeploy_dp.ipc.sockets import ZmqContext

        self._setup = setup
        self._zmq_context = ZmqContext(setup.secret)
        if setup.data_address and setup.data_fd is not None:
            data = self._zmq_context.bind(zmq.REP, setup.data_address, {zmq.USE_FD: setup.data_fd})
            self._zmq_context.answer_forever(data, self._serve_read)

    def _serve_read(self, request: list[bytes]) -> "Frames":
        read = msgspec.msgpack.decode(request[0], type=ReadRequest)
        if not compare_digest(read.token.encode(), self._setup.token.encode()) or not read.offsets:
            raise ValueError("the read is meant for another rank, or names no blocks")
        return [os.pread(self._setup.memory_fd, read.length, offset) for offset in read.offsets]

    def read(self, address: str, token: str, copy: CopyBlocks) -> Blocks:
        """Raises TransferError."""
        import zmq

        batch, offsets = max(1, BYTES_PER_READ // copy.length), [each.offset for each in copy.sources]

        def request_batch(start: int) -> None:
            peer.send(msgspec.msgpack.encode(ReadRequest(token, offsets[start : start + batch], copy.length)))

        try:
            with self._zmq_context.request_socket(address, PEER_TIMEOUT) as peer:
                request_batch(0)
                for start in range(0, len(offsets), batch):
                    frames = peer.recv_multipart(copy=False)
                    if start + batch < len(offsets):
                        request_batch(start + batch)  # the next batch travels while this one is written
                    yield from (frame.buffer for frame in frames)
        except zmq.Again:
            raise TransferError(f"no answer from {address}") from None


class CacheManager:
    def __init__(self, setup: ManagerSetup) -> None:
        self._setup = setup
        self._tcp: TcpTransfers | None = None
        self._tcp_lock = threading.Lock()
        if setup.data_address:
            self._start_tcp()

    def _start_tcp(self) -> TcpTransfers:
        """Loads ZMQ at the first call. A deployment on one host normally never needs it here."""
        with self._tcp_lock:
            if self._tcp is None:
                self._tcp = TcpTransfers(self._setup)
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
                reply = self._copy(request.command)
            except (TransferError, OSError) as error:
                reply = ManagerReply(error=str(error))
            connection.sendall(msgspec.msgpack.encode(reply))

    def _copy(self, copy: CopyBlocks) -> ManagerReply:
        """Raises TransferError or OSError."""
        (protocol, blocks), copied, began = self._read(copy), 0, time.monotonic()
        with closing(blocks):
            for block, source in zip(blocks, copy.sources, strict=False):
                if xxh3_64_intdigest(block) != source.checksum:
                    break
                # Writing through a mapping would fault in, and zero, each page that is still untouched.
                if copy.targets and os.pwrite(self._setup.memory_fd, block, copy.targets[copied]) < len(
                    block
                ):
                    raise TransferError("there is no memory for the blocks")
                copied += 1
                if (limit := copy.seconds_per_block) and (
                    time.monotonic() - began
                    > SETUP_SECONDS + limit * max(copied, BYTES_PER_READ / len(block))
                ):
                    break
        return ManagerReply(copied, protocol)

    def _read(self, copy: CopyBlocks) -> tuple[str, Blocks]:
        """With the name of the protocol."""
        if not (peer := copy.peer):
            return "ipc", read_file(os.dup(self._setup.memory_fd), copy)
        if "ipc" in copy.protocols and (descriptor := open_on_this_host(peer)) is not None:
            return "ipc", read_file(descriptor, copy)
        if "tcp" not in copy.protocols or not peer.data_address:
            raise TransferError(
                "the peer's memory cannot be read from here, and tcp is not enabled on both ranks; "
                "start both with --cache-transfer-protocol tcp"
            )
        return "tcp", self._start_tcp().read(peer.data_address, peer.token, copy)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the rank handles Ctrl-C, and then stops this process
    manager = CacheManager(msgspec.json.decode(sys.stdin.buffer.readline(), type=ManagerSetup))
    threading.Thread(target=manager.serve_requests, daemon=True).start()
    sys.stdin.buffer.read()  # returns when the rank exits, which closes the pipe
    os._exit(0)
