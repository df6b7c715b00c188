"""The messages between a rank and its cache manager, and between the two ends of a KV transfer."""

import msgspec

from fastdeploy_dp.ipc.messages import KvPeer

PEER_TIMEOUT = 5.0


class TransferError(Exception):
    """KV blocks could not be copied. No request fails for this: the rank computes the blocks instead."""


def check_pattern(token: str) -> bytes:
    """The known bytes that a rank stores after its last KV block. Peers fetch them to check a transfer."""
    return token.encode() * 128


class ManagerSetup(msgspec.Struct, frozen=True):
    """What a cache manager reads from its standard input when it starts."""

    incarnation: int  # how many managers of this rank have ended before this one
    memory_fd: int  # the rank's `SharedBlocks`
    commands_fd: int  # a listening Unix socket, for the rank's requests
    data_fd: int | None  # a listening TCP socket, for peers' reads
    data_address: str | None
    block_bytes: int
    host_blocks: int
    token: str
    secret: str | None


class SaveBlocks(msgspec.Struct, frozen=True, tag=True):
    """Copy blocks of the pool to slots of the host tier."""

    blocks: list[int]
    slots: list[int]


class RestoreBlocks(msgspec.Struct, frozen=True, tag=True):
    """Copy slots of the host tier to blocks of the pool."""

    blocks: list[int]
    slots: list[int]


class PullBlocks(msgspec.Struct, frozen=True, tag=True):
    """Copy from a peer's memory to blocks of the pool.

    With no blocks this is a transfer check: the manager fetches the peer's check pattern and verifies it.
    """

    blocks: list[int]
    peer: KvPeer
    offsets: list[int]  # in bytes, in the peer's memory
    protocols: tuple[str, ...]  # those that both ranks allow


CopyCommand = SaveBlocks | RestoreBlocks | PullBlocks


class ManagerRequest(msgspec.Struct, frozen=True):
    # Only the manager of this incarnation may run the command. By the time that its replacement reads the
    # request, the rank may be using the blocks for something else.
    incarnation: int
    command: CopyCommand


class ManagerReply(msgspec.Struct, frozen=True):
    protocol: str = ""
    error: str | None = None


class LeaseQuery(msgspec.Struct, frozen=True):
    """Asks a peer's splitwise receiver where a lease's blocks are or, with no lease, its check pattern."""

    token: str
    kv_format: str
    lease: int | None


class LeaseReply(msgspec.Struct, frozen=True):
    offsets: list[int] = []  # in bytes, in the memory of the rank that replies
    refusal: str | None = None


class ReadRequest(msgspec.Struct, frozen=True):
    """Asks a peer's cache manager for `length` bytes at each offset. The reply has one frame for each."""

    token: str
    offsets: list[int]
    length: int
