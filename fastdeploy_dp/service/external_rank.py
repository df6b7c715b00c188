"""The life of a rank whose engine is another program's server."""

import asyncio
import logging
import os
import secrets
import shlex
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import Any

import uvloop

from fastdeploy_dp.checkpoint.for_engine import fetch_for_engine
from fastdeploy_dp.checkpoint.identity import files_identity
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.secrecy import masked_command
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.external.engines import dialect_for, launch_for, needs_model, ready_to_run
from fastdeploy_dp.external.ports import with_free_ports
from fastdeploy_dp.external.process import EngineProcess
from fastdeploy_dp.external.server import Server
from fastdeploy_dp.external.slot import Slot
from fastdeploy_dp.external.trial import Probe, await_server, try_tasks
from fastdeploy_dp.external.watch import Watch
from fastdeploy_dp.ipc.control import Announcement, RankHeartbeat
from fastdeploy_dp.service.front import Front
from fastdeploy_dp.service.router_socket import RouterSocket

LOOK_INTERVAL = 0.1
STOCK_INTERVAL = 1.0

log = logging.getLogger(__name__)


def prepare_alone(cfg: Config, plan: RankPlan, resources: ExitStack) -> tuple[Config, RankPlan, str]:
    """What a launcher would do for the rank: the settings, the plan with its ports, and the version."""
    if cfg.enable_expert_parallel and plan.group_size > 1:
        raise ConfigError("an expert-parallel group needs a launcher; start it with `fastdeploy-dp serve`")
    model = fetch_for_engine(cfg.engine, cfg.model, cfg.revision) if needs_model(cfg) else Path()
    return (
        ready_to_run(cfg, model),
        with_free_ports(cfg, [plan], resources)[0],
        files_identity(model, cfg.model),
    )


class ExternalRank:
    """Its methods block, and run its own event loop meanwhile. They raise StartupError or ConfigError."""

    def __init__(self, cfg: Config, plan: RankPlan, on_phase: Callable[[str], None]) -> None:
        self._cfg = cfg
        self._plan = plan
        self._on_phase = on_phase
        self._loop = uvloop.new_event_loop()
        self._resources = AsyncExitStack()
        self._process: EngineProcess | None = None
        self._tasks: dict[str, Probe] = {}
        self._registration = ""

    def boot(self, group: tuple[RankPlan, ...], scratch: Path) -> None:
        """Returns when the engine has answered a trial request."""
        self._loop.run_until_complete(self._boot(group, scratch))

    def announcement(self, address: str, model_version: str) -> Announcement:
        return Announcement(
            self._plan.role,
            self._plan.node_id,
            address,
            model_version,
            self._server.max_model_len,
            kv_blocks=0,
            kv_peer=None,
            tasks=tuple(self._tasks) or ("generate",),
            engine_pid=self._process.pid if self._process else None,
            models=self._server.models,
            pairing=self._server.dialect.pairing(self._cfg),
            registration=self._registration,
        )

    def serve(
        self, socket: RouterSocket, stopping: threading.Event, report: Callable[[RankHeartbeat], None]
    ) -> None:
        self._loop.run_until_complete(self._serve(socket, stopping, report))

    def close(self) -> None:
        self._loop.run_until_complete(self._resources.aclose())
        self._loop.close()

    async def _boot(self, group: tuple[RankPlan, ...], scratch: Path) -> None:
        cfg, plan, dialect = self._cfg, self._plan, dialect_for(self._cfg)
        registration = None
        if cfg.attach:
            url, key = cfg.attach[plan.local_rank], cfg.engine_api_key
        else:
            url, key = f"http://127.0.0.1:{plan.engine_port}", cfg.engine_api_key or secrets.token_hex(16)
            router_port = None
            if plan.role != "mixed" and dialect.pairing(cfg) == "together":
                from fastdeploy_dp.external.registrar import Registrar  # which loads an HTTP server

                registrar = Registrar(plan.role, plan.engine_port)
                router_port, registration = await registrar.listen(self._resources), registrar.registration
            self._spawn(Slot(cfg, plan, group, os.environ, key, scratch, router_port))
            self._on_phase(f"starting {dialect.title}")
        self._server = Server(url, key, dialect)
        self._resources.callback(self._server.close)
        # Twice the launcher's deadline, whose message is the better one; this is for a rank without one.
        deadline = time.monotonic() + 2 * cfg.startup_timeout
        if not await self._while_alive(self._meet(registration), lambda: time.monotonic() > deadline):
            raise StartupError(f"{url} did not get ready; raise startup_timeout if its log shows progress")

    def _spawn(self, slot: Slot) -> None:
        launch = launch_for(slot)
        log.info("running %s", shlex.join(masked_command(launch.command)))
        self._process = EngineProcess(launch, self._plan, slot.scratch)
        self._resources.push_async_callback(self._process.stop)

    async def _meet(self, registration: "asyncio.Future[str] | None") -> None:
        cfg, server = self._cfg, self._server
        await await_server(server, cfg, self._on_phase)
        if registration:  # such a server cannot answer without a partner, so there is no trial
            self._on_phase(f"waiting for {server.dialect.title} to register")
            self._registration = await registration
        elif self._plan.role != "mixed" and server.dialect.pairing(cfg) == "together":
            raise ConfigError("FastDeploy's prefill and decode servers cannot be attached; let us start them")
        else:
            self._on_phase("sending trial requests")
            self._tasks = await try_tasks(server, cfg.startup_timeout)

    async def _serve(
        self, socket: RouterSocket, stopping: threading.Event, report: Callable[[RankHeartbeat], None]
    ) -> None:
        process, probe = self._process, next(iter(self._tasks.values()), None)
        by_cpu_time = self._plan.device == "cpu" and self._server.dialect.sleeps_when_stuck
        cpu_seconds = process.cpu_seconds if process and by_cpu_time else None
        watch = Watch(self._server, probe, self._cfg.stall_timeout, cpu_seconds)
        front = Front(socket, self._server, watch.check_health, relay_only=self._cfg.relay_only)

        async def work() -> None:
            front.start_chore(
                watch.run(front.is_owed, lambda: report(RankHeartbeat(front.load(), front.has_served)))
            )
            await front.failure

        try:
            await self._while_alive(work(), stopping.is_set)
        finally:
            await front.close()

    async def _while_alive(self, work: Coroutine[Any, Any, None], enough: Callable[[], bool]) -> bool:
        """Whether the work ended by itself. Raises StartupError if the engine ends first."""
        task, process, next_stock = asyncio.create_task(work), self._process, 0.0
        try:
            while not task.done() and not enough():
                await asyncio.wait([task], timeout=LOOK_INTERVAL)
                if process and process.ending:
                    raise StartupError(f"{self._server.dialect.title} {process.ending}")
                if process and (task.done() or time.monotonic() > next_stock):
                    process.take_stock(thorough=task.done())
                    next_stock = time.monotonic() + STOCK_INTERVAL
            return task.done() and task.result() is None
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
