"""Shares a node's memory out among CPU ranks."""

from pathlib import Path

from fastdeploy_dp.checkpoint.model_spec import read_spec, weight_files
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, blocks_for

RANK_HEAP_BYTES = 256 << 20
# KV pages are touched only as they fill, but a full cache must still leave room for everything else.
KV_SHARE = 0.5
MIN_KV_TOKENS = 256
MAX_DEFAULT_KV_TOKENS = 1 << 20


def cpu_kv_tokens(cfg: Config, folder: Path, ranks: int, free_memory: int) -> int:
    """The KV capacity of each rank. Raises StartupError if the ranks cannot fit, or ConfigError."""
    spec = read_spec(folder)
    if cfg.max_model_len and cfg.max_model_len > spec.max_positions:
        raise ConfigError(f"--max-model-len is above the model's {spec.max_positions} positions; lower it")
    if cfg.max_model_len and cfg.kv_cache_tokens and cfg.max_model_len > cfg.kv_cache_tokens:
        raise ConfigError("--max-model-len is above --kv-cache-tokens; lower the one or raise the other")
    weights = sum(file.stat().st_size for file in weight_files(folder))
    if cfg.kernels == "plain":
        weights *= 2 * ranks  # each rank widens its own copy to float32
    fixed = weights + ranks * RANK_HEAP_BYTES
    per_token = ranks * spec.kv_bytes_per_token
    affordable = min(int((free_memory - fixed) * KV_SHARE) // per_token, MAX_DEFAULT_KV_TOKENS)
    least = blocks_for(cfg.max_model_len or MIN_KV_TOKENS) * BLOCK_SIZE
    tokens = cfg.kv_cache_tokens or max(affordable, least)
    needed = fixed + tokens * per_token
    if needed > free_memory:
        raise StartupError(
            f"{ranks} ranks with {tokens} KV tokens each need {needed / 1e9:.1f} GB of memory, but "
            f"{free_memory / 1e9:.1f} GB is free; lower --dp, --kv-cache-tokens or --max-model-len"
        )
    return tokens
