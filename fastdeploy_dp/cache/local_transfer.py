"""A KV transfer between two ranks on one host (the `ipc` protocol): a copy from the peer's memory file."""

import os
from dataclasses import dataclass

from fastdeploy_dp.cache.messages import PullBlocks


@dataclass(frozen=True)
class Destination:
    """Where a transfer writes: `length` bytes at each of `offsets` in a file.

    Writing through the file's mapping instead would fault in, and zero, each page that is still untouched.
    """

    descriptor: int
    offsets: list[int]
    length: int


def pull_on_this_host(pull: PullBlocks, destination: Destination) -> bool:
    """Returns False if the peer's memory cannot be read from here. Raises OSError if the copy fails."""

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
