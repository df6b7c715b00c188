import os
import signal
from functools import partial

import psutil
import pytest

from harness.deployment import free_port, wait_for
from tests.splitwise.prompts import fresh_prompt, wait_until_all_blocks_are_free

PREFILL, DECODE = 0, 1
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def split(launch_shared):
    return launch_shared("--prefill", 1, "--decode", 1)


def gain(deployment, action):
    """What `action` returns, and by how much it moves each rank's counts."""
    before = deployment.ranks()
    result = action()
    names = ("prefill_tokens_total", "received_tokens")
    pairs = zip(before, deployment.ranks(), strict=True)
    return result, [tuple(new[name] - old[name] for name in names) for old, new in pairs]


@pytest.mark.parametrize("length", [64, 65, 79, 300])
def test_output_equals_mixed_and_the_decode_rank_computes_no_prompt(split, mixed, length):
    body = {"prompt": fresh_prompt(length), "max_tokens": 40, "seed": length, "echo": True, "logprobs": 1}
    choices, gained = gain(split, lambda: split.stream(**body).read().choices)
    assert choices == mixed.stream(**body).read().choices
    assert gained == [(length, 0), (0, length)]
    assert split.ranks()[DECODE]["kv_sources"] == [{"rank": PREFILL, "usable": True, "protocol": "ipc"}]
    wait_until_all_blocks_are_free(split)


@pytest.mark.parametrize("kernels", ["tuned", slow("plain")])
def test_tcp_uses_the_named_ports(launch, mixed_for, kernels):
    ports = {free_port() for _ in range(4)}
    rdma, pd = (",".join(map(str, sorted(ports)[start::2])) for start in (0, 1))
    flags = ["--rdma-comm-ports", rdma, "--pd-comm-port", pd, "--cache-transfer-protocol", "rdma"]
    deployment = launch("--prefill", 1, "--decode", 1, "--kernels", kernels, *flags)
    body = {"prompt": fresh_prompt(200), "max_tokens": 20, "temperature": 0}
    answer, gained = gain(deployment, lambda: deployment.stream(**body).whole())
    assert answer == mixed_for(kernels).stream(**body).whole()
    assert gained == [(200, 0), (0, 200)]
    assert deployment.ranks()[DECODE]["kv_sources"][0]["protocol"] == "tcp"
    sockets = (c for rank in deployment.ranks() for c in psutil.Process(rank["pid"]).net_connections())
    assert {c.laddr.port for c in sockets if c.status == "LISTEN"} == ports


def test_short_and_cached_prompts_skip_the_prefill_rank_and_only_missing_blocks_move(split):
    assert gain(split, lambda: split.complete(prompt=fresh_prompt(20)))[1] == [(0, 0), (20, 0)]
    prompt = fresh_prompt(168)
    split.complete(prompt=prompt)
    assert gain(split, lambda: split.complete(prompt=prompt))[1] == [(0, 0), (8, 0)]
    assert gain(split, lambda: split.complete(prompt=prompt + fresh_prompt(100)))[1] == [(108, 0), (0, 108)]


def pause_at(deployment, stage, body):
    """Starts a stream that stops at a stage of its hand-over. Returns it, and what lets it go on."""
    manager = deployment.ranks()[DECODE]["cache_manager_pid"]
    fault = {"before": (f"hold.{PREFILL}", 0), "lent": (f"hold.{DECODE}", 0), "after": (f"hold.{DECODE}", 5)}
    if stage == "during":
        manager = psutil.Process(manager)
        manager.suspend()
    else:
        deployment.set_fault(*fault[stage])
    stream = deployment.stream(**body).read_tokens({"before": 0, "after": 5}.get(stage, 1))
    if stage == "during":
        wait_for(lambda: deployment.ranks()[DECODE]["kv_blocks_used"])

    def go_on():
        if stage != "during":
            deployment.clear_fault(fault[stage][0])
        elif manager.is_running():
            manager.resume()

    return stream, go_on


def wait_usable(deployment, restarts):
    deployment.wait_healed(restarts)
    wait_for(lambda: [source["usable"] for source in deployment.ranks()[DECODE]["kv_sources"]] == [True])


@pytest.mark.parametrize("stage", ["before", "lent", "during", "after"])
def test_an_abort_at_any_stage_frees_both_sides(split, stage):
    stream, go_on = pause_at(split, stage, {"prompt": fresh_prompt(200), "max_tokens": 40})
    stream.response.close()
    wait_for(lambda: not split.metric("sequences_open"))
    go_on()
    wait_until_all_blocks_are_free(split)


