"""Copies pieces of a peer's KV memory into ours, on one host or over TCP."""

import os
from dataclasses import dataclass

import msgspec
import zmq

from fastdeploy_dp.cache.commands import PEER_TIMEOUT, Pull, Read, TransferError
from fastdeploy_dp.ipc.sockets import ZmqContext

BYTES_PER_READ = 8 << 20


@dataclass(frozen=True)
class Target:
    """A file rather than its mapping: that would cost a fault, and a clearing, for each fresh page."""

    descriptor: int
    offsets: list[int]
    length: int


def fetch(zmq_context: ZmqContext, pull: Pull, target: Target) -> str:
    """Returns the protocol that it used. Raises TransferError or OSError."""
    if "ipc" in pull.protocols and _on_this_host(pull, target):
        return "ipc"
    if "tcp" not in pull.protocols or not pull.peer.data_address:
        raise TransferError("its memory cannot be reached from here, and tcp is not allowed on both sides")
    _over_tcp(zmq_context, pull.peer.data_address, pull, target)
    return "tcp"


def _on_this_host(pull: Pull, target: Target) -> bool:
    """On another host the peer's pid means some other process, so the file's name is checked first."""

    def is_the_peers(path: str) -> bool:
        return pull.peer.token in os.readlink(path)

    try:
        if not is_the_peers(pull.peer.memory_path):
            return False
        source = os.open(pull.peer.memory_path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False

    def copy(theirs: int, ours: int) -> int:
        os.lseek(target.descriptor, ours, os.SEEK_SET)
        return os.sendfile(target.descriptor, source, theirs, target.length)

    try:
        copied = map(copy, pull.offsets, target.offsets)
        return is_the_peers(f"/proc/self/fd/{source}") and all(count == target.length for count in copied)
    finally:
        os.close(source)


def _over_tcp(zmq_context: ZmqContext, address: str, pull: Pull, target: Target) -> None:
    batch = max(1, BYTES_PER_READ // target.length)

    def ask(start: int) -> None:
        read = Read(pull.peer.token, pull.offsets[start : start + batch], target.length)
        source.send(msgspec.msgpack.encode(read))

    try:
        with zmq_context.asker(address, PEER_TIMEOUT) as source:
            ask(0)
            for start in range(0, len(pull.offsets), batch):
                frames, offsets = source.recv_multipart(copy=False), target.offsets[start : start + batch]
                if start + batch < len(pull.offsets):
                    ask(start + batch)  # travels while this batch is written
                written = [
                    os.pwrite(target.descriptor, f.buffer[: target.length], at)
                    for f, at in zip(frames, offsets, strict=False)
                ]
                if written != [target.length] * len(offsets):
                    raise TransferError(f"{address} refused the read")
    except zmq.Again:
        raise TransferError(f"no answer from {address}") from None
