"""Recognizes the names of settings: ours, an external engine's, and misspellings of either."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

from fastdeploy_dp.config.settings import ALIASES, SETTINGS

# Settings of external engines. The list need not be complete. It has two uses: a real key that resembles
# one of ours is not reported as misspelt, and a misspelling of a common engine key gets a suggestion.
ENGINE_KEYS = frozenset(
    """
    block_size chat_template controller_port cpu_offload_gb data_parallel_address data_parallel_rank
    disable_custom_all_reduce dtype dynamic_load_weight enable_auto_tool_choice enable_chunked_prefill
    enable_logprob enable_lora enable_mm enable_prefix_caching enforce_eager gpu_memory_utilization
    graph_optimization_config guided_decoding_backend innode_prefill_ports ips kv_cache_dtype kv_cache_ratio
    limit_mm_per_prompt load_choices local_data_parallel_id long_prefill_token_threshold max_logprobs
    max_long_partial_prefills max_num_partial_prefills max_waiting_time metrics_port metrics_ports
    mm_processor_kwargs num_gpu_blocks_override router
    scheduler_host scheduler_password scheduler_port scheduler_topic scheduler_ttl seed speculative_config
    static_decode_blocks swap_space tokenizer tool_call_parser trust_remote_code use_cudagraph use_warmup
    workers cache_ram controller_ports load_format min_p scheduler_cls
    """.split()  # noqa: SIM905
)
_MEANT_AS_API_KEY = re.compile(r"(api|auth|access|bearer)_?(key|token)s?|key|token|password")


def canonical(key: str) -> str:
    """The standard spelling of a key or flag: `--Tensor-Parallel-Size` gives `tp`."""
    name = key.strip().lower().lstrip("-").replace("-", "_").replace(" ", "_")
    return ALIASES.get(name, name)


def nearest(name: str, known: Iterable[str] = (*SETTINGS, *ALIASES)) -> str | None:
    """The known name that differs from `name` by at most one letter (two from 8 letters up), or None."""

    def distance(other: str) -> int:
        same = sum(block.size for block in SequenceMatcher(None, name, other).get_matching_blocks())
        return max(len(name), len(other)) - same

    limit = 1 if len(name) < 8 else 2
    # Comparing the letters without their order is far quicker, and rules out nearly all.
    close = (other for other in known if len(set(name) ^ set(other)) <= 2 * limit)
    return min((other for other in sorted(close) if distance(other) <= limit), key=distance, default=None)


def misspelt(name: str) -> str | None:
    """For a name that is not ours: the setting, ours or an engine's, of which it seems a misspelling."""
    if _MEANT_AS_API_KEY.fullmatch(name):
        return "api_key"
    return None if name in ENGINE_KEYS else nearest(name) or nearest(name, ENGINE_KEYS)
