"""Reading the configs and tensors of mixture-of-experts models."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from fastdeploy_dp.cache_sizes import RANK_HEAP_BYTES, with_cache_sizes
from fastdeploy_dp.checkpoint.architectures import ARCHITECTURES
from fastdeploy_dp.checkpoint.model_spec import read_spec
from fastdeploy_dp.checkpoint.tensor_file import model_identity
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, StartupError
from harness.engine import request, run, start_engine, tokens
from harness.tiny_models import MOE_FAMILIES, edit_tensors, write_tiny_model
from tests.engine.expected import EXPECTED


def edited(folder, family, **changes):
    """A tiny model whose config.json is changed after its weights were written."""
    config = write_tiny_model(folder, family) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("family", "changes", "layers"),
    [
        ("mixtral", {}, (0, 1, 2, 3, 4, 5)),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [3]}, (1, 5)),
        ("qwen3_moe", {"mlp_only_layers": list(range(6))}, None),
        ("ernie4_5_moe", {"moe_layer_end_index": -1}, (1, 2, 3, 4, 5)),
        ("ernie4_5_moe", {"moe_layer_start_index": 2, "moe_layer_end_index": 3}, (2, 3)),
        ("ernie4_5_moe", {"moe_layer_interval": 3}, (2, 5)),
    ],
)
def test_which_layers_have_experts(tmp_path, family, changes, layers):
    experts = read_spec(edited(tmp_path, family, num_hidden_layers=6, **changes)).experts
    assert (experts and experts.layers) == layers


@pytest.mark.parametrize(
    ("family", "changes", "error", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 9}, ConfigError, "cannot use 9 of 8 experts"),
        ("mixtral", {"num_local_experts": 9}, StartupError, r"gate.weight of shape \[9, 64\]"),
        (
            "granitemoe",
            {"intermediate_size": 48},
            StartupError,
            r"input_linear.weight of shape \[8, 96, 64\]",
        ),
        ("granitemoe", {"logits_scaling": 0}, ConfigError, "bad value"),
        ("qwen3_moe", {"moe_intermediate_size": None}, ConfigError, "moe_intermediate_size"),
        ("qwen3_moe", {"mlp_only_layers": []}, StartupError, "layers.1.mlp.gate.weight"),
        ("ernie4_5_moe", {"moe_num_shared_experts": 1}, StartupError, "shared_experts"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, family, changes, error, message):
    with pytest.raises(error, match=message):
        start_engine(edited(tmp_path, family, **changes))


def test_mixtrals_window_is_that_of_every_layer(tmp_path):
    spec = read_spec(edited(tmp_path, "mixtral", sliding_window=100))
    assert ([layer.window for layer in spec.attention], spec.max_positions) == ([100, 100], 8192)


def fuse(tensors):
    """As transformers 5 does with `save_original_format=False`."""
    for name in list(tensors):
        new = name.replace("router.layer", "router").replace("mlp.moe_statics", "mlp.gate.moe_statics")
        new = new.replace("input_linear.weight", "experts.gate_up_proj")
        new = new.replace("output_linear.weight", "experts.down_proj")
        new = re.sub(r"block_sparse_moe(?=\.gate|\.experts\.\d)", "mlp", new)
        for old, part in (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
            new = new.replace(old, part)
        tensors[new] = tensors.pop(name)
    for block in {name.partition(".0.down")[0] for name in tensors if ".experts.0.down" in name}:
        gate, up, down = (
            np.stack([tensors.pop(f"{block}.{n}.{part}_proj.weight") for n in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{block}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{block}.down_proj": down}


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_fused_experts_give_the_same_tokens(tmp_path, cache_dir, family):
    engine = start_engine(
        edit_tensors(write_tiny_model(tmp_path, family), fuse), dtype="float32", cache_dir=cache_dir
    )
    case = EXPECTED[family][1]
    assert tokens(run(engine, request(case["prompt"], len(case["output"])))[0]) == case["output"]


def test_an_entry_in_the_table_is_all_that_a_new_architecture_needs(tmp_path, monkeypatch, cache_dir):
    monkeypatch.setitem(
        ARCHITECTURES, "new", replace(ARCHITECTURES["granitemoe"], classes=("NewForCausalLM",))
    )
    folder = edited(tmp_path, "granitemoe", architectures=["NewForCausalLM"], model_type="new")
    case = EXPECTED["granitemoe"][1]
    [outputs] = run(
        start_engine(folder, dtype="float32", cache_dir=cache_dir),
        request(case["prompt"], len(case["output"])),
    )
    assert tokens(outputs) == case["output"]


def test_a_models_identity_covers_its_config_and_stays_what_batch_files_have_stored(tmp_path):
    assert model_identity(write_tiny_model(tmp_path / "dense")) == "e8cf16eaa06fcb17"
    assert model_identity(edited(tmp_path / "a", "qwen3_moe", norm_topk_prob=True)) != model_identity(
        edited(tmp_path / "b", "qwen3_moe")
    )


def test_a_node_needs_memory_only_for_the_experts_that_it_holds(model_folder):
    folder, cfg = model_folder("granitemoe"), Config(kv_cache_tokens=16, host_cache_tokens=0)
    whole = (
        RANK_HEAP_BYTES
        + (folder / "model.safetensors").stat().st_size
        + 16 * read_spec(folder).kv_bytes_per_token
    )
    free = whole - 5 * 2 * 3 * 40 * 64 * 2  # five experts, in two layers, with three bfloat16 matrices each
    assert with_cache_sizes(cfg, folder, "cpu", 1, free, held_experts=3) == cfg
    with pytest.raises(StartupError, match="GB is free"):
        with_cache_sizes(cfg, folder, "cpu", 1, free, held_experts=4)
