"""The version of the messages that our processes exchange.

Two versions of this package can meet: a worker node joins a head that runs another one, an operator's command
is newer than the launcher, or `upgrade` hands over. The first message of each such contact names the sender's
protocol, and a different number is refused with a message that says so.

Raise PROTOCOL_VERSION for any change that the other side would misread. A new field with a default is not
such a change, but a new name for a message is, since its tag is the name of its class. `Describe` and
`Failed` must stay as they are, or another version could not be told why it is refused.

`upgrade` works between versions of one protocol, so the protocol also covers what a controller leaves to the
next (launcher/state.py), what it says to its parent (launcher/parent_link.py) and the columns in counters.py.
"""

import select
import socket
import sys
from typing import TypeVar

import msgspec

from fastdeploy_dp.ipc.control import Failed, FromChild, to_line

PROTOCOL_VERSION = 4

Spec = TypeVar("Spec")


class _Versioned(msgspec.Struct):
    protocol: int


def protocol_of(message: bytes) -> int:
    """Reads only the version from a JSON message. Raises msgspec.DecodeError if it has none."""
    return msgspec.json.decode(message, type=_Versioned).protocol


class LauncherConnection:
    """A child's end of the socket whose descriptor the launcher passes as its first argument."""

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
