"""A logits processor for vLLM that makes a request begin its output with given tokens.

A request names them in `vllm_xargs: {"forced_ids": [...]}`; other requests are not touched. This file is
copied beside the engine and runs in vLLM's Python, so it must import nothing of ours.

vLLM has two model runners, each with its own interface, and an entry point cannot choose between them. The
one class here therefore implements both. Only the first has been run, since the second needs a GPU.
"""

from typing import Any

# A plugin that cannot be imported stops vLLM from starting, and a version may have only one of the runners.
try:
    from vllm.v1.sample.logits_processor import AdapterLogitsProcessor as RunnerV1Interface
except ImportError:

    class RunnerV1Interface:  # type: ignore[no-redef]
        pass


try:
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor as RunnerV2Interface
except ImportError:

    class RunnerV2Interface:  # type: ignore[no-redef]
        pass


DRAFT_MARGIN = 64  # with speculative decoding, the host's count of a request's tokens runs ahead by less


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


class ForcedTokens(RunnerV1Interface, RunnerV2Interface):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, device_or_states: Any, is_pin_memory: bool | None = None) -> None:
        if is_pin_memory is not None:  # only V1 passes it
            RunnerV1Interface.__init__(self, vllm_config, device_or_states, is_pin_memory)
        self._request_states = device_or_states
        self._ids_by_slot: dict[int, list[int]] = {}

    def apply(self, logits: Any, ctx: Any = None) -> Any:
        return RunnerV1Interface.apply(self, logits) if ctx is None else self._apply_v2(logits, ctx)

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

    def _may_need_forcing(self, slot: int, most_tokens: int) -> bool:
        ids = self._ids_by_slot.get(slot)
        return bool(ids and most_tokens < self._request_states.prompt_len.np[slot] + len(ids) + DRAFT_MARGIN)

    def _apply_v2(self, logits: Any, ctx: Any) -> Any:
        # These two are on the host. Reading the rest waits for the GPU, which slows the whole batch.
        if any(
            map(self._may_need_forcing, ctx.idx_mapping_np.tolist(), ctx.seq_lens_upper_bound_np.tolist())
        ):
            rows = zip(logits, ctx.expanded_idx_mapping.tolist(), ctx.pos.tolist(), strict=True)
            for row, slot, position in rows:
                prompt_tokens = int(self._request_states.prompt_len.np[slot])
                _force(row, self._ids_by_slot.get(slot, []), position + 1 - prompt_tokens)
        return logits
