"""What all ranks have in common, whether their engine is built in or external."""

import logging
import os
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
import zmq

from fastdeploy_dp.checkpoint.tensor_file import files_identity, model_identity
from fastdeploy_dp.config.launch_spec import RankLaunchSpec
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.ipc.control import Announcement, RankHeartbeat, StartupPhase
from fastdeploy_dp.ipc.experts import ExpertEndpoint
from fastdeploy_dp.ipc.messages import FromRank, ToRank, decode_to_rank, encode
from fastdeploy_dp.ipc.sockets import ZmqContext, bound_address, tcp_address

ReportToLauncher = Callable[[StartupPhase | ExpertEndpoint | Announcement | RankHeartbeat], None]
_POLLIN, _EVENTS, _MORE = int(zmq.POLLIN), int(zmq.EVENTS), int(zmq.SNDMORE)  # enum arithmetic is slow

log = logging.getLogger(__name__)


def check_files(cfg: Config, model: str, identity: str) -> None:
    """Raises a UserError if they are no longer those that the launcher read. Without `identity`, any are."""
    if not identity:
        return
    if not os.path.exists(model):
        raise StartupError(f"{model} has been deleted; load other weights with `update-weights`")
    if identity != (files_identity(Path(model), "") if cfg.is_external else model_identity(Path(model))):
        raise StartupError(f"the files in {model} have changed; load them with `restart --rolling`")


class RouterSocket:
    """The ZMQ socket on which a rank exchanges messages with all API servers."""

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


@dataclass(eq=False)
class Rank(ABC):
    """`ExpertService` calls `start_engine`, `open_intake` and `serve`, once each and in this order."""

    spec: RankLaunchSpec  # from its launcher, or else from standalone.py
    run_folder: Path | None  # None if it will take no requests
    launcher: socket.socket | None  # on which it learns of its peers, with expert parallelism
    report: ReportToLauncher
    resources: ExitStack  # its cleanup, which runs when the start fails or serving ends

    def __post_init__(self) -> None:
        self.cfg, self.plan = self.spec.cfg, self.spec.plan
        # How the paths of its Unix sockets begin.
        self._socket_prefix = (self.run_folder or Path()) / f"rank-{self.plan.rank}-{self.spec.incarnation}"
        self._intake_port = self.plan.engine_worker_queue_port  # for other nodes; None picks a free one

    @abstractmethod
    def start_engine(self) -> None:
        """Returns once the engine has answered a warm-up request. Raises StartupError or ConfigError."""

    def open_intake(self, listener: socket.socket | None) -> str:
        """Binds the rank's socket or accepts on `listener`, announces the rank, and returns its address."""
        host, address, listener_fd = self.cfg.advertise_host, f"ipc://{self._socket_prefix}.sock", None
        try:
            if listener:
                name = os.fsdecode(listener.getsockname())
                address = "ipc://" + name.replace("\0", "@", 1)  # ZMQ writes an abstract name with an @
                listener_fd = listener.dup().detach()
            elif self.spec.joined and host:
                address = tcp_address(host, self._intake_port)
            zmq_context = self.resources.enter_context(closing(ZmqContext(self.cfg.cluster_secret)))
            router = RouterSocket(zmq_context, address, listener_fd)
            self.resources.callback(router.close)
            announcement = self._prepare_intake(router, zmq_context)
            if self.spec.also_on_tcp and host:
                # Without the flag, only a worker node may use the ports that are named.
                port = self._intake_port if self.cfg.serve_api else None
                zmq_context.also_bind(router.raw, tcp_address(host, port))
                announcement = msgspec.structs.replace(announcement, tcp_address=bound_address(router.raw))
        except (OSError, zmq.ZMQError) as error:
            raise StartupError(f"cannot open a socket: {error}; check the ports in the settings") from None
        self.report(announcement)
        return router.address

    @abstractmethod
    def _prepare_intake(self, router: RouterSocket, zmq_context: ZmqContext) -> Announcement:
        """Returns what API servers must know about the rank. Raises OSError or ZMQError."""

    @abstractmethod
    def serve(self, stopping: threading.Event) -> None:
        """Answers requests and sends heartbeats until `stopping` is set. Raises if the engine fails."""

    def _enter_phase(self, phase: str) -> None:
        log.info(phase)
        self.report(StartupPhase(phase))
