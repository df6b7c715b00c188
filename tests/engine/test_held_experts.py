"""Ranks that hold some of the experts, and compute their outputs for one another."""

import numpy as np
import pytest

from fastdeploy_dp.checkpoint.model_spec import read_spec
from fastdeploy_dp.engine.disk_cache import WeightCache
from fastdeploy_dp.engine.kernels.interface import Batch, BatchEntry
from fastdeploy_dp.engine.kernels.loader import load_kernels
from fastdeploy_dp.engine.model import Decoder
from fastdeploy_dp.engine.weights import Weights
from harness.tiny_models import MOE_FAMILIES

BATCH = Batch([BatchEntry(0, list(range(40, 77)), [0, 1, 2]), BatchEntry(0, [5], [3])])


def load(folder, cache_dir, held=None, remote=None, *, kind="tuned", threads=1, quantization=None):
    """Returns a rank's kernels, and a function that gives its logits for BATCH."""
    spec = read_spec(folder)
    weights, cache = Weights(folder, spec, held), WeightCache(cache_dir, folder, print, lambda: None)
    kernels = load_kernels(
        kind, spec, weights.matrices, cache, threads=threads, kv_blocks=4, quantization=quantization
    )

    def logits():
        decoder = Decoder(spec, kernels, weights, lambda: None, remote)
        return decoder.logits(decoder.forward(BATCH), list(range(len(BATCH.tokens)))).copy()

    return kernels, logits


@pytest.mark.parametrize(
    ("name", "kind", "quantization"),
    [
        *((name, "tuned", None) for name in MOE_FAMILIES),
        ("granitemoe", "tuned", "int8"),
        ("mixtral", "plain", None),
    ],
)
def test_logits_do_not_depend_on_where_the_experts_are(name, kind, quantization, model_folder, tmp_path):
    shares, random = [{0, 3, 4}, {1, 2, 5, 6, 7}], np.random.default_rng(0)

    def remote(layer, x, experts, out):
        for (kernels, _), share in zip(ranks, shares, strict=True):
            pairs = random.permutation(np.argwhere(np.isin(experts, list(share))))
            for rows, places in (part.T for part in np.split(pairs, [0, 1, 9])):
                out[rows, places] = kernels.expert_outputs(layer, x, rows, experts[rows, places])

    folder, settings = model_folder(name), {"kind": kind, "quantization": quantization}
    ranks = [
        load(folder, tmp_path, share, remote, threads=len(share) % 3 + 1, **settings) for share in shares
    ]
    alone = load(folder, tmp_path, **settings)[1]()
    for _, logits in ranks:
        np.testing.assert_allclose(
            logits(), alone, rtol=0, atol=1e-4 if kind == "plain" else 0, equal_nan=False
        )


def test_a_node_packs_only_the_experts_of_its_ranks_and_each_once(model_folder, tmp_path):
    def files():
        return {path.stem.split("-")[-1]: path.stat().st_ino for path in tmp_path.rglob("*.safetensors")}

    load(model_folder("qwen3_moe"), tmp_path, {1, 6})
    first = files()
    assert len(first) == 3 and {"expert1", "expert6"} < set(first)
    load(model_folder("qwen3_moe"), tmp_path, {1, 2})
    assert files() == first | {"expert2": files()["expert2"]}


@pytest.mark.parametrize(
    ("layer", "width", "rows", "experts", "message"),
    [
        (0, 64, [0], [2], "does not hold expert 2 of layer 0"),
        (0, 64, [0], [-1], "does not hold expert -1"),
        (1, 64, [0], [1], "of layer 1"),
        (0, 64, [2], [1], "outside the 2 rows"),
        (0, 64, [-1], [1], "outside the 2 rows"),
        (0, 64, [0, 1], [1], "do not pair up"),
        (0, 63, [0], [1], "rows of 64 float32"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(
    layer, width, rows, experts, message, model_folder, tmp_path_factory
):
    kernels, _ = load(model_folder("qwen3_moe"), tmp_path_factory.getbasetemp() / "held", {1, 6})
    with pytest.raises(ValueError, match=message):
        kernels.expert_outputs(layer, np.ones((2, width), np.float32), np.array(rows), np.array(experts))


def test_a_rank_without_all_experts_never_computes_alone(model_folder, tmp_path):
    _, logits = load(model_folder("qwen3_moe"), tmp_path, {1, 6})
    with pytest.raises(ValueError, match="remote_experts"):
        logits()
