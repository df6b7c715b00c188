"""Shares a node's memory out among the caches of its built-in ranks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fastdeploy_dp.checkpoint.model_spec import read_spec, weight_files
from fastdeploy_dp.config.builtin_options import uses_int8
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, blocks_for

RANK_HEAP_BYTES = 256 << 20
# KV pages are touched only as they fill, but a full cache must still leave room for everything else.
KV_SHARE = 0.5
HOST_TIER_SHARE = 0.3  # of what the KV caches leave
MIN_KV_TOKENS = 256
MAX_DEFAULT_KV_TOKENS = 1 << 20


def with_cache_sizes(
    cfg: Config,
    folder: Path,
    device: str,
    ranks: int,
    free_memory: int,
    running: Sequence[Config] = (),
    held_experts: int | None = None,
) -> Config:
    """Fills in the capacity of each rank's host tier, and of its KV cache unless that is on a GPU.

    `free_memory` was measured before any rank started. When `ranks` are added to others, `running` has the
    settings of each of those, and the new caches get a share of what has not been promised to them.
    With expert parallelism, `held_experts` is how many different experts of a layer the node's ranks hold.
    Raises StartupError if the ranks cannot fit, or ConfigError.
    """
    spec, int8 = read_spec(folder), uses_int8(cfg.quantization, on_gpu=device != "cpu")
    if cfg.max_model_len and cfg.max_model_len > spec.max_positions:
        raise ConfigError(f"--max-model-len is above the model's {spec.max_positions} positions; lower it")
    if cfg.max_model_len and cfg.kv_cache_tokens and cfg.max_model_len > cfg.kv_cache_tokens:
        raise ConfigError("--max-model-len is above --kv-cache-tokens; lower the one or raise the other")
    all_ranks, per_token = ranks + len(running), spec.kv_bytes_per_token

    def affordable(share: float) -> int:
        """Tokens per rank, if this share of the remaining memory were divided among all ranks."""
        tokens = int((free_memory - needed) * share) // (all_ranks * per_token)
        return min(max(tokens, 0), MAX_DEFAULT_KV_TOKENS)

    promised = sum((other.kv_cache_tokens or 0) for other in running) if device == "cpu" else 0
    promised += sum(other.host_cache_tokens or 0 for other in running)
    needed, tokens = all_ranks * RANK_HEAP_BYTES + promised * per_token, cfg.kv_cache_tokens
    if device == "cpu":
        weights = sum(file.stat().st_size for file in weight_files(folder))
        if spec.experts and held_experts is not None:
            expert_bytes = len(spec.experts.layers) * 3 * spec.experts.width * spec.hidden_size * 2
            weights -= (spec.experts.count - held_experts) * expert_bytes
        # The files hold 16-bit weights. Plain Paddle widens them to float32, and int8 halves them.
        needed += weights * 2 if cfg.kernels == "plain" else weights // 2 if int8 else weights
        least = blocks_for(cfg.max_model_len or MIN_KV_TOKENS) * BLOCK_SIZE
        tokens = tokens or max(affordable(KV_SHARE), least)
        needed += ranks * tokens * per_token
    host_tokens = affordable(HOST_TIER_SHARE) if cfg.host_cache_tokens is None else cfg.host_cache_tokens
    needed += ranks * host_tokens * per_token
    if needed > free_memory:
        raise StartupError(
            f"{all_ranks} ranks and their caches need {needed / 1e9:.1f} GB of memory, but "
            f"{free_memory / 1e9:.1f} GB is free; "
            "lower --dp, --kv-cache-tokens, --host-cache-tokens or --max-model-len"
            + (", or shrink the running ranks' caches with `restart --rolling`" if running else "")
        )
    return replace(cfg, kv_cache_tokens=tokens, host_cache_tokens=host_tokens)
