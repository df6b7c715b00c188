"""A rank that starts an external engine or attaches to one, warms it up, and watches it."""

import asyncio
import json
import logging
import os
import secrets
import shlex
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import uvloop

from fastdeploy_dp.cache.block_pool import CachedHashes
from fastdeploy_dp.config.secrecy import masked_command
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, EngineKilled, PortTaken, StartupError
from fastdeploy_dp.external.client import EngineInfo
from fastdeploy_dp.external.control import KV_CACHE_SIZE, WAITING_REQUESTS, LoraAdapters, ManagedEngine
from fastdeploy_dp.external.engines import adapter_for, api_for
from fastdeploy_dp.external.engines.base import Launch, LaunchContext
from fastdeploy_dp.external.health import HealthMonitor, cancel_all
from fastdeploy_dp.external.isolation import Slots
from fastdeploy_dp.external.launch import build_command
from fastdeploy_dp.external.process import EngineProcess
from fastdeploy_dp.external.resume_check import check_strategies
from fastdeploy_dp.external.tunnel import TunnelExit
from fastdeploy_dp.external.warmup import (
    Probe,
    find_missing_routes,
    learn_blank_answers,
    learn_stream_features,
    learn_template,
    wait_until_healthy,
    warm_up,
)
from fastdeploy_dp.ipc.control import Announcement, RankHeartbeat, idle_heartbeat_interval
from fastdeploy_dp.ipc.messages import (
    PROBE_TOKENS,
    Abort,
    Adapters,
    EngineAnswer,
    EngineCall,
    FromRank,
    Greeting,
    Load,
    Retire,
    Step,
    ToRank,
    encode,
)
from fastdeploy_dp.ipc.proxy import CheckEngine, EngineUse, Release, Reserve, TunnelData
from fastdeploy_dp.ipc.sockets import ZmqContext
from fastdeploy_dp.ipc.weights import HasWeights, LoadWeights
from fastdeploy_dp.service.rank import Rank, RouterSocket, check_files

EXIT_CHECK_INTERVAL = 0.1
STOP_CHECK_INTERVAL = 0.5  # with an attached server, there is no process to watch
RESOURCE_SCAN_INTERVAL = 1.0
QUEUE_CHECK_INTERVAL = 1.0
# We cannot see what an engine has cached, so we assume that it holds its latest prompts, up to this many
# blocks. That is about 500,000 tokens.
ASSUMED_CACHE_BLOCKS = 1 << 15

log = logging.getLogger(__name__)


