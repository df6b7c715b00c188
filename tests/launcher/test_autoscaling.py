"""--min-dp with real ranks. tests/simulation/test_autoscaler.py has the rules."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployment import wait_for
from harness.tiny_models import write_tiny_model
from tests.operating import ConfigFile, output_of, under_load


def states(deployment):
    return [rank["state"] for rank in deployment.ranks()]


def test_ranks_come_with_the_load_and_go_after_it(launch):
    flags = "--dp", 2, "--min-dp", 0, "--max-num-seqs", 1, "--target-queue-time", 0.1, "--idle-timeout", 1
    deployment = launch(*flags)
    assert states(deployment) == ["idle", "idle"] and "idle" in output_of(deployment, "status")
    assert deployment.get("/health").ok and deployment.get("/v1/models").json()["data"][0]["max_model_len"]
    with under_load(deployment) as answers:
        wait_for(lambda: states(deployment) == ["ready", "ready"])
    wait_for(lambda: [rank["pid"] for rank in deployment.ranks()] == [None, None])
    assert len(answers) == 1 and deployment.get("/health").ok and deployment.total("crashes") == 0


@pytest.mark.slow
def test_three_models_take_turns_on_two_devices(launch, tmp_path):
    entries = [{"model": write_tiny_model(tmp_path / n, seed=ord(n)), "served_model_name": n} for n in "abc"]
    cores = sorted(os.sched_getaffinity(0))[:2]
    deployment = launch(
        "--config", ConfigFile(tmp_path, models=entries, min_dp=0, device_ids=cores).path, model=None
    )

    def answers(name):
        found = set()
        for _ in range(5):
            found.add(deployment.stream(model=name, max_tokens=8, temperature=0).whole()[1])
            used = [core for rank in deployment.ranks() for core in rank["devices"]]
            assert len(set(used)) == len(used)
        return found

    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(answers, "abc"))
    assert list(map(len, texts)) == [1, 1, 1] and len(set.union(*texts)) == 3
    assert sorted(states(deployment)) == ["idle", "ready", "ready"]
