"""A rank that runs the built-in engine in its own process."""

import os
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fastdeploy_dp.checkpoint.model_spec import ModelSpec, read_spec
from fastdeploy_dp.checkpoint.tensor_file import model_identity
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.experts.placement import share_of, spread_experts
from fastdeploy_dp.ipc.control import Announcement, RankHeartbeat, idle_heartbeat_interval
from fastdeploy_dp.ipc.experts import ExpertShare
from fastdeploy_dp.ipc.messages import Generate, Load, Sampling
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.service.base_rank import BaseRank, RankSetup, ReportToLauncher
from fastdeploy_dp.service.builtin_intake import BuiltinIntake
from fastdeploy_dp.service.router_socket import RouterSocket

if TYPE_CHECKING:
    from fastdeploy_dp.engine.engine import Engine
    from fastdeploy_dp.service.rank_experts import RankExperts

HEARTBEAT_INTERVAL = 0.1
IDLE_WAIT = 0.2


class _Stopping(Exception):
    """Ends a step that waits for other ranks."""


class BuiltinRank(BaseRank):
    def __init__(self, setup: RankSetup, report: ReportToLauncher, resources: ExitStack) -> None:
        super().__init__(setup, report, resources)
        self._intake: BuiltinIntake | None = None  # None until the rank takes requests
        self._next_heartbeat = self._next_repeat = 0.0
        self._last_heartbeat: RankHeartbeat | None = None
        self._has_served = False
        self._experts: RankExperts | None = None  # only with expert parallelism
        self._serves_experts = False
        self._stopping = threading.Event()

    def start_engine(self, run_folder: Path | None) -> None:
        model = Path(self.cfg.model).resolve()
        identity, spec = model_identity(model), read_spec(model)
        # A launcher computed the version when it started, which may be long ago.
        if self._setup.has_launcher and not self._setup.model_version.startswith(identity):
            raise StartupError(f"the files in {model} have changed; load them with `restart --rolling`")
        if experts := spread_experts(self.cfg, self.plan, spec, identity):
            self._start_with_peers(model, share_of(experts, self.plan), spec, run_folder)
        else:
            self._engine = self._load_engine(model)
        self._warm_up()

    def _start_with_peers(
        self, model: Path, share: ExpertShare, spec: ModelSpec, run_folder: Path | None
    ) -> None:
        """It answers calls before it is ready itself, since no rank can warm up without the others."""
        from fastdeploy_dp.service.rank_experts import RankExperts

        launcher = self._setup.launcher_socket
        if not (launcher and run_folder):
            raise ConfigError(
                "ranks that share experts need a launcher; start them with `fastdeploy-dp serve`"
            )
        self._experts = experts = RankExperts(self.cfg, self.plan, share, self._on_expert_progress)
        self._engine = self._load_engine(model)
        prefix = self.socket_prefix(run_folder)
        self._report(experts.open(self._engine.expert_outputs, spec, prefix, launcher, self._resources))
        self._serves_experts = True
        self._enter_phase("waiting for the other ranks' experts")
        experts.wait_for_peers()
        self._next_heartbeat = 0.0
        self._send_heartbeat()  # the last one may have said that it lacks experts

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
            ranks_on_gpu=self.plan.ranks_on_gpu,
            on_phase=self._enter_phase,
            on_progress=self._send_heartbeat,
            held_experts=self._experts.share.ids if self._experts else None,
            remote_experts=self._experts.fill if self._experts else None,
        )

    def _warm_up(self) -> None:
        self._enter_phase("generating a warm-up token")
        self._engine.add(-1, Generate(-1, [0], Sampling(max_tokens=1)))
        outputs = self._engine.step()
        if not any(output.token is not None for output in outputs):
            cause = next((o.failure.detail for o in outputs if o.failure), "the model produced no token")
            raise StartupError(
                f"{cause} in its warm-up; check the weights in {self.cfg.model}, and the device"
            )

    def open_intake(self, socket: RouterSocket, zmq_context: ZmqContext, socket_prefix: Path) -> Announcement:
        cfg, plan, engine, version = self.cfg, self.plan, self._engine, self._setup.model_version
        kv_peer = None
        if plan.role != "mixed" or cfg.host_cache_tokens:
            from fastdeploy_dp.service.transfers import start_transfers

            kv_peer = start_transfers(cfg, plan, engine, version, zmq_context, socket_prefix, self._resources)
        self._intake = BuiltinIntake(engine, socket, self._experts)
        return Announcement(
            plan.role, plan.node_id, socket.address, version, engine.max_model_len, engine.kv_blocks, kv_peer
        )

    def serve(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        if self._experts:
            self._experts.server.use_this_thread()
        with suppress(_Stopping):
            self._run_token_loop()

    def _run_token_loop(self) -> None:
        """Takes new requests, runs one engine step, and sends its outputs."""
        engine, intake = self._engine, self._intake
        assert intake
        while not self._stopping.is_set():
            if not engine.has_work or engine.is_waiting:
                # Only an engine with nothing to compute gets this heartbeat. A busy one must report its own
                # progress, so that the heartbeats stop if it is stuck.
                self._send_heartbeat()
                intake.wait(IDLE_WAIT)
            if self._experts:
                self._experts.exchange.serve()
            intake.receive()
            if engine.tiers:
                engine.tiers.catch_up()
            outputs = engine.step() if engine.has_work else []
            self._has_served |= bool(outputs)
            intake.deliver(outputs)

    def _on_expert_progress(self) -> None:
        if self._stopping.is_set():
            raise _Stopping
        self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        if (self._intake or self._serves_experts) and (now := time.monotonic()) >= self._next_heartbeat:
            self._next_heartbeat = now + HEARTBEAT_INTERVAL
            load = self._intake.load() if self._intake else Load()
            heartbeat = RankHeartbeat(
                load, self._has_served, lacking=self._experts.lacking if self._experts else None
            )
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
