"""A rank that starts an external engine or attaches to one, warms it up, and watches it."""

import asyncio
import json
import logging
import os
import secrets
import shlex
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvloop

from fastdeploy_dp.config.secrecy import masked_command
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, EngineKilled, PortTaken, StartupError
from fastdeploy_dp.external.cancelling import cancel_all
from fastdeploy_dp.external.client import EngineClient, EngineInfo
from fastdeploy_dp.external.engines import adapter_for
from fastdeploy_dp.external.engines.base import LaunchContext
from fastdeploy_dp.external.health import HealthMonitor
from fastdeploy_dp.external.isolation import Slots
from fastdeploy_dp.external.launch import build_command
from fastdeploy_dp.external.process import EngineProcess
from fastdeploy_dp.external.resume_check import check_strategies
from fastdeploy_dp.external.warmup import (
    ProbeRequest,
    find_missing_routes,
    learn_safe_tasks,
    learn_stream_features,
    learn_template,
    wait_until_healthy,
    warm_up,
)
from fastdeploy_dp.ipc.control import Announcement, RankHeartbeat, idle_heartbeat_interval
from fastdeploy_dp.ipc.messages import PROBE_TOKENS, Load
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.service.base_rank import BaseRank, RankSetup, ReportToLauncher
from fastdeploy_dp.service.proxy_intake import ProxyIntake
from fastdeploy_dp.service.router_socket import RouterSocket

EXIT_CHECK_INTERVAL = 0.1
STOP_CHECK_INTERVAL = 0.5  # with an attached server, there is no process to watch
RESOURCE_SCAN_INTERVAL = 1.0

log = logging.getLogger(__name__)


