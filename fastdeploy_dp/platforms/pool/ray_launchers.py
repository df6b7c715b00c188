"""Keeps a worker node's launcher running on each Ray node that holds a bundle, until the pool stops."""

import logging
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import OperationError, StartupError, UserError
from fastdeploy_dp.platforms.launcher_process import STOP_TIMEOUT
from fastdeploy_dp.platforms.pool.ray_cluster import PlacementGroups
from fastdeploy_dp.platforms.pool.ray_worker import BundleAssignment, LauncherActor, read_assignment
from fastdeploy_dp.platforms.pool.replica import ReplicaLocation, replica_log_path

CALL_TIMEOUT = 30.0
# After a node loss, a replica waits this many seconds for the others to be placed, so that those on the same
# node can share one launcher.
GROUPING_DELAY = 3.0
_POLL_INTERVAL = 0.2

log = logging.getLogger("fastdeploy_dp.pool")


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
