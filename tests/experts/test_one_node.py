"""Real ranks that share the 8 experts of a tiny model."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.deployment import wait_for
from harness.tiny_models import write_tiny_model
from tests.experts.answers import SPREAD, answer, begin, experts_of, finish, serves_on, states, under_load
from tests.operating import is_refused, output_of, pids, succeeds

NEVER = 600  # as a stall timeout, so that only the exchange can get a test past a frozen rank


@pytest.fixture(scope="module")
def started(launch_shared, moe_model):
    return launch_shared("--dp", 4, *SPREAD, "--stall-timeout", NEVER, model=moe_model)


@pytest.fixture
def four(started):
    """Four ranks with two copies of each expert. Ranks 0 and 2 hold the same ones."""
    started.wait_healed()
    return started


def mapped_experts(pid):
    files = " ".join(each.path for each in psutil.Process(pid).memory_maps())
    assert "model.safetensors" not in files
    return sorted(map(int, re.findall(r"-expert(\d+)\.safetensors", files)))


def test_each_rank_maps_only_its_share_and_answers_like_a_single_rank(four, expected):
    ranks, streams = four.ranks(), [begin(four) for _ in range(4)]
    assert {stream.rank for stream in streams} == {0, 1, 2, 3}
    assert {finish(stream) for stream in streams} == {expected}
    assert [(rank["group"], rank["experts"]) for rank in ranks] == [(0, 4), (1, 4), (2, 4), (3, 4)]
    assert [rank["expert_ids"] for rank in ranks] == [[0, 1, 2, 3], [4, 5, 6, 7]] * 2
    assert all(mapped_experts(rank["pid"]) == rank["expert_ids"] for rank in ranks)


def test_status_and_metrics_show_the_load_and_the_experts_with_one_copy(four, moe_model):
    answer(four)
    restarts = four.total("restarts")
    wait_for(lambda: four.metric("expert_rows_total") == sum(experts_of(four)["rows"]) > 0)
    assert (four.metric("rank_experts"), four.metric("expert_copies", expert="5")) == (16, 2)
    assert four.metric("experts_single_copy") == 0
    succeeds(four, "disable", 1)
    experts = experts_of(four)
    assert (experts["copies"], experts["single_copy"]) == ([2] * 4 + [1] * 4, [4, 5, 6, 7])
    assert (four.metric("experts_single_copy"), four.metric("experts_missing")) == (4, 0)
    assert "only one rank holds experts 4-7" in output_of(four, "status")
    for command in (("disable", 3), ("restart", 3), ("restart", "--rolling")):
        assert "no other rank holds experts 4-7" in is_refused(four, *command)
    assert four.total("restarts") == restarts
    succeeds(four, "enable", 1)


def test_a_killed_rank_changes_no_token_and_restarts_alone(four, expected):
    before = four.ranks()
    with under_load(four) as answers:
        four.kill_rank(1)
        after = four.wait_healed(restarts=sum(rank["restarts"] for rank in before) + 1)
        serves_on(answers)
    assert set(answers) == {expected}
    assert [old == new for old, new in zip(pids(before), pids(after), strict=True)] == [
        True,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("how", ["stopped", "stuck in its token loop"])
def test_calls_leave_a_frozen_rank_long_before_the_stall_timeout(four, expected, how):
    before = four.ranks()
    if how == "stopped":
        four.kill_rank(1, signal.SIGSTOP)
    else:
        four.set_fault("freeze.1")
    with ThreadPoolExecutor() as pool:
        # One of each four goes to the frozen rank. The second four begin when it is surely frozen.
        answers = [pool.submit(answer, four) for _ in range(4)]
        try:
            wait_for(lambda: sum(each.done() for each in answers) == 3)
            answers += [pool.submit(answer, four) for _ in range(4)]
            wait_for(lambda: sum(each.done() for each in answers) == 6)
            assert pids(four.ranks()) == pids(before)
        finally:
            four.clear_fault("freeze.1")
            os.kill(before[1]["pid"], signal.SIGCONT if how == "stopped" else signal.SIGKILL)
    assert {each.result() for each in answers} == {expected}
    four.wait_healed(sum(rank["restarts"] for rank in before) + (how != "stopped"))


@pytest.mark.slow
def test_a_rolling_restart_and_a_change_of_weights_lose_no_request(launch, moe_model, expected, tmp_path):
    deployment = launch("--dp", 4, *SPREAD, "--start-concurrency", 1, model=moe_model)
    other = write_tiny_model(tmp_path / "other", "mixtral")
    with under_load(deployment) as answers:
        assert "4 of 4 are ready" in output_of(deployment, "restart", "--rolling", "--model", other)
        serves_on(answers)
    alone = answer(launch("--dp", 1, model=other))
    assert set(answers) == {expected, alone} and answers[-1] == alone


@pytest.mark.slow
def test_with_one_copy_requests_wait_for_it_and_unsafe_commands_are_refused(
    launch, moe_model, tiny_model, expected
):
    flags = "--dp", 2, *SPREAD, "--expert-replicas", 1, "--stall-timeout", NEVER
    deployment = launch(*flags, model=moe_model)
    before = pids(deployment.ranks())
    assert "no other rank holds experts 0-3" in is_refused(deployment, "restart", "--rolling")
    assert "scale to a multiple of 2" in is_refused(deployment, "scale", 1)
    dense = is_refused(deployment, "restart", "--rolling", "--force", "--model", tiny_model)
    assert "between a dense model and one with experts" in dense and pids(deployment.ranks()) == before

    with under_load(deployment) as answers:
        deployment.set_fault("hang_loading.1")
        deployment.kill_rank(1)
        wait_for(lambda: states(deployment) == ["waiting", "restarting"])
        assert deployment.ranks()[0]["phase"] == "waiting for experts 4-7"
        assert (experts_of(deployment)["missing"], deployment.get("/health").status_code) == (
            [4, 5, 6, 7],
            503,
        )
        deployment.clear_fault("hang_loading.1")
        serves_on(answers)
    assert set(answers) == {expected} and deployment.wait_healed()[0]["pid"] == before[0]

    with under_load(deployment) as answers:
        assert [rank["experts"] for rank in succeeds(deployment, "scale", 4)] == [4] * 4
        assert experts_of(deployment)["copies"] == [2] * 8
        succeeds(deployment, "scale", 2)
    assert set(answers) == {expected}

    deployment.set_fault("slow", 0.02)
    streams = [begin(deployment).read_tokens(1) for _ in range(2)]
    deployment.process.terminate()
    assert {finish(stream) for stream in streams} == {expected} and deployment.wait_exit() == 0


def test_a_request_that_crashes_ranks_is_blamed_and_no_other(four, expected):
    four.set_fault("poison")
    try:
        with under_load(four) as answers:
            response = four.complete(prompt=[13, 13, 13])
    finally:
        four.clear_fault("poison")
    assert response.json()["error"]["code"] == "request_crashes_ranks" and set(answers) == {expected}


def test_prefill_and_decode_ranks_share_experts_too(launch, moe_model, expected):
    flags = "--prefill", 1, "--decode", 2, "--min-prefill-tokens", 1, "--expert-replicas", 1
    deployment = launch(*flags, "--enable-expert-parallel", model=moe_model)
    assert [rank["experts"] for rank in deployment.ranks()] == [8, 4, 4]
    assert (
        wait_for(lambda: (each := answer(deployment)) and deployment.total("received_tokens") and each)
        == expected
    )


@pytest.mark.slow
def test_answering_calls_does_not_hide_a_stuck_engine(launch, moe_model):
    flags = "--dp", 2, *SPREAD, "--expert-replicas", 1, "--stall-timeout", 8, "--multi-api-server"
    deployment = launch(*flags, model=moe_model)
    deployment.set_fault("mute.1")

    def is_replaced():
        deployment.complete(url=deployment.urls[0], max_tokens=4)  # rank 0 keeps calling rank 1
        return deployment.ranks()[1]["crashes"]

    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(deployment.complete, url=deployment.urls[1], max_tokens=4)
        threading.Thread(target=clear_once_crashed, args=[deployment], daemon=True).start()
        try:
            wait_for(is_replaced)
        finally:
            deployment.clear_fault("mute.1")
    assert stuck.result().status_code == 200


def clear_once_crashed(deployment):
    """A mute rank cannot warm up again, and rank 0's request waits for it."""
    wait_for(lambda: deployment.ranks()[1]["crashes"])
    deployment.clear_fault("mute.1")
