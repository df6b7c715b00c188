import re
import threading

import pytest

from fastdeploy_dp.engine.constraint import Constraint
from harness.engine import request, run, start_engine, tokens
from harness.tiny_models import EOS

DIGITS = {"grammar": "start: /[0-9]{40}/", "temperature": 1, "max_tokens": 60}


@pytest.fixture(scope="module")
def engine(model_folder, cache_dir):
    return start_engine(model_folder("llama"), kv_cache_tokens=128, cache_dir=cache_dir)


def test_neither_preemption_nor_a_move_changes_a_constrained_answer(engine):
    requests = [request([seed], seed=seed, **DIGITS) for seed in range(4)]  # more than the cache holds
    alone = [tokens(run(engine, each)[0]) for each in requests]
    assert all(re.fullmatch(rb"\d{40}", bytes(each[:-1])) and each[-1] == EOS for each in alone)
    assert list(map(tokens, run(engine, *requests))) == alone
    assert tokens(run(engine, request([0], seed=0, output=alone[0][:17], **DIGITS))[0]) == alone[0][17:]


def test_a_slow_grammar_holds_up_no_other_request(engine, monkeypatch):
    expected = tokens(run(engine, request([1], **DIGITS))[0])
    released, after = threading.Event(), Constraint._mask_after
    monkeypatch.setattr(Constraint, "_mask_after", lambda *args: released.wait(60) and after(*args))
    engine.add(0, request([1], **DIGITS))
    engine.add(1, request([2], 10))
    engine.add(2, request([3], **DIGITS))
    assert [output.key for _ in range(12) for output in engine.step()] == [1] * 10
    engine.abort(2)
    released.set()
    outputs = []
    while engine.has_work:
        outputs += engine.step()
    assert tokens(outputs) == expected
    assert engine.load().kv_blocks_used == 0
