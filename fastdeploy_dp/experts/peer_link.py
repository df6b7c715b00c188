"""A rank's link to one process of another rank: a transport for calls, and a socket for pings."""

import logging
import math
from contextlib import suppress

import numpy as np
import zmq

from fastdeploy_dp.experts.payload import Floats
from fastdeploy_dp.experts.transports import CallRefused, SharedMemoryTransport, TcpTransport, Transport
from fastdeploy_dp.ipc.experts import ExpertPeer, Ping, Pong, decode_response
from fastdeploy_dp.ipc.messages import encode
from fastdeploy_dp.ipc.sockets import ZmqContext

PING_INTERVAL = 0.04
SILENT_AFTER = 0.2  # seconds from the first ping that has shown no progress
# Other copies are preferred for this long afterwards, or a peer that keeps stalling would delay every step.
AVOIDED_SECONDS = 5.0
_POLLIN, _EVENTS = int(zmq.POLLIN), int(zmq.EVENTS)  # enum arithmetic is slow

log = logging.getLogger(__name__)


class Liveness:
    """Tells a frozen peer from a busy one. It has no socket and no clock.

    A call can take seconds while its peer is in a long prefill, so a timeout would either be slow or compute
    much twice. Instead, a caller that waits pings the peer, where a side thread reports the CPU time of the
    thread that answers calls. A peer is silent if no ping is answered, or if that time stands still.
    """

    def __init__(self) -> None:
        self.is_silent = False
        self._next_ping = 0.0
        self._doubted_since = math.inf
        self._avoided_until = 0.0
        self._cpu_ns = 0

    def on_call(self, now: float) -> None:
        self.on_answer()
        self._next_ping = now + PING_INTERVAL

    def on_answer(self) -> None:
        self.is_silent, self._doubted_since = False, math.inf

    def on_pong(self, pong: Pong) -> None:
        # A peer without calls is waiting for ours to cross the network, or has just answered it.
        if not pong.has_calls or pong.cpu_ns != self._cpu_ns:
            self.on_answer()
        self._cpu_ns = pong.cpu_ns

    def check(self, now: float) -> bool:
        """Call it while a call is open, after reading what has arrived. Returns whether to send a ping."""
        if now - self._doubted_since > SILENT_AFTER:
            self.is_silent, self._avoided_until = True, now + AVOIDED_SECONDS
        if now < self._next_ping:
            return False
        self._next_ping, self._doubted_since = now + PING_INTERVAL, min(self._doubted_since, now)
        return True

    def is_avoided(self, now: float) -> bool:
        return now < self._avoided_until


class PeerLink:
    def __init__(self, peer: ExpertPeer, context: ZmqContext, width: int) -> None:
        self.rank = peer.rank
        self.holds = np.isin(np.arange(peer.share.of.total), peer.share.ids)  # by expert
        self.liveness = Liveness()
        self.has_refused = False
        endpoint = peer.endpoint
        self.transport: Transport
        if peer.is_local:
            self.address, ping_address = endpoint.socket_path, endpoint.ping_address
            self.transport = SharedMemoryTransport(self.address, width)
        else:
            assert endpoint.tcp_address
            self.address = ping_address = endpoint.tcp_address
            self.transport = TcpTransport(context, self.address, width)
        # On a connection of their own, pings do not queue behind a large call.
        self._pings = context.connect(zmq.DEALER, ping_address, {zmq.IMMEDIATE: 1})

    @property
    def is_responsive(self) -> bool:
        transport = self.transport
        return transport.is_connected and not (transport.call and self.liveness.is_silent)

    def receive(self, now: float) -> Floats | None:
        """The open call's outputs, if they have come. Otherwise it checks that the peer is at work."""
        if self.has_refused:
            return None
        try:
            outputs = self.transport.receive()
        except CallRefused as error:
            log.warning("rank %d refused an expert call, and gets no more: %s", self.rank, error)
            self.has_refused = True
            self.transport.close()
            return None
        if self.transport.call:
            self._check_progress(now)
        return outputs

    def _check_progress(self, now: float) -> None:
        liveness, was_avoided = self.liveness, self.liveness.is_avoided(now)
        while int(self._pings.get(_EVENTS)) & _POLLIN:
            if isinstance(pong := decode_response(self._pings.recv()), Pong):
                liveness.on_pong(pong)
        if liveness.check(now):
            with suppress(zmq.Again):
                self._pings.send(encode(Ping()), zmq.NOBLOCK)
        if liveness.is_silent and not was_avoided:
            log.warning(
                "rank %d does not answer expert calls; using other copies if there are any", self.rank
            )

    def close(self) -> None:
        self.transport.close()
        self._pings.close()