class ProxyRank(BaseRank):
    """It has an event loop of its own, which runs while `start_engine` or `serve` blocks."""

    def __init__(self, setup: RankSetup, report: ReportToLauncher, resources: ExitStack) -> None:
        super().__init__(setup, report, resources)
        self._async_resources = AsyncExitStack()
        self._process: EngineProcess | None = None  # None for an attached server
        self._has_plugin = False
        self._slots = Slots(0)
        self._probes: dict[str, ProbeRequest] = {}  # by task
        self._missing_routes: tuple[str, ...] = ()
        self._registration = ""  # see `Announcement`

    @property
    def intake_port(self) -> int | None:
        return None if adapter_for(self.cfg).binds_queue_port else super().intake_port

    def start_engine(self, run_folder: Path | None) -> None:
        folder = run_folder or Path(self._resources.enter_context(TemporaryDirectory()))
        self._loop = uvloop.new_event_loop()
        self._resources.callback(self._close)
        try:
            self._run(self._start_engine(self.cfg, folder), is_start=True)
        except StartupError as error:
            if isinstance(error, PortTaken) or not (self._has_plugin and self.cfg.vllm_plugin == "auto"):
                raise
            log.warning("%s. Starting it again without our plugin, in case that is the cause", error)
            self._run(self._start_engine(replace(self.cfg, vllm_plugin="off"), folder), is_start=True)

    def open_intake(self, socket: RouterSocket, zmq_context: ZmqContext, socket_prefix: Path) -> Announcement:
        self._socket = socket
        return Announcement(
            self.plan.role,
            self.plan.node_id,
            socket.address,
            self._setup.model_version,
            self._engine.info.max_model_len,
            kv_blocks=0,
            kv_peer=None,
            tasks=(tuple(self._probes) or ("generate",)) if self.plan.takes_requests else (),
            engine_pid=self._process.pid if self._process else None,
            takes_any_name=self._engine.adapter.takes_any_name,
            models=self._engine.info.models,
            missing_routes=self._missing_routes,
            pairing=self._engine.adapter.pairing(self.cfg),
            registration=self._registration,
            resume_strategies={kind: [*names] for kind, names in self._engine.info.resume_strategies.items()},
            probe=self._probe_for_api_servers(),
        )

    def _probe_for_api_servers(self) -> tuple[str, str] | None:
        if not (probe := next(iter(self._probes.values()), None)):
            return None
        body = json.loads(probe.body)
        return probe.path, json.dumps(body | {"max_tokens": PROBE_TOKENS} if "max_tokens" in body else body)

    def serve(self, stopping: threading.Event) -> None:
        self._run(
            self._serve(stopping) if self.plan.takes_requests else self._follow(stopping), is_start=False
        )

    def _run(self, work: Coroutine[Any, Any, None], *, is_start: bool) -> None:
        try:
            self._loop.run_until_complete(work)
        except StartupError as error:
            if not self._process:
                raise
            was_killed = not is_start and self._process.was_killed
            explained = self._loop.run_until_complete(self._process.explain(error, while_starting=is_start))
            raise (EngineKilled(str(explained)) if was_killed else explained) from None

    def _close(self) -> None:
        self._loop.run_until_complete(self._async_resources.aclose())
        self._loop.close()

    async def _start_engine(self, cfg: Config, run_folder: Path) -> None:
        plan = self.plan
        if cfg.attach:
            url, api_key = cfg.attach[plan.replica], cfg.engine_api_key
        else:
            url, api_key = f"http://127.0.0.1:{plan.engine_port}", cfg.engine_api_key or secrets.token_hex(16)
        self._engine = EngineClient(EngineInfo(url, api_key, has_role=plan.role != "mixed"), adapter_for(cfg))
        self._async_resources.callback(self._engine.close)
        if not cfg.attach:
            await self._spawn(cfg, api_key or "", run_folder / f"engine-{plan.rank}")
        if not plan.takes_requests:  # the group's first rank finds out whether the whole engine works
            return
        # This deadline is for a rank without a launcher. It is twice the launcher's, which therefore comes
        # first and has the more helpful message.
        deadline = time.monotonic() + 2 * cfg.startup_timeout
        if not await self._run_while_engine_lives(
            self._wait_until_ready(run_folder), lambda: time.monotonic() > deadline
        ):
            raise StartupError(f"{url} did not get ready; raise startup_timeout if its log shows progress")

    async def _spawn(self, cfg: Config, api_key: str, scratch: Path) -> None:
        plan, adapter = self.plan, adapter_for(cfg)
        context = LaunchContext(cfg, plan, self._setup.group, os.environ, api_key, scratch)
        launch = adapter.launch(context)
        command, self._has_plugin = build_command(context, launch), launch.has_plugin
        self._engine.info.defaults, self._slots = launch.defaults, Slots(launch.private_slots)
        if plan.role != "mixed" and adapter.pairing(cfg) == "together":
            self._registration = json.dumps(adapter.registration(context))
        if port := launch.monitoring_port:
            self._engine.monitoring_url = f"http://127.0.0.1:{port}"
        for warning in adapter.start_warnings(context):
            log.warning("%s", warning)
        log.info("running %s", shlex.join(masked_command(command.command)))
        self._process = EngineProcess(command, plan, scratch, log_output=self._setup.has_launcher)
        self._async_resources.push_async_callback(self._process.stop)
        self._enter_phase(f"starting {adapter.title}")

    async def _wait_until_ready(self, run_folder: Path) -> None:
        cfg, engine = self.cfg, self._engine
        await wait_until_healthy(engine, cfg, self._enter_phase)
        self._missing_routes = await find_missing_routes(engine)
        if self._registration:
            # Such an engine cannot answer without a partner of the other role, so it gets no warm-up request.
            engine.info.resume_strategies = {} if cfg.relay_only else {"text": ["replay"]}
            return
        if self.plan.role != "mixed" and engine.adapter.pairing(cfg) == "together":
            raise ConfigError(
                f"{engine.adapter.title}'s prefill and decode servers cannot be attached, because we must "
                "know their other ports; start them with --engine instead"
            )
        self._enter_phase("sending warm-up requests")
        await learn_safe_tasks(engine, cfg)
        self._probes = await warm_up(engine, cfg.startup_timeout)
        if (probe := self._probes.get("generate")) and not cfg.relay_only:
            await learn_stream_features(engine, probe, cfg.startup_timeout, has_plugin=self._has_plugin)
            if self._has_plugin and not engine.info.can_force_tokens:
                log.warning("%s does not use our plugin, so fewer streams can move", engine.adapter.title)
            if warning := await learn_template(engine, cfg.startup_timeout):
                log.warning("%s", warning)
            if self.plan.role != "prefill":
                await self._learn_resume_strategies(run_folder)

    async def _learn_resume_strategies(self, run_folder: Path) -> None:
        """Later starts of the same release reuse the result. An attached server may change unnoticed."""
        engine, program = self._engine, self.cfg.engine_bin
        installed_at = os.path.getmtime(program) if self._process and program else None
        release = (
            self._setup.model_version,
            vars(self.cfg),
            installed_at,
            self.plan.role,
            engine.info.can_force_tokens,
        )
        record = run_folder / f"strategies-{sha256(repr(release).encode()).hexdigest()[:16]}.json"
        with suppress(OSError, ValueError):  # another rank may be writing it
            engine.info.resume_strategies = json.loads(record.read_bytes())
            return
        self._enter_phase("checking how streams can be resumed")
        if not await check_strategies(engine):
            log.warning("the engine is too slow to prove every way to resume a stream; see /status")
        elif not self.cfg.attach:
            with suppress(OSError):
                record.write_text(json.dumps(engine.info.resume_strategies))

    async def _serve(self, stopping: threading.Event) -> None:
        process, probe = self._process, next(iter(self._probes.values()), None)
        by_cpu_time = self.plan.device == "cpu" and self._engine.adapter.cpu_time_is_progress
        cpu_seconds = process.cpu_seconds if process and by_cpu_time else None
        is_compiling = process.is_compiling if process else lambda: False
        monitor = HealthMonitor(self._engine, probe, self.cfg.stall_timeout, cpu_seconds, is_compiling)
        intake = ProxyIntake(self._socket, self._engine, self._slots, monitor.check_health, self.cfg)

        def report_state() -> None:
            self._report(RankHeartbeat(intake.load(), intake.has_served, self._engine.pause.is_on))

        def send_heartbeat() -> None:
            intake.check_peers()
            report_state()

        self._engine.pause.on_change = report_state

        async def serve_until_failure() -> None:
            intake.start_background_task(monitor.run(intake.has_pending_work, send_heartbeat))
            await intake.failure

        try:
            await self._run_while_engine_lives(serve_until_failure(), stopping.is_set)
        finally:
            await intake.close()

    async def _follow(self, stopping: threading.Event) -> None:
        """Watches a later node's part of an engine. If that freezes, the first rank sees no progress."""

        async def send_heartbeats() -> None:
            while True:
                self._report(RankHeartbeat(Load(), has_served=False))
                await asyncio.sleep(idle_heartbeat_interval(self.cfg.stall_timeout))

        await self._run_while_engine_lives(send_heartbeats(), stopping.is_set)

    async def _run_while_engine_lives(
        self, work: Coroutine[Any, Any, None], should_cancel: Callable[[], bool]
    ) -> bool:
        """Returns True if `work` finishes, or False if `should_cancel` becomes true first.

        Raises whatever `work` raises, or StartupError if the engine's process ends.
        """
        task, process, next_scan = asyncio.create_task(work), self._process, 0.0
        try:
            while not task.done() and not should_cancel():
                await asyncio.wait([task], timeout=EXIT_CHECK_INTERVAL if process else STOP_CHECK_INTERVAL)
                if process and process.exit_description:
                    raise StartupError(f"{self._engine.adapter.title} {process.exit_description}")
                if process and (task.done() or time.monotonic() > next_scan):
                    process.track_resources(force=task.done())
                    next_scan = time.monotonic() + RESOURCE_SCAN_INTERVAL
            return task.done() and task.result() is None
        finally:
            await cancel_all([task])
