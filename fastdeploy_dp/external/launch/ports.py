"""Finds free ports for external engines, and reserves them.

An engine may bind its ports minutes after they were chosen, and nothing else must take them in the meantime.
Two things protect them. The default range lies below the one from which the kernel picks ports. And a
launcher reserves a port against other launchers by binding an abstract Unix socket that is named after it.
The kernel releases that name when the rank, which inherits the socket, has gone.
"""

import random
import socket
from collections.abc import Callable
from contextlib import closing

from fastdeploy_dp.errors import StartupError

DEFAULT_RANGE = 20_000, 31_999
MAX_TRIES = 2000


class Reservations(list[socket.socket]):
    """The ports stay reserved until these sockets are closed, here and in any child that inherits them."""

    def close(self) -> None:
        while self:
            self.pop().close()


class PortAllocator:
    def __init__(self, first_and_last: tuple[int, int] | None, reservations: Reservations) -> None:
        first, last = first_and_last or DEFAULT_RANGE
        self._ports = range(first, last + 1)
        self._reservations = reservations

    def reserve(self, unique_name: Callable[[int], str] | None = None) -> int:
        """Returns a free port. Raises StartupError if it finds none.

        If the engine derives some other machine-wide resource from the port, `unique_name(port)` must name
        that resource. It is then reserved too.
        """
        ports = self._ports
        for port in random.sample(ports, min(MAX_TRIES, len(ports))):
            names = [f"port-{port}", *([unique_name(port)] if unique_name else [])]
            with closing(Reservations()) as held, socket.socket() as probe:
                try:
                    probe.bind(("", port))
                    for name in names:
                        held.append(socket.socket(socket.AF_UNIX))
                        held[-1].bind(f"\0fastdeploy-dp-{name}")
                except OSError:
                    continue
                self._reservations += held
                held.clear()
                return port
        raise StartupError(
            f"no port from {ports[0]} to {ports[-1]} is free for an engine; change --engine-ports"
        )
