"""The controller can be replaced at any moment, and the spec outlives the whole launcher."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.deployment import free_port, wait_for
from harness.tiny_models import write_tiny_model
from tests.operating import (
    BODY,
    install,
    is_refused,
    output_of,
    pids,
    replace_controller,
    succeeds,
    under_load,
)


@pytest.fixture(scope="module")
def pair(launch_shared):
    return launch_shared("--dp", 2)


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_a_new_controller_adopts_the_ranks_and_api_servers(pair, number):
    before, processes = pair.get("/status").json(), len(pair.processes())
    with under_load(pair) as answers:
        after = replace_controller(pair, number)
    assert len(answers) == 1 and len(pair.processes()) == processes
    assert all(pids(after[part]) == pids(before[part]) for part in ("ranks", "api_servers"))
    assert "the controller was restarted" in after["events"][0]["text"]


def test_a_rank_that_dies_while_there_is_no_controller_is_replaced_and_its_stream_moves(pair):
    unbroken, status = pair.stream(**BODY).whole(), pair.get("/status").json()
    restarts = pair.total("restarts")
    pair.set_fault("hold", 7)
    stream = pair.stream(**BODY).read_tokens(7)
    os.kill(status["controller_pid"], signal.SIGSTOP)
    rank = psutil.Process(status["ranks"][stream.rank]["pid"])
    rank.kill()
    wait_for(lambda: not rank.is_running())
    replace_controller(pair)
    pair.clear_fault("hold")
    assert stream.whole() == unbroken
    assert "SIGKILL" in pair.wait_healed(restarts + 1)[stream.rank]["last_error"]


def test_a_rolling_restart_goes_on_under_the_next_controller(pair):
    pair.set_fault("hang_loading")
    with ThreadPoolExecutor() as pool:
        rolling = pool.submit(is_refused, pair, "restart", "--rolling", "--kv-cache-tokens", 16000)
        wait_for(lambda: pair.ranks()[0]["state"] == "restarting")
        replace_controller(pair)
        assert "see `status`" in rolling.result()
    pair.clear_fault("hang_loading")
    wait_for(lambda: [rank["kv_blocks_total"] for rank in pair.ranks()] == [1000, 1000])
    pair.wait_healed()


@pytest.mark.slow
def test_a_controller_that_keeps_crashing_takes_down_no_rank(launch, tmp_path):
    root = install(tmp_path / "installed", "1.0")
    entry, switch = root / "fastdeploy_dp/launcher/__main__.py", tmp_path / "crash"
    entry.write_text(f"assert not __import__('os').path.exists({str(switch)!r})\n{entry.read_text()}")
    deployment = launch("--dp", 1, root=root)
    deployment.expected_exceptions.append("AssertionError")
    before = deployment.get("/status").json()
    switch.touch()
    os.kill(before["controller_pid"], signal.SIGKILL)
    wait_for(lambda: deployment.get("/status").json()["launcher_silent_s"])
    assert deployment.complete().ok and pids(deployment.ranks()) == pids(before["ranks"])
    deployment.process.terminate()
    assert deployment.wait_exit() == 1 and "error: the controller keeps failing" in deployment.output
    assert not deployment.processes()


@pytest.mark.slow
def test_a_disabled_rank_a_new_model_and_a_response_outlive_a_kill(launch, tmp_path):
    flags, env = ("--dp", 2, "--port", free_port()), {"XDG_STATE_HOME": str(tmp_path / "state")}
    first = launch(*flags, env=env)
    succeeds(first, "disable", 0)
    succeeds(first, "restart", "--rolling", "--force", "--model", write_tiny_model(tmp_path / "new", seed=1))
    answer = first.stream(**BODY).whole()
    stored = first.post("/v1/responses", {"input": "Hi", "max_output_tokens": 2}).json()
    first.process.kill()
    wait_for(lambda: not first.processes())

    second = launch(*flags, env=env)
    assert [rank["state"] for rank in second.ranks()] == ["disabled", "ready"]
    assert second.stream(**BODY).whole() == answer
    assert second.get(f"/v1/responses/{stored['id']}").json() == stored
    assert f"keeping from the last run: --model {tmp_path / 'new'}, rank 0 disabled" in second.output
    output_of(second, "stop")
    assert not list((tmp_path / "state").rglob("spec.json"))
