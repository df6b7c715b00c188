"""ZMQ sockets. With a secret, every TCP socket is encrypted, and talks only to holders of that secret."""

import logging
import threading
from collections.abc import Callable, Sequence
from hashlib import pbkdf2_hmac
from hmac import compare_digest

import zmq
from zmq.utils import z85

from fastdeploy_dp.ipc.addresses import join_address

Socket = zmq.Socket[bytes]
Frames = Sequence[bytes | memoryview]

MAX_MESSAGE_BYTES = 256 << 20
PEER_TIMEOUT_MS = 10_000  # after which a silent TCP peer counts as gone

log = logging.getLogger(__name__)


def tcp_address(host: str, port: int | None) -> str:
    """With no port, binding takes a free one."""
    return f"tcp://{join_address(host, port or '*')}"


class ZmqContext:
    def __init__(self, secret: str | None = None) -> None:
        self._context: zmq.Context[Socket] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 4096)
        self._private = self._public = b""
        if secret:
            # All ends share one key pair, so proving to own it is proving to know the secret.
            self._private = z85.encode(pbkdf2_hmac("sha256", secret.encode(), b"fastdeploy_dp", 50_000))
            self._public = zmq.curve_public(self._private)
            self.answer_forever(self.bind(zmq.REP, "inproc://zeromq.zap.01"), self._authenticate)

    def _authenticate(self, request: list[bytes]) -> Frames:
        """ZMQ asks this about each peer that has shown a key."""
        known = request[5] == b"CURVE" and compare_digest(request[6], z85.decode(self._public))
        return [request[0], request[1], b"200" if known else b"400", b"", b"", b""]

    def _socket(self, kind: int, address: str, options: dict[int, int] | None, *, server: bool) -> Socket:
        socket = self._context.socket(kind)
        self._configure(socket, address, options, server=server)
        return socket

    def _configure(
        self, socket: Socket, address: str, options: dict[int, int] | None, *, server: bool
    ) -> None:
        settings: dict[int, int | bytes] = {zmq.LINGER: 0, zmq.MAXMSGSIZE: MAX_MESSAGE_BYTES}
        if address.startswith("tcp://"):
            settings |= {
                zmq.IPV6: "[" in address,
                zmq.HEARTBEAT_IVL: 2000,
                zmq.HEARTBEAT_TIMEOUT: PEER_TIMEOUT_MS,
            }
            if self._private:
                settings |= {zmq.CURVE_SECRETKEY: self._private, zmq.CURVE_PUBLICKEY: self._public}
                settings |= {zmq.CURVE_SERVER: 1} if server else {zmq.CURVE_SERVERKEY: self._public}
        for option, value in {**settings, **(options or {})}.items():
            socket.set(option, value)

    def bind(self, kind: int, address: str, options: dict[int, int] | None = None) -> Socket:
        """Raises zmq.ZMQError."""
        socket = self._socket(kind, address, options, server=True)
        try:
            socket.bind(address)
        except zmq.ZMQError:
            socket.close()
            raise
        return socket

    def also_bind(self, socket: Socket, address: str) -> None:
        """Each address keeps the options that it was bound with, so a Unix socket stays unencrypted."""
        self._configure(socket, address, None, server=True)
        socket.bind(address)

    def connect(self, kind: int, address: str, options: dict[int, int] | None = None) -> Socket:
        socket = self._socket(kind, address, options, server=False)
        socket.connect(address)
        return socket

    def request_socket(self, address: str, timeout: float) -> Socket:
        """Its calls raise zmq.Again after `timeout` seconds."""
        return self.connect(
            zmq.REQ, address, dict.fromkeys([zmq.RCVTIMEO, zmq.SNDTIMEO], int(timeout * 1000))
        )

    def answer_forever(self, socket: Socket, answer: Callable[[list[bytes]], Frames]) -> None:
        """Hands a reply socket to a thread of its own, until `close`. A bad request gets an empty frame."""

        def run() -> None:
            with socket:
                try:
                    while True:
                        request = socket.recv_multipart()
                        try:
                            reply = answer(request)
                        except (ValueError, LookupError) as error:
                            log.warning("refused a peer's request: %s", error)
                            reply = [b""]
                        socket.send_multipart(reply, copy=False)
                except zmq.ContextTerminated:
                    pass

        threading.Thread(target=run, daemon=True).start()

    def close(self) -> None:
        """The caller's own sockets must be closed first; those of other threads are interrupted."""
        self._context.term()


def bound_address(socket: Socket) -> str:
    return socket.get_string(zmq.LAST_ENDPOINT)
