"""Splits the arguments of a `ServerPool` into the launcher's `Config` and the pool's own settings."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from fastdeploy_dp.config import values
from fastdeploy_dp.config.credentials import is_loopback
from fastdeploy_dp.config.keys import nearest
from fastdeploy_dp.config.settings import SETTINGS, Config, parse_setting
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.settings import chosen_engine, translate_config

T = TypeVar("T")

_strategy = values.one_of("strict_pack", "pack", "spread", "strict_spread")
_RENAMED = {"replicas": "dp", "tp_size": "tp"}
_POOL_ONLY = (
    "allowed_local_media_path",
    "base_port",
    "cpu_per_replica",
    "env",
    "placement_strategy",
    "placement_timeout",
    "ray_address",
)
# Launcher settings that the pool sets itself, each mapped to the pool argument to use instead.
_SET_BY_POOL = {
    **{theirs: ours for ours, theirs in _RENAMED.items()},
    **dict.fromkeys(("ports", "rank_ports", "multi_api_server"), "base_port"),
    **dict.fromkeys(("nnodes", "node_rank", "own_ranks", "head"), "ray_address"),
    "cluster_secret_file": "cluster_secret",
}
# These settings describe a single machine or tie ranks together, whereas Ray places each replica separately.
_NOT_ON_RAY = (
    "attach",
    "decode",
    "device_ids",
    "enable_expert_parallel",
    "group_size",
    "min_ready_ranks",
    "prefill",
    "share_devices",
    "share_experts",
)

log = logging.getLogger("fastdeploy_dp.pool")


@dataclass(frozen=True)
class PoolSettings:
    arguments: Mapping[str, Any] = field(repr=False)
    cfg: Config
    env: dict[str, str] = field(repr=False)
    cpu_per_replica: float
    base_port: int | None
    host_given: bool
    ray_address: str | None
    placement_strategy: str
    placement_timeout: float

    def cores_per_replica(self, device: str) -> float:
        return max(self.cpu_per_replica, self.cfg.tp * self.cfg.pp if device == "cpu" else 0)

    def rank_ports(self, replicas: int) -> tuple[int, ...]:
        """One port for each replica, where 0 means any free port. Raises ConfigError."""
        if not self.base_port:
            return (0,) * replicas
        ports = range(self.base_port, self.base_port + replicas)
        if ports[-1] > 65535:
            raise ConfigError(f"base_port: {replicas} replicas reach port {ports[-1]}; lower base_port")
        if self.cfg.port in ports:
            raise ConfigError(f"port {self.cfg.port} is also a replica's port; change port or base_port")
        return tuple(ports)


def read_pool_settings(arguments: Mapping[str, Any], *, ray_has_gpus: bool = True) -> PoolSettings:
    """An argument that is None takes its default. Raises ConfigError with the name of a bad argument."""
    given = {name: value for name, value in arguments.items() if value is not None}
    _check_names(given)
    if given.get("api_key") == "EMPTY":
        log.warning('api_key="EMPTY" is taken to mean no key, as in vLLM\'s examples; leave it out')
        del given["api_key"]

    def own(name: str, parse: Callable[[object], T], default: T) -> T:
        return values.checked(name, parse, given[name], quote=name != "env") if name in given else default

    settings: dict[str, Any] = {"port": 0, "api_key": os.environ.get("FD_DP_API_KEY") or None}
    for name in given.keys() - set(_POOL_ONLY):
        setting = _RENAMED.get(name, name)
        settings[setting] = parse_setting(setting, given[name], name)
    if given.get("ray_address"):
        settings["engine"] = chosen_engine(settings, has_gpus=ray_has_gpus)
    cfg, notes = translate_config(Config(**settings))
    for note in notes:
        log.warning("%s", note)
    if not (cfg.api_key or cfg.no_auth or is_loopback(cfg.host)):
        raise ConfigError(
            f"without a key, anyone who can reach {cfg.host} could use the pool; give it an api_key, such as "
            "secrets.token_hex(32), or pass no_auth=True if a gateway in front authenticates"
        )
    env: dict[str, str] = own("env", values.variables, {})
    if "CUDA_VISIBLE_DEVICES" in env:
        raise ConfigError("env: the pool gives each replica its devices; without Ray, choose with device_ids")
    if media := own("allowed_local_media_path", values.text, ""):
        cfg = _with_media_path(cfg, media)
    ray_address = own("ray_address", values.text, "") or None
    return PoolSettings(
        arguments=given | {"api_key": cfg.api_key},
        cfg=_for_other_nodes(cfg) if ray_address else cfg,
        env=env,
        cpu_per_replica=own("cpu_per_replica", values.positive("cores"), 1.0),
        base_port=own("base_port", values.integer(0, 65535), 0) or None,
        host_given="host" in given,
        ray_address=ray_address,
        placement_strategy=own("placement_strategy", _strategy, "strict_pack").upper(),
        placement_timeout=own("placement_timeout", values.seconds, 60.0),
    )


def _check_names(given: Mapping[str, Any]) -> None:
    known = {*SETTINGS, *_RENAMED, *_POOL_ONLY}
    for name in given:
        if name in _SET_BY_POOL:
            raise ConfigError(f"{name}: the pool sets this itself; use {_SET_BY_POOL[name]}")
        if name not in known:
            meant = nearest(name, known)
            remedy = f"did you mean {meant}?" if meant else "an engine's own flags go in engine_args"
            raise ConfigError(f"{name} is not a setting of the pool; {remedy}")
        if name in _NOT_ON_RAY and given[name] and "ray_address" in given:
            raise ConfigError(
                f"{name} does not go with ray_address, since Ray places each replica; remove one of the two"
            )


def _with_media_path(cfg: Config, folder: str) -> Config:
    flags = {name: flag for name, adapter in ENGINE_ADAPTERS.items() if (flag := adapter.local_media_flag)}
    if cfg.engine not in flags:
        raise ConfigError(
            f"allowed_local_media_path is for the engines {' and '.join(flags)}; "
            "give any other its own flag in engine_args"
        )
    return replace(cfg, engine_args=(*cfg.engine_args, flags[cfg.engine], _absolute(folder)))


def _for_other_nodes(cfg: Config) -> Config:
    """Makes paths absolute, because Ray's workers have a different working directory."""
    program = cfg.engine_bin
    return replace(
        cfg,
        model=_absolute(cfg.model) if os.path.exists(cfg.model) else cfg.model,
        served_model_name=cfg.served_model_name or cfg.model,
        engine_bin=_absolute(program) if program and "/" in program else program,
        log_dir=cfg.log_dir and _absolute(cfg.log_dir),
        cache_dir=cfg.cache_dir and _absolute(cfg.cache_dir),
    )


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
