import random

import pytest

from fastdeploy_dp.engine.speculation import Guesser
from harness.engine import request, run, start_engine


def test_it_guesses_further_while_it_is_right_and_gives_up_on_short_matches_that_mislead():
    guesser, text = Guesser(), list(range(100))
    assert guesser.guess([*text, 10], 8) == []
    assert guesser.guess([*text, 10, 11], 8) == [12, 13, 14]
    guesser.learn(3, 3)
    assert guesser.guess([*text, *range(10, 16)], 8) == [16, 17, 18, 19, 20, 21]
    guesser.learn(6, 0)
    assert guesser.guess([*text, *range(10, 16), 50, 51, 52], 8) == []


@pytest.mark.parametrize("seed", range(12))
def test_answers_and_logprobs_are_those_without_speculation(model_folder, cache_dir, seed):
    """A bias towards few tokens makes the text repeat itself, but not always. The cache is too small."""
    chance = random.Random(seed)
    requests = [
        request(
            chance.choices(range(3), k=chance.randint(5, 60)),
            chance.randint(60, 120),
            temperature=chance.choice([0, 0.5, 1]),
            seed=chance.randrange(99),
            logit_bias={token: 50.0 - token for token in range(chance.randint(1, 3))},
            frequency_penalty=chance.choice([0, 0.05]),
            logprobs=2,
            prompt_logprobs=chance.random() < 0.3,
        )
        for _ in range(chance.randint(1, 3))
    ]
    folder, answers, steps = model_folder(chance.choice(["llama", "gemma3", "mixtral"])), [], []
    for most in (0, 7):
        settings = {"kv_cache_tokens": 208, "speculative_tokens": most, "cache_dir": cache_dir}
        engine = start_engine(folder, on_phase=str, **settings)
        engine.step = lambda step=engine.step, most=most: steps.append(most) or step()
        outputs = [*run(engine, *requests), *run(engine, *requests)]  # the second time from the cache
        answers.append([[(o.position, o.token, o.finish, o.logprobs) for o in each] for each in outputs])
    assert answers[0] == answers[1]
    assert steps.count(7) < steps.count(0)


@pytest.mark.parametrize("mask_wait", [0, 5], ids=["slow masks", "quick masks"])
def test_an_answer_under_a_grammar_is_that_without_speculation(
    model_folder, cache_dir, monkeypatch, mask_wait
):
    monkeypatch.setattr("fastdeploy_dp.engine.engine._MASK_WAIT", mask_wait)
    item = request(b"abcabd", 90, grammar='start: ("abc" /[12]/ "defg")+', temperature=1, logprobs=2)
    answers, steps = [], []
    for most in (0, 7):
        engine = start_engine(model_folder("llama"), speculative_tokens=most, cache_dir=cache_dir)
        engine.step = lambda step=engine.step, most=most: steps.append(most) or step()
        answers.append([(o.position, o.token, o.finish, o.logprobs) for o in run(engine, item)[0]])
    assert answers[0] == answers[1] and len(answers[0]) == 90
    assert not mask_wait or steps.count(7) < steps.count(0) * 0.8
