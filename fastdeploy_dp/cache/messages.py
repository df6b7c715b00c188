"""The messages between a rank and its cache manager, and between the two ends of a KV transfer."""

import msgspec

from fastdeploy_dp.ipc.messages import KvPeer

PEER_TIMEOUT = 5.0


class TransferError(Exception):
    """KV blocks could not be copied. No request fails for this: the rank computes the blocks instead."""


class Location(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Where a block is in a KV file, and the checksum that its bytes must have."""

    offset: int
    checksum: int


class ManagerSetup(msgspec.Struct, frozen=True):
    """What a cache manager reads from its standard input when it starts."""

    incarnation: int  # how many managers of this rank have ended before this one
    memory_fd: int  # the node's KV file
    commands_fd: int  # a listening Unix socket, for the rank's requests
    data_fd: int | None  # a listening TCP socket, for peers' reads
    data_address: str | None
    token: str
    secret: str | None


class CopyBlocks(msgspec.Struct, frozen=True):
    """Copy blocks of `length` bytes to offsets in the node's KV file. With no targets, only check them."""

    sources: list[Location]
    targets: list[int]
    length: int
    peer: KvPeer | None = None  # in whose KV file the sources are, if not in this node's
    protocols: tuple[str, ...] = ()  # those that both ranks allow
    seconds_per_block: float | None = None  # a transfer that is slower than this ends early


class ManagerRequest(msgspec.Struct, frozen=True):
    # Only the manager of this incarnation may run the command. By the time that its replacement reads the
    # request, the rank may be using the blocks for something else.
    incarnation: int
    command: CopyBlocks


class ManagerReply(msgspec.Struct, frozen=True):
    copied: int = 0  # it stops at the first block that fails its checksum
    protocol: str = ""
    error: str | None = None


class BlockQuery(msgspec.Struct, frozen=True):
    """Asks a peer's splitwise receiver where blocks are or, with no hashes, its KV file's sample."""

    token: str
    kv_format: str
    weights: str
    hashes: list[bytes]


class BlockReply(msgspec.Struct, frozen=True):
    locations: list[Location] = []  # of the longest prefix that its node has
    refusal: str | None = None


class ReadRequest(msgspec.Struct, frozen=True):
    """Asks a peer's cache manager for `length` bytes at each offset. The reply has one frame for each."""

    token: str
    offsets: list[int]
    length: int
