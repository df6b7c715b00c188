"""The ZMQ sockets between a head and its worker nodes. The decisions are in head.py and worker.py."""

import asyncio
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import recv_monitor_message

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.ipc.cluster import HeadReply, WorkerReport, decode_head_reply, decode_report
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION, protocol_of
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.launcher.cluster.discovery import REPORT_INTERVAL, SILENCE_LIMIT

# A head that is restarting can break off one handshake. A different secret breaks off all of them.
HANDSHAKES_BEFORE_GIVING_UP = 5
# TCP backs off for minutes after a partition, and ZMQ never retries a handshake that was refused.
RECONNECT_INTERVAL = 5.0
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)

OnReport = Callable[[WorkerReport], HeadReply | Failed]


async def serve_workers(
    context: ZmqContext, address: str, listener: socket.socket, on_report: OnReport
) -> None:
    """Answers reports until it is cancelled."""
    with context.bind(zmq.ROUTER, address, {zmq.USE_FD: os.dup(listener.fileno()), zmq.SNDHWM: 16}) as router:
        channel = zmq.asyncio.Socket.from_socket(router)
        while True:
            peer, *frames = await channel.recv_multipart()
            # ZMQ drops the reply if the worker is not reading.
            await channel.send_multipart([peer, msgspec.json.encode(_reply(frames[-1], on_report))])
            await asyncio.sleep(0)  # a busy socket would otherwise never suspend this task


def _reply(message: bytes, on_report: OnReport) -> HeadReply | Failed:
    try:
        if (theirs := protocol_of(message)) != PROTOCOL_VERSION:
            refusal = (
                f"the head speaks protocol {PROTOCOL_VERSION}, but this launcher speaks protocol {theirs}; "
                "install the same version of fastdeploy-dp on both"
            )
            return Failed(refusal, 2)
        report = decode_report(message)
    except msgspec.DecodeError:
        return Failed("the head cannot read this launcher's report; run the same version on both", 2)
    return on_report(report)


async def can_connect(address: str) -> bool:
    try:
        connecting = asyncio.open_connection(*split_address(address.removeprefix("tcp://")))
        _, writer = await asyncio.wait_for(connecting, SILENCE_LIMIT)
    except (OSError, ValueError, asyncio.TimeoutError):
        return False
    writer.close()
    return True


class HeadConnection:
    """A worker node's end."""

    def __init__(
        self,
        context: ZmqContext,
        address: str,
        cfg: Config,
        make_report: Callable[[], WorkerReport],
        on_reply: Callable[[HeadReply | Failed], None],
    ) -> None:
        self._context = context
        self._address = address
        self._cfg = cfg
        self._make_report = make_report
        self._on_reply = on_reply
        self._failed_handshakes = 0

    async def run(self) -> None:
        """Reports until it is cancelled, and then once more, to say that this launcher is leaving."""
        self._connect()
        try:
            await self._keep_reporting()
        finally:
            self._send_report()
            self._disconnect(linger_ms=500)

    async def _keep_reporting(self) -> None:
        poller = zmq.asyncio.Poller()
        while True:
            self._send_report()
            poller.register(self._socket, zmq.POLLIN)
            answered = await poller.poll(int(REPORT_INTERVAL * 1000))
            poller.unregister(self._socket)
            while self._socket.poll(0):
                self._receive(self._socket.recv())
            self._check_handshakes()
            if time.monotonic() > self._reconnect_at:
                self._disconnect(linger_ms=0)
                self._connect()
            if answered:
                await asyncio.sleep(REPORT_INTERVAL)

    def _connect(self) -> None:
        # Each report replaces the last, so one that cannot be sent now is dropped rather than queued.
        options: dict[int, int] = {zmq.IMMEDIATE: 1, zmq.SNDHWM: 4}
        options[zmq.IPV6] = ":" in (self._cfg.advertise_host or "")  # the head's name would not show that
        self._socket = self._context.connect(zmq.DEALER, self._address, options)
        self._monitor = self._socket.get_monitor_socket(_HANDSHAKE_FAILED, f"inproc://{time.monotonic_ns()}")
        self._reconnect_at = time.monotonic() + RECONNECT_INTERVAL

    def _disconnect(self, linger_ms: int) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close(linger=linger_ms)

    def _send_report(self) -> None:
        with suppress(zmq.Again):
            self._socket.send(msgspec.json.encode(self._make_report()), zmq.NOBLOCK)

    def _receive(self, message: bytes) -> None:
        self._failed_handshakes, self._reconnect_at = 0, time.monotonic() + RECONNECT_INTERVAL
        try:
            reply = decode_head_reply(message)
        except msgspec.DecodeError:
            reply = Failed(
                f"cannot read the answer of the head at {self._cfg.head}; run the same version on both"
            )
        self._on_reply(reply)

    def _check_handshakes(self) -> None:
        while self._monitor.poll(0):
            certain = recv_monitor_message(self._monitor)["event"] != zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            self._failed_handshakes += HANDSHAKES_BEFORE_GIVING_UP if certain else 1
        if self._failed_handshakes >= HANDSHAKES_BEFORE_GIVING_UP:
            head = f"the head at {self._cfg.head}"
            self._on_reply(
                Failed(f"{head} refuses the connection; give every launcher the same cluster secret")
            )
