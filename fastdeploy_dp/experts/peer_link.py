"""A rank's link to one process of another rank: a transport for calls, and a socket for pings."""

import logging
from contextlib import suppress

import numpy as np
import zmq

from fastdeploy_dp.experts.liveness import Liveness
from fastdeploy_dp.experts.payload import Floats
from fastdeploy_dp.experts.transports import CallRefused, SharedMemoryTransport, TcpTransport, Transport
from fastdeploy_dp.ipc.experts import ExpertPeer, Ping, Pong, decode_response
from fastdeploy_dp.ipc.messages import encode
from fastdeploy_dp.ipc.sockets import ZmqContext

_POLLIN, _EVENTS = int(zmq.POLLIN), int(zmq.EVENTS)  # enum arithmetic is slow

log = logging.getLogger(__name__)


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
