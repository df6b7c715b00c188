"""The prefix cache that the ranks of a node share, and that outlives them."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.deployment import wait_for
from harness.tiny_models import edit_tensors, write_tiny_model
from tests.operating import output_of
from tests.splitwise.prompts import fresh_prompt, wait_until_all_blocks_are_free

SMALL = ["--dp", 1, "--kv-cache-tokens", 256, "--host-cache-tokens", 1024]


def ask(deployment, prompt, **body):
    body |= {"max_tokens": 8, "temperature": 0, "return_token_ids": True}
    answer = deployment.complete(prompt=prompt, **body).json()
    return answer["choices"][0]["token_ids"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("kernels", ["tuned", pytest.param("plain", marks=pytest.mark.slow)])
def test_evicted_blocks_come_back_until_the_tier_is_full_and_outlast_their_manager(launch, kernels):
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


@pytest.fixture(scope="module")
def pair(launch_shared):
    return launch_shared("--dp", 2, "--routing", "round-robin", "--stall-timeout", 2, "--admin-port", 0)


def test_one_rank_finds_what_another_has_computed_under_the_same_salt_until_a_reset(pair, mixed):
    prompt = fresh_prompt(200)
    tokens, _ = ask(mixed, prompt)
    answers = [ask(pair, prompt, cache_salt=salt) for salt in "aab"]
    assert answers == [(tokens, 0), (tokens, 192), (tokens, 0)]
    assert pair.admin("POST", "/reset_prefix_cache").ok
    assert [ask(pair, prompt, cache_salt="a")[1] for _ in range(2)] == [0, 192]


@pytest.mark.slow
def test_a_reset_holds_for_ranks_that_are_down(launch):
    deployment, prompt = launch("--dp", 1, "--admin-port", 0), fresh_prompt(200)
    ask(deployment, prompt)
    for resets, cached in ((False, 192), (True, 0)):
        output_of(deployment, "disable", 0, "--force")
        assert not resets or deployment.admin("POST", "/reset_prefix_cache").json() == {"success": True}
        output_of(deployment, "enable", 0)
        assert ask(deployment, prompt)[1] == cached


def lose_rank_midway(deployment, mixed, lose):
    """Returns how many tokens were copied rather than computed again."""
    body = {"prompt": fresh_prompt(200), "max_tokens": 120, "seed": 1, "ignore_eos": True}
    restarts = deployment.total("restarts")
    deployment.set_fault("hold", 60)
    stream = deployment.stream(**body).read_tokens(60)
    before = {rank["pid"]: rank["restored_tokens"] for rank in deployment.ranks()}
    lose(stream.rank)
    wait_for(lambda: deployment.total("restarts") > restarts)
    deployment.clear_fault("hold")
    assert stream.whole() == mixed.stream(**body).whole()
    deployment.wait_healed(restarts + 1)
    return sum(rank["restored_tokens"] - before.get(rank["pid"], 0) for rank in deployment.ranks())


@pytest.mark.parametrize(
    "how", ["SIGKILL", *(pytest.param(each, marks=pytest.mark.slow) for each in ("SIGSEGV", "SIGSTOP", ""))]
)
def test_a_moved_stream_takes_over_its_blocks_and_those_of_its_output(pair, mixed, how):
    def lose(rank):
        pair.kill_rank(rank, signal.Signals[how]) if how else output_of(pair, "restart", rank)

    assert lose_rank_midway(pair, mixed, lose) == 256


def kv_file_of(deployment):
    descriptors = f"/proc/{deployment.ranks()[0]['cache_manager_pid']}/fd"
    paths = (f"{descriptors}/{name}" for name in os.listdir(descriptors))
    return os.open(next(path for path in paths if "memfd:kv-" in os.readlink(path)), os.O_RDONLY)


@pytest.mark.slow
def test_the_cache_outlasts_restarts_but_not_other_weights_or_a_removed_rank(launch, tmp_path):
    model, prompts = write_tiny_model(tmp_path / "model"), [fresh_prompt(2000) for _ in range(2)]
    edit_tensors(model, lambda tensors: None)
    deployment = launch("--dp", 2, "--routing", "round-robin", "--host-cache-tokens", 0, model=model)
    first = [ask(deployment, prompt)[0] for prompt in prompts]
    for rank in (0, 1):
        deployment.kill_rank(rank)
    deployment.wait_healed(2)
    assert [ask(deployment, prompt) for prompt in prompts] == [(tokens, 1984) for tokens in first]
    output_of(deployment, "restart", "--rolling", "--kv-cache-tokens", 16384)
    assert [ask(deployment, prompt) for prompt in prompts] == [(tokens, 1984) for tokens in first]

    def change_one_token(tensors):  # which the samples that identify a model miss
        tensors["model.embed_tokens.weight"][70] *= -1

    edit_tensors(model, change_one_token)
    output_of(deployment, "restart", "--rolling")
    assert [ask(deployment, prompt)[1] for prompt in prompts] == [0, 0]

    with open(kv_file_of(deployment)) as file:
        before = os.fstat(file.fileno()).st_blocks
        output_of(deployment, "scale", 1)
        wait_for(lambda: os.fstat(file.fileno()).st_blocks < 0.7 * before)


@pytest.mark.slow
def test_plain_kernels_share_their_blocks_through_the_host_tier(launch, mixed_for):
    deployment, prompt = (
        launch("--dp", 2, "--routing", "round-robin", "--kernels", "plain"),
        fresh_prompt(200),
    )
    tokens, _ = ask(deployment, prompt)
    wait_for(lambda: deployment.total("host_blocks_used") == 12)
    assert ask(deployment, prompt) == (tokens, 192) and tokens == ask(mixed_for("plain"), prompt)[0]
    assert deployment.total("host_blocks_used") == 12


def test_a_manager_that_dies_in_a_copy_costs_only_recomputation(pair):
    prompt, managers = fresh_prompt(200), [psutil.Process(r["cache_manager_pid"]) for r in pair.ranks()]
    tokens, _ = ask(pair, prompt)
    wait_until_all_blocks_are_free(pair)
    for manager in managers:
        manager.suspend()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, pair, prompt)
        wait_for(lambda: pair.total("kv_blocks_used"))
        for manager in managers:
            manager.kill()
    assert answer.result() == (tokens, 0)


@pytest.mark.slow
def test_the_blocks_of_a_request_that_ends_in_nan_are_not_shared(launch, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][256] = float("nan")

    model = edit_tensors(write_tiny_model(tmp_path / "model", tie_word_embeddings=False), spoil)
    deployment, prompt = launch("--dp", 2, "--routing", "round-robin", model=model), fresh_prompt(200)
    assert deployment.complete(prompt=[*prompt, 256]).status_code == 500
    assert [ask(deployment, prompt)[1] for _ in range(2)] == [0, 192]
