"""A child process's side of its contact with the launcher."""

import select
import socket
import sys
from typing import TypeVar

import msgspec

from fastdeploy_dp.ipc.control import Failed, FromChild, to_line
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION, protocol_of

Spec = TypeVar("Spec")


class LauncherConnection:
    """Wraps the socket whose descriptor the launcher passes as the child's first argument."""

    def __init__(self) -> None:
        self.socket = socket.socket(fileno=int(sys.argv[1]))
        self.socket.set_inheritable(False)
        self._writable = select.poll()
        self._writable.register(self.socket, select.POLLOUT)

    def read_launch_spec(self, kind: type[Spec]) -> Spec:
        """Reads it from standard input. Exits with the reason if the launcher speaks another protocol."""
        text = sys.stdin.buffer.read()
        if (theirs := protocol_of(text)) != PROTOCOL_VERSION:
            reason = (
                f"the installed fastdeploy-dp speaks protocol {PROTOCOL_VERSION}, but the running launcher "
                f"speaks protocol {theirs}; restart the launcher, or install the version that started it"
            )
            self.send(Failed(reason))
            sys.exit(reason)
        return msgspec.json.decode(text, type=kind)

    def send(self, message: FromChild) -> None:
        """Drops the message if the launcher has stopped reading: serving must not wait for it."""
        if self._writable.poll(0) == [(self.socket.fileno(), select.POLLOUT)]:
            self.socket.sendall(to_line(message))
