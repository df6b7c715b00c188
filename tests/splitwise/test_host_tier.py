import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployment import wait_for
from tests.splitwise.prompts import fresh_prompt, wait_until_all_blocks_are_free

SMALL = ["--dp", 1, "--kv-cache-tokens", 256, "--host-cache-tokens", 1024]


def ask(deployment, prompt):
    answer = deployment.complete(prompt=prompt, max_tokens=8, temperature=0, return_token_ids=True).json()
    return answer["choices"][0]["token_ids"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("kernels", ["tuned", pytest.param("plain", marks=pytest.mark.slow)])
def test_evicted_blocks_come_back_until_the_tier_is_full_or_its_manager_dies(launch, kernels):
    deployment = launch(*SMALL, "--kernels", kernels)
    prompts = [fresh_prompt(200) for _ in range(4)]
    first = [ask(deployment, prompt) for prompt in prompts]
    computed = deployment.total("prefill_tokens_total")
    assert [ask(deployment, prompt) for prompt in prompts] == [(tokens, 192) for tokens, _ in first]
    assert deployment.total("prefill_tokens_total") == computed + 4 * 8
    assert deployment.total("restored_tokens") > 0

    for _ in range(8):
        ask(deployment, fresh_prompt(200))
    assert 0 < deployment.total("host_blocks_used") <= 1024 // 16
    assert [ask(deployment, prompt) for prompt in prompts] == first

    before = deployment.ranks()[0]
    os.kill(before["cache_manager_pid"], signal.SIGKILL)
    wait_for(lambda: deployment.ranks()[0]["cache_manager_pid"] != before["cache_manager_pid"])
    assert [ask(deployment, prompt)[0] for prompt in prompts] == [tokens for tokens, _ in first]
    assert ask(deployment, prompts[0]) == (first[0][0], 192)
    assert deployment.ranks()[0]["pid"] == before["pid"]


@pytest.mark.slow
def test_answers_stay_exact_while_saves_restores_and_preemptions_overlap(launch, mixed):
    deployment = launch(*SMALL)
    stems = [fresh_prompt(20 + 15 * number) for number in range(10)]
    bodies = [
        {"prompt": stems[n * 7 % 10] + [n % 3], "max_tokens": 20 + n % 60, "seed": n} for n in range(60)
    ]
    with ThreadPoolExecutor(8) as pool:
        answers = [
            list(pool.map(lambda body, d=d: d.stream(**body).whole(), bodies)) for d in (deployment, mixed)
        ]
    assert answers[0] == answers[1]
    assert deployment.total("restored_tokens") > 0
    wait_until_all_blocks_are_free(deployment)
