"""Gets a layer's expert outputs, from this rank's own experts and from its peers'.

An expert call has no state, and its result does not depend on who computes it. So a call that gets no answer
is simply sent to another copy, and the first answer counts.
"""

import itertools
import logging
import math
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import zmq
from numpy.typing import NDArray

from fastdeploy_dp.experts.server import CallBatcher, ExpertServer
from fastdeploy_dp.experts.transports import (
    MAX_OUTPUT_BYTES,
    CallRefused,
    Floats,
    Integers,
    Request,
    SharedMemoryTransport,
    TcpTransport,
    Transport,
)
from fastdeploy_dp.ipc.experts import (
    ExpertCall,
    ExpertEndpoint,
    ExpertPeer,
    ExpertShare,
    Ping,
    Pong,
    decode_peers,
    decode_response,
)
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
    """A link to one process of another rank: a transport for calls, and a socket for pings."""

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


@dataclass
class _Layer:
    """One layer of one step. Its pairs of a row and an expert are numbered row by row."""

    number: int
    x: Floats
    rows: Integers
    experts: Integers
    outputs: Floats
    is_open: NDArray[np.bool_]  # whether the pair still needs a peer's answer
    sent: dict[PeerLink, Integers] = field(default_factory=dict)  # the pairs of each open call


class ExpertExchange:
    """Only the token loop may use it. `launcher` is the socket on which the lists of peers arrive.

    While it waits, it often calls `on_wait` with the experts that it needs and that no peer answers for.
    That function may raise, which ends the step.
    """

    def __init__(
        self,
        share: ExpertShare,
        width: int,
        batcher: CallBatcher,
        server: ExpertServer,
        context: ZmqContext,
        launcher: socket.socket,
        on_wait: Callable[[list[int]], None],
    ) -> None:
        self._version, self._width, self._batcher = share.of.version, width, batcher
        self._server, self._context, self._on_wait = server, context, on_wait
        self._launcher, self._unread = launcher, b""
        self._holds = np.isin(np.arange(share.of.total), share.ids)
        self._links: dict[ExpertEndpoint, PeerLink] = {}  # the preferred ones first
        self._call_ids = itertools.count()
        self._max_pairs = max(MAX_OUTPUT_BYTES // (4 * width), 1)

    @property
    def wakeups(self) -> list[int]:
        """The descriptors that become readable when `serve` has something to do."""
        return [self._server.fileno(), self._launcher.fileno()]

    def serve(self) -> None:
        """Call it between steps, and when an idle rank wakes."""
        self._batcher.serve()
        self._follow_launcher()

    def wait_for_every_expert(self) -> None:
        """Serves until this rank is connected to a copy of each."""
        while unanswered := self._unanswered(np.flatnonzero(~self._holds).tolist()):
            self._on_wait(unanswered)
            self._wait(None)

    def listed_holders(self, expert: int) -> list[PeerLink]:
        return [link for link in self._links.values() if link.holds[expert]]

    def fill(self, number: int, x: Floats, experts: Integers, out: Floats) -> None:
        """Sets `out[row, n]` to the output of expert `experts[row, n]` for `x[row]`. It has no timeout."""
        rows, chosen = np.arange(experts.size) // experts.shape[1], experts.reshape(-1)
        layer = _Layer(number, x, rows, chosen, out.reshape(-1, self._width), ~self._holds[chosen])
        own = np.flatnonzero(~layer.is_open)
        self._receive(layer)
        self._send_calls(layer)
        layer.outputs[own] = self._batcher.compute_own(number, Request(x, rows[own], chosen[own]))
        self._receive(layer)
        while layer.is_open.any():
            unsent = self._send_calls(layer)
            self._on_wait(self._unanswered(set(chosen[unsent].tolist())))
            self._wait(layer)

    def _send_calls(self, layer: _Layer) -> NDArray[np.bool_]:
        """Sends the open pairs that no responsive peer is working on. Returns those that are left over."""
        unsent, now = layer.is_open.copy(), time.monotonic()
        for link, pairs in layer.sent.items():
            if link.is_responsive:
                unsent[pairs] = False
        for link in sorted(self._links.values(), key=lambda link: link.liveness.is_avoided(now)):
            if not unsent.any():
                break
            if link.transport.call or not link.transport.is_connected:
                continue
            if len(pairs := np.flatnonzero(unsent & link.holds[layer.experts])[: self._max_pairs]):
                needed, rows = np.unique(layer.rows[pairs], return_inverse=True)
                call = ExpertCall(next(self._call_ids), self._version, layer.number, len(needed), len(pairs))
                link.transport.send(call, Request(layer.x[needed], rows, layer.experts[pairs]))
                if link.transport.call:
                    link.liveness.on_call(now)
                    layer.sent[link], unsent[pairs] = pairs, False
        return unsent

    def _wait(self, layer: _Layer | None) -> None:
        """Waits for a short while at most, and handles whatever has happened."""
        sources = [link.transport.pollable for link in self._links_to_watch()]
        readable, _, _ = zmq.select([*self.wakeups, *filter(None, sources)], [], [], PING_INTERVAL / 2)
        if self._server.fileno() in readable:
            self._batcher.serve()
        if self._launcher.fileno() in readable:
            self._follow_launcher()
        self._receive(layer)

    def _links_to_watch(self) -> list[PeerLink]:
        links = (link for link in self._links.values() if not link.has_refused)
        return [link for link in links if link.transport.call or not link.transport.is_connected]

    def _receive(self, layer: _Layer | None) -> None:
        """A late answer for an earlier layer is dropped, and frees its link."""
        now = time.monotonic()
        for link in self._links_to_watch():
            outputs = link.receive(now)
            if layer and link in layer.sent and not link.transport.call:
                pairs = layer.sent.pop(link)
                if outputs is not None:
                    layer.outputs[pairs], layer.is_open[pairs] = outputs, False

    def _unanswered(self, experts: Iterable[int]) -> list[int]:
        return [n for n in sorted(experts) if not any(link.is_responsive for link in self.listed_holders(n))]

    def _follow_launcher(self) -> None:
        try:
            self._unread += self._launcher.recv(1 << 20, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        *lines, self._unread = self._unread.split(b"\n")
        if lines:
            old = self._links
            self._links = {
                peer.endpoint: old.get(peer.endpoint) or PeerLink(peer, self._context, self._width)
                for peer in decode_peers(lines[-1])
            }
            for endpoint in old.keys() - self._links.keys():
                old[endpoint].close()

    def close(self) -> None:
        for link in self._links.values():
            link.close()
