"""Runs a pool on a Ray cluster: reserves a bundle for each replica, and keeps a launcher on their nodes.

The head runs next to the Ray driver and has no ranks. Every rank runs on a worker node, so the pool survives
the loss of any Ray node that runs replicas.
"""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray._private.client_mode_hook import client_mode_wrap
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.errors import ConfigError, OperationError, StartupError, UserError
from fastdeploy_dp.host import paddle_has_gpu
from fastdeploy_dp.ipc.addresses import address_facing, family_of, join_address
from fastdeploy_dp.known_engines import AUTO_ENGINE, BUILTIN_ENGINE
from fastdeploy_dp.platforms.launcher_process import (
    STOP_TIMEOUT,
    LauncherProcess,
    read_tail,
    replica_log_path,
)
from fastdeploy_dp.platforms.pool_settings import PoolSettings, read_pool_settings
from fastdeploy_dp.platforms.ray_capacity import RayNode, ReplicaRequirements

CONNECT_TIMEOUT = 10.0
RELEASE_TIMEOUT = 10.0
CALL_TIMEOUT = 30.0
# After a node loss, a replica waits this many seconds for the others to be placed, so that those on the same
# node can share one launcher.
GROUPING_DELAY = 3.0
_POLL_INTERVAL = 0.2

log = logging.getLogger("fastdeploy_dp.pool")


class _SharedRayConnection:
    """A process has one Ray connection. The last pool to stop closes it, unless the caller opened it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pools = 0
        self._opened_by_us = False

    @contextmanager
    def use(self, address: str) -> Iterator[None]:
        try:
            with self._lock:
                self._pools += 1
                if not ray.is_initialized():
                    self._opened_by_us = True
                    _connect(address)
                elif address not in ("auto", "local", present := ray.get_runtime_context().gcs_address):
                    log.warning("using this process's connection to Ray at %s for %s", present, address)
            yield
        finally:
            with self._lock:
                self._pools -= 1
                if self._opened_by_us and not self._pools:
                    self._opened_by_us = False
                    ray.shutdown()


_connection = _SharedRayConnection()


def _connect(address: str) -> None:
    try:
        if address not in ("auto", "local"):
            # Fail fast on a wrong address, because `ray.init` would keep retrying for many minutes.
            socket.create_connection(_host_and_port(address), CONNECT_TIMEOUT).close()
        ray.init(address=address)
    except ConfigError:
        raise
    except Exception as error:
        raise StartupError(f"cannot connect to Ray at {address}: {error}; check ray_address") from None


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        return split_address(address.removeprefix("ray://"))
    except ValueError:
        raise ConfigError(f"ray_address: expected auto, local or HOST:PORT, got {address!r:.80}") from None


def _has_gpus() -> bool:
    return bool(ray.cluster_resources().get("GPU"))


def _live_nodes() -> list[RayNode]:
    # With Ray Client (ray://), this query must run as a task in the cluster. The wrapper sees to that.
    free = client_mode_wrap(available_resources_per_node)()
    return [
        RayNode(node["NodeID"], node["NodeManagerAddress"], free.get(node["NodeID"], {}))
        for node in ray.nodes()
        if node["Alive"]
    ]


def _own_address(nodes: list[RayNode]) -> str:
    """This machine's address as the nodes see it. Raises StartupError."""
    for node in sorted(nodes, key=lambda node: node.is_loopback):
        with suppress(OSError):
            return address_facing(node.ip, 9)
    raise StartupError("this machine has no route to any of Ray's nodes; run the program on one of them")