class ExternalRank(Rank):
    """It has an event loop of its own, which runs while `start_engine` or `serve` blocks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._async_resources = AsyncExitStack()
        self._process: EngineProcess | None = None  # None for an attached server
        self._has_plugin = False
        self._kv_tokens = 0
        self._slots = Slots(0)
        self._launch = Launch([], {})  # an attached server's is unknown
        self._tasks: tuple[str, ...] = ("generate",) if self.plan.takes_requests else ()
        self._probe: Probe | None = None
        self._missing_routes: tuple[str, ...] = ()
        self._registration = ""  # see `Announcement`
        self._blank_answers: dict[str, str] = {}
        if adapter_for(self.cfg).binds_queue_port:
            self._intake_port = None

    def start_engine(self) -> None:
        check_files(self.cfg, self.cfg.model, self.spec.identity)
        self._folder = self.run_folder or Path(self.resources.enter_context(TemporaryDirectory()))
        self._loop = uvloop.new_event_loop()
        self.resources.callback(self._close)
        try:
            self._run(self._start_engine(self.cfg), is_start=True)
        except StartupError as error:
            if isinstance(error, PortTaken) or not (self._has_plugin and self.cfg.vllm_plugin == "auto"):
                raise
            log.warning("%s. Starting it again without our plugin, in case that is the cause", error)
            self._run(self._start_engine(replace(self.cfg, vllm_plugin="off")), is_start=True)
        check_files(self.cfg, self.cfg.model, self.spec.identity)

    def _prepare_intake(self, router: RouterSocket, zmq_context: ZmqContext) -> Announcement:
        self._socket, probe = router, None
        if self._probe:  # a longer answer shows the engine's speed better
            path, body = self._probe
            probe = path, json.dumps(body | {"max_tokens": PROBE_TOKENS} if "max_tokens" in body else body)
        return Announcement(
            self.plan.role,
            self.plan.node_id,
            router.address,
            self.spec.model_version,
            self._engine.info.max_model_len,
            kv_blocks=0,
            kv_peer=None,
            tasks=self._tasks,
            max_sequences=self._launch.max_sequences or self.cfg.max_num_seqs or 0,
            kv_tokens=self._engine.info.max_model_len if self._launch.shares_context else self._kv_tokens,
            fails_when_full=self._launch.shares_context and self._engine.info.max_model_len > 0,
            engine_pid=self._process.pid if self._process else None,
            takes_any_name=self._engine.api.takes_any_name,
            models=self._engine.info.models,
            missing_routes=self._missing_routes,
            pairing=self._engine.api.pairing(self.cfg),
            registration=self._registration,
            resume_strategies={kind: [*names] for kind, names in self._engine.info.resume_strategies.items()},
            probe=probe,
            returns_routed_experts=self._launch.returns_routed_experts,
            blank_answers=self._blank_answers,
        )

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

    async def _start_engine(self, cfg: Config) -> None:
        plan = self.plan
        if cfg.attach:
            url, api_key = cfg.attach[plan.replica], cfg.engine_api_key
        else:
            url, api_key = f"http://127.0.0.1:{plan.engine_port}", cfg.engine_api_key or secrets.token_hex(16)
        self._engine = ManagedEngine(EngineInfo(url, api_key, has_role=plan.role != "mixed"), api_for(cfg))
        self._async_resources.callback(self._engine.close)
        if not cfg.attach:
            await self._spawn(cfg, api_key or "", self._folder / f"engine-{plan.rank}")
        if not plan.takes_requests:  # the group's first rank finds out whether the whole engine works
            return
        # This deadline is for a rank without a launcher. It is twice the launcher's, which therefore comes
        # first and has the more helpful message.
        deadline = time.monotonic() + 2 * cfg.startup_timeout
        if not await self._run_while_engine_lives(
            self._wait_until_ready(), lambda: time.monotonic() > deadline
        ):
            raise StartupError(f"{url} did not get ready; raise startup_timeout if its log shows progress")

    async def _spawn(self, cfg: Config, api_key: str, scratch: Path) -> None:
        plan, adapter = self.plan, adapter_for(cfg)
        context = LaunchContext(cfg, plan, self.spec.group, os.environ, api_key, scratch)
        self._launch = launch = adapter.launch(context)
        command, self._has_plugin = build_command(context, launch), launch.has_plugin
        self._engine.info.defaults, self._slots = launch.defaults, Slots(launch.private_slots)
        self._engine.info.slot_folder = str(scratch) if launch.saves_slots else None
        if plan.role != "mixed" and adapter.api.pairing(cfg) == "together":
            self._registration = json.dumps(adapter.api.registration(context))
        if port := launch.monitoring_port:
            self._engine.monitoring_url = f"http://127.0.0.1:{port}"
        for warning in adapter.start_warnings(context):
            log.warning("%s", warning)
        log.info("running %s", shlex.join(masked_command(command.command)))
        self._process = EngineProcess(command, plan, scratch, log_output=bool(self.launcher))
        self._async_resources.push_async_callback(self._process.stop)
        self._enter_phase(f"starting {adapter.api.title}")

    async def _wait_until_ready(self) -> None:
        cfg, engine = self.cfg, self._engine
        await wait_until_healthy(engine, cfg, self._enter_phase)
        self._missing_routes = await find_missing_routes(engine)
        self._kv_tokens = await engine.read_metric(KV_CACHE_SIZE) or 0
        if self._registration:
            # Such an engine cannot answer without a partner of the other role, so it gets no warm-up request.
            engine.info.resume_strategies = {} if cfg.relay_only else {"text": ["replay"]}
            return
        if self.plan.role != "mixed" and engine.api.pairing(cfg) == "together":
            raise ConfigError(
                f"{engine.api.title}'s prefill and decode servers cannot be attached, because we must "
                "know their other ports; start them with --engine instead"
            )
        self._enter_phase("sending warm-up requests")
        probes = await warm_up(engine, cfg)
        self._tasks, self._probe = tuple(probes), next(iter(probes.values()))
        if "generate" in probes and not cfg.relay_only:
            await learn_stream_features(engine, self._probe, cfg.startup_timeout, has_plugin=self._has_plugin)
            if self._has_plugin and not engine.info.can_force_tokens:
                await warm_up(engine, cfg)  # which raises if the plugin has broken the engine
                log.warning("%s does not use our plugin, so fewer streams can move", engine.api.title)
            if warning := await learn_template(engine, cfg.startup_timeout):
                log.warning("%s", warning)
            if self.plan.role != "prefill":
                await self._learn_resume_strategies()
                self._blank_answers = await learn_blank_answers(engine, cfg.startup_timeout)

    async def _learn_resume_strategies(self) -> None:
        """Later starts of the same release reuse the result. An attached server may change unnoticed."""
        engine, program = self._engine, self.cfg.engine_bin
        installed_at = os.path.getmtime(program) if self._process and program else None
        release = (
            self.spec.model_version,
            vars(self.cfg),
            installed_at,
            self.plan.role,
            engine.info.can_force_tokens,
        )
        record = self._folder / f"strategies-{sha256(repr(release).encode()).hexdigest()[:16]}.json"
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
        process, engine = self._process, self._engine
        by_cpu_time = self.plan.device == "cpu" and engine.api.cpu_time_is_progress
        cpu_seconds = process.cpu_seconds if process and by_cpu_time else None
        is_compiling = process.is_compiling if process else lambda: False
        monitor = HealthMonitor(engine, self._probe, self.cfg.stall_timeout, cpu_seconds, is_compiling)
        intake = ExternalIntake(
            self._socket, engine, self._slots, monitor.check_health, self.cfg, self.spec.weights
        )

        def report_state() -> None:
            self.report(RankHeartbeat(intake.load(), intake.has_served, bool(engine.pause_reasons)))

        def send_heartbeat() -> None:
            intake.check_peers()
            report_state()

        engine.on_pause_change = report_state
        intake.start_background_task(intake.watch_engine_queue())
        intake.start_background_task(monitor.run(intake.has_pending_work, send_heartbeat))
        try:
            await self._run_while_engine_lives(intake.failure, stopping.is_set)
        finally:
            await intake.close()

    async def _follow(self, stopping: threading.Event) -> None:
        """Watches a later node's part of an engine. If that freezes, the first rank sees no progress."""

        async def send_heartbeats() -> None:
            while True:
                self.report(RankHeartbeat(Load(), has_served=False))
                await asyncio.sleep(idle_heartbeat_interval(self.cfg.stall_timeout))

        await self._run_while_engine_lives(send_heartbeats(), stopping.is_set)

    async def _run_while_engine_lives(self, work: Awaitable[None], should_cancel: Callable[[], bool]) -> bool:
        """Returns True if `work` finishes, or False if `should_cancel` becomes true first.

        Raises whatever `work` raises, or StartupError if the engine's process ends.
        """
        task, process, next_scan = asyncio.ensure_future(work), self._process, 0.0
        try:
            while not task.done() and not should_cancel():
                await asyncio.wait([task], timeout=EXIT_CHECK_INTERVAL if process else STOP_CHECK_INTERVAL)
                if process and process.exit_description:
                    raise StartupError(f"{self._engine.api.title} {process.exit_description}")
                if process and (task.done() or time.monotonic() > next_scan):
                    process.track_resources(force=task.done())
                    next_scan = time.monotonic() + RESOURCE_SCAN_INTERVAL
            return task.done() and task.result() is None
        finally:
            await cancel_all([task])


