"""A rank that runs the built-in engine in its own process."""

import itertools
import os
import secrets
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import zmq

from fastdeploy_dp.cache.manager_handle import CacheManagerHandle
from fastdeploy_dp.cache.messages import ManagerSetup, TransferError
from fastdeploy_dp.cache.shared_pool import SharedPool
from fastdeploy_dp.cache.splitwise import SplitwiseReceiver
from fastdeploy_dp.cache.store import KvStore, KvWeights
from fastdeploy_dp.cache.tiers import CacheTiers
from fastdeploy_dp.checkpoint.model_spec import ModelSpec, files_fingerprint, read_spec
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.errors import ConfigError, UserError
from fastdeploy_dp.experts.placement import share_of, spread_experts
from fastdeploy_dp.ipc.addresses import family_of
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.ipc.control import Announcement, RankHeartbeat, idle_heartbeat_interval
from fastdeploy_dp.ipc.experts import ExpertShare
from fastdeploy_dp.ipc.kv_file import create_kv_file
from fastdeploy_dp.ipc.messages import (
    Abort,
    CheckTransfer,
    FromRank,
    Generate,
    Greeting,
    KvPeer,
    Load,
    Output,
    Refusal,
    Step,
    ToRank,
    TransferChecked,
)
from fastdeploy_dp.ipc.sockets import ZmqContext, bound_address, tcp_address
from fastdeploy_dp.ipc.weights import HasWeights, LoadWeights, update_of
from fastdeploy_dp.service.rank import Rank, RouterSocket, check_files

if TYPE_CHECKING:
    from fastdeploy_dp.engine.engine import Engine
    from fastdeploy_dp.service.rank_experts import RankExperts

HEARTBEAT_INTERVAL = 0.1
IDLE_WAIT = 0.2
LOAD_INTERVAL = 0.1
MAX_MESSAGES_PER_STEP = 4096


class _Stopping(Exception):
    """Ends a step that waits for other ranks."""