class PlacementGroups:
    """One bundle for each replica. Ray itself moves the bundles of a lost node."""

    def __init__(self, requirements: ReplicaRequirements, replicas: int) -> None:
        self.requirements = requirements
        self.replicas = replicas
        self._groups: list[Any] = []
        self._creating = threading.Lock()
        self._is_released = False
        # With STRICT_PACK, each replica gets its own group. A single group would put all on one node.
        self._per_group = 1 if requirements.strategy == "STRICT_PACK" else replicas

    def reserve(self, timeout: float) -> None:
        """Waits for the bundles, or raises StartupError saying what is missing. Always call `release`."""
        if self.requirements.capacity(nodes := _live_nodes()) < self.replicas:
            shortage = self.requirements.describe_shortage(self.replicas, nodes)
            log.warning("waiting up to %g s for Ray, since %s", timeout, shortage)
        # Use a thread, so that Ctrl-C cannot interrupt between creating a group and recording it.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._create_groups).result()
        pending = [group.ready() for group in self._groups]
        if ray.wait(pending, num_returns=len(pending), timeout=timeout)[1]:
            shortage = self.requirements.describe_shortage(self.replicas, self.release())
            raise StartupError(
                f"Ray could not place the pool in {timeout:g} s: {shortage}\n"
                "add or free nodes, lower replicas, tp_size or cpu_per_replica, or raise placement_timeout"
            )

    def bundle_of(self, replica: int) -> Any:
        """The `scheduling_strategy` that runs a task or an actor in this replica's bundle."""
        group, index = divmod(replica, self._per_group)
        return PlacementGroupSchedulingStrategy(self._groups[group], index)

    def release(self) -> list[RayNode]:
        """Removes the groups, and waits until Ray reports their resources as free for the next pool.

        Returns that report. A later one may show the groups again, since nodes report with a delay.
        """
        with self._creating:
            groups, self._groups, self._is_released = self._groups, [], True
        if not groups or not ray.is_initialized():
            return []  # Ray has removed the groups if the caller has disconnected
        for group in groups:
            ray.util.remove_placement_group(group)
        ids = tuple(group.id.hex() for group in groups)
        deadline = time.monotonic() + RELEASE_TIMEOUT
        while True:
            time.sleep(_POLL_INTERVAL)
            nodes = _live_nodes()
            is_held = any(name.endswith(ids) for node in nodes for name in node.free)
            if not is_held or time.monotonic() > deadline:
                return nodes

    def _create_groups(self) -> None:
        """After a Ctrl-C while its thread starts, nobody waits for this, so `release` may come first."""
        bundles = [self.requirements.needs] * self._per_group
        with self._creating:
            while not self._is_released and len(self._groups) < self.replicas // self._per_group:
                self._groups.append(ray.util.placement_group(bundles, self.requirements.strategy))


# The task and the actor that run in Ray's worker processes.


@dataclass(frozen=True)
class BundleAssignment:
    """The node and the GPUs that Ray has assigned to a replica's bundle."""

    node_id: str
    node_ip: str
    gpus: tuple[str, ...]


def read_assignment() -> BundleAssignment:
    """Runs as a task that requests all GPUs of a bundle. They stay reserved after the task ends."""
    gpus = tuple(sorted(map(str, ray.get_gpu_ids()), key=lambda gpu: (len(gpu), gpu)))  # Ray's order varies
    return BundleAssignment(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), gpus)


class LauncherActor:
    """The parent process of a worker node's launcher. The launcher dies when this actor does.

    Each call runs in its own thread, so that none blocks `stop`. Errors are returned instead of raised,
    because Ray would wrap a raised error in a traceback.
    """

    def __init__(self, cfg: Config, env: dict[str, str], node_id: str) -> None:
        self._node_id = node_id
        if os.environ.get("OMP_NUM_THREADS") == "1":
            # Ray sets this for the actor, which has no CPUs. The ranks must not inherit it.
            del os.environ["OMP_NUM_THREADS"]
        self._launcher = LauncherProcess(cfg, on_output=lambda line: None, env=env)

    def start(self) -> str | UserError:
        """Starts the launcher, and returns its log folder once it serves."""
        if ray.get_runtime_context().get_node_id() != self._node_id:
            return StartupError("the node was lost while its launcher started")
        try:
            return str(self._launcher.start().log_dir)
        except UserError as error:
            return error

    def wait(self) -> UserError:
        self._launcher.wait()
        return self._launcher.failure()

    def stop(self) -> None:
        self._launcher.stop(drain=False)

    def read_tail(self, path: str, lines: int) -> str:
        return read_tail(path, lines)


