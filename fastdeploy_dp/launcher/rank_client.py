"""Lets the launcher speak to a rank as an API server would."""

from collections.abc import Callable
from typing import TypeVar

import zmq
import zmq.asyncio

from fastdeploy_dp.ipc.messages import ToRank, decode_from_rank, encode
from fastdeploy_dp.ipc.sockets import ZmqContext

POLL_MS = 200

T = TypeVar("T")


async def ask_rank(
    context: ZmqContext, address: str, message: ToRank | None, reply: type[T], gives_up: Callable[[], bool]
) -> T | None:
    """The rank's first message of that type, or None once `gives_up`. No message asks for a Greeting."""
    with context.connect(zmq.DEALER, address) as socket:
        socket.send(encode(message) if message else b"")
        poller = zmq.asyncio.Poller()
        poller.register(socket, zmq.POLLIN)
        while not gives_up():
            if await poller.poll(POLL_MS) and isinstance(answer := decode_from_rank(socket.recv()), reply):
                return answer
    return None
