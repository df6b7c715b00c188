"""Against `transformers` in float32; make_expected.py made the values."""

import pytest

from harness.engine import request, run, start_engine, tokens
from harness.tiny_models import FAMILIES
from tests.engine.expected import EXPECTED, MARKS


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, kernels), marks=MARKS.get(name, []))
        for name in (*FAMILIES, *MARKS)
        for kernels in ("tuned", "plain")
    ],
    ids="-".join,
)
def subject(request, model_folder, cache_dir):
    name, kernels = request.param
    cases = EXPECTED[name]
    if name not in FAMILIES and kernels == "plain":  # a step takes Paddle up to seconds on one core
        cases = [
            case | {"output": case["output"][:4], "logprobs": case["logprobs"][:4]} for case in cases[:3]
        ]
    return start_engine(model_folder(name), kernels=kernels, dtype="float32", cache_dir=cache_dir), cases


def greedy(case, salt, **sampling):
    return request(case["prompt"], len(case["output"]), salt=salt, **sampling)


def test_greedy_output_alone(subject):
    engine, cases = subject
    for number, case in enumerate(cases):
        [outputs] = run(engine, greedy(case, f"alone {number}", logprobs=0, prompt_logprobs=True))
        assert tokens(outputs) == case["output"]
        assert [o.logprobs.chosen for o in outputs] == pytest.approx(case["logprobs"], abs=2e-3)
        scores = [entry.chosen for entry in outputs[0].prompt_logprobs]
        assert scores == pytest.approx(case["prompt_logprobs"], abs=2e-3)


def test_greedy_output_in_a_batch_without_and_with_a_prefix_hit(subject):
    engine, cases = subject
    requests = [greedy(case, f"batch {number}") for number, case in enumerate(cases)]
    for hits in ([0] * len(cases), [(len(case["prompt"]) - 1) // 16 * 16 for case in cases]):
        results = run(engine, *requests)
        assert [tokens(outputs) for outputs in results] == [case["output"] for case in cases]
        assert [outputs[0].cached_tokens for outputs in results] == hits
