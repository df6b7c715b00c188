import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.deployment import wait_for

CHAT = {"path": "/v1/chat/completions", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def pair(launch_shared):
    return launch_shared("--dp", 2, "--max-num-seqs", 1, "--max-num-batched-tokens", 16)


def move_after(deployment, tokens, **body):
    """Runs a stream whose rank is killed after exactly that many tokens."""
    restarts = sum(rank["restarts"] for rank in deployment.wait_healed())
    deployment.set_fault("hold", tokens)
    stream = deployment.stream(**body).read_tokens(tokens)
    deployment.kill_rank(stream.rank)
    deployment.clear_fault("hold")
    stream.read()
    deployment.wait_healed(restarts + 1)
    return stream


def send_raw(deployment, body):
    data = json.dumps(body).encode()
    client = socket.create_connection(("127.0.0.1", int(deployment.url.rpartition(":")[2])))
    client.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
        % (len(data), data)
    )
    return client


def is_idle(deployment):
    return not any(
        rank["running"] or rank["waiting"] or rank["kv_blocks_used"] for rank in deployment.ranks()
    )


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_frees_the_engine(pair, phase, stream):
    body = {"prompt": [7] * 20, "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    fault, reached = {
        "queued": (("hold", 0), lambda: pair.total("waiting")),
        "prefill": (("slow", 0.5), lambda: pair.total("kv_blocks_used")),
        "decode": (("hold", 5), lambda: pair.metric("generation_tokens_total") == generated + 5),
    }[phase]
    if phase == "prefill":
        body["prompt"] = [8 + stream] * 4000
    generated, aborted = (
        pair.metric("generation_tokens_total"),
        pair.metric("request_success_total", finished_reason="abort"),
    )
    pair.set_fault(*fault)
    with send_raw(pair, body):
        wait_for(reached)
    wait_for(lambda: is_idle(pair), 20)
    pair.clear_fault(fault[0])
    assert pair.metric("request_success_total", finished_reason="abort") == aborted + 1


def test_a_move_inside_a_character_and_a_stop_string_changes_nothing(pair):
    # Only the two bytes of "é" can be drawn, so characters and near misses of the stop string abound.
    body = {**CHAT, "logit_bias": {0xC3: 100, 0xA9: 100}, "temperature": 5, "seed": 5, "max_tokens": 200}
    free = pair.stream(**body).read()
    body["stop"] = "éé"
    unbroken = pair.stream(**body)
    expected = unbroken.whole()
    assert unbroken.token_ids[-4:] == [0xC3, 0xA9] * 2
    assert unbroken.text == free.text.partition("éé")[0]

    moves = pair.metric("requests_moved_total")
    moved = move_after(pair, len(unbroken.token_ids) - 1, **body)
    assert moved.whole() == expected
    assert [choice["delta"].get("role") for choice in moved.choices].count("assistant") == 1
    assert moved.choices[-1]["finish_reason"] == "stop"
    assert pair.metric("requests_moved_total") == moves + 1


def test_a_moved_request_keeps_its_penalties_echo_and_logprobs(pair):
    body = {"max_tokens": 30, "seed": 2, "frequency_penalty": 1.5, "echo": True, "logprobs": 2}
    assert move_after(pair, 11, **body).choices == pair.stream(**body).read().choices


@pytest.mark.slow
def test_with_one_rank_a_stream_waits_for_a_restart_kept_open_by_comments_but_ends_at_ctrl_c(launch):
    deployment = launch("--dp", 1)
    unbroken = deployment.stream(max_tokens=20, seed=4).whole()
    deployment.set_fault("hold", 6)
    stream = deployment.stream(max_tokens=20, seed=4).read_tokens(6)
    deployment.set_fault("hang_loading")
    deployment.kill_rank(0)
    wait_for(lambda: deployment.get("/health").status_code == 503)
    newcomer = deployment.stream(max_tokens=20, seed=4)
    comments = stream.comments
    stream.read(lambda stream: stream.comments > comments)
    deployment.clear_fault("hold")
    deployment.clear_fault("hang_loading")
    assert stream.whole() == newcomer.whole() == unbroken

    # Ctrl-C waits for no stream.
    deployment.set_fault("hold", 3)
    stream = deployment.stream(max_tokens=50).read_tokens(3)
    deployment.process.send_signal(signal.SIGINT)
    assert "stopped" in stream.read().error["message"] and not stream.done
    assert deployment.wait_exit() == 0


def test_a_stream_that_cannot_be_continued_raises_in_the_sdk(launch):
    deployment = launch("--dp", 1, "--failover-timeout", 0.5, faults={"hold": 3})
    client = openai.OpenAI(base_url=f"{deployment.url}/v1", api_key="none", max_retries=0)
    model = client.models.list().data[0].id
    chunks = client.completions.create(model=model, prompt="a", stream=True, extra_body={"ignore_eos": True})
    raw = deployment.stream()
    deployment.set_fault("hang_loading")
    deployment.kill_rank(0)
    with pytest.raises(openai.APIError, match="--failover-timeout"):
        list(chunks)
    raw.read()
    assert raw.error and raw.cut and not raw.done


def test_sigterm_refuses_new_requests_and_lets_open_ones_finish(launch):
    deployment = launch("--dp", 1, faults={"hold": 3})
    stream = deployment.stream(max_tokens=50).read_tokens(3)
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(deployment.complete, max_tokens=50)
        wait_for(lambda: deployment.total("requests_total") == 2)
        deployment.process.terminate()
        wait_for(lambda: deployment.get("/health").status_code == 503)
        assert deployment.complete().status_code == 503
        assert deployment.get("/live").status_code == 200
        deployment.clear_fault("hold")
        assert whole.result().json()["usage"]["completion_tokens"] == 50
    assert len(stream.whole()[0]) == 50
    assert deployment.wait_exit() == 0
    assert not deployment.processes()


@pytest.mark.slow
def test_a_stream_still_open_at_the_drain_timeout_ends_in_an_error(launch):
    deployment = launch("--dp", 1, "--drain-timeout", 0.5, faults={"hold": 3})
    stream = deployment.stream(max_tokens=50).read_tokens(3)
    deployment.process.terminate()
    assert "stopped" in stream.read().error["message"]
    assert not stream.done
    assert deployment.wait_exit() == 0
