"""With the tuned kernels, a token's logits do not depend on how they were computed."""

import pytest

from fastdeploy_dp.engine import engine as engine_module
from fastdeploy_dp.engine.sampler import pick_token
from harness.engine import answer, request, run, start_engine, tokens
from harness.tiny_models import FAMILIES
from tests.engine.expected import EXPECTED, MARKS


@pytest.fixture
def logits(monkeypatch):
    """For each context that a token was picked for, the bytes of its logits each time."""
    seen = {}

    def record(row, sequence, allowed):
        seen.setdefault(tuple(sequence.tokens), []).append(row.tobytes())
        return pick_token(row, sequence, allowed)

    monkeypatch.setattr(engine_module, "pick_token", record)
    return seen


@pytest.mark.parametrize(
    "name", [*FAMILIES, *(pytest.param(name, marks=marks) for name, marks in MARKS.items())]
)
def test_logits_are_bit_identical_across_batches_chunks_threads_and_recomputation(
    name, model_folder, cache_dir, logits
):
    def engine(**settings):
        return start_engine(model_folder(name), cache_dir=cache_dir, **settings)

    longest = EXPECTED[name][-1]["prompt"]
    # The last one decodes across the boundary between two segments of attention.
    prompts = [case["prompt"] for case in EXPECTED[name][:-1]] + [longest[:254]]
    requests = [request(prompt, 5) for prompt in prompts]
    first = engine()
    alone = [tokens(run(first, item)[0]) for item in requests]
    run(first, *requests * 4)
    run(engine(threads=2, max_num_batched_tokens=7), *requests)
    recomputed = [request(prompt + output[:4], 1) for prompt, output in zip(prompts, alone, strict=True)]
    run(engine(threads=3, max_num_batched_tokens=2048), *recomputed, *requests)

    assert len(logits) == 5 * len(prompts)
    assert all(len(rows) >= 7 and len(set(rows)) == 1 for rows in logits.values())


SAMPLED = {
    "temperature": 1.2,
    "top_p": 0.95,
    "seed": 7,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.3,
    "repetition_penalty": 1.2,
    "logprobs": 3,
}


def test_a_request_resumed_on_another_engine_goes_on_exactly(model_folder, cache_dir):
    first, second = (start_engine(model_folder("qwen3"), cache_dir=cache_dir) for _ in range(2))
    settings = {**SAMPLED, "min_tokens": 20, "stop_token_ids": tuple(range(0, 259, 4))}
    [unbroken] = run(first, request(b"Tell me a story", 40, **settings))
    assert len(unbroken) > 20
    for cut in range(1, len(unbroken)):
        [rest] = run(second, request(b"Tell me a story", 40, output=tokens(unbroken[:cut]), **settings))
        assert answer(rest) == answer(unbroken[cut:])


def test_preemption_changes_no_answer(model_folder, cache_dir):
    requests = [request(bytes([65 + n]) * (5 + 9 * n), 60, prompt_logprobs=True, **SAMPLED) for n in range(6)]
    roomy = start_engine(model_folder("llama"), cache_dir=cache_dir)
    tight = start_engine(
        model_folder("llama"), cache_dir=cache_dir, kv_cache_tokens=128, max_num_batched_tokens=3
    )
    assert list(map(answer, run(tight, *requests))) == list(map(answer, run(roomy, *requests)))
    assert tight.load().prefill_tokens > roomy.load().prefill_tokens


def test_a_prompt_preempted_while_it_is_scored_keeps_its_scores(model_folder, cache_dir):
    requests = [request(b"a" * 15, 100), request(range(90), 2, prompt_logprobs=True, logprobs=2)]
    roomy = start_engine(model_folder("llama"), cache_dir=cache_dir)
    tight = start_engine(
        model_folder("llama"), cache_dir=cache_dir, kv_cache_tokens=144, max_num_batched_tokens=2
    )
    assert list(map(answer, run(tight, *requests))) == list(map(answer, run(roomy, *requests)))
    assert tight.load().prefill_tokens > roomy.load().prefill_tokens
