"""A built-in rank's part in expert parallelism: its exchange, its experts' load, and what it lacks."""

import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import zmq

from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.experts.exchange import ExpertExchange
from fastdeploy_dp.experts.placement import expert_port, name_experts
from fastdeploy_dp.experts.server import CallBatcher, ExpertServer
from fastdeploy_dp.experts.transports import ComputeExperts, Floats, Integers
from fastdeploy_dp.ipc.experts import ExpertEndpoint, ExpertShare
from fastdeploy_dp.ipc.sockets import ZmqContext, tcp_address

# Seconds that a step waits for experts that nobody answers for, before the rank says so. Its requests then
# leave it and are computed again, which a hiccup should not cause.
LACKING_AFTER = 2.0
LOAD_INTERVAL = 0.2


class RankExperts:
    """`on_progress` is called often while the rank waits for its peers. It may raise, to end the wait."""

    def __init__(
        self, cfg: Config, plan: RankPlan, share: ExpertShare, on_progress: Callable[[], None]
    ) -> None:
        self.share = share
        self.lacking: str | None = None  # what it has been waiting for, in words that can follow "while"
        self._cfg, self._plan, self._on_progress = cfg, plan, on_progress
        self._rows = np.zeros(share.of.total, np.int64)
        self._reported_rows: tuple[int, ...] = ()
        self._next_report = 0.0
        self._lacking_since: float | None = None
        self._start_deadline: float | None = None  # only while it starts

    def open(
        self,
        compute: ComputeExperts,
        spec: ModelSpec,
        socket_prefix: Path,
        launcher: socket.socket,
        resources: ExitStack,
    ) -> ExpertEndpoint:
        """From now on, other ranks may call it. Raises StartupError."""

        def counting(layer: int, x: Floats, rows: Integers, experts: Integers) -> Floats:
            outputs = compute(layer, x, rows, experts)
            self._rows += np.bincount(experts, minlength=len(self._rows))
            return outputs

        cfg, context = self._cfg, ZmqContext(self._cfg.cluster_secret)
        resources.callback(context.close)
        assert spec.experts
        width = spec.hidden_size
        address = (
            tcp_address(cfg.advertise_host, expert_port(cfg, self._plan)) if cfg.advertise_host else None
        )
        try:
            self.server = ExpertServer(self.share.of.version, width, context, socket_prefix, address)
        except (OSError, zmq.ZMQError) as error:
            raise StartupError(
                f"cannot open a socket for expert calls: {error}; check --expert-port"
            ) from None
        resources.callback(self.server.close)
        batcher = CallBatcher(self.server, counting, spec.experts.layers, len(self.share.ids))
        self.exchange = ExpertExchange(
            self.share, width, batcher, self.server, context, launcher, self._on_wait
        )
        resources.callback(self.exchange.close)
        return self.server.endpoint

    def wait_for_peers(self) -> None:
        """Raises StartupError if a peer has loaded its experts, but stays out of reach."""
        self._start_deadline = time.monotonic() + self._cfg.startup_timeout
        self.exchange.wait_for_every_expert()
        self._start_deadline = self._lacking_since = self.lacking = None

    def fill(self, layer: int, x: Floats, experts: Integers, out: Floats) -> None:
        self.exchange.fill(layer, x, experts, out)
        self._lacking_since = self.lacking = None

    def rows_computed(self) -> tuple[int, ...]:
        """By expert. It changes only now and then, since each change is sent to every API server."""
        if (now := time.monotonic()) >= self._next_report:
            self._next_report, self._reported_rows = now + LOAD_INTERVAL, tuple(self._rows.tolist())
        return self._reported_rows

    def _on_wait(self, unanswered: list[int]) -> None:
        now = time.monotonic()
        self._lacking_since = (self._lacking_since or now) if unanswered else None
        if self._lacking_since and (self._start_deadline or now - self._lacking_since > LACKING_AFTER):
            peers = self.exchange.listed_holders(unanswered[0])
            cause = f"; rank {peers[0].rank} does not answer at {peers[0].address}" if peers else ""
            self.lacking = f"waiting for {name_experts(unanswered)}{cause}"
            if self._start_deadline and not peers:  # a peer that is still loading has its own deadline
                self._start_deadline = now + self._cfg.startup_timeout
            elif self._start_deadline and now > self._start_deadline:
                raise StartupError(f"gave up {self.lacking}; open the ports that --dry-run lists")
        else:
            self.lacking = None
        self._on_progress()
