"""An agent on the Responses API, translated, while the ranks of a real engine are killed under it."""

import pytest

from tests.external.real.engine_choice import NAME, START
from tests.external.real.gated import cue, start_gated, wait_until_held
from tests.translation.agent_loop import check_agent_loop

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(NAME == "fastdeploy", reason="FastDeploy cannot run the tiny model"),
]


def test_an_agent_completes_its_loop_while_a_rank_is_killed_in_each_turn(launch, tmp_path):
    pair = start_gated(launch, tmp_path)

    def prepare_turn(turn):
        pair.wait_healed(turn, START)
        return cue("hold", -8)  # inside the call, and inside the final text

    def kill(request_id, rank):
        wait_until_held(pair, [request_id])
        pair.kill_rank(rank)

    check_agent_loop(
        pair, prepare_turn, ["response.reasoning_text.delta", "response.output_text.delta"], kill
    )
