"""Engines whose health check passes while they fail requests, answer garbage or are slow."""

import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastdeploy_dp.client.admin import find_launcher
from harness.deployment import wait_for
from tests.external.engines import attempts_of, engine_pid

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared(launch_shared, vllm):
    return launch_shared(*vllm, "--dp", 3, "--api-server-count", 1, "--stall-timeout", 600)


@pytest.fixture
def fleet(shared):
    shared.wait_healed()
    shared.restarts = shared.total("restarts")
    return shared


def healths(deployment):
    return [rank["health"] for rank in deployment.ranks()]


def send(deployment, count, **body):
    """The ranks that answered. Every answer must be whole; half are streamed."""

    def one(number):
        if number % 2:
            return (stream := deployment.stream(**body)).whole() and stream.rank
        answer = deployment.complete(**body)
        assert answer.ok and answer.json()["choices"][0]["text"]
        return int(answer.headers["x-dp-rank"])

    with ThreadPoolExecutor(6) as pool:
        return set(pool.map(one, range(count)))


@pytest.mark.parametrize(
    ("fault", "reason"), [("fail", "500 InternalServerError"), ("garbage", "not JSON"), ("new_key", "401")]
)
def test_two_broken_engines_of_three_fail_no_request_and_are_ejected_until_they_work(fleet, fault, reason):
    faults = [f"{fault}.{engine_pid(fleet, rank)}" for rank in (0, 2)]
    for name in faults:
        fleet.set_fault(name)
    assert send(fleet, 30) == {1}
    wait_for(lambda: healths(fleet) == ["ejected", "ok", "ejected"])
    assert reason in fleet.ranks()[0]["health_reason"] and fleet.metric("rank_avoided") == 2
    assert "EngineCore" not in fleet.get("/status").text  # that message quotes the prompt
    assert json.loads(fleet.command("status", "--json").stdout)["ranks"][2]["health"] == "ejected"
    wait_for(lambda: "rank 2 is ejected, because it fails" in fleet.output)
    send(fleet, 12, user=fault)
    assert set(attempts_of(fleet, fault)) == {engine_pid(fleet, 1)}

    for name in faults:
        fleet.clear_fault(name)
    fleet.wait_healed()
    assert send(fleet, 30) == {0, 1, 2} and fleet.total("restarts") == fleet.restarts


def test_a_slow_engine_gets_no_traffic_until_it_has_recovered(fleet):
    fleet.set_fault(slow := f"slow.{engine_pid(fleet, 1)}", 0.5)
    wait_for(lambda: send(fleet, 6, max_tokens=2) and healths(fleet)[1] == "slow")
    assert "for a probe" in fleet.ranks()[1]["health_reason"] and 1 not in send(fleet, 20)
    fleet.clear_fault(slow)
    fleet.wait_healed()
    assert fleet.total("restarts") == fleet.restarts


def test_a_fault_that_all_engines_share_ejects_none_and_its_retries_are_bounded(fleet):
    fleet.set_fault("fail")
    assert {fleet.complete(user="shared").status_code for _ in range(200)} == {500}
    assert "ejected" not in healths(fleet) and 200 < len(attempts_of(fleet, "shared")) < 350
    fleet.clear_fault("fail")
    assert send(fleet, 6)


def test_an_engine_that_keeps_failing_is_replaced(launch, vllm):
    pair = launch(*vllm, "--dp", 2, "--stall-timeout", 3)
    pair.set_fault(f"fail.{engine_pid(pair, 0)}")
    assert send(pair, 20) == {1}
    first, second = pair.wait_healed(1)
    assert "fails a probe" in first["last_error"]
    assert second["restarts"] == 0


def test_an_engine_that_gets_sigkill_counts_as_killed_from_outside(fleet):
    os.kill(engine_pid(fleet, 2), signal.SIGKILL)
    fleet.wait_healed(fleet.restarts + 1)
    launcher = asyncio.run(find_launcher(fleet.url))
    assert asyncio.run(launcher.describe()).membership.members[2].killed_from_outside
