"""What `ExpertService` needs from a rank, whether its engine is built in or external."""

import logging
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.ipc.control import Announcement, RankHeartbeat, StartupPhase
from fastdeploy_dp.ipc.experts import ExpertEndpoint
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.service.router_socket import RouterSocket

ReportToLauncher = Callable[[StartupPhase | ExpertEndpoint | Announcement | RankHeartbeat], None]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankSetup:
    """What is decided before a rank starts, by its launcher or else by `standalone.py`."""

    cfg: Config  # with the model's local path, the engine's path and the cache sizes filled in
    plan: RankPlan  # with an external engine's ports filled in
    group: tuple[RankPlan, ...]  # the ranks of its group that are on this node, including this one
    model_version: str
    has_launcher: bool
    incarnation: int = 0
    launcher_socket: socket.socket | None = None  # on which it learns of its peers, with expert parallelism

    def socket_prefix(self, run_folder: Path) -> Path:
        """How the paths of the rank's Unix sockets begin."""
        return run_folder / f"rank-{self.plan.rank}-{self.incarnation}"


class BaseRank(ABC):
    """`ExpertService` calls `start_engine`, `open_intake` and `serve`, once each and in this order.

    The first two register their cleanup in `resources`. It runs when the start fails or serving ends.
    """

    def __init__(self, setup: RankSetup, report: ReportToLauncher, resources: ExitStack) -> None:
        self.cfg = setup.cfg
        self.plan = setup.plan
        self._setup = setup
        self.socket_prefix = setup.socket_prefix
        self._report = report
        self._resources = resources

    @property
    def intake_port(self) -> int | None:
        """The TCP port on which the rank takes requests if it is on a worker node. None picks a free one."""
        return self.plan.engine_worker_queue_port

    @abstractmethod
    def start_engine(self, run_folder: Path | None) -> None:
        """Returns once the engine has answered a warm-up request. Raises StartupError or ConfigError."""

    @abstractmethod
    def open_intake(self, socket: RouterSocket, zmq_context: ZmqContext, socket_prefix: Path) -> Announcement:
        """Prepares to take requests from `socket`, and returns what API servers must know about the rank.

        The paths of any further Unix sockets begin with `socket_prefix`. Raises OSError or ZMQError.
        """

    @abstractmethod
    def serve(self, stopping: threading.Event) -> None:
        """Answers requests and sends heartbeats until `stopping` is set. Raises if the engine fails."""

    def _enter_phase(self, phase: str) -> None:
        log.info(phase)
        self._report(StartupPhase(phase))