@dataclass
class _ApiServer:
    identity: bytes  # in ZMQ
    tunnel: TunnelExit
    use: EngineUse = field(default_factory=EngineUse)
    # By key: the task that holds each, and the event that releases it.
    reservations: dict[int, tuple["asyncio.Task[None]", asyncio.Event]] = field(default_factory=dict)


class ExternalIntake:
    """Answers API servers, from the moment it is made until `close`. ipc/proxy.py has the messages."""

    def __init__(
        self,
        socket: RouterSocket,
        engine: ManagedEngine,
        slots: Slots,
        check_health: Callable[[], Awaitable[object]],
        cfg: Config,
        weights: str,
    ) -> None:
        self._weights, self._changing_weights = weights, asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[None] = self._loop.create_future()  # gets any fatal error
        self.has_served = False
        self._socket = socket
        self._engine = engine
        self._slots = slots
        self._check_health = check_health
        self._cfg = cfg
        self._loras = LoraAdapters(engine)
        self._servers: dict[bytes, _ApiServer] = {}
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._has_queue_metric = False
        self._full_at: int | None = None  # the sequences that it ran, if its metrics last showed a queue
        self._recent_blocks: OrderedDict[bytes, None] = OrderedDict()
        self._cached_hashes = CachedHashes()
        self._prefill_tokens = 0
        self._loop.add_reader(socket.fileno(), self._receive)
        self._loop.call_soon(self._receive)

    def has_pending_work(self) -> bool:
        """Whether any request is waiting for the engine's model, which must therefore show progress."""
        return any(server.use.expects_progress for server in self._servers.values())

    def load(self) -> Load:
        total, waiting = self._open_requests, sum(server.use.overdue for server in self._servers.values())
        if self._has_queue_metric:
            waiting = 0 if self._full_at is None else max(total - self._full_at, 0)
        return Load(total - waiting, waiting, 0, self._prefill_tokens)

    @property
    def _open_requests(self) -> int:
        return sum(server.use.running + server.use.waiting for server in self._servers.values())

    async def watch_engine_queue(self) -> None:
        """Making its metrics costs an engine some milliseconds, so it is asked only if requests may wait."""
        while True:
            await asyncio.sleep(QUEUE_CHECK_INTERVAL)
            may_wait = sum(server.use.waiting + server.use.unseen for server in self._servers.values())
            if may_wait > 1 or self._full_at is not None:
                queue = await self._engine.read_metric(WAITING_REQUESTS)  # it includes preempted sequences
                self._has_queue_metric = queue is not None
                self._full_at = max(self._open_requests - queue, 1) if queue and self._is_busy() else None
                self._report_load()

    def _is_busy(self) -> bool:
        return any(server.use.running or server.use.waiting for server in self._servers.values())

    def check_peers(self) -> None:
        """Call it on a timer. Only a failed send reveals that an API server has died with its requests."""
        if self._is_busy():
            self._report_load()

    # Messages.

    def _receive(self) -> None:
        while not self._socket.raw.closed and (received := self._socket.receive()):
            identity, message = received
            if (server := self._servers.get(identity)) is None:
                tunnel = TunnelExit(self._engine.url, partial(self._send, identity))
                server = self._servers[identity] = _ApiServer(identity, tunnel)
            self._handle(server, message)

    def _handle(self, server: _ApiServer, message: ToRank | None) -> None:
        match message:
            case TunnelData():
                server.tunnel.receive(message)
            case EngineUse():
                self._on_use(server, message)
            case None:  # the API server has just connected
                info, stored = encode(self._engine.info), self._cached_hashes.reported()
                self._send(server.identity, Greeting(self.load(), stored, info, self._weights))
            case Reserve():
                released = asyncio.Event()
                holder = self.start_background_task(self._reserve(server, message, released))
                server.reservations[message.key] = holder, released
            case Release(key) if key in server.reservations:
                server.reservations.pop(key)[1].set()
            case Abort(key) if key in server.reservations:
                server.reservations.pop(key)[0].cancel()
            case CheckEngine():
                self.start_background_task(self._check_engine(server, message))
            case EngineCall():
                self.start_background_task(self._call(server, message))
            case LoadWeights():
                self.start_background_task(self._change_weights(server, message))
            case Adapters() if message.changed_ns > self._loras.wanted.changed_ns:
                self._loras.wanted = message
                self.start_background_task(self._loras.sync_all())
            case Retire() if not self.failure.done():
                self.failure.set_exception(StartupError(f"it is replaced, because {message.reason}"))

    def _send(self, identity: bytes, message: FromRank) -> None:
        if not self._socket.send(identity, message) and (dead := self._servers.pop(identity, None)):
            dead.tunnel.close()
            for holder, _ in dead.reservations.values():
                holder.cancel()
            self._loop.call_soon(self._report_load)  # now, a report that is half sent would overwrite it
        # ZMQ's descriptor is edge-triggered, and a send can consume the notification of an incoming message.
        self._loop.call_soon(self._receive)

    def start_background_task(self, work: Awaitable[None]) -> "asyncio.Task[None]":
        """`close` cancels the task. If it raises an exception, that is set on `failure`."""
        task = asyncio.ensure_future(work)
        self._background_tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        self._background_tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)

    async def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        while self._servers:
            self._servers.popitem()[1].tunnel.close()
        await cancel_all(self._background_tasks)

    # The engine's load, and its cache.

    def _on_use(self, server: _ApiServer, use: EngineUse) -> None:
        server.use = use
        self._engine.progress_count += use.progress
        self.has_served |= use.answers > 0
        self._prefill_tokens += use.prefill_tokens
        for blocks in use.prompts:
            self._engine.last_post = time.monotonic()
            self._remember_prompt(blocks)
        self._report_load()

    def _remember_prompt(self, blocks: list[bytes]) -> None:
        for name in reversed(blocks):  # so that a prompt's end is forgotten before its beginning
            if name not in self._recent_blocks:
                self._cached_hashes.add(name)
            self._recent_blocks[name] = None
            self._recent_blocks.move_to_end(name)
        while len(self._recent_blocks) > ASSUMED_CACHE_BLOCKS:
            self._cached_hashes.remove(self._recent_blocks.popitem(last=False)[0])

    def _report_load(self) -> None:
        step = Step([], self.load(), *self._cached_hashes.take_changes())
        for identity in list(self._servers):
            self._send(identity, step)

    # Reservations.

    async def _reserve(self, server: _ApiServer, reserve: Reserve, released: asyncio.Event) -> None:
        if name := reserve.adapter:
            await self._loras.sync(name)
            if name in self._loras.wanted.calls and not self._loras.is_loaded(name):
                problem = f"it could not load the adapter {name!r}"
                return self._send(server.identity, EngineAnswer(reserve.key, 0, problem.encode()))
        async with AsyncExitStack() as held:
            fields = {}
            if reserve.slots:
                slot = self._slots.assign(reserve.blocks, takes_one=reserve.slots == "one")
                fields = await held.enter_async_context(slot)
            self._send(server.identity, EngineAnswer(reserve.key, 200, msgspec.json.encode(fields)))
            await released.wait()
        return None

    # New weights.

    async def _change_weights(self, launcher: _ApiServer, order: LoadWeights) -> None:
        async with self._changing_weights:
            error = None
            if order.weights.id != self._weights:
                earlier, self._weights = self._weights, ""
                for identity in self._servers.keys() - {launcher.identity}:
                    self._send(identity, HasWeights(""))
                self._weights, error = await self._load_weights(order, earlier)
            for identity in list(self._servers):
                self._send(identity, HasWeights(self._weights, error))

    async def _load_weights(self, order: LoadWeights, earlier: str) -> tuple[str, str | None]:
        """The id of the weights that the engine has afterwards, and any error."""
        try:
            await asyncio.to_thread(check_files, self._cfg, order.folder or "", order.identity)
            problem, earlier = await self._engine.load_weights(order), ""
            await asyncio.to_thread(check_files, self._cfg, order.folder or "", order.identity)
        except StartupError as error:
            return earlier, str(error)
        while self._recent_blocks and not order.keeps_cache:
            self._cached_hashes.remove(self._recent_blocks.popitem()[0])
        return ("", problem) if problem else (order.weights.id, None)

    # Questions about the engine.

    async def _check_engine(self, server: _ApiServer, check: CheckEngine) -> None:
        """If the engine is down, this raises and so ends the rank.

        The API server then moves the request along with the rank's others, and counts no failed attempt.
        """
        await self._check_health()
        log.warning("%s", check.log_line)
        was_paused = bool(self._engine.pause_reasons)
        await self._engine.wait_until_pause_is_known()  # or the request might come straight back
        self._send(server.identity, EngineAnswer(check.key, 503 if was_paused else 200))

    async def _call(self, server: _ApiServer, call: EngineCall) -> None:
        answer = await self._engine.call(call, self._is_busy, self._cfg.drain_timeout)
        self._send(server.identity, answer)