# The driver's side.


@dataclass(frozen=True)
class ReplicaLocation:
    node_ip: str = ""
    log_path: str = ""
    node_id: str | None = None  # Ray's id of the node
    last_launcher_error: str | None = None  # why its launcher was last lost


@dataclass
class _NodeLauncher:
    actor: Any
    replicas: tuple[int, ...]
    node: BundleAssignment
    call: Any  # the actor call in progress: `start` at first, and `wait` once it serves
    serving: bool = False


@dataclass
class _PendingReplica:
    """A replica that is waiting for a launcher."""

    not_before: float = 0.0  # the end of its restart backoff
    call: Any = None  # a `read_assignment` task, which Ray runs once the bundle has a node
    assignment: BundleAssignment | None = None
    assigned_at: float = 0.0


class RayLaunchers:
    """Starts the launchers, and replaces those that are lost. One background thread makes all changes.

    Until every replica has served once, any failure fails the pool's start.
    """

    def __init__(self, placement: PlacementGroups, cfg: Config, env: dict[str, str], timeout: float) -> None:
        self.locations = [ReplicaLocation()] * placement.replicas
        self._placement = placement
        self._cfg = cfg
        self._env = env
        self._timeout = timeout
        self._launchers: list[_NodeLauncher] = []
        self._pending = {replica: _PendingReplica() for replica in range(placement.replicas)}
        self._consecutive_failures = [0] * placement.replicas
        self._started: Future[None] = Future()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ray launchers", daemon=True)
        gpus = placement.requirements.needs.get("GPU", 0)
        self._read_assignment = ray.remote(num_cpus=0, num_gpus=gpus, max_calls=0)(read_assignment)
        self._actor = ray.remote(num_cpus=0, max_concurrency=8)(LauncherActor)

    def start(self) -> None:
        self._thread.start()

    def wait_serving(self, timeout: float) -> bool:
        """Returns whether all replicas serve. Raises StartupError or ConfigError if one failed to start."""
        if done := bool(wait([self._started], timeout).done):
            self._started.result()
        return done

    def stop(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(CALL_TIMEOUT)
        launchers, self._launchers = self._launchers, []
        if not launchers or not ray.is_initialized():
            return
        try:
            stops = [launcher.actor.stop.remote() for launcher in launchers]
            ray.wait(stops, num_returns=len(stops), timeout=STOP_TIMEOUT)
        finally:
            for launcher in launchers:
                ray.kill(launcher.actor)

    def read_tail(self, replica: int, path: str, lines: int) -> str | None:
        """Reads a log on the replica's node. None if the replica has no launcher. Raises OperationError."""
        for launcher in list(self._launchers):
            if replica in launcher.replicas and launcher.serving and ray.is_initialized():
                try:
                    return str(ray.get(launcher.actor.read_tail.remote(path, lines), timeout=CALL_TIMEOUT))
                except RayError as error:
                    raise OperationError(
                        f"cannot read {path} on {_node_name(launcher.node)}: {error}"
                    ) from None
        return None

    def _run(self) -> None:
        deadline = time.monotonic() + max(self._timeout, CALL_TIMEOUT)
        try:
            while not self._closing.is_set():
                # Without a connection, any other Ray call would start a new cluster on this machine.
                if not ray.is_initialized():
                    raise StartupError("Ray was shut down while the pool was running; stop the pool first")
                self._step()
                if self._pending and not self._started.done() and time.monotonic() > deadline:
                    raise StartupError("Ray placed the pool but started no worker for it; see Ray's logs")
                self._closing.wait(_POLL_INTERVAL)
        except Exception as error:
            if not self._started.done():
                self._started.set_exception(error)
            elif not self._closing.is_set():
                log.error("the pool can no longer replace lost replicas: %s", error)

    def _step(self) -> None:
        for launcher in list(self._launchers):
            self._poll_launcher(launcher)
        for replica, pending in list(self._pending.items()):
            self._poll_assignment(replica, pending)
        self._launch_pending()
        if not self._started.done() and not self._pending and all(each.serving for each in self._launchers):
            self._started.set_result(None)

    def _poll_launcher(self, launcher: _NodeLauncher) -> None:
        result = _result_if_done(launcher.call)
        if isinstance(result, UserError):
            ray.kill(launcher.actor)
            self._launchers.remove(launcher)
            self._requeue(launcher.replicas, type(result)(f"on {_node_name(launcher.node)}: {result}"))
        elif result is not None:
            launcher.serving, launcher.call = True, launcher.actor.wait.remote()
            log.info("replicas %s serve on %s", list(launcher.replicas), _node_name(launcher.node))
            for replica in launcher.replicas:
                self._consecutive_failures[replica] = 0
                self._update_location(replica, log_path=replica_log_path(replica, result))

    def _poll_assignment(self, replica: int, pending: _PendingReplica) -> None:
        if pending.assignment or time.monotonic() < pending.not_before:
            return
        if pending.call is None:
            bundle = self._placement.bundle_of(replica)
            pending.call = self._read_assignment.options(scheduling_strategy=bundle).remote()
        elif isinstance(result := _result_if_done(pending.call), UserError):
            self._requeue((replica,), result)
        elif result:
            pending.assignment, pending.assigned_at = result, time.monotonic()

    def _launch_pending(self) -> None:
        """Starts one launcher per node for the pending replicas whose bundles Ray has placed."""
        assignments = {replica: v.assignment for replica, v in sorted(self._pending.items()) if v.assignment}
        if len(assignments) < len(self._pending):
            first = min((self._pending[replica].assigned_at for replica in assignments), default=0)
            if not self._started.done() or time.monotonic() < first + GROUPING_DELAY:
                return
        for node_id in {each.node_id for each in assignments.values()}:
            self._launch({replica: each for replica, each in assignments.items() if each.node_id == node_id})

    def _launch(self, assignments: dict[int, BundleAssignment]) -> None:
        replicas = tuple(assignments)
        node, logs = assignments[replicas[0]], self._cfg.log_dir
        cfg = replace(self._cfg, own_ranks=replicas, log_dir=logs and f"{logs}/node-{node.node_id[:8]}")
        # The plan slices this list in order, so each rank gets its own bundle's devices.
        gpus = ",".join(gpu for assignment in assignments.values() for gpu in assignment.gpus)
        placed = self._actor.options(scheduling_strategy=self._placement.bundle_of(replicas[0]))
        actor = placed.remote(cfg, {**self._env, "CUDA_VISIBLE_DEVICES": gpus}, node.node_id)
        self._launchers.append(_NodeLauncher(actor, replicas, node, actor.start.remote()))
        for replica in replicas:
            del self._pending[replica]
            self._update_location(replica, node_id=node.node_id, node_ip=node.node_ip)

    def _requeue(self, replicas: tuple[int, ...], cause: UserError) -> None:
        """Makes replicas pending again, with exponential backoff. During the first start, raises `cause`."""
        if not self._started.done():
            raise cause
        log.warning("placing replicas %s again: %s", list(replicas), cause)
        for replica in replicas:
            pause = min(2 ** min(self._consecutive_failures[replica], 16) - 1, self._cfg.retry_interval)
            self._consecutive_failures[replica] += 1
            self._pending[replica] = _PendingReplica(time.monotonic() + pause)
            self._update_location(replica, last_launcher_error=str(cause))

    def _update_location(self, replica: int, **changes: Any) -> None:
        self.locations[replica] = replace(self.locations[replica], **changes)


def _result_if_done(call: Any) -> Any:
    """The result of a Ray call, or None while it runs. A Ray failure is returned as a StartupError."""
    if not ray.wait([call], timeout=0)[0]:
        return None
    try:
        return ray.get(call, timeout=CALL_TIMEOUT)
    except RayError as error:
        if "No module named" in str(error):
            return StartupError(f"install fastdeploy-dp in the environment of Ray's workers: {error}")
        return StartupError(f"Ray lost the worker or its node: {error}")


def _node_name(node: BundleAssignment) -> str:
    return f"node {node.node_id[:8]} at {node.node_ip}"


def start_on_ray(settings: PoolSettings, address: str, resources: ExitStack) -> tuple[Config, RayLaunchers]:
    """Reserves resources and begins to start the worker nodes. Returns the head's Config, and those nodes."""
    resources.enter_context(_connection.use(address))
    if settings.arguments.get("engine", AUTO_ENGINE) == AUTO_ENGINE and settings.cfg.device == "auto":
        settings = read_pool_settings(settings.arguments, ray_has_gpus=_has_gpus())
    cfg, nodes = settings.cfg, _live_nodes()
    device = _device(cfg)
    needs = {
        "CPU": settings.cores_per_replica(device),
        **({"GPU": cfg.tp * cfg.pp} if device == "gpu" else {}),
    }
    requirements = ReplicaRequirements(needs, settings.placement_strategy)
    # Ask for at least one replica even if none fits: an autoscaler may add a node, and otherwise the error
    # says what is missing.
    replicas = min(max(requirements.capacity(nodes), 1), MAX_RANKS) if cfg.dp == "auto" else cfg.dp
    rank_ports = settings.rank_ports(replicas)

    placement = PlacementGroups(requirements, replicas)
    resources.callback(placement.release)
    placement.reserve(settings.placement_timeout)

    own_address = cfg.advertise_host or _own_address(nodes)
    secret = cfg.cluster_secret or secrets.token_hex(32)
    head = resources.enter_context(_reserved_address(own_address))
    cfg = replace(cfg, dp=replicas, head=head, cluster_secret=secret)
    head_only: dict[str, Any] = dict.fromkeys(("advertise_host", "api_key", "probe_port"))
    worker_cfg = replace(cfg, device=device, node_rank=1, head_timeout=0, **head_only)
    launchers = RayLaunchers(placement, worker_cfg, settings.env, settings.placement_timeout)
    resources.callback(launchers.stop)
    launchers.start()
    host = _api_host(settings, own_address, nodes)
    return replace(cfg, device="cpu", own_ranks=(), rank_ports=rank_ports, host=host), launchers


def _device(cfg: Config) -> str:
    """Resolves `auto` here, so that a launcher to which Ray gave no GPU does not look for one."""
    if cfg.device != "auto":
        return cfg.device
    if not _has_gpus():
        return "cpu"
    if cfg.engine == BUILTIN_ENGINE and not paddle_has_gpu():
        log.warning("running on CPUs, since the cluster's GPUs need the paddlepaddle-gpu build")
        return "cpu"
    return "gpu"


def _api_host(settings: PoolSettings, own_address: str, nodes: list[RayNode]) -> str:
    """Exposes the API to other machines only if it has a key, or if the caller chose `host`."""
    if settings.host_given:
        return settings.cfg.host
    if settings.cfg.api_key:
        return own_address
    if any(node.ip != own_address and not node.is_loopback for node in nodes):
        log.warning("the pool's URLs work on this machine only; give api_key to open them to Ray's nodes")
    return settings.cfg.host


@contextmanager
def _reserved_address(host: str) -> Iterator[str]:
    """A port for the head, which the kernel gives to no other program, such as a Ray worker that starts.

    The head can bind it too, because this socket has SO_REUSEADDR and does not listen.
    """
    with socket.socket(family_of(host)) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((host, 0))
        except OSError as error:
            raise StartupError(f"cannot listen at {host}: {error}; check advertise_host") from None
        yield join_address(host, holder.getsockname()[1])
