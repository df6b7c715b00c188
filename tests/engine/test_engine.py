import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastdeploy_dp.checkpoint.tensor_file import map_tensors
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.messages import Load
from harness.engine import answer, request, run, start_engine, tokens
from harness.tiny_models import EOS, VOCAB_SIZE, edit_tensors, write_tiny_model

PROMPT = b"The quick brown fox jumps over the lazy dog"


@pytest.fixture(scope="module")
def engine(model_folder, cache_dir):
    return start_engine(model_folder("llama"), cache_dir=cache_dir, max_model_len=100, max_num_seqs=2)


def test_outputs_are_numbered_and_only_the_last_finishes(engine):
    [outputs] = run(engine, request(PROMPT, 3))
    assert [(o.position, o.finish, o.logprobs) for o in outputs] == [
        (0, None, None),
        (1, None, None),
        (2, "length", None),
    ]


def test_the_end_of_turn_stops_unless_it_is_ignored_or_too_early(engine):
    eager = {"logit_bias": {EOS: 100}}
    stopped, ignored, delayed = run(
        engine,
        request(PROMPT, 5, ignore_eos=False, **eager),
        request(PROMPT, 5, **eager),
        request(PROMPT, 5, ignore_eos=False, min_tokens=3, **eager),
    )
    assert (tokens(stopped), stopped[-1].finish) == ([EOS], "stop")
    assert (tokens(ignored), ignored[-1].finish) == ([EOS] * 5, "length")
    assert (tokens(delayed).index(EOS), delayed[-1].finish) == (3, "stop")


def test_the_tokenizers_end_of_turn_counts_too(tmp_path, cache_dir):
    engine = start_engine(write_tiny_model(tmp_path, eos_token_id=256), cache_dir=cache_dir)
    for token in (256, EOS):
        [outputs] = run(engine, request(PROMPT, ignore_eos=False, logit_bias={token: 100}))
        assert tokens(outputs) == [token]


def test_a_stop_token_is_sent_and_ends_the_answer(engine):
    free = tokens(run(engine, request(PROMPT))[0])
    [outputs] = run(engine, request(PROMPT, stop_token_ids=(free[4], 10**9), min_tokens=1))
    assert (tokens(outputs), outputs[-1].finish) == (free[: free.index(free[4]) + 1], "stop")


def test_an_answer_ends_at_the_length_limit(engine):
    [outputs] = run(engine, request(range(97), 50))
    assert (len(outputs), outputs[-1].finish) == (3, "length")


def test_a_prompt_can_be_scored_alone_even_if_it_is_cached(engine):
    run(engine, request(range(99), 1))
    [[output]] = run(engine, request(range(100), 0, prompt_logprobs=True, logprobs=2))
    assert (output.token, output.finish, output.cached_tokens) == (None, "length", 0)
    assert [len(entry.top) for entry in output.prompt_logprobs] == [2] * 99


def test_prompt_scores_and_the_prefix_hit_are_reported_once(engine):
    [scored] = run(engine, request(PROMPT, 3, prompt_logprobs=True))
    assert [output.prompt_logprobs is not None for output in scored] == [True, False, False]
    [resumed] = run(engine, request(PROMPT, 3, prompt_logprobs=True, output=tokens(scored[:1])))
    assert [(o.prompt_logprobs, o.cached_tokens) for o in resumed] == [(None, 32), (None, 0)]


def test_a_prefix_is_shared_only_under_the_same_salt(engine):
    before = engine.load().prefill_tokens
    hits = [run(engine, request(PROMPT, 1, salt=salt))[0][0].cached_tokens for salt in ("a", "b", "a")]
    assert hits == [0, 0, 32]
    assert engine.load().prefill_tokens - before == 3 * len(PROMPT) - 32


def test_an_abort_frees_blocks_at_once_and_spares_the_others(engine):
    [expected] = run(engine, request(PROMPT, logprobs=1))
    for key in range(3):
        engine.add(key, request(PROMPT, logprobs=1, salt=f"abort {key}"))
    outputs = engine.step()[1:]
    done = engine.load().prefill_tokens
    assert engine.load() == Load(2, 1, 6, done)
    for key in (0, 2, 99):
        engine.abort(key)
    assert engine.load() == Load(1, 0, 3, done)
    while engine.has_work:
        outputs += engine.step()
    assert answer(outputs) == answer(expected)
    assert engine.step() == []


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (request([]), "empty"),
        (request(range(100)), "limit of 100"),
        (request(range(101), 0), "limit of 100"),
        (request(range(95), output=range(5)), "limit of 100"),
        (request([1, VOCAB_SIZE]), "vocabulary"),
        (request([-1, 1]), "vocabulary"),
        (request([1], output=[2**40]), "vocabulary"),
        (request([1], logit_bias={VOCAB_SIZE: 1}), "logit_bias"),
    ],
)
def test_a_request_that_can_never_run_is_refused(engine, bad, reason):
    with pytest.raises(ValueError, match=reason):
        engine.add(0, bad)
    assert not engine.has_work


