"""The public interface for running one rank.

Every module that is imported here delays the start of every rank. So the code for each kind of engine, and
for a start without a launcher, is imported only where it is needed.
"""

import logging
import signal
import socket
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastdeploy_dp.config.launch_spec import RankLaunchSpec
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.run_folder import RunFolder
from fastdeploy_dp.ipc.signal import READY_SIGNAL, IPCSignal
from fastdeploy_dp.service.rank import Rank, ReportToLauncher

JOIN_INTERVAL = 0.2
STOP_TIMEOUT = 30.0

log = logging.getLogger(__name__)


class ExpertService:
    """One data-parallel rank. It serves in a thread of its own, from `start` until `stop`.

    The rank takes requests on a ZMQ socket, its intake. With `start_queue` it binds that socket itself.
    Otherwise it accepts connections on `listener`, a Unix socket that is already bound and listening.

    A launcher passes the `launch_spec` that it has prepared, and a `report` function that gets the rank's
    start-up phases, its announcement and its heartbeats. With expert parallelism, the rank reads the list of
    its peers from `launcher_socket`. Without a launch spec, the rank makes its own plan from `cfg`, and
    raises ConfigError if that has no rank `local_data_parallel_id`.
    """

    def __init__(
        self,
        cfg: Config,
        local_data_parallel_id: int,
        start_queue: bool = True,
        *,
        listener: socket.socket | None = None,
        launch_spec: RankLaunchSpec | None = None,
        report: ReportToLauncher = lambda message: None,
        launcher_socket: socket.socket | None = None,
    ) -> None:
        self.cfg = cfg
        self._launcher_socket = launcher_socket
        self._launch_spec = launch_spec
        if self._launch_spec:
            self.plan = self._launch_spec.plan
        else:
            from fastdeploy_dp.service.standalone import StandaloneStart

            self._standalone = StandaloneStart(cfg, local_data_parallel_id)
            self.plan = self._standalone.plan
        self.address: str | None = None  # the intake's ZMQ address, once it is open
        self._start_queue = start_queue
        self._listener = listener
        self._report = report
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def start(self, ipc_signal_suffix: object, local_data_parallel_id: int) -> bool:
        """Returns True once the model has produced a token. Raises StartupError or ConfigError.

        The suffix names the run folder, which holds the ready signal and the rank's sockets. If it is None,
        the rank opens no intake and sets no signal.
        """
        if local_data_parallel_id != self.plan.local_rank or self._thread:
            raise ConfigError(f"this service can start only local rank {self.plan.local_rank}, and only once")
        began = time.monotonic()
        with ExitStack() as resources:
            ready = run_folder = None
            if ipc_signal_suffix is not None:
                ready = self._attach_ready_signal(ipc_signal_suffix)
                run_folder = RunFolder(ipc_signal_suffix)
                resources.callback(run_folder.release)
                if not self._start_queue and not self._listener:
                    raise ConfigError("start_queue=False needs listener=, a bound and listening Unix socket")
            rank = self._make_rank(run_folder.path if run_folder else None, resources)
            rank.start_engine()
            if run_folder:
                self.address = rank.open_intake(None if self._start_queue else self._listener)
            if ready is not None:
                ready.value[self.plan.local_rank] = 1
                resources.callback(ready.value.put, self.plan.local_rank, 0)
            log.info("ready in %.1f s", time.monotonic() - began)
            arguments = rank, resources.pop_all()
        self._thread = threading.Thread(target=self._serve, args=arguments, name="token-loop", daemon=True)
        self._thread.start()
        return True

    def wait(self) -> None:
        """Blocks until the service has stopped. If an exception stopped it, raises that."""
        while self._thread and self._thread.is_alive():
            self._thread.join(JOIN_INTERVAL)
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        """Stops serving, without finishing open requests, and waits for the cleanup."""
        self._stopping.set()
        if self._thread:
            self._thread.join(STOP_TIMEOUT)

    def _attach_ready_signal(self, suffix: object) -> IPCSignal | None:
        """None if the signal does not exist and nobody needs it."""
        entries = np.zeros(self.plan.local_rank + 1, np.int32)
        try:
            return IPCSignal(READY_SIGNAL, entries, np.int32, suffix, create=False)
        except FileNotFoundError:
            if self._launch_spec:
                raise StartupError("the run folder was deleted while it started") from None
            if not self._standalone.needs_ready_signal():
                return None
            raise StartupError(
                f"there is no {READY_SIGNAL} with the suffix {suffix}; create it with IPCSignal "
                "before the ranks start, or set FD_ENABLE_MULTI_API_SERVER=1"
            ) from None

    def _make_rank(self, run_folder: Path | None, resources: ExitStack) -> Rank:
        if not (spec := self._launch_spec):
            spec = self._standalone.prepare(resources)
            self.cfg = replace(  # so that the program can see which cache sizes were chosen
                self.cfg,
                kv_cache_tokens=spec.cfg.kv_cache_tokens,
                host_cache_tokens=spec.cfg.host_cache_tokens,
            )
        if spec.cfg.is_external:
            from fastdeploy_dp.service.external_rank import ExternalRank

            return ExternalRank(spec, run_folder, self._launcher_socket, self._report, resources)
        from fastdeploy_dp.service.builtin_rank import BuiltinRank

        return BuiltinRank(spec, run_folder, self._launcher_socket, self._report, resources)

    def _serve(self, rank: Rank, resources: ExitStack) -> None:
        try:
            with resources:
                if self.address:
                    rank.serve(self._stopping)
                else:
                    self._stopping.wait()
        except BaseException as error:
            self._failure = error


def start_data_parallel_service(
    cfg: Config, local_data_parallel_id: int, ipc_signal_suffix: object = None
) -> None:
    """The entry point of a rank's process. Serves until SIGTERM or Ctrl-C, and raises if the rank fails."""
    run_until_signalled(ExpertService(cfg, local_data_parallel_id), ipc_signal_suffix)


def run_until_signalled(service: ExpertService, ipc_signal_suffix: object) -> None:
    service.start(ipc_signal_suffix, service.plan.local_rank)
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: service.stop())
    service.wait()
