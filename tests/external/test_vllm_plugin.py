"""The plugin's code for vLLM's V2 model runner, which needs a GPU. Here no vLLM is installed at all."""

from types import SimpleNamespace

import numpy as np

from fastdeploy_dp.external.engines import vllm_plugin


def test_it_reads_from_the_gpu_only_while_a_request_may_have_tokens_to_force(monkeypatch):
    forced = []
    monkeypatch.setattr(vllm_plugin, "_force", lambda row, ids, position: forced.append(ids[position:][:1]))
    plugin = vllm_plugin.ForcedTokens(None, SimpleNamespace(prompt_len=SimpleNamespace(np=np.array([10]))))
    assert plugin.add_request(0, SimpleNamespace(extra_args={"forced_ids": [7, 8]}))
    for length in range(10, 1000):
        on_host = {"idx_mapping_np": np.array([0]), "seq_lens_upper_bound_np": np.array([length])}
        context = SimpleNamespace(**on_host, expanded_idx_mapping=np.array([0]), pos=np.array([length - 1]))
        plugin.apply([None], context)
    assert forced == [[7], [8]] + [[]] * vllm_plugin.DRAFT_MARGIN
