"""A logits processor for vLLM that makes a request begin its output with given tokens.

A request names them in `vllm_xargs: {"forced_ids": [...]}`; other requests are not touched. This file is
copied beside the engine and runs in vLLM's Python, so it must import nothing of ours.

vLLM has two model runners, each with its own interface, and an entry point cannot choose between them. The
one class here therefore implements both. Only the first has been run, since the second needs a GPU.
"""

from typing import Any

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

try:
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor as RunnerV2Interface
except ImportError:  # an older vLLM

    class RunnerV2Interface:  # type: ignore[no-redef]
        pass


def _forced_ids(params: Any) -> list[int]:
    ids = (params.extra_args or {}).get("forced_ids")
    return ids if isinstance(ids, list) and all(type(token) is int for token in ids) else []


def _force(logits: Any, ids: list[int], position: int) -> Any:
    """Clients can send the field too, so an id that the vocabulary or the grammar lacks is ignored."""
    if 0 <= position < len(ids) and 0 <= (token := ids[position]) < len(logits):
        is_other = logits.new_ones(len(logits), dtype=bool)
        is_other[token] = False
        logits.masked_fill_(is_other & logits[token].isfinite(), float("-inf"))
    return logits


class ForcedTokens(AdapterLogitsProcessor, RunnerV2Interface):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, device_or_states: Any, is_pin_memory: bool | None = None) -> None:
        AdapterLogitsProcessor.__init__(self, vllm_config, device_or_states, bool(is_pin_memory))
        self._request_states = device_or_states
        self._ids_by_slot: dict[int, list[int]] = {}

    def apply(self, logits: Any, ctx: Any = None) -> Any:
        return AdapterLogitsProcessor.apply(self, logits) if ctx is None else self._apply_v2(logits, ctx)

    # The V1 model runner.

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Any:
        ids = _forced_ids(params)
        return (lambda output, logits: _force(logits, ids, len(output))) if ids else None

    # The V2 model runner.

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._ids_by_slot[req_idx] = _forced_ids(sampling_params)
        return bool(self._ids_by_slot[req_idx])

    def _apply_v2(self, logits: Any, ctx: Any) -> Any:
        if any(map(self._ids_by_slot.get, ctx.idx_mapping_np.tolist())):  # reading the rest waits for the GPU
            rows = zip(logits, ctx.expanded_idx_mapping.tolist(), ctx.pos.tolist(), strict=True)
            for row, slot, position in rows:
                prompt_tokens = int(self._request_states.prompt_len.np[slot])
                _force(row, self._ids_by_slot.get(slot, []), position + 1 - prompt_tokens)
        return logits