@pytest.mark.parametrize("kernels", ["tuned", "plain"])
def test_another_thread_can_step_and_every_long_layer_reports_progress(
    model_folder, cache_dir, kernels, monkeypatch
):
    monkeypatch.setattr("fastdeploy_dp.engine.kernels.cpu.program._PRODUCTS_PER_REPORT", 1)
    reports = []
    engine = start_engine(
        model_folder("llama"),
        cache_dir=cache_dir,
        kernels=kernels,
        threads=2,
        on_progress=lambda: reports.append(1),
    )
    expected = tokens(run(engine, request(PROMPT))[0])
    reports.clear()
    with ThreadPoolExecutor(1) as pool:
        assert tokens(pool.submit(run, engine, request(PROMPT)).result()[0]) == expected
    assert len(reports) >= 3 * len(expected)  # two layers and the head


def test_the_length_limit_defaults_to_what_fits_and_one_request_can_fill_the_cache(model_folder, cache_dir):
    folder = model_folder("llama")
    assert start_engine(folder, cache_dir=cache_dir, kv_cache_tokens=10_000).max_model_len == 8192
    engine = start_engine(folder, cache_dir=cache_dir, kv_cache_tokens=64)
    assert (engine.max_model_len, engine.kv_blocks) == (64, 4)
    assert list(map(len, run(engine, request(b"a", 99), request(range(63), 99)))) == [63, 1]


@pytest.mark.parametrize(("length", "remedy"), [(8193, "made for"), (4096, "--kv-cache-tokens")])
def test_an_impossible_length_limit_is_refused(model_folder, length, remedy):
    with pytest.raises(ConfigError, match=remedy):
        start_engine(model_folder("llama"), max_model_len=length)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"intermediate_size": 128}, StartupError, r"gate_proj.weight of shape \[128, 64\]"),
        ({"tie_word_embeddings": False}, StartupError, "lm_head.weight"),
        ({"architectures": ["GptOssForCausalLM"]}, ConfigError, "external engine"),
        ({"rope_scaling": {"type": "longrope"}}, ConfigError, "longrope.*serve --engine vllm --model /"),
        ({"quantization_config": {}}, ConfigError, "quantized"),
        ({"num_key_value_heads": 3}, ConfigError, "num_key_value_heads"),
        ({"head_dim": 15}, ConfigError, "head_dim"),
        ({"num_hidden_layers": 0}, ConfigError, "positive"),
    ],
)
def test_a_checkpoint_that_would_not_run_exactly_is_refused(tmp_path, change, error, message):
    config = write_tiny_model(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(error, match=message):
        start_engine(tmp_path)


def test_a_head_of_its_own_is_used_although_the_config_says_tied(model_folder, tmp_path, cache_dir):
    config = write_tiny_model(tmp_path, "qwen3") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    tied, untied = (start_engine(folder, cache_dir=cache_dir) for folder in (tmp_path, model_folder("qwen3")))
    assert tokens(run(tied, request(PROMPT))[0]) == tokens(run(untied, request(PROMPT))[0])


def test_a_tied_head_keeps_its_bias(tmp_path, cache_dir):
    bias = np.where(np.arange(VOCAB_SIZE) == 7, 100, 0).astype(np.float32)
    edit_tensors(write_tiny_model(tmp_path), lambda tensors: tensors.update({"lm_head.bias": bias}))
    assert tokens(run(start_engine(tmp_path, cache_dir=cache_dir), request(PROMPT, 3))[0]) == [7] * 3


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_nan_in_any_tensor_fails_the_first_token(tmp_path, cache_dir, quantization):
    one_layer = {"family": "llama", "num_hidden_layers": 1, "tie_word_embeddings": False}
    for name in map_tensors(write_tiny_model(tmp_path, **one_layer) / "model.safetensors"):
        folder = write_tiny_model(tmp_path / name, **one_layer)
        edit_tensors(folder, lambda tensors, name=name: tensors[name].fill(np.nan))
        engine = start_engine(folder, cache_dir=cache_dir, quantization=quantization)
        [[output]] = run(engine, request([0], 5))
        assert (output.token, output.finish, output.failure.cause) == (None, "error", "model"), name


@pytest.mark.parametrize("kernels", ["tuned", "plain"])
def test_nan_fails_only_the_requests_that_meet_it(tmp_path, cache_dir, kernels):
    folder = write_tiny_model(tmp_path, tie_word_embeddings=False)
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][0].fill(np.nan))
    engine = start_engine(folder, cache_dir=cache_dir, kernels=kernels, kv_cache_tokens=256)
    sound = [request(PROMPT[:length], logit_bias={0: -100}) for length in (3, 20)]
    expected = list(map(tokens, run(engine, *sound)))
    broken = [request([0] * 90), request([1, 0, 1], prompt_logprobs=True), request([0], grammar='start: "a"')]
    for _ in range(2):  # the second time, the sound ones get blocks that have held NaN
        results = run(engine, *broken, *sound)
        assert [[output.finish for output in outputs] for outputs in results[:3]] == [["error"]] * 3
        assert list(map(tokens, results[3:])) == expected


def test_importing_the_engine_and_paddle_is_silent_and_keeps_signal_handlers_and_logging():
    script = """
import logging, signal
signal.signal(signal.SIGTERM, lambda *_: print("terminated"))
signal.signal(signal.SIGINT, signal.default_int_handler)
import fastdeploy_dp.engine.engine, fastdeploy_dp.engine.kernels.plain.kernels
signal.raise_signal(signal.SIGTERM)
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("interrupted")
print(logging.root.handlers)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.stdout.split(), result.stderr) == (["terminated", "interrupted", "[]"], "")