@pytest.mark.parametrize("stage", [slow("before"), slow("lent"), "during", slow("after")])
@pytest.mark.parametrize("victim", [PREFILL, DECODE])
def test_the_request_completes_whichever_side_dies_whenever(split, mixed, victim, stage):
    body = {"prompt": fresh_prompt(200), "max_tokens": 40, "seed": 1}
    restarts = split.total("restarts")
    stream, go_on = pause_at(split, stage, body)
    split.kill_rank(victim)
    wait_for(lambda: split.total("restarts") > restarts)
    go_on()
    assert stream.whole() == mixed.stream(**body).whole()
    wait_usable(split, restarts + 1)
    wait_until_all_blocks_are_free(split)


@pytest.mark.parametrize("how", ["dies", slow("freezes")])
def test_a_cache_manager_lost_in_a_transfer_is_replaced_and_costs_only_recomputation(split, mixed, how):
    body = {"prompt": fresh_prompt(200), "max_tokens": 40, "seed": 2}
    before = split.ranks()[DECODE]
    stream, _ = pause_at(split, "during", body)
    assert split.complete(prompt="short").ok  # decoding goes on while the transfer hangs
    if how == "dies":
        os.kill(before["cache_manager_pid"], signal.SIGKILL)
    assert stream.whole() == mixed.stream(**body).whole()
    wait_for(lambda: split.ranks()[DECODE]["cache_manager_pid"] != before["cache_manager_pid"])
    assert split.ranks()[DECODE]["pid"] == before["pid"]
    wait_for(lambda: gain(split, lambda: split.complete(prompt=fresh_prompt(100)))[1] == [(100, 0), (0, 100)])
    wait_until_all_blocks_are_free(split)


@pytest.mark.slow
def test_decode_ranks_take_turns_and_an_unclaimed_lease_expires(launch, mixed):
    deployment = launch("--prefill", 1, "--decode", 2)
    wait_for(lambda: sum(len(rank["kv_sources"]) for rank in deployment.ranks()) == 2)
    for _ in range(4):
        deployment.complete(prompt=fresh_prompt(100))
    assert [rank["received_tokens"] for rank in deployment.ranks()] == [0, 200, 200]

    body = {"prompt": fresh_prompt(100), "seed": 5}
    deployment.set_fault("lease_seconds", 0.1)
    for rank in (1, 2):
        deployment.set_fault(f"hold.{rank}", 0)
    stream = deployment.stream(**body).read_tokens(1)
    wait_until_all_blocks_are_free(deployment)
    for rank in (1, 2):
        deployment.clear_fault(f"hold.{rank}")
    assert stream.whole() == mixed.stream(**body).whole()
    assert deployment.total("received_tokens") == 500  # the blocks were still cached


def test_roles_change_without_a_restart(split):
    pids = [rank["pid"] for rank in split.ranks()]
    for rank, role in ((DECODE, "prefill"), (PREFILL, "decode")):
        assert split.command("role", rank, role).returncode == 0
        assert split.complete(prompt=fresh_prompt(100)).ok
    assert gain(split, lambda: split.complete(prompt=fresh_prompt(100)))[1] == [(0, 100), (100, 0)]
    for rank, role in ((PREFILL, "prefill"), (DECODE, "decode")):
        assert split.command("role", rank, role).returncode == 0
    wait_usable(split, 0)
    assert [rank["pid"] for rank in split.ranks()] == pids


@pytest.mark.slow
def test_mixed_ranks_take_roles_without_a_restart_and_a_drain_ends_with_a_lease_out(launch):
    deployment = launch("--dp", 2, "--host-cache-tokens", 0)
    for rank, role in ((PREFILL, "prefill"), (DECODE, "decode")):
        assert deployment.command("role", rank, role).returncode == 0
    wait_usable(deployment, restarts=0)
    assert deployment.total("restarts") == 0
    stream, go_on = pause_at(deployment, "lent", {"prompt": fresh_prompt(100)})
    deployment.process.terminate()
    wait_for(lambda: deployment.get("/health").status_code == 503)
    go_on()
    assert stream.whole()
    assert deployment.wait_exit() == 0
    assert not deployment.processes()
