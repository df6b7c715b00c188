"""The ZMQ connection to one life of one rank."""

import asyncio
from collections.abc import Callable

import zmq

from fastdeploy_dp.gateway.job import BaseJob
from fastdeploy_dp.gateway.tally import Row
from fastdeploy_dp.ipc.control import Announcement, Member
from fastdeploy_dp.ipc.messages import FromRank, Load, ToRank, TransferChecked, decode_from_rank, encode
from fastdeploy_dp.ipc.sockets import ZmqContext

MAX_MESSAGES_PER_TURN = 16
_POLLIN, _EVENTS, _NOBLOCK = int(zmq.POLLIN), int(zmq.EVENTS), int(zmq.NOBLOCK)  # enum arithmetic is slow


class Link:
    def __init__(
        self,
        zmq_context: ZmqContext,
        member: Member,
        announcement: Announcement,
        row: Row,
        on_message: Callable[["Link", FromRank], None],
    ) -> None:
        self.member = member
        self.announcement = announcement
        self.row = row
        self.jobs: dict[int, BaseJob] = {}
        self.lent: set[BaseJob] = set()  # jobs whose KV it keeps for another rank
        self.kv_token = announcement.kv_peer.token if announcement.kv_peer else ""
        self.trials: dict[str, TransferChecked] = {}  # of fetching from prefill ranks, by their token
        self.trying: set[str] = set()
        self.greeted = False
        self.load = Load()
        self.last_tokens_at = 0.0
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._look_due = False
        # The probe has the rank greet each new connection, which is how a broken one is noticed.
        # What is queued is bounded by --max-concurrency; a high-water mark could only block or drop.
        options: dict[int, int] = {zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.PROBE_ROUTER: 1}
        self._socket = zmq_context.connect(zmq.DEALER, announcement.address, options)
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._look_soon()

    def send(self, message: ToRank) -> None:
        self._socket.send(encode(message), _NOBLOCK)
        self._look_soon()  # ZMQ's descriptor signals edges only, and a send can swallow one

    def _look_soon(self) -> None:
        if not self._look_due:
            self._look_due = True
            self._loop.call_soon(self._receive)

    def _receive(self) -> None:
        self._look_due = False
        for _ in range(MAX_MESSAGES_PER_TURN):
            if self._socket.closed or not int(self._socket.get(_EVENTS)) & _POLLIN:
                return
            self._on_message(self, decode_from_rank(self._socket.recv(_NOBLOCK)))
        self._look_soon()

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
