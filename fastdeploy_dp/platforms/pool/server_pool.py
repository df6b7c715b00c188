"""`ServerPool`: runs a model's replicas for the duration of a `with` block, locally or on Ray."""

import atexit
import http.client
import json
import logging
import os
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from fastdeploy_dp.config.plan import choose_devices, make_plan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.errors import ConfigError, OperationError, StartupError
from fastdeploy_dp.host import survey
from fastdeploy_dp.ipc.addresses import base_url
from fastdeploy_dp.platforms.launcher_process import LauncherProcess
from fastdeploy_dp.platforms.pool.replica import Endpoint, ReplicaLocation, read_tail, replica_log_path
from fastdeploy_dp.platforms.pool.settings import PoolSettings, read_pool_settings

if TYPE_CHECKING:
    from fastdeploy_dp.platforms.pool.ray_launchers import RayLaunchers

EXIT_TIMEOUT = 5.0  # seconds to wait for the launcher's exit after its API has stopped answering
STATUS_TIMEOUT = 30.0

log = logging.getLogger("fastdeploy_dp.pool")

StrPath = str | os.PathLike[str]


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
        locations = zip(self._started.replica_ports, self._locations(), strict=True)
        return [
            Endpoint(
                replica,
                self._url(port),
                location.node_ip,
                port,
                self.model,
                location.log_path,
                location.node_id,
            )
            for replica, (port, location) in enumerate(locations)
        ]

    def status(self) -> list[dict[str, Any]]:
        """Each replica's entry in `/status`. Raises OperationError if the API does not answer."""
        head, locations = self._started.head, self._locations()
        if (entries := self._fetch_ranks() if head.exit_code is None else None) is None:
            state, error = ("failed", str(head.failure())) if self._resources else ("stopped", None)
            entries = [
                {"rank": n, "state": state, "pid": None, "last_error": error} for n in range(len(locations))
            ]
        for entry, location in zip(entries, locations, strict=False):
            entry.update(node_ip=location.node_ip, ray_node_id=location.node_id)
            # The head knows only that a worker node disconnected. Ray tells us why.
            if location.last_launcher_error and (entry["state"] == "restarting" or not entry["last_error"]):
                entry["last_error"] = location.last_launcher_error
        return entries

    def log_tail(self, replica: int, lines: int = 50) -> str:
        """The last lines of a replica's log. Raises OperationError if its node cannot be reached."""
        locations, on_ray = self._locations(), self._started.on_ray
        if replica not in range(len(locations)) or lines < 1:
            raise ConfigError(f"log_tail takes a replica from 0 to {len(locations) - 1}, and at least 1 line")
        path = locations[replica].log_path
        if on_ray and (tail := on_ray.read_tail(replica, path, lines)) is not None:
            return tail
        if on_ray and not os.path.exists(path):
            raise OperationError(
                f"replica {replica} is down; its log is {path} on {locations[replica].node_ip}"
            )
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
            from fastdeploy_dp.platforms.pool.on_ray import start_on_ray

            cfg, on_ray = start_on_ray(settings, settings.ray_address, resources)
        else:
            cfg = _local_config(settings)
        head = LauncherProcess(cfg, _log_line, settings.env)
        resources.callback(head.stop, drain=False)
        head.start()
        while on_ray and not on_ray.wait_serving(1.0):  # the launchers enforce the startup timeout
            if head.exit_code is not None:
                raise head.failure()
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

    def _locations(self) -> list[ReplicaLocation]:
        started = self._started
        if started.on_ray:
            return list(started.on_ray.locations)
        ip = str(urllib.parse.urlsplit(self.base_url).hostname)
        return [
            ReplicaLocation(ip, replica_log_path(n, started.head.log_dir))
            for n in range(len(started.replica_ports))
        ]

    def _fetch_ranks(self) -> list[dict[str, Any]] | None:
        """The ranks in the head's /status, or None if the request failed because the launcher exited."""
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        request = urllib.request.Request(f"{self._started.head.url}/status", headers=headers)
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with without_proxy.open(request, timeout=STATUS_TIMEOUT) as response:
                return list(json.load(response)["ranks"])
        except (OSError, http.client.HTTPException) as error:
            if self._started.head.wait(EXIT_TIMEOUT) is not None:
                return None
            raise OperationError(f"cannot get /status from the pool's API: {error}; try again") from None


def _local_config(settings: PoolSettings) -> Config:
    cfg = settings.cfg
    host = survey(accelerators=cfg.device != "cpu")
    replicas = len(make_plan(cfg, host).ranks)
    if cfg.dp == "auto" and not (cfg.prefill or cfg.attach):
        cores = settings.cores_per_replica(choose_devices(cfg, host).kind)
        replicas = max(min(replicas, int(host.core_quota / cores)), 1)
    return replace(cfg, dp=replicas, rank_ports=settings.rank_ports(replicas))


def _log_line(line: str) -> None:
    warning = line.removeprefix("[launcher] ").startswith(("warning: ", "error: "))
    log.log(logging.WARNING if warning else logging.INFO, "%s", line)
