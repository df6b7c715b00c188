"""`ServerPool`: runs a model's replicas for the duration of a `with` block, locally or on Ray."""

import atexit
import logging
import os
import time
import urllib.parse
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from fastdeploy_dp.client.api import ApiClient, RequestOutcome
from fastdeploy_dp.client.concurrency import run_blocking
from fastdeploy_dp.config.plan import choose_devices, make_plan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.errors import ConfigError, OperationError, StartupError
from fastdeploy_dp.host import survey
from fastdeploy_dp.ipc.addresses import base_url
from fastdeploy_dp.platforms.launcher_process import LauncherProcess, read_tail, replica_log_path
from fastdeploy_dp.platforms.pool_settings import PoolSettings, read_pool_settings

if TYPE_CHECKING:
    from fastdeploy_dp.platforms.ray_pool import RayLaunchers

EXIT_TIMEOUT = 5.0  # seconds to wait for the launcher's exit after its API has stopped answering
_POLL_INTERVAL = 0.1

log = logging.getLogger("fastdeploy_dp.pool")

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Endpoint:
    """One replica's address. `base_url` and `port` never change.

    `node_ip`, `ray_node_id` and `log_path` say where the replica runs now, or where it last ran.
    """

    replica_id: int
    base_url: str
    node_ip: str
    port: int
    model_name: str
    log_path: str
    ray_node_id: str | None


@dataclass(frozen=True)
class _StartedPool:
    """The processes and addresses of a pool that has started."""

    head: LauncherProcess
    on_ray: "RayLaunchers | None"
    host: str
    port: int
    replica_ports: list[int]
    model: str


class ServerPool:
    """Replicas of one model behind one endpoint. They stop when the block or this process ends.

    docs/platforms.md describes the arguments. Other keywords are passed to `Config`. Raises ConfigError
    for a bad argument.
    """

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        served_model_name: str | None = None,
        replicas: int | Literal["auto"] = "auto",
        tp_size: int = 1,
        cpu_per_replica: float = 1,
        engine: str = "auto",
        engine_bin: StrPath | None = None,
        engine_args: Sequence[str] | str = (),
        env: Mapping[str, str] | None = None,
        allowed_local_media_path: StrPath | None = None,
        host: str | None = None,
        base_port: int | None = None,
        api_key: str | None = None,
        log_dir: StrPath | None = None,
        ray_address: str | None = None,
        placement_strategy: str = "STRICT_PACK",
        placement_timeout: float = 60.0,
        **settings: Any,
    ) -> None:
        named = {name: value for name, value in locals().items() if name not in ("self", "settings")}
        self._settings = read_pool_settings({**named, **settings})
        self._resources: ExitStack | None = None
        self._last_start: _StartedPool | None = None
        self._owner = os.getpid()

    def __enter__(self) -> "ServerPool":
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop(drain=kind is None)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ServerPool cannot be pickled; pass its base_url, model and api_key instead")

    def start(self) -> "ServerPool":
        """Returns once every replica serves. On StartupError or ConfigError, nothing is left running."""
        if self._resources:
            raise OperationError("the pool is running already")
        self._resources, self._last_start, self._owner = ExitStack(), None, os.getpid()
        try:
            self._last_start = self._start(self._resources)
        except BaseException:
            self.stop(drain=False)
            raise
        atexit.register(self._stop_at_exit)  # registered after Ray's handler, so it runs first
        return self

    def stop(self, drain: bool = True) -> None:
        """Returns once all processes have exited. With `drain`, open requests get `drain_timeout` first."""
        if not self._resources or os.getpid() != self._owner:
            return  # not running, or we are a fork of the owner and must not stop its pool
        with self._resources:
            self._resources = None
            atexit.unregister(self._stop_at_exit)
            if self._last_start and drain:
                self._last_start.head.stop()

    @property
    def base_url(self) -> str:
        """The URL that balances requests over all replicas. It ends in /v1."""
        return self._url(self._started.port)

    @property
    def base_urls(self) -> list[str]:
        """One URL per replica. While a replica is down, the others answer at its URL."""
        return [self._url(port) for port in self._started.replica_ports]

    @property
    def model(self) -> str:
        """The model name to use in requests."""
        return self._started.model

    @property
    def api_key(self) -> str | None:
        return self._settings.cfg.api_key

    @property
    def endpoints(self) -> list[Endpoint]:
        return [self._endpoint(replica) for replica in range(len(self._started.replica_ports))]

    def status(self) -> list[dict[str, Any]]:
        """Each replica's entry in `/status`. Raises OperationError if the API does not answer."""
        head, on_ray, endpoints = self._started.head, self._started.on_ray, self.endpoints
        if (entries := _fetch_ranks(head)) is None:
            state, error = ("failed", str(head.failure())) if self._resources else ("stopped", None)
            entries = [
                {"rank": n, "state": state, "pid": None, "last_error": error} for n in range(len(endpoints))
            ]
        for entry, endpoint in zip(entries, endpoints, strict=False):
            entry.update(node_ip=endpoint.node_ip, ray_node_id=endpoint.ray_node_id)
            # The head knows only that a worker node disconnected. Ray tells us why.
            cause = on_ray.locations[endpoint.replica_id].last_launcher_error if on_ray else None
            if cause and (entry["state"] == "restarting" or not entry["last_error"]):
                entry["last_error"] = cause
        return entries

    def log_tail(self, replica: int, lines: int = 50) -> str:
        """The last lines of a replica's log. Raises OperationError if its node cannot be reached."""
        endpoints, on_ray = self.endpoints, self._started.on_ray
        if replica not in range(len(endpoints)) or lines < 1:
            raise ConfigError(f"log_tail takes a replica from 0 to {len(endpoints) - 1}, and at least 1 line")
        path, ip = endpoints[replica].log_path, endpoints[replica].node_ip
        if on_ray and (tail := on_ray.read_tail(replica, path, lines)) is not None:
            return tail
        if on_ray and not os.path.exists(path):
            raise OperationError(f"replica {replica} is down; its log is {path} on {ip}")
        return read_tail(path, lines)

    @property
    def _started(self) -> _StartedPool:
        if self._last_start is None:
            raise OperationError("the pool has not started; use it in a `with` block, or call start()")
        return self._last_start

    def _start(self, resources: ExitStack) -> _StartedPool:
        settings, on_ray = self._settings, None
        if settings.ray_address:
            if not find_spec("ray"):
                raise StartupError(
                    "ray_address needs Ray; in the project's folder, run `pip install '.[ray]'`"
                )
            from fastdeploy_dp.platforms.ray_pool import start_on_ray

            cfg, on_ray = start_on_ray(settings, settings.ray_address, resources)
        else:
            cfg = _local_config(settings)
        head = LauncherProcess(cfg, lambda line: log.log(line.level, "%s", line.text), settings.env)
        resources.callback(head.stop, drain=False)
        head.start()
        if on_ray:
            _wait_for_workers(head, on_ray)
        description = head.describe()
        host = description.host
        if on_ray and cfg.head and host in ("0.0.0.0", "::"):
            host = split_address(cfg.head)[0]  # an address that Ray's nodes can reach
        model = description.membership.served[0].names[0]
        return _StartedPool(head, on_ray, host, description.ports[0], description.rank_ports, model)

    def _stop_at_exit(self) -> None:
        self.stop(drain=False)

    def _url(self, port: int) -> str:
        return f"{base_url(self._started.host, port)}/v1"

    def _endpoint(self, replica: int) -> Endpoint:
        started, port = self._started, self._started.replica_ports[replica]
        if started.on_ray:
            at = started.on_ray.locations[replica]
            return Endpoint(replica, self._url(port), at.node_ip, port, self.model, at.log_path, at.node_id)
        ip = str(urllib.parse.urlsplit(self.base_url).hostname)
        path = replica_log_path(replica, started.head.log_dir)
        return Endpoint(replica, self._url(port), ip, port, self.model, path, None)


