"""A vLLM parser that cannot go on from token ids: it opens the reasoning anew in each request."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.external.real.agent import TOOLS, tell
from tests.external.real.engine_choice import NAME
from tests.external.real.gated import (
    answer_of,
    cue,
    engine_behind_gate,
    open_stream,
    start_gated,
    wait_until_held,
)

pytestmark = [pytest.mark.timeout(1800), pytest.mark.skipif(NAME != "vllm", reason="run `make test-vllm`")]


def test_a_kill_in_the_reasoning_or_in_the_text_leaves_the_answer_unchanged(launch, tmp_path):
    parsers = "--reasoning-parser", "minimax_m2_append_think", "--enable-auto-tool-choice"
    pair = start_gated(launch, tmp_path, parsers=[*parsers, "--tool-call-parser", "hermes"])
    for rank in pair.ranks():
        assert "token_ids" not in rank["resume_strategies"]["text"]

    bodies = [tell(), tell(logprobs=True), tell(tools=TOOLS)]
    unbroken = [answer_of(open_stream(pair, body)) for body in bodies]
    cases = [(number, cue("hold", count)) for number in range(len(bodies)) for count in (5, -8)]
    with ThreadPoolExecutor(len(cases)) as pool:
        opening = [pool.submit(open_stream, pair, bodies[number], name) for number, name in cases]
        wait_until_held(pair, [name for _, name in cases])
        streams = [stream.result() for stream in opening]
    engine_behind_gate(pair, 0).kill()
    assert [answer_of(stream) for stream in streams] == [unbroken[number] for number, _ in cases]
    assert pair.metric("moves_total", outcome="succeeded") == len(cases)
