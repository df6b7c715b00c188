"""A joining launcher's side: the head stands in for the API servers that it does not have."""

import asyncio
import math
import time
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import recv_monitor_message

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.cluster import HeadReply, WorkerReport, decode_head_reply
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.launcher.cluster import REPORT_INTERVAL, SILENCE_LIMIT
from fastdeploy_dp.launcher.errands import Errands
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.node import Node, cancel
from fastdeploy_dp.launcher.policy import Silence

# A head that is restarting can break off one handshake; another secret breaks off all.
HANDSHAKES_BEFORE_GIVING_UP = 5
# TCP backs off for minutes after a partition, and ZMQ never retries a handshake that was refused.
REDIAL_INTERVAL = 5.0
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class HeadLink:
    """A refusal is final only before the first admission. Later the ranks stay loaded for `head_timeout`."""

    def __init__(
        self, node: Node, fleet: Fleet, cfg: Config, wire: ZmqContext, address: str, errands: Errands
    ) -> None:
        self._node = node
        self._fleet = fleet
        self._cfg = cfg
        self._wire = wire
        self._address = address
        self._errands = errands
        self._head = f"the head at {cfg.head}"
        self._admitted = False
        self._trouble: str | None = None
        self._silence = Silence(time.monotonic())
        self._exile = Silence(time.monotonic())  # the same, but a refusal does not end it
        self._failed_handshakes = 0
        self._dial()
        self.task = node.start_task(self._keep_in_touch())

    async def stop(self, failure: str = "") -> None:
        """Tells the head that this launcher leaves, and why."""
        was_refused = self.task.done()
        await asyncio.gather(cancel(self.task), self._errands.end())
        if not was_refused:
            self._send(farewell=failure)
        self._hang_up(linger=500)

    def _dial(self) -> None:
        # Reports are whole, so one that cannot be sent now is dropped rather than replayed later.
        options: dict[int, int] = {zmq.IMMEDIATE: 1, zmq.SNDHWM: 4}
        options[zmq.IPV6] = ":" in (self._cfg.advertise_host or "")  # which a name does not show
        self._socket = self._wire.connect(zmq.DEALER, self._address, options)
        self._monitor = self._socket.get_monitor_socket(_HANDSHAKE_FAILED, f"inproc://{time.monotonic_ns()}")
        self._dialled = time.monotonic()

    def _hang_up(self, linger: int) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close(linger=linger)

    def _send(self, farewell: str | None = None) -> None:
        fleet, name = self._fleet, f"{self._cfg.advertise_host}/{self._node.suffix}"
        report = WorkerReport(
            name, fleet.layout, fleet.membership(), fleet.parts, self._errands.replies, farewell
        )
        with suppress(zmq.Again):
            self._socket.send(msgspec.json.encode(report), zmq.NOBLOCK)

    async def _keep_in_touch(self) -> None:
        poller = zmq.asyncio.Poller()
        while True:
            self._send()
            poller.register(self._socket, zmq.POLLIN)
            answered = await poller.poll(int(REPORT_INTERVAL * 1000))
            poller.unregister(self._socket)
            while self._socket.poll(0):
                self._take(self._socket.recv())
            self._check()
            if answered:
                await asyncio.sleep(REPORT_INTERVAL)

    def _take(self, line: bytes) -> None:
        self._silence.heard(time.monotonic())
        self._failed_handshakes = 0
        try:
            answer = decode_head_reply(line)
        except msgspec.DecodeError:
            answer = Failed(f"cannot read the answer of {self._head}; run the same version on both")
        if isinstance(answer, Failed):
            self._refused(answer.message)
            return
        self._exile.heard(time.monotonic())
        if answer.pulse:
            if not self._fleet.from_head.pulse:
                self._node.log.write(f"joined {self._head}")
            self._admitted, self._trouble = True, None
            self._fleet.adopt_adapters(answer.adapters)
            self._errands.follow(answer.errands)
        self._hear(answer)

    def _check(self) -> None:
        cfg, now = self._cfg, time.monotonic()
        while self._monitor.poll(0):
            certain = recv_monitor_message(self._monitor)["event"] != zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            self._failed_handshakes += HANDSHAKES_BEFORE_GIVING_UP if certain else 1
        silence, exile = self._silence.look(now), self._exile.look(now)
        if self._failed_handshakes >= HANDSHAKES_BEFORE_GIVING_UP:
            self._refused(f"{self._head} refuses the connection; give every launcher the same cluster secret")
        elif silence > SILENCE_LIMIT:
            self._lose(f"waiting for {self._head}")
        if not self._admitted and exile > cfg.startup_timeout:
            raise StartupError(
                f"{self._head} has not answered in {cfg.startup_timeout:g} s; start it, check that this "
                "host can reach that port, or raise --startup-timeout"
            )
        if self._admitted and self._trouble and exile > (cfg.head_timeout or math.inf):
            raise StartupError(
                f"gave up after {cfg.head_timeout:g} s without the head ({self._trouble}); "
                "raise --head-timeout, or set it to off"
            )
        if min(silence, now - self._dialled) > REDIAL_INTERVAL:
            self._hang_up(linger=0)
            self._dial()

    def _refused(self, reason: str) -> None:
        if not self._admitted:
            raise ConfigError(reason)
        self._lose(reason)

    def _lose(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._node.log.write(trouble)
        self._trouble = trouble
        self._hear(HeadReply())

    def _hear(self, answer: HeadReply) -> None:
        if answer != self._fleet.from_head:
            self._fleet.from_head = answer
            self._node.wake()