class BuiltinRank(Rank):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._intake: BuiltinIntake | None = None  # None until the rank takes requests
        self._next_heartbeat = self._next_repeat = 0.0
        self._last_heartbeat: RankHeartbeat | None = None
        self._has_served = False
        self._experts: RankExperts | None = None  # only with expert parallelism
        self._serves_experts = False
        self._stopping = threading.Event()

    def start_engine(self) -> None:
        model = Path(self.cfg.model).resolve()
        check_files(self.cfg, str(model), self.spec.identity)
        spec = read_spec(model)
        if experts := spread_experts(self.cfg, self.plan, spec, self.spec.identity):
            self._start_with_peers(model, share_of(experts, self.plan), spec)
        else:
            self._engine = self._load_engine(model)
        self._enter_phase("generating a warm-up token")
        self._engine.warm_up()

    def _start_with_peers(self, model: Path, share: ExpertShare, spec: ModelSpec) -> None:
        """It answers calls before it is ready itself, since no rank can warm up without the others."""
        from fastdeploy_dp.service.rank_experts import RankExperts

        if not self.launcher:
            raise ConfigError(
                "ranks that share experts need a launcher; start them with `fastdeploy-dp serve`"
            )
        self._experts = experts = RankExperts(self.cfg, self.plan, share, self._on_expert_progress)
        self._engine = self._load_engine(model)
        compute = self._engine.expert_outputs
        self.report(experts.open(compute, spec, self._socket_prefix, self.launcher, self.resources))
        self._serves_experts = True
        self._enter_phase("waiting for the other ranks' experts")
        experts.wait_for_peers()
        self._next_heartbeat = 0.0
        self._send_heartbeat()  # the last one may have said that it lacks experts

    def _load_engine(self, model: Path) -> "Engine":
        _confine_to_devices(self.plan)
        self._enter_phase("importing the engine")
        from fastdeploy_dp.engine.engine import Engine

        self._store = self._open_store(model)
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
            store=self._store,
        )

    def _open_store(self, model: Path) -> KvStore:
        spec, descriptor = self.spec, self.spec.kv_file
        if descriptor is None:
            self.resources.callback(os.close, descriptor := create_kv_file())
        weights = _kv_weights(spec.identity or spec.model_version, spec.weights, model)
        number_format = f"{self.cfg.quantization or 'unquantized'} weights, blocks of {BLOCK_SIZE} tokens"
        host_size = (self.cfg.host_cache_tokens or 0) // BLOCK_SIZE
        return KvStore(descriptor, self.plan.local_rank, self.plan.model, number_format, weights, host_size)

    def _load_weights(self, order: LoadWeights) -> str | None:
        """Returns the error, if it still has the earlier weights."""
        assert order.folder, "a trainer cannot send weights to this engine"
        try:
            check_files(self.cfg, order.folder, order.identity)
            weights = _kv_weights(order.identity, order.weights.id, Path(order.folder))
            self._engine.load_weights(Path(order.folder))
        except UserError as error:
            if self.plan.device == "gpu":
                raise
            return str(error)
        check_files(self.cfg, order.folder, order.identity)
        if not order.keeps_cache:
            self._engine.clear_cache()
        self._store.change_weights(weights)
        return None

    def _prepare_intake(self, router: RouterSocket, zmq_context: ZmqContext) -> Announcement:
        plan, engine, version = self.plan, self._engine, self.spec.model_version
        kv_peer = self._start_transfers(zmq_context)
        self._intake = BuiltinIntake(engine, router, self._experts, self.spec.weights, self._load_weights)
        return Announcement(
            plan.role,
            plan.node_id,
            router.address,
            version,
            engine.max_model_len,
            engine.kv_blocks,
            kv_peer,
            max_sequences=engine.max_seqs,
            kv_tokens=engine.kv_blocks * BLOCK_SIZE + (self.cfg.host_cache_tokens or 0),
        )

    def _start_transfers(self, zmq_context: ZmqContext) -> KvPeer:
        """Starts the cache manager and the splitwise receiver. Returns what peers need to fetch KV."""
        cfg, plan, store, pool = self.cfg, self.plan, self._store, self._engine.pool
        assert isinstance(pool, SharedPool)
        token, host = secrets.token_hex(16), cfg.advertise_host or "127.0.0.1"
        requested = {name.replace("rdma", "tcp") for name in cfg.cache_transfer_protocol}
        protocols = tuple(sorted(requested)) or ("ipc", "tcp")
        # On a single host, KV moves through shared memory. Open a TCP port there only if the user asks.
        data = data_address = None
        if "tcp" in protocols and (cfg.head or plan.rdma_comm_ports or "ipc" not in protocols):
            port = plan.rdma_comm_ports[0] if plan.rdma_comm_ports else 0
            data = self.resources.enter_context(socket.create_server((host, port), family=family_of(host)))
            data.setblocking(False)
            data_address = tcp_address(host, data.getsockname()[1])
        commands = self.resources.enter_context(socket.socket(socket.AF_UNIX))
        Path(f"{self._socket_prefix}.cache").unlink(missing_ok=True)
        commands.bind(f"{self._socket_prefix}.cache")
        commands.listen()
        setup = ManagerSetup(
            incarnation=0,
            memory_fd=store.file.descriptor,
            commands_fd=commands.fileno(),
            data_fd=data.fileno() if data else None,
            data_address=data_address,
            token=token,
            secret=cfg.cluster_secret,
        )
        manager = CacheManagerHandle(setup, commands)
        self.resources.callback(manager.close)
        on_tcp = cfg.head or plan.pd_comm_port
        claims = zmq_context.bind(
            zmq.REP, tcp_address(host, plan.pd_comm_port) if on_tcp else f"ipc://{self._socket_prefix}.pd"
        )
        peer = KvPeer(
            token=token,
            store=store.file.name,
            protocols=protocols,
            receiver_address=bound_address(claims),
            data_address=data_address,
            memory_path=f"/proc/{os.getpid()}/fd/{store.file.descriptor}",
            shares_cache=pool.staging.is_zero_copy or bool(store.host_size),
        )
        receiver = SplitwiseReceiver(zmq_context, claims, peer, store, manager)
        self._engine.tiers = tiers = CacheTiers(pool, manager, receiver)
        self.resources.callback(tiers.threads.close)
        return peer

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
            if self._store.was_reset:
                engine.clear_cache()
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
                self.report(heartbeat)


def _kv_weights(identity: str, weights: str, folder: Path) -> KvWeights:
    """Without the rest of the model's version, so that a restart with other limits keeps the cache."""
    return KvWeights(f"{identity}@{update_of(weights)}", files_fingerprint(folder))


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


