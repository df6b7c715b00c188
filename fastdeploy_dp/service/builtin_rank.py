"""A rank that runs the built-in engine in its own process."""

import os
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from fastdeploy_dp.checkpoint.identity import model_identity
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.ipc.control import Announcement, RankHeartbeat, idle_heartbeat_interval
from fastdeploy_dp.ipc.messages import Generate, Sampling
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.service.base_rank import BaseRank, RankSetup, ReportToLauncher
from fastdeploy_dp.service.builtin_intake import BuiltinIntake
from fastdeploy_dp.service.router_socket import RouterSocket

if TYPE_CHECKING:
    from fastdeploy_dp.engine.engine import Engine

HEARTBEAT_INTERVAL = 0.1
IDLE_WAIT = 0.2


class BuiltinRank(BaseRank):
    def __init__(self, setup: RankSetup, report: ReportToLauncher, resources: ExitStack) -> None:
        super().__init__(setup, report, resources)
        self._intake: BuiltinIntake | None = None  # None until the rank takes requests
        self._next_heartbeat = self._next_repeat = 0.0
        self._last_heartbeat: RankHeartbeat | None = None
        self._has_served = False

    def start_engine(self, run_folder: Path | None) -> None:
        model = Path(self.cfg.model).resolve()
        # A launcher computed the version when it started, which may be long ago.
        if self._setup.has_launcher and not self._setup.model_version.startswith(model_identity(model)):
            raise StartupError(f"the files in {model} have changed; load them with `restart --rolling`")
        self._engine = self._load_engine(model)
        self._warm_up()

    def _load_engine(self, model: Path) -> "Engine":
        _confine_to_devices(self.plan)
        self._enter_phase("importing the engine")
        from fastdeploy_dp.engine.engine import Engine

        return Engine(
            self.cfg,
            model,
            device=self.plan.device,
            threads=len(self.plan.devices),
            kv_cache_tokens=self.cfg.kv_cache_tokens,
            on_phase=self._enter_phase,
            on_progress=self._send_heartbeat,
        )

    def _warm_up(self) -> None:
        self._enter_phase("generating a warm-up token")
        self._engine.add(-1, Generate(-1, [0], Sampling(max_tokens=1)))
        if not any(output.token is not None for output in self._engine.step()):
            raise StartupError("the model loaded but produced no token; check its files and the device")

    def open_intake(self, socket: RouterSocket, zmq_context: ZmqContext, socket_prefix: Path) -> Announcement:
        cfg, plan, engine, version = self.cfg, self.plan, self._engine, self._setup.model_version
        kv_peer = None
        if plan.role != "mixed" or cfg.host_cache_tokens:
            from fastdeploy_dp.service.transfers import start_transfers

            kv_peer = start_transfers(cfg, plan, engine, version, zmq_context, socket_prefix, self._resources)
        self._intake = BuiltinIntake(engine, socket)
        return Announcement(
            plan.role, plan.node_id, socket.address, version, engine.max_model_len, engine.kv_blocks, kv_peer
        )

    def serve(self, stopping: threading.Event) -> None:
        """The token loop: take new requests, run one engine step, and send its outputs."""
        engine, intake = self._engine, self._intake
        assert intake
        while not stopping.is_set():
            if not engine.has_work or engine.is_waiting:
                # Only an engine with nothing to compute gets this heartbeat. A busy one must report its own
                # progress, so that the heartbeats stop if it is stuck.
                self._send_heartbeat()
                intake.wait(IDLE_WAIT)
            intake.receive()
            if engine.tiers:
                engine.tiers.catch_up()
            outputs = engine.step() if engine.has_work else []
            self._has_served |= bool(outputs)
            intake.deliver(outputs)

    def _send_heartbeat(self) -> None:
        if self._intake and (now := time.monotonic()) >= self._next_heartbeat:
            self._next_heartbeat = now + HEARTBEAT_INTERVAL
            heartbeat = RankHeartbeat(self._intake.load(), self._has_served)
            if heartbeat != self._last_heartbeat or now >= self._next_repeat:
                self._last_heartbeat = heartbeat
                self._next_repeat = now + idle_heartbeat_interval(self.cfg.stall_timeout)
                self._report(heartbeat)


def _confine_to_devices(plan: RankPlan) -> None:
    """Must run before the engine is imported: CUDA and OpenMP read their variables only when they load."""
    if plan.device == "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(plan.devices)
        # Make CUDA number the GPUs as nvidia-smi does, by bus. By default it puts the fastest first.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        return
    os.environ["OMP_NUM_THREADS"] = str(len(plan.devices))
    if plan.pinned:
        os.sched_setaffinity(0, map(int, plan.devices))