def _fetch_ranks(head: LauncherProcess) -> list[dict[str, Any]] | None:
    """The ranks in the head's /status, or None if its launcher has exited. Raises OperationError."""

    async def fetch() -> list[RequestOutcome]:
        async with ApiClient(head.urls[:1], head.cfg.api_key) as client:
            return await client.get_from_all("/status")

    if head.exit_code is not None:
        return None
    (outcome,) = run_blocking(fetch())
    if not outcome.error:
        return outcome.body_objects("ranks")
    if head.wait(EXIT_TIMEOUT) is not None:
        return None
    raise OperationError(f"cannot get /status from the pool's API: {outcome.error.message}; try again")


def _wait_for_workers(head: LauncherProcess, on_ray: "RayLaunchers") -> None:
    """A worker node serves before the head's API knows of it, so wait for both. Raises UserError."""
    while not on_ray.wait_serving(1.0):  # the launchers enforce the startup timeout
        if head.exit_code is not None:
            raise head.failure()
    unseen, deadline = set(range(len(on_ray.locations))), time.monotonic() + head.cfg.startup_timeout
    while (ranks := _fetch_ranks(head)) is not None:
        unseen -= {rank["rank"] for rank in ranks if rank["state"] == "ready"}
        if not unseen:
            return
        if time.monotonic() > deadline:
            raise StartupError(f"replica {min(unseen)} did not join at {head.cfg.head}; check advertise_host")
        time.sleep(_POLL_INTERVAL)
    raise head.failure()


def _local_config(settings: PoolSettings) -> Config:
    cfg = settings.cfg
    host = survey(accelerators=cfg.device != "cpu")
    replicas = len(make_plan(cfg, host).ranks)
    if cfg.dp == "auto" and not (cfg.prefill or cfg.attach):
        cores = settings.cores_per_replica(choose_devices(cfg, host).kind)
        replicas = max(min(replicas, int(host.core_quota / cores)), 1)
    return replace(cfg, dp=replicas, rank_ports=settings.rank_ports(replicas))
