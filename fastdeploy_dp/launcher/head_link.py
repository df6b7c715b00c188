"""A joining launcher's side: the head stands in for the API servers that it does not have."""

import asyncio
import time
from contextlib import suppress

import zmq
import zmq.asyncio
from msgspec.structs import replace
from zmq.utils.monitor import recv_monitor_message

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.control import Pulse, decode_from_head, decode_membership, to_line
from fastdeploy_dp.ipc.wire import Wire
from fastdeploy_dp.launcher.cluster import REPORT_INTERVAL, SILENCE_LIMIT
from fastdeploy_dp.launcher.node import Node, cancel

# A head that is restarting can break off one handshake; another secret breaks off all.
HANDSHAKES_BEFORE_GIVING_UP = 5
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class HeadLink:
    """Gives up only before it has first been accepted. After that it keeps its ranks loaded and rejoins."""

    def __init__(self, node: Node, cfg: Config, wire: Wire, address: str) -> None:
        self.pulse: Pulse | None = None  # None while the head is not answering
        self._node = node
        self._cfg = cfg
        self._name = f"{cfg.advertise_host}/{node.suffix}".encode()
        self._report = b""
        self._accepted = False
        self._trouble: str | None = None
        # Reports are whole, so one that cannot be sent now is dropped rather than replayed later.
        self._socket = wire.connect(zmq.DEALER, address, {zmq.IMMEDIATE: 1, zmq.SNDHWM: 4})
        self._monitor = self._socket.get_monitor_socket(_HANDSHAKE_FAILED)
        self._failed_handshakes = 0
        self.task = node.start_task(self._keep_in_touch())

    def tell(self, membership: bytes) -> None:
        self._report = membership

    async def stop(self) -> None:
        await cancel(self.task)
        if self._report:
            self._send(to_line(replace(decode_membership(self._report), members=[])))
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close(linger=500)

    def _send(self, report: bytes) -> None:
        with suppress(zmq.Again):
            self._socket.send_multipart([self._name, report], zmq.NOBLOCK)

    async def _keep_in_touch(self) -> None:
        channel = zmq.asyncio.Socket.from_socket(self._socket)
        heard = time.monotonic()
        while True:
            self._send(self._report)
            if await channel.poll(int(REPORT_INTERVAL * 1000)):
                heard = time.monotonic()
                while self._socket.poll(0):
                    self._take(self._socket.recv())
                await asyncio.sleep(REPORT_INTERVAL)
            self._check(time.monotonic() - heard)

    def _take(self, line: bytes) -> None:
        reply = decode_from_head(line)
        if isinstance(reply, Pulse):
            if self.pulse is None:
                self._node.log.write(f"joined the head at {self._cfg.head}")
            self.pulse, self._accepted, self._trouble = reply, True, None
            self._node.wake()
        elif self._accepted:
            self._lose(reply.message)
        else:
            raise ConfigError(reply.message)

    def _check(self, silence: float) -> None:
        while self._monitor.poll(0):
            # After a failure with a stated cause, ZMQ does not try again.
            certain = recv_monitor_message(self._monitor)["event"] != zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            self._failed_handshakes += HANDSHAKES_BEFORE_GIVING_UP if certain else 1
        head = f"the head at {self._cfg.head}"
        if not self._accepted and self._failed_handshakes >= HANDSHAKES_BEFORE_GIVING_UP:
            raise ConfigError(f"{head} refuses the connection; give every launcher the same cluster secret")
        if not self._accepted and silence > self._cfg.startup_timeout:
            raise StartupError(f"{head} has not answered in {silence:.0f} s; start it, and check the secret")
        if silence > SILENCE_LIMIT:
            self._lose(f"waiting for {head}")

    def _lose(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._node.log.write(trouble)
        self.pulse, self._trouble = None, trouble
        self._node.wake()
