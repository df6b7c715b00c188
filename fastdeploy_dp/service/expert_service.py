"""One data-parallel rank."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import zmq

from fastdeploy_dp.checkpoint.download import fetch_model
from fastdeploy_dp.checkpoint.identity import model_identity
from fastdeploy_dp.config.launch_spec import RankLaunchSpec
from fastdeploy_dp.config.plan import RankPlan, make_plan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.sources import load_config
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.host.memory import with_cache_sizes
from fastdeploy_dp.host.paddle_build import check_paddle
from fastdeploy_dp.host.survey import free_memory, survey
from fastdeploy_dp.ipc.control import Announcement, RankHeartbeat, StartupPhase
from fastdeploy_dp.ipc.messages import Generate, Sampling
from fastdeploy_dp.ipc.run_folder import RunFolder
from fastdeploy_dp.ipc.signal import READY_SIGNAL, IPCSignal
from fastdeploy_dp.ipc.sockets import ZmqContext, tcp_address
from fastdeploy_dp.service.confinement import occupy
from fastdeploy_dp.service.router_socket import RouterSocket

if TYPE_CHECKING:
    from fastdeploy_dp.engine.engine import Engine
    from fastdeploy_dp.service.intake import Intake

BEAT_INTERVAL = 0.1
IDLE_WAIT = 0.2
STOP_TIMEOUT = 30.0

Report = Callable[[StartupPhase | Announcement | RankHeartbeat], None]
log = logging.getLogger(__name__)


class ExpertService:
    """Takes its slice of the plan when it is made, and serves from `start` until `stop`.

    With `start_queue` it binds its ZMQ intake itself; without, it accepts on `listener`, a bound and
    listening Unix socket. A launcher also passes the `launch_spec` that it has worked out, and a `report`
    to hear of progress. Raises ConfigError if the rank is not in the plan.
    """

    def __init__(
        self,
        cfg: Config,
        local_data_parallel_id: int,
        start_queue: bool = True,
        *,
        listener: socket.socket | None = None,
        launch_spec: RankLaunchSpec | None = None,
        report: Report = lambda message: None,
        orders: RankLaunchSpec | None = None,  # the first release's name for `launch_spec`
    ) -> None:
        launch_spec = launch_spec or orders
        self.cfg = cfg
        self.plan, self._node_ranks = (
            (launch_spec.plan, 1) if launch_spec else _plan_for(cfg, local_data_parallel_id)
        )
        self.address: str | None = None  # of the intake, once it is open
        self._start_queue = start_queue
        self._listener = listener
        self._launch_spec = launch_spec
        self._report = report
        self._resources = ExitStack()
        self._stopping = threading.Event()
        self._loop: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._intake: Intake | None = None
        self._next_beat = 0.0
        self._has_served = False

    def start(self, ipc_signal_suffix: object, local_data_parallel_id: int) -> bool:
        """Returns True once the model has produced a token. Raises StartupError or ConfigError.

        The suffix names the run folder; with None, the rank opens no intake and sets no signal.
        """
        if local_data_parallel_id != self.plan.local_rank or self._loop:
            raise ConfigError(f"this service is local rank {self.plan.local_rank}, and starts only once")
        began = time.monotonic()
        with ExitStack() as resources:
            ready = stem = None
            if ipc_signal_suffix is not None:
                ready = self._attach_signal(ipc_signal_suffix)
                run_folder = RunFolder(ipc_signal_suffix)
                resources.callback(run_folder.release)
                stem = (
                    run_folder.path
                    / f"rank-{self.plan.rank}-{self._launch_spec.incarnation if self._launch_spec else 0}"
                )
                if not self._start_queue and not self._listener:
                    raise ConfigError("start_queue=False needs listener=, a bound and listening Unix socket")
            serve = (self._start_external if self.cfg.is_external else self._start_built_in)(stem, resources)
            if ready is not None:
                ready.value[self.plan.local_rank] = 1
                resources.callback(ready.value.put, self.plan.local_rank, 0)
            log.info("ready in %.1f s", time.monotonic() - began)
            self._resources = resources.pop_all()
        self._loop = threading.Thread(target=self._run, args=[serve], name="token-loop", daemon=True)
        self._loop.start()
        return True

    def wait(self) -> None:
        """Blocks until the service has stopped. Raises whatever ended its token loop."""
        while self._loop and self._loop.is_alive():
            self._loop.join(IDLE_WAIT)
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        self._stopping.set()
        if self._loop:
            self._loop.join(STOP_TIMEOUT)

    def _version_of(self, model: Path) -> str:
        on_disk = model_identity(model)
        if self._launch_spec and not self._launch_spec.model_version.startswith(on_disk):
            raise StartupError(f"the files in {model} have changed; load them with `restart --rolling`")
        return self._launch_spec.model_version if self._launch_spec else on_disk

    def _attach_signal(self, suffix: object) -> IPCSignal | None:
        slots = np.zeros(self.plan.local_rank + 1, np.int32)
        try:
            return IPCSignal(READY_SIGNAL, slots, np.int32, suffix, create=False)
        except FileNotFoundError:
            if (
                self.cfg.multi_api_server
                or self._node_ranks == 1
                or load_config({}, os.environ).multi_api_server
            ):
                return None
            raise StartupError(
                f"there is no {READY_SIGNAL} with the suffix {suffix}; create it with IPCSignal "
                "before the ranks start, or set FD_ENABLE_MULTI_API_SERVER=1"
            ) from None

    def _start_external(self, stem: Path | None, resources: ExitStack) -> Callable[[], None] | None:
        """Like `_start_built_in`, returns what serves. Unix sockets are named after `stem`."""
        from fastdeploy_dp.service.external_rank import ExternalRank, prepare_alone

        if launch_spec := self._launch_spec:
            cfg, plan, group, version = (
                launch_spec.cfg,
                launch_spec.plan,
                launch_spec.group,
                launch_spec.model_version,
            )
        else:
            cfg, plan, version = prepare_alone(self.cfg, self.plan, resources)
            group = (plan,)
        folder = stem.parent if stem else Path(resources.enter_context(TemporaryDirectory()))
        rank = ExternalRank(cfg, plan, self._enter)
        resources.callback(rank.close)
        rank.boot(group, folder / f"engine-{plan.rank}")
        if stem is None:
            return None
        with _socket_errors():
            # FastDeploy binds the queue port itself.
            port = None if cfg.engine == "fastdeploy" else plan.engine_worker_queue_port
            _, router = self._bind(stem, resources, port)
        self._report(rank.announcement(router.address, version))
        return partial(rank.serve, router, self._stopping, self._report)

    def _start_built_in(self, stem: Path | None, resources: ExitStack) -> Callable[[], None] | None:
        cfg, plan = self.cfg, self.plan
        model = fetch_model(cfg.model, cfg.revision)
        version = self._version_of(model)
        engine = self._engine = self._boot_engine(model)
        self._prove_engine()
        if stem is None:
            return None
        from fastdeploy_dp.service.intake import Intake
        from fastdeploy_dp.service.transfers import start_transfers

        with _socket_errors():
            zmq_context, router = self._bind(stem, resources, plan.engine_worker_queue_port)
            peer = None
            if plan.role != "mixed" or self.cfg.host_cache_tokens:
                peer = start_transfers(self.cfg, plan, engine, version, zmq_context, stem, resources)
        self._intake = Intake(engine, router)
        sizes = engine.max_model_len, engine.kv_blocks
        self._report(Announcement(plan.role, plan.node_id, router.address, version, *sizes, peer))
        return partial(self._serve_tokens, self._intake)

    def _bind(self, stem: Path, resources: ExitStack, port: int | None) -> tuple[ZmqContext, RouterSocket]:
        address, handed = f"ipc://{stem}.sock", None
        if self._listener and not self._start_queue:
            name = os.fsdecode(self._listener.getsockname())
            address = "ipc://" + name.replace("\0", "@", 1)  # how ZMQ writes an abstract name
            handed = self._listener.dup().detach()
        elif self._launch_spec and self._launch_spec.joined and self.cfg.advertise_host:
            address = tcp_address(self.cfg.advertise_host, port)
        zmq_context = ZmqContext(self.cfg.cluster_secret)
        resources.callback(zmq_context.close)
        router = RouterSocket(zmq_context, address, handed)
        resources.callback(router.close)
        self.address = router.address
        return zmq_context, router

    def _boot_engine(self, model: Path) -> "Engine":
        check_paddle()
        occupy(self.plan)
        self._enter("importing PaddlePaddle")
        from fastdeploy_dp.engine.engine import Engine

        if not self._launch_spec:
            self.cfg = with_cache_sizes(self.cfg, model, self.plan.device, self._node_ranks, free_memory())
        return Engine(
            self.cfg,
            model,
            device=self.plan.device,
            threads=len(self.plan.devices),
            kv_cache_tokens=self.cfg.kv_cache_tokens,
            on_phase=self._enter,
            on_progress=self._beat,
        )

    def _prove_engine(self) -> None:
        self._enter("generating a trial token")
        self._engine.add(-1, Generate(-1, [0], Sampling(max_tokens=1)))
        if not any(output.token is not None for output in self._engine.step()):
            raise StartupError("the model loaded but produced no token; check its files and the device")

    def _enter(self, phase: str) -> None:
        log.info(phase)
        self._report(StartupPhase(phase))

    def _beat(self) -> None:
        if self._intake and (now := time.monotonic()) >= self._next_beat:
            self._next_beat = now + BEAT_INTERVAL
            self._report(RankHeartbeat(self._intake.load(), self._has_served))

    def _run(self, serve: Callable[[], None] | None) -> None:
        try:
            with self._resources:
                (serve or self._stopping.wait)()
        except BaseException as error:
            self._failure = error

    def _serve_tokens(self, intake: "Intake") -> None:
        while not self._stopping.is_set():
            self._turn(intake)

    def _turn(self, intake: "Intake") -> None:
        engine = self._engine
        if not engine.has_work or engine.is_waiting:
            self._beat()  # with work that it can do, only the engine's own progress may beat
            intake.wait(IDLE_WAIT)
        intake.receive()
        if engine.tiers:
            engine.tiers.catch_up()
        outputs = engine.step() if engine.has_work else []
        self._has_served |= bool(outputs)
        intake.deliver(outputs)


@contextmanager
def _socket_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, zmq.ZMQError) as error:
        raise StartupError(f"cannot open a socket: {error}; check the ports that were named") from None


def _plan_for(cfg: Config, local_rank: int) -> tuple[RankPlan, int]:
    ranks = make_plan(cfg, survey(accelerators=cfg.device != "cpu")).ranks
    if not 0 <= local_rank < len(ranks):
        raise ConfigError(f"there is no local rank {local_rank}: this node has {len(ranks)}; raise dp")
    return ranks[local_rank], len(ranks)


def start_data_parallel_service(
    cfg: Config,
    local_data_parallel_id: int,
    ipc_signal_suffix: object = None,
    *,
    launch_spec: RankLaunchSpec | None = None,
    report: Report = lambda message: None,
    orders: RankLaunchSpec | None = None,  # the first release's name for `launch_spec`
) -> None:
    """A rank process's entry point: serves until SIGTERM or Ctrl-C. Failures are raised."""
    service = ExpertService(cfg, local_data_parallel_id, launch_spec=launch_spec or orders, report=report)
    service.start(ipc_signal_suffix, local_data_parallel_id)
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: service.stop())
    service.wait()
