import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from harness.deployment import is_running, wait_for
from tests.operating import pids

POISON = [13, 13, 13]


@pytest.fixture(scope="module")
def impatient(launch_shared):
    return launch_shared("--dp", 2, "--stall-timeout", 3, "--max-num-seqs", 1, "--max-num-batched-tokens", 16)


@pytest.mark.slow
def test_a_frozen_token_loop_that_ignores_sigterm_is_killed_and_its_stream_moves(impatient):
    deployment, restarts = impatient, impatient.total("restarts")
    unbroken = deployment.stream(max_tokens=60, seed=1).whole()
    deployment.set_fault("hold", 20)
    stream = deployment.stream(max_tokens=60, seed=1).read_tokens(20)
    frozen = psutil.Process(deployment.ranks()[stream.rank]["pid"])
    deployment.set_fault(f"freeze.{stream.rank}")
    deployment.set_fault(f"hold.{stream.rank}", 20)
    deployment.clear_fault("hold")
    assert deployment.get("/health").status_code == 200
    assert stream.whole() == unbroken
    deployment.clear_fault(f"freeze.{stream.rank}")
    deployment.clear_fault(f"hold.{stream.rank}")
    ranks = deployment.wait_healed(restarts + 1)
    assert not is_running(frozen)
    assert "no progress" in ranks[stream.rank]["last_error"]


@pytest.mark.slow
def test_a_long_prefill_and_a_deep_queue_are_not_mistaken_for_a_freeze(impatient):
    before = pids(impatient.wait_healed())
    impatient.set_fault("slow", 0.1)
    # 40 steps before the first token, and as many again for the prompt that waits.
    answer = impatient.complete(prompt=[[token] * 640 for token in (1, 2, 3)], max_tokens=1)
    impatient.clear_fault("slow")
    assert answer.ok and pids(impatient.ranks()) == before


def test_one_of_four_ranks_dies_under_load_and_no_request_fails(launch):
    deployment = launch("--dp", 4)
    bodies = [
        {"max_tokens": 40, "seed": seed, "temperature": seed % 2, "prompt": f"p{seed}"} for seed in range(16)
    ]

    def run(body):
        if body["seed"] % 4 == 0:
            return deployment.complete(**body).json()["choices"]
        return deployment.stream(**body).whole()

    unbroken = [run(body) for body in bodies]
    before = deployment.ranks()
    deployment.set_fault("hold", 10)
    with ThreadPoolExecutor(len(bodies)) as pool:
        answers = pool.map(run, bodies)
        wait_for(lambda: deployment.total("running") + deployment.total("waiting") == len(bodies))
        victim = max(deployment.ranks(), key=lambda rank: rank["running"] + rank["waiting"])
        deployment.kill_rank(victim["rank"])
        wait_for(lambda: deployment.ranks()[victim["rank"]]["last_error"])
        deployment.clear_fault("hold")
        assert list(answers) == unbroken
    after = deployment.wait_healed(restarts=1)
    changed = [old["rank"] for old, new in zip(before, after, strict=True) if old["pid"] != new["pid"]]
    assert changed == [victim["rank"]]
    assert deployment.output.count("SIGKILL") == 1
    assert deployment.metric("requests_moved_total") == victim["running"] + victim["waiting"]
    assert deployment.metric("rank_restarts_total") == 1


@pytest.mark.slow
def test_a_rank_that_never_starts_is_failed_and_tried_again_while_the_rest_serve(launch):
    flags = ["--min-ready-ranks", 1, "--crash-budget", 3, "--retry-interval", 2]
    deployment = launch("--dp", 2, *flags, faults={"exit_loading.1": ""})
    failed = wait_for(lambda: (rank := deployment.ranks()[1])["state"] == "failed" and rank)
    assert failed["restarts"] >= 2 and "exited with code 0" in failed["last_error"]
    assert {deployment.complete().headers["x-dp-rank"] for _ in range(4)} == {"0"}
    deployment.clear_fault("exit_loading.1")
    deployment.wait_healed()

    deployment.set_fault("exit_loading")
    for rank in (0, 1):
        deployment.kill_rank(rank)
    assert deployment.wait_exit() == 1
    assert "error: no rank is left" in deployment.output
    assert not deployment.processes()


@pytest.mark.slow
def test_a_request_that_kills_every_rank_fails_alone(launch):
    deployment = launch("--dp", 2, faults={"poison": ""})
    unbroken = deployment.stream(max_tokens=30, seed=3).whole()
    deployment.set_fault("hold", 5)
    bystanders = [deployment.stream(max_tokens=30, seed=3).read_tokens(1) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        poison = pool.submit(deployment.complete, prompt=POISON)
        wait_for(lambda: all(rank["last_error"] for rank in deployment.ranks()))
        deployment.clear_fault("hold")
        answer = poison.result()
    assert answer.status_code == 500 and answer.headers["x-should-retry"] == "false"
    assert answer.json()["error"]["code"] == "request_crashes_ranks"
    assert [stream.whole() for stream in bystanders] == [unbroken] * 2
    assert sum(rank["restarts"] for rank in deployment.wait_healed(restarts=3)) == 3


@pytest.mark.slow
def test_a_suspended_launcher_is_reported_blocks_no_request_and_restarts_nothing_on_waking(impatient):
    deployment, before = impatient, pids(impatient.wait_healed())
    assert deployment.get("/status").json()["launcher_silent_s"] == 0
    deployment.process.send_signal(signal.SIGSTOP)
    try:
        with requests.Session() as session:
            session.trust_env = False
            for number in range(1500):  # 300 kB of log lines, and a pipe holds 64 kB
                assert session.get(f"{deployment.url}/{number:0200}", timeout=30).status_code == 404
        request_id = deployment.complete().headers["x-request-id"]
        wait_for(lambda: deployment.get("/status").json()["launcher_silent_s"] > 0)
        wait_for(lambda: deployment.get("/live").status_code == 503)
    finally:
        deployment.process.send_signal(signal.SIGCONT)
    wait_for(lambda: f"POST /v1/completions 200 id={request_id}" in deployment.output)
    wait_for(lambda: deployment.get("/status").json()["launcher_silent_s"] == 0)
    assert deployment.get("/live").ok and pids(deployment.wait_healed()) == before
