"""A child's end of the socket to its launcher."""

import select
import socket
import sys

from fastdeploy_dp.ipc.control import Announcement, Beat, Failed, Phase, Pulse, to_line


class Uplink:
    def __init__(self) -> None:
        self.socket = socket.socket(fileno=int(sys.argv[1]))
        self.socket.set_inheritable(False)
        self._room = select.poll()
        self._room.register(self.socket, select.POLLOUT)

    def send(self, message: Phase | Announcement | Beat | Pulse | Failed) -> None:
        """Drops the message if the launcher has stopped reading: serving must not wait for it."""
        if self._room.poll(0) == [(self.socket.fileno(), select.POLLOUT)]:
            self.socket.sendall(to_line(message))
