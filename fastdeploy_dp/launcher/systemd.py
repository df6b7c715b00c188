"""Tells systemd how the start is going. Does nothing when not run by it."""

import os
import socket
from contextlib import suppress


def notify(*assignments: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if address:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            sender.sendto(
                "\n".join(assignments).encode(), "\0" + address[1:] if address[0] == "@" else address
            )


def extend_timeout(seconds: float) -> str:
    return f"EXTEND_TIMEOUT_USEC={int(seconds * 1e6)}"
