import math
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_dp.engine.sampler import NonFiniteLogits, pick_token, score_token
from fastdeploy_dp.engine.scheduler import Sequence
from fastdeploy_dp.ipc.messages import Sampling

SHARES = [0.15, 0.5, 0.05, 0.3]
LOGITS = np.log(SHARES).astype(np.float32) + 2


def pick(logits=LOGITS, prompt=(2,), output=(), stop_ids=(), **sampling):
    sequence = Sequence(0, [*prompt, *output], len(prompt), Sampling(99, **sampling), "", frozenset(stop_ids))
    return pick_token(np.array(logits, np.float32), sequence)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, np.square(SHARES)),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"temperature": 1e30}, [1, 1, 1, 1]),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_k": 10**12}, SHARES),
        ({"top_p": 0.85}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 0.0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.5}, [0, 0.5, 0, 0.3]),
        ({"logit_bias": {1: -100, 2: math.log(2)}}, [0.15, 0, 0.1, 0.3]),
        ({"min_tokens": 1, "stop_ids": [1, 2]}, [0.15, 0, 0, 0.3]),
    ],
)
def test_tokens_are_drawn_in_the_right_proportions(sampling, weights):
    draws = [pick(**{"temperature": 1.0, **sampling}, seed=seed) for seed in range(2000)]
    assert set(draws) == set(np.flatnonzero(weights))
    assert np.bincount(draws, minlength=4) / 2000 == pytest.approx(weights / np.sum(weights), abs=0.035)


def test_randomness_depends_on_the_seed_and_the_output_position_only():
    def draws(seed, prompt):
        return [pick([0] * 99, prompt, [5] * n, temperature=1, seed=seed) for n in range(20)]

    assert draws(1, [1]) == draws(1, [2, 3]) != draws(-1, [1])
    assert len(set(draws(1, [1]))) > 10


def test_presence_and_frequency_penalties_count_the_output_only():
    assert pick([1, 0], prompt=[0], presence_penalty=2, frequency_penalty=2) == 0
    assert pick([1, 0], prompt=[1], output=[0, 0], presence_penalty=0.6) == 0
    assert pick([1, 0], prompt=[1], output=[0, 0], presence_penalty=1.1) == 1
    assert pick([1, 0], prompt=[1], output=[0, 0], frequency_penalty=0.6) == 1


def test_the_repetition_penalty_counts_the_prompt_too_and_lowers_either_sign_once():
    assert pick([2, 1.5], prompt=[0], repetition_penalty=1.5) == 1
    assert pick([-1, -1.2], prompt=[0], repetition_penalty=1.5) == 1
    assert pick([2, 1.2], prompt=[0, 0], output=[0], repetition_penalty=1.5) == 0


def test_logprobs_list_the_best_tokens_in_order():
    scored = score_token(LOGITS, 2, 3)
    assert scored.chosen == pytest.approx(math.log(0.05))
    assert scored.top == [(token, pytest.approx(math.log(SHARES[token]))) for token in (1, 3, 0)]


TOKEN = st.integers(0, 3)


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(
    logits=st.lists(st.floats(-(2.0**99), 2.0**99, width=32), min_size=4, max_size=4),
    alternatives=st.integers(0, 20),
    sampling=st.fixed_dictionaries(
        {"temperature": st.floats(min_value=0)},
        optional={
            "top_p": st.floats(0, 1),
            "top_k": st.integers(-1, 2**63),
            "min_p": st.floats(0, 1),
            "presence_penalty": st.floats(),
            "frequency_penalty": st.floats(),
            "repetition_penalty": st.floats(min_value=0),
            "logit_bias": st.dictionaries(TOKEN, st.floats()),
            "seed": st.integers(),
            "min_tokens": st.integers(0, 5),
            "stop_ids": st.sets(TOKEN),
            "output": st.lists(TOKEN, max_size=3),
        },
    ),
)
def test_any_finite_logits_and_settings_give_a_token_and_finite_logprobs(logits, alternatives, sampling):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        token = pick(logits, **sampling)
        scored = score_token(np.array(logits, np.float32), token, alternatives)
    assert token in range(4)
    assert len(scored.top) == min(alternatives, 4)
    assert all(-math.inf < value <= 0 for value in (scored.chosen, *dict(scored.top).values()))


def test_a_token_is_picked_even_if_all_are_masked():
    assert pick(min_tokens=5, stop_ids=range(4)) == 1
    assert pick([-1e29] * 3, min_tokens=5, stop_ids=[0, 1], temperature=math.inf) == 2


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite_give_no_token_and_no_score(value):
    with pytest.raises(NonFiniteLogits):
        pick([0, value, 1])
    with pytest.raises(NonFiniteLogits):
        score_token(np.array([0, value, 1], np.float32), 0, 0)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [
        (0, 1, 0),
        (0, 0.9, 0),
        (0, 0.7, 0),
        (0, 0.3, 0),
        (3, 1, 0),
        (200, 0.95, 0),
        (550, 0.9, 0),
        (0, 1, 0.001),
        (0, 0.9, 0.1),
    ],
)
def test_a_long_tail_is_drawn_as_the_plain_definition_says(top_k, top_p, min_p):
    weights = np.array(
        [1, 0.3, 0.3, 0.1, 0.01, *np.linspace(1 / 610, 1e-4, 595)]
    )  # the tail is a fifth of it
    order = np.random.default_rng(0).permutation(600)
    logits, limits = np.log(weights[order]) * 0.7, {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    ranks = order[[pick(logits, temperature=0.7, seed=seed, **limits) for seed in range(4000)]]
    weights[weights < max(min_p, weights[top_k - 1])] = 0
    weights[weights < weights[np.searchsorted(weights.cumsum(), top_p * weights.cumsum()[-1])]] = 0
    assert weights[ranks].all()
    groups = [0, 1, 2, 3, 4, 5, 100, 250]
    drawn, shares = (
        np.add.reduceat(w / w.sum(), groups) for w in (np.bincount(ranks, minlength=600), weights)
    )
    assert (abs(drawn - shares) <= 4 * np.sqrt(shares * (1 - shares) / 4000)).all()
