"""What a rank says to its cache manager, and what ranks and managers ask of their peers."""

import msgspec

from fastdeploy_dp.ipc.messages import KvPeer

PEER_TIMEOUT = 5.0


class TransferError(Exception):
    """Blocks did not arrive. That only ever costs recomputation."""


class Setup(msgspec.Struct, frozen=True):
    life: int
    memory_fd: int
    commands_fd: int
    data_fd: int | None
    data_address: str | None
    block_bytes: int
    host_blocks: int
    token: str
    secret: str | None


class Save(msgspec.Struct, frozen=True, tag=True):
    blocks: list[int]
    slots: list[int]


class Restore(msgspec.Struct, frozen=True, tag=True):
    blocks: list[int]
    slots: list[int]


class Pull(msgspec.Struct, frozen=True, tag=True):
    """With no blocks, fetches and checks the peer's trial pattern."""

    blocks: list[int]
    peer: KvPeer
    offsets: list[int]  # in the peer's memory
    protocols: tuple[str, ...]


Command = Save | Restore | Pull


class Call(msgspec.Struct, frozen=True):
    life: int  # of the manager that it is meant for; a successor must not touch blocks that have moved on
    command: Command


class Result(msgspec.Struct, frozen=True):
    protocol: str = ""
    error: str | None = None


class Claim(msgspec.Struct, frozen=True):
    """To a splitwise receiver. Without a lease, it asks for the trial pattern."""

    token: str
    kv_format: str
    lease: int | None


class Grant(msgspec.Struct, frozen=True):
    offsets: list[int] = []
    refusal: str | None = None


class Read(msgspec.Struct, frozen=True):
    """To a cache manager's data port. The reply has a frame per offset."""

    token: str
    offsets: list[int]
    length: int
