"""The connection between the parent and its controller: orders go to the parent, and notices come back.

The parent outlives upgrades, so every later version of this protocol must fit it. Most notices are events for
`step` as they are, and most orders are its effects.
"""

import asyncio
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from fastdeploy_dp.ipc.control import Failed

PING_INTERVAL = 0.25
STOP_GRACE = 2.0  # seconds between SIGTERM and SIGKILL

T = TypeVar("T")


class ProcessKey(msgspec.Struct, frozen=True, array_like=True):
    """Identifies a child. It means nothing to the parent."""

    kind: str  # rank, api, helper or controller
    index: int  # a rank's slot on this node, or an API server's row of the counters


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


# Orders. Those of one message are carried out together, so a saved state always matches the children.


class Save(_Message, frozen=True):
    """What the next controller starts from. The parent does not read it."""

    checkpoint: bytes
    seen: int  # the number of the last notice that is part of it
    has_served: bool  # if so, the parent never gives up on a controller
    is_upgrading: bool  # if so, a controller that dies is followed by one of the earlier version


class Spawn(_Message, frozen=True):
    key: ProcessKey
    module: str
    stdin: bytes
    log_name: str | None  # None sends its output to the terminal
    listeners: tuple[int, ...] = ()  # the parent's descriptors that it inherits
    passed: int = 0  # how many more it inherits. The controller has sent them ahead
    sockets: str | None = None  # a pattern for the names of its sockets in the run folder
    is_helper: bool = False  # it ends with this controller
    runs_installed: bool = False  # rather than the running version


class Stop(_Message, frozen=True):
    key: ProcessKey
    grace: float = STOP_GRACE


class Signal(_Message, frozen=True):
    key: ProcessKey
    number: int


class Send(_Message, frozen=True):
    """It replaces an earlier one that is still waiting to be written."""

    keys: list[ProcessKey]
    lines: bytes


class Log(_Message, frozen=True):
    text: str


class SetLogFormat(_Message, frozen=True):
    log_format: str


class Print(_Message, frozen=True):
    text: str


class NotifySystemd(_Message, frozen=True):
    """systemd listens only to the process that it started."""

    assignments: list[str]


class SwitchVersion(_Message, frozen=True):
    """Start the next controller from the version that `runs_installed` last ran, or the earlier one."""

    back: bool


class Exit(_Message, frozen=True):
    failure: Failed | None


Order = (
    Save | Spawn | Stop | Signal | Send | Log | SetLogFormat | Print | NotifySystemd | SwitchVersion | Exit
)


# Notices.


class Spawned(_Message, frozen=True):
    key: ProcessKey
    pid: int


class Sent(_Message, frozen=True):
    key: ProcessKey
    line: bytes


class Exited(_Message, frozen=True):
    key: ProcessKey
    how: str
    killed: bool


class Gone(_Message, frozen=True):
    """All its descendants have ended too."""

    key: ProcessKey
    log_tail: str


class Unkillable(_Message, frozen=True):
    key: ProcessKey


class Signalled(_Message, frozen=True):
    number: int


class Ping(_Message, frozen=True):
    """The controller's clock runs on these, so it stands still while the parent is suspended."""


ChildNotice = Spawned | Sent | Exited | Gone | Unkillable
Notice = ChildNotice | Signalled | Ping


class Welcome(_Message, frozen=True):
    """A controller's first message."""

    checkpoint: bytes
    missed: list[tuple[int, Notice]]  # since the checkpoint. Of a child's messages, the last of each type
    children: list[ProcessKey]
    version: str  # that this controller runs
    problem: str | None  # why the installed version has been given up
    parent_pid: int


def write_message(writer: asyncio.StreamWriter, message: object) -> None:
    data = msgspec.msgpack.encode(message)
    if not writer.is_closing():
        writer.write(len(data).to_bytes(4, "big") + data)


async def read_message(reader: asyncio.StreamReader, decoder: "msgspec.msgpack.Decoder[T]") -> T:
    """Raises asyncio.IncompleteReadError or ConnectionError if the other side has died."""
    return decoder.decode(await reader.readexactly(int.from_bytes(await reader.readexactly(4), "big")))


class ParentLink:
    """The controller's end."""

    def __init__(self, writer: asyncio.StreamWriter, descriptor_socket: socket.socket) -> None:
        self._writer = writer
        self._descriptor_socket = descriptor_socket
        self._batch: list[Order] | None = None

    def send(self, *orders: Order) -> None:
        """Without orders, it only shows that this controller works."""
        if self._batch is None:
            write_message(self._writer, orders)
        else:
            self._batch += orders

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails, none of its orders is sent."""
        self._batch = []
        yield
        batch, self._batch = self._batch, None
        self.send(*batch)

    def send_descriptors(self, sockets: Sequence[socket.socket]) -> int:
        if sockets:
            socket.send_fds(self._descriptor_socket, [b"."], [each.fileno() for each in sockets])
        return len(sockets)

    def log(self, text: str) -> None:
        self.send(Log(text))
