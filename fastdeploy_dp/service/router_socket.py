"""The ZMQ socket on which a rank exchanges messages with all API servers."""

import logging

import msgspec
import zmq

from fastdeploy_dp.ipc.messages import FromRank, ToRank, decode_to_rank, encode
from fastdeploy_dp.ipc.sockets import ZmqContext, bound_address

_POLLIN, _EVENTS, _MORE = int(zmq.POLLIN), int(zmq.EVENTS), int(zmq.SNDMORE)  # enum arithmetic is slow

log = logging.getLogger(__name__)


class RouterSocket:
    def __init__(self, zmq_context: ZmqContext, address: str, listener_fd: int | None) -> None:
        """Binds `address`, or accepts on `listener_fd` if someone else has bound it."""
        # There are no high-water marks, because ZMQ would drop tokens on reaching one. The queues are bounded
        # anyway: API servers admit a limited number of sequences, and the launcher kills one that hangs.
        options: dict[int, int] = {zmq.ROUTER_MANDATORY: 1, zmq.SNDHWM: 0, zmq.RCVHWM: 0}
        if listener_fd is not None:
            options[zmq.USE_FD] = listener_fd
        self.raw = zmq_context.bind(zmq.ROUTER, address, options)
        self.address = bound_address(self.raw) if address.startswith("tcp") else address

    def fileno(self) -> int:
        return self.raw.fileno()

    def receive(self) -> tuple[bytes, ToRank | None] | None:
        """The next message and its sender's identity, or None if nothing has arrived.

        An API server sends an empty frame when it connects (ZMQ_PROBE_ROUTER). For that, the message is None.
        """
        while int(self.raw.get(_EVENTS)) & _POLLIN:
            peer, *frames = self.raw.recv_multipart()
            try:
                return peer, decode_to_rank(frames[-1]) if frames[-1] else None
            except msgspec.DecodeError as error:
                log.warning("dropped a malformed message: %s", error)
        return None

    def send(self, peer: bytes, message: FromRank) -> bool:
        """Returns False if that API server is gone. The caller should then drop its requests."""
        try:
            self.raw.send(peer, _MORE)
            self.raw.send(encode(message))
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def close(self) -> None:
        self.raw.close()
