"""Decides how one copy of a large model is cut: into pipeline stages, and over several nodes."""

import math

from fastdeploy_dp.config.devices import Devices
from fastdeploy_dp.config.settings import Config, flag
from fastdeploy_dp.errors import ConfigError

USUAL_GPUS_PER_NODE = 8  # for a dry run on a machine that has none


def check_stages(cfg: Config) -> None:
    if cfg.pp > 1 and not cfg.engine_traits.has_pipeline_stages and not cfg.attach:
        raise ConfigError(
            f"--pp {cfg.pp}: the {cfg.engine} engine has no pipeline stages; use --tp, or --engine vllm"
        )


def nodes_per_replica(cfg: Config, devices: Devices) -> int:
    """The number of nodes that each copy of the model spans. Raises ConfigError."""
    if cfg.nnodes == 1 or cfg.attach or cfg.prefill or not cfg.engine_traits.can_span_nodes:
        return 1
    size = cfg.tp * cfg.pp
    if cfg.dp == "auto":
        nodes = math.ceil(size / (len(devices.ids) or USUAL_GPUS_PER_NODE))
    else:
        nodes = math.ceil(cfg.nnodes / cfg.dp)
    if nodes == 1:
        return 1
    if cfg.nnodes % nodes or cfg.dp not in ("auto", cfg.nnodes // nodes):
        raise ConfigError(
            f"--nnodes {cfg.nnodes} does not divide into copies of the model that span {nodes} nodes each; "
            "change --nnodes or --dp"
        )
    if size % nodes:
        raise ConfigError(
            f"the {size} devices of --tp {cfg.tp} and --pp {cfg.pp} do not divide over {nodes} nodes; "
            "raise --tp or --pp, or make --dp a multiple of --nnodes"
        )
    _check_can_span(cfg, nodes)
    return nodes


def _check_can_span(cfg: Config, nodes: int) -> None:
    cause = f"a copy of the model that spans {nodes} nodes"
    if cfg.splitwise_role != "mixed":
        raise ConfigError(f"{cause} must be mixed; drop --splitwise-role, or fit each copy on one node")
    if cfg.group_size not in (None, nodes):
        raise ConfigError(f"{cause} is a group of its own; drop --group-size")
    if cfg.nnodes > nodes and cfg.spreads_experts and not cfg.group_size:
        setting = "enable_expert_parallel" if cfg.enable_expert_parallel else "share_experts"
        raise ConfigError(
            f"{flag(setting)}: {cause} cannot share experts with another copy; "
            f"pass --group-size {nodes} to keep each copy whole"
        )
