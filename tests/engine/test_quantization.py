import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fastdeploy_dp.cache_sizes import with_cache_sizes
from fastdeploy_dp.config.builtin_options import builtin_options
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.engine.weights import to_int8
from fastdeploy_dp.errors import ConfigError
from harness.engine import answer, request, run, start_engine
from tests.engine.expected import EXPECTED


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(arrays(np.float32, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-1e4, 1e4, width=32)))
def test_each_weight_is_within_half_a_step_of_its_own_row(matrix):
    integers, scales = to_int8(matrix)
    half_step = np.abs(matrix).max(axis=1, keepdims=True) / 254
    assert (np.abs(integers * scales - matrix) <= half_step * 1.001 + 1e-37).all()


# Between them, these have each type of weight, biases, and each layout of experts.
@pytest.mark.parametrize("name", ["llama", "qwen2", "granitemoe", "ernie4_5_moe"])
def test_int8_agrees_with_plain_paddle_and_each_rounding_stays_close(name, model_folder, cache_dir):
    def scores(**settings):
        engine = start_engine(model_folder(name), cache_dir=cache_dir, **settings)
        [[output]] = run(engine, request(EXPECTED[name][-1]["prompt"][:40], 1, prompt_logprobs=True))
        return np.array([entry.chosen for entry in output.prompt_logprobs])

    rounded, exact = scores(quantization="int8", dtype="float32"), scores(dtype="float32")
    assert rounded == pytest.approx(scores(quantization="INT8", kernels="plain"), abs=2e-3)
    assert 1e-4 < np.abs(rounded - exact).mean() < 0.1
    for rounding in ({"dtype": "bfloat16"}, {"quantization": "int8", "dtype": "bfloat16"}):
        # The median, because a random model's token changes wholly if it gets another expert.
        assert 1e-4 < np.median(np.abs(scores(**rounding) - exact)) < 0.2


@pytest.mark.parametrize("name", ["qwen2", "ernie4_5_moe"])
@pytest.mark.parametrize("rounding", [{"quantization": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_rounded_answers_do_not_depend_on_batch_chunks_or_threads(name, rounding, model_folder, cache_dir):
    def engine(**settings):
        return start_engine(model_folder(name), cache_dir=cache_dir, **rounding, **settings)

    requests = [request(bytes([65 + n]) * (5 + 61 * n), logprobs=3) for n in range(5)]
    alone = run(engine(max_num_seqs=1), *requests)
    together = run(engine(threads=3, max_num_batched_tokens=7), *requests)
    assert list(map(answer, together)) == list(map(answer, alone))


@pytest.mark.parametrize(
    ("method", "device", "remedy"),
    [("awq", "cpu", "use --quantization int8"), ("int8", "gpu", "--device cpu")],
)
def test_what_cannot_be_done_is_refused_before_any_rank_starts(model_folder, method, device, remedy):
    with pytest.raises(ConfigError, match=remedy):
        with_cache_sizes(Config(quantization=method), model_folder("llama"), device, 1, 1 << 40)


def test_dtype_takes_the_names_that_vllm_has():
    def dtype(given):
        return builtin_options(Config(engine_options={"dtype": given})).dtype

    assert list(map(dtype, [None, "BFloat16", "half", "float"])) == ["auto", "bfloat16", "float32", "float32"]
    with pytest.raises(ConfigError, match="dtype: expected one of auto, bfloat16"):
        dtype("fp8")
