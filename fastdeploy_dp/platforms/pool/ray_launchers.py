"""Keeps a launcher running on each node that holds bundles, for as long as the pool is open."""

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
from fastdeploy_dp.platforms.pool.ray_placement import Placement
from fastdeploy_dp.platforms.pool.ray_worker import Grant, LauncherActor, read_grant
from fastdeploy_dp.platforms.pool.replica import Whereabouts, log_of

CALL_TIMEOUT = 30.0
GATHER_SECONDS = 3.0  # that a replica which has moved waits for others, to share a launcher with them
_TICK = 0.2

log = logging.getLogger("fastdeploy_dp.pool")


@dataclass
class _Launcher:
    actor: Any
    replicas: tuple[int, ...]
    node: Grant
    call: Any  # `start`, and when that has returned, `wait`
    serving: bool = False


@dataclass
class _Vacancy:
    """A replica that has no launcher."""

    not_before: float = 0.0
    call: Any = None  # `read_grant`, which Ray runs when the bundle has a node
    grant: Grant | None = None
    granted_at: float = 0.0


class Launchers:
    """One thread makes all changes. Until every replica has served once, any failure is final."""

    def __init__(self, placement: Placement, cfg: Config, env: dict[str, str], timeout: float) -> None:
        self.whereabouts = [Whereabouts()] * placement.replicas
        self._placement = placement
        self._cfg = cfg
        self._env = env
        self._timeout = timeout
        self._launchers: list[_Launcher] = []
        self._vacancies = {replica: _Vacancy() for replica in range(placement.replicas)}
        self._failures = [0] * placement.replicas  # in a row
        self._started: Future[None] = Future()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ray launchers", daemon=True)
        gpus = placement.demand.needs.get("GPU", 0)
        self._read_grant = ray.remote(num_cpus=0, num_gpus=gpus, max_calls=0)(read_grant)
        self._actor = ray.remote(num_cpus=0, max_concurrency=8)(LauncherActor)

    def start(self) -> None:
        self._thread.start()

    def wait_serving(self, timeout: float) -> bool:
        """Whether all have started. Raises StartupError or ConfigError if one could not."""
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
        """None if the replica has no launcher now. Raises OperationError."""
        for launcher in list(self._launchers):
            if replica in launcher.replicas and launcher.serving and ray.is_initialized():
                try:
                    return str(ray.get(launcher.actor.read_tail.remote(path, lines), timeout=CALL_TIMEOUT))
                except RayError as error:
                    raise OperationError(f"cannot read {path} on {_name(launcher.node)}: {error}") from None
        return None

    def _run(self) -> None:
        deadline = time.monotonic() + max(self._timeout, CALL_TIMEOUT)
        try:
            while not self._closing.is_set():
                # Any other call would start a new cluster on this machine.
                if not ray.is_initialized():
                    raise StartupError("Ray was shut down under the pool; leave the pool first")
                self._step()
                if self._vacancies and not self._started.done() and time.monotonic() > deadline:
                    raise StartupError("Ray placed the pool but started no worker for it; see Ray's logs")
                self._closing.wait(_TICK)
        except Exception as error:
            if not self._started.done():
                self._started.set_exception(error)
            elif not self._closing.is_set():
                log.error("lost replicas will no longer be placed again: %s", error)

    def _step(self) -> None:
        for launcher in list(self._launchers):
            self._follow(launcher)
        for replica, vacancy in list(self._vacancies.items()):
            self._locate(replica, vacancy)
        self._fill_vacancies()
        if not self._started.done() and not self._vacancies and all(each.serving for each in self._launchers):
            self._started.set_result(None)

    def _follow(self, launcher: _Launcher) -> None:
        outcome = _outcome(launcher.call)
        if isinstance(outcome, UserError):
            ray.kill(launcher.actor)
            self._launchers.remove(launcher)
            self._vacate(launcher.replicas, type(outcome)(f"on {_name(launcher.node)}: {outcome}"))
        elif outcome is not None:
            launcher.serving, launcher.call = True, launcher.actor.wait.remote()
            log.info("replicas %s serve on %s", list(launcher.replicas), _name(launcher.node))
            for replica in launcher.replicas:
                self._failures[replica] = 0
                self._note(replica, log_path=log_of(replica, outcome))

    def _locate(self, replica: int, vacancy: _Vacancy) -> None:
        if vacancy.grant or time.monotonic() < vacancy.not_before:
            return
        if vacancy.call is None:
            bundle = self._placement.bundle_of(replica)
            vacancy.call = self._read_grant.options(scheduling_strategy=bundle).remote()
        elif isinstance(outcome := _outcome(vacancy.call), UserError):
            self._vacate((replica,), outcome)
        elif outcome:
            vacancy.grant, vacancy.granted_at = outcome, time.monotonic()

    def _fill_vacancies(self) -> None:
        grants = {replica: v.grant for replica, v in sorted(self._vacancies.items()) if v.grant}
        if len(grants) < len(self._vacancies):
            first = min((self._vacancies[replica].granted_at for replica in grants), default=0)
            if not self._started.done() or time.monotonic() < first + GATHER_SECONDS:
                return
        for node_id in {grant.node_id for grant in grants.values()}:
            self._launch({replica: grant for replica, grant in grants.items() if grant.node_id == node_id})

    def _launch(self, grants: dict[int, Grant]) -> None:
        replicas = tuple(grants)
        node, logs = grants[replicas[0]], self._cfg.log_dir
        cfg = replace(self._cfg, own_ranks=replicas, log_dir=logs and f"{logs}/node-{node.node_id[:8]}")
        # The plan slices this list in order, so each rank gets its own bundle's devices.
        gpus = ",".join(gpu for grant in grants.values() for gpu in grant.gpus)
        placed = self._actor.options(scheduling_strategy=self._placement.bundle_of(replicas[0]))
        actor = placed.remote(cfg, {**self._env, "CUDA_VISIBLE_DEVICES": gpus}, node.node_id)
        self._launchers.append(_Launcher(actor, replicas, node, actor.start.remote()))
        for replica in replicas:
            del self._vacancies[replica]
            self._note(replica, node_id=node.node_id, node_ip=node.node_ip)

    def _vacate(self, replicas: tuple[int, ...], cause: UserError) -> None:
        if not self._started.done():
            raise cause
        log.warning("placing replicas %s again: %s", list(replicas), cause)
        for replica in replicas:
            pause = min(2 ** min(self._failures[replica], 16) - 1, self._cfg.retry_interval)
            self._failures[replica] += 1
            self._vacancies[replica] = _Vacancy(time.monotonic() + pause)
            self._note(replica, last_loss=str(cause))

    def _note(self, replica: int, **changes: Any) -> None:
        self.whereabouts[replica] = replace(self.whereabouts[replica], **changes)


def _outcome(call: Any) -> Any:
    """None while the call is running."""
    if not ray.wait([call], timeout=0)[0]:
        return None
    try:
        return ray.get(call, timeout=CALL_TIMEOUT)
    except RayError as error:
        if "No module named" in str(error):
            return StartupError(f"install fastdeploy-dp in the environment of Ray's workers: {error}")
        return StartupError(f"Ray lost the worker or its node: {error}")


def _name(node: Grant) -> str:
    return f"node {node.node_id[:8]} at {node.node_ip}"
