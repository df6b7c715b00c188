import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployment import wait_for
from harness.tiny_models import write_tiny_model
from tests.operating import BODY, is_refused, output_of, pids, succeeds, under_load


@pytest.fixture(scope="module")
def pair(launch_shared):
    return launch_shared("--dp", 2)


def test_restarting_a_rank_moves_what_does_not_finish_in_time(pair):
    unbroken = pair.stream(**BODY).whole()
    pair.set_fault("hold", 7)
    stream = pair.stream(**BODY).read_tokens(7)
    before = pair.ranks()
    after = succeeds(pair, "restart", stream.rank)
    pair.clear_fault("hold")
    assert stream.whole() == unbroken
    assert [old != new for old, new in zip(pids(before), pids(after), strict=True)] == [
        r == stream.rank for r in (0, 1)
    ]
    assert after[stream.rank]["state"] == "ready" and after[stream.rank]["last_error"] is None


@pytest.mark.slow
def test_a_rolling_restart_with_slow_starts_fails_no_request(pair):
    before = pair.ranks()
    with under_load(pair) as answers, ThreadPoolExecutor() as pool:
        pair.set_fault("hang_loading")
        rolling = pool.submit(succeeds, pair, "restart", "--rolling", "--kv-cache-tokens", 16000)
        wait_for(lambda: pair.ranks()[0]["state"] == "restarting")
        served = pair.total("requests_total")
        wait_for(lambda: pair.total("requests_total") > served + 8)
        assert "nothing to apply" in output_of(pair, "reload")
        pair.clear_fault("hang_loading")
        after = rolling.result()
    assert len(answers) == 1
    assert not set(pids(before)) & set(pids(after))
    assert [rank["kv_blocks_total"] for rank in after] == [1000, 1000]


def test_a_rolling_restart_whose_first_rank_fails_is_rolled_back(pair, tmp_path):
    before = pair.ranks()
    pair.set_fault("bad_setting", 13)
    with under_load(pair) as answers:
        assert "config.json" in is_refused(pair, "restart", "--rolling", "--model", tmp_path)
        assert pids(pair.ranks()) == pids(before)
        message = is_refused(pair, "restart", "--rolling", "--max-num-seqs", 13)
    assert "does not suit me" in message and "rolled back" in message
    after = pair.ranks()
    assert [rank["state"] for rank in after] == ["ready", "ready"]
    assert after[1]["pid"] == before[1]["pid"]
    assert len(answers) == 1


@pytest.mark.slow
def test_scaling_up_and_down_fails_no_request(pair):
    with under_load(pair) as answers:
        assert [rank["state"] for rank in succeeds(pair, "scale", 3)] == ["ready"] * 3
        wait_for(lambda: pair.ranks()[2]["running"])
        processes = len(pair.processes())
        counted = pair.metric("requests_total")
        assert len(succeeds(pair, "scale", 1)) == 1
        assert pair.metric("requests_total") >= counted
        assert len(pair.processes()) == processes - 6  # two ranks, their keepers and cache managers
        assert "--force" in is_refused(pair, "restart", 0)
        assert "--force" in is_refused(pair, "restart", "--rolling")
        assert "no rank 5" in is_refused(pair, "restart", 5)
        succeeds(pair, "restart", 0, "--force")
        pair.set_fault("exit_loading.1")
        assert "staying at 1" in is_refused(pair, "scale", 2)
        pair.clear_fault("exit_loading.1")
        assert len(succeeds(pair, "scale", 2)) == 2
    assert len(answers) == 1


def test_operations_are_not_open_to_api_clients(pair):
    assert {pair.post(path, {}).status_code for path in ("/restart", "/scale", "/control")} == {404}
    assert pair.run_folder().stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("dp", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_rolling_restart_brings_a_new_model_and_mixes_no_answer(launch, tiny_model, tmp_path, dp):
    deployment = launch("--dp", dp)
    new_model = write_tiny_model(tmp_path / "new", "qwen3", seed=1)
    old = tuple(deployment.stream(**BODY).whole()[0])
    with under_load(deployment, model=str(tiny_model)) as answers:
        succeeds(deployment, "restart", "--rolling", "--force", "--model", new_model)
    new = tuple(deployment.stream(**BODY, model=str(new_model)).whole()[0])
    assert new != old and answers <= {old, new}
    assert len({rank["model_version"] for rank in deployment.ranks()}) == 1


@pytest.mark.slow
def test_the_drill_harms_only_when_told_to_and_finds_no_loss(launch):
    deployment = launch("--dp", 3, "--stall-timeout", 3, faults={"slow": 0.01})
    assert "--yes" in is_refused(deployment, "drill")
    assert deployment.total("restarts") == 0
    result = deployment.command("drill", "--yes", "--json", "--streams", 4, "--max-tokens", 16)
    assert result.returncode == 0, result.stdout + result.stderr
    faults = [each["fault"] for each in json.loads(result.stdout)["rounds"]]
    assert faults[1:] == [
        "kill",
        "freeze",
        "rolling restart",
        "kill two",
        "kill all",
        "kill in rolling restart",
    ]
    assert deployment.total("restarts") >= 1 + 1 + 3 + 2 + 3 + 3
    assert deployment.metric("requests_moved_total") > 0


@pytest.mark.slow
def test_the_drill_fails_a_deployment_that_loses_requests(launch):
    deployment = launch("--dp", 1, "--stall-timeout", 3, "--failover-timeout", 0.1, faults={"slow": 0.01})
    result = deployment.command("drill", "--yes", "--streams", 2, "--max-tokens", 16)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert deployment.metric("request_success_total", finished_reason="error") > 0
