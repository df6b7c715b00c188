"""Routing in a real deployment with two API servers."""

import json
import os
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployment import wait_for
from tests.splitwise.prompts import fresh_prompt


@pytest.fixture(scope="module")
def fleet(launch_shared):
    return launch_shared("--dp", 3, "--api-server-count", 2)


def rank_and_hit(answer):
    return int(answer.headers["x-dp-rank"]), answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_conversations_with_one_system_prompt_use_all_ranks_and_find_their_earlier_turns(fleet):
    """A turn may go to another rank, which then copies them."""

    def converse(number):
        messages, ranks = [{"role": "system", "content": "Be brief. " * 80}], []
        earlier = 0
        for turn in range(4):
            messages.append({"role": "user", "content": f"{number} asks question {turn}. " * 6})
            answer = fleet.post("/v1/chat/completions", {"messages": messages, "max_tokens": 4})
            messages.append(answer.json()["choices"][0]["message"])
            rank, hit = rank_and_hit(answer)
            assert hit >= earlier // 16 * 16
            ranks.append(rank)
            earlier = answer.json()["usage"]["prompt_tokens"]
        return ranks

    with ThreadPoolExecutor(3) as pool:
        conversations = list(pool.map(converse, range(24)))
    assert {ranks[0] for ranks in conversations} == {0, 1, 2}


def test_a_prefix_that_every_completion_shares_spreads_to_all_ranks(fleet):
    prefix = fresh_prompt(800)
    ranks, sent = set(), 0
    while len(ranks) < 3 and sent < 400:  # by then, one API server has forgotten all earlier requests
        ranks.add(rank_and_hit(fleet.complete(prompt=prefix + fresh_prompt(8), max_tokens=1))[0])
        sent += 1
    assert ranks == {0, 1, 2}


def test_a_restarted_api_server_learns_what_ranks_hold_and_salts_keep_tenants_apart(fleet):
    prompts = [fresh_prompt(200) for _ in range(6)]
    homes = [rank_and_hit(fleet.complete(prompt=prompt, cache_salt="a"))[0] for prompt in prompts]
    killed, paused = (server["pid"] for server in fleet.get("/status").json()["api_servers"])
    os.kill(paused, signal.SIGSTOP)  # so that only the new process answers
    try:
        os.kill(killed, signal.SIGKILL)
        wait_for(lambda: "was killed" in fleet.output)
        wait_for(lambda: all(rank["cache_manager_pid"] for rank in fleet.ranks()))
        for prompt, home in reversed(list(zip(prompts, homes, strict=True))):
            assert rank_and_hit(fleet.complete(prompt=prompt, cache_salt="a")) == (home, 192)
            assert rank_and_hit(fleet.complete(prompt=prompt, cache_salt="b"))[1] == 0
    finally:
        os.kill(paused, signal.SIGCONT)


def test_a_request_that_no_rank_could_take_is_refused_without_reaching_one(fleet):
    before = fleet.ranks()
    assert fleet.complete(prompt=[1] * 9000).status_code == 400
    assert [(r["state"], r["requests_total"]) for r in fleet.ranks()] == [
        ("ready", r["requests_total"]) for r in before
    ]


def test_after_many_aborts_and_a_restart_load_is_zero_and_spreads_evenly(fleet):
    fleet.set_fault("hold", 0)
    for _ in range(3):
        clients = [
            socket.create_connection(("127.0.0.1", int(fleet.url.rpartition(":")[2]))) for _ in range(100)
        ]
        for client in clients:
            body = json.dumps({"prompt": fresh_prompt(50)}).encode()
            client.sendall(
                b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
            )
        wait_for(lambda: fleet.metric("sequences_open") == 100)
        for client in clients:
            client.close()
        wait_for(lambda: not (fleet.metric("sequences_open") or fleet.total("waiting")))
    fleet.kill_rank(0)
    fleet.wait_healed(restarts=1)
    assert fleet.metric("sequences_open") == fleet.total("kv_blocks_used") == 0
    fleet.clear_fault("hold")
    fleet.set_fault("slow", 0.02)
    streams = [fleet.stream(prompt=[0] * 8, max_tokens=8000) for _ in range(30)]
    assert all(8 <= count <= 12 for count in Counter(stream.rank for stream in streams).values())
    for stream in streams:
        stream.response.close()
    fleet.clear_fault("slow")