class BuiltinIntake:
    """Passes requests from the rank's socket to the engine, and sends the engine's outputs back.

    Each API server (a "peer") numbers its own requests, so two of them can use the same key. The intake
    therefore gives every request a new key for the engine, and translates it back in the outputs.
    """

    def __init__(
        self,
        engine: "Engine",
        router: RouterSocket,
        experts: "RankExperts | None",
        weights: str,
        load_weights: Callable[[LoadWeights], str | None],
    ) -> None:
        self._experts = experts
        self._weights, self._load_weights = weights, load_weights
        self._engine = engine
        self._socket = router
        self._new_engine_keys = itertools.count()
        self._engine_keys: dict[bytes, dict[int, int]] = {}  # by peer, then by the peer's key
        self._owners: dict[int, tuple[bytes, int]] = {}  # by engine key: the peer and the peer's key
        self._reported_load = Load()
        self._next_report = 0.0

    def load(self) -> Load:
        rows = self._experts.rows_computed() if self._experts else ()
        return msgspec.structs.replace(self._engine.load(), expert_rows=rows)

    def wait(self, seconds: float) -> None:
        """Returns early when a message or an expert call arrives, or a KV transfer ends."""
        wakeups = [self._engine.tiers.threads.wakeup] if self._engine.tiers else []
        calls = self._experts.exchange.wakeups if self._experts else []
        zmq.select([self._socket.raw, *wakeups, *calls], [], [], seconds)

    def receive(self) -> None:
        """Handles the messages that have arrived, without waiting for more."""
        for _ in range(MAX_MESSAGES_PER_STEP):
            if not (received := self._socket.receive()):
                return
            peer, message = received
            if message is None:  # the API server has just connected
                self._engine_keys.setdefault(peer, {})
                stored = self._engine.pool.cached_hashes.reported()
                self._send(peer, Greeting(self.load(), stored, weights=self._weights))
            else:
                self._handle(peer, message)

    def _handle(self, peer: bytes, message: ToRank) -> None:
        engine_keys = self._engine_keys.setdefault(peer, {})
        if isinstance(message, Generate):
            self._add(peer, message)
        elif isinstance(message, Abort):
            self._abort(engine_keys.pop(message.key, None))
        elif isinstance(message, CheckTransfer) and self._engine.tiers:
            self._engine.tiers.check_peer(
                message.source, partial(self._on_transfer_checked, peer, message.source.token)
            )
        elif isinstance(message, LoadWeights):
            self._change_weights(peer, message)

    def _change_weights(self, launcher: bytes, order: LoadWeights) -> None:
        error = None
        if order.weights.id != self._weights:
            for peer in [peer for peer in self._engine_keys if peer != launcher]:
                self._send(peer, HasWeights(""))
            for engine_keys in self._engine_keys.values():
                while engine_keys:
                    self._abort(engine_keys.popitem()[1])
            if not (error := self._load_weights(order)):
                self._weights = order.weights.id
        for peer in list(self._engine_keys):
            self._send(peer, HasWeights(self._weights, error))

    def _on_transfer_checked(self, peer: bytes, token: str, outcome: str | TransferError) -> None:
        self._send(peer, TransferChecked(token, isinstance(outcome, str), str(outcome)))

    def _add(self, peer: bytes, request: Generate) -> None:
        engine_key = next(self._new_engine_keys)
        try:
            self._engine.add(engine_key, request)
        except ValueError as error:
            self._send(peer, Refusal(request.key, str(error)))
        else:
            self._engine_keys[peer][request.key] = engine_key
            self._owners[engine_key] = peer, request.key

    def _abort(self, engine_key: int | None) -> None:
        if engine_key is not None:
            del self._owners[engine_key]
            self._engine.abort(engine_key)

    def deliver(self, outputs: list[Output]) -> None:
        """Sends each API server its outputs in one message. When due, all get the load and cache changes."""
        batches: defaultdict[bytes, list[Output]] = defaultdict(list)
        for output in outputs:
            engine_key = output.key
            peer, output.key = self._owners[engine_key]
            batches[peer].append(output)
            if output.finish:
                del self._owners[engine_key], self._engine_keys[peer][output.key]
        load, now = self.load(), time.monotonic()
        stored, dropped = self._engine.pool.cached_hashes.take_changes()
        # While requests are open, report even an unchanged load: a failed send reveals a dead API server.
        due = now >= self._next_report if self._owners else load != self._reported_load
        due = due or bool(stored or dropped)
        if due:
            self._reported_load, self._next_report = load, now + LOAD_INTERVAL
        for peer in list(self._engine_keys if due else batches):
            self._send(peer, Step(batches[peer], load, stored, dropped))

    def _send(self, peer: bytes, message: FromRank) -> None:
        """If the API server is dead, aborts its requests."""
        if not self._socket.send(peer, message):
            for engine_key in self._engine_keys.pop(peer, {}).values():
                self._abort(engine_key)
