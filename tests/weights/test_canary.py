from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployment import Stream, wait_for
from harness.tiny_models import write_tiny_model
from tests.operating import is_refused, output_of


@pytest.fixture(scope="module")
def deployment(launch_shared):
    return launch_shared("--dp", 2, "--api-server-count", 2)


def weights(deployment):
    return [rank["weights"] for rank in deployment.ranks()]


def chat(deployment, *turns, **options):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    return deployment.post("/v1/chat/completions", {"messages": messages, "max_tokens": 3}, **options)


def test_a_canary_is_compared_promoted_and_rolled_back(deployment, tmp_path):
    (old, _), model = weights(deployment), write_tiny_model(tmp_path / "new", seed=1)
    assert "no canary" in is_refused(deployment, "promote")
    assert "choose another number" in is_refused(deployment, "restart", "--rolling", "--canary", 2)
    assert "changed rank 0" in output_of(deployment, "restart", "--rolling", "--model", model, "--canary", 1)
    new = weights(deployment)[0]
    output_of(deployment, "reload")  # which must leave the canary as it is
    assert weights(deployment) == [new, old] and new != old

    sides = [chat(deployment, f"topic {n}").headers["x-dp-weights"] for n in range(12)]
    assert set(sides) == {old, new}
    assert sides == [chat(deployment, f"topic {n}", "a", "b").headers["x-dp-weights"] for n in range(12)]
    compared = deployment.get("/status").json()["models"][0]["comparison"]
    assert [(each["weights"], each["answers"]) for each in compared] == [
        (w, 2 * sides.count(w)) for w in (old, new)
    ]
    assert deployment.metric("rollout_mean_answer_tokens", side="new") == compared[1]["mean_tokens"] > 0
    for n in range(6):
        first = deployment.post("/v1/responses", {"input": f"topic {n}", "max_output_tokens": 16})
        follow = {"input": "more", "previous_response_id": first.json()["id"], "max_output_tokens": 16}
        assert (
            deployment.post("/v1/responses", follow).headers["x-dp-weights"] == first.headers["x-dp-weights"]
        )
    for name in (old, new):
        assert chat(deployment, "hi", headers={"x-dp-weights": name}).json()["system_fingerprint"] == name
    assert (
        chat(deployment, "hi", headers={"x-dp-weights": "other"}).json()["error"]["code"]
        == "weights_not_found"
    )
    assert "canary is running" in is_refused(deployment, "update-weights", model)

    output_of(deployment, "promote")
    assert weights(deployment) == [new, new]
    output_of(deployment, "rollback")
    assert weights(deployment) == [old, old]


def test_a_stream_of_a_withdrawn_canary_outlives_its_rank(launch, tiny_model, tmp_path):
    """Going back to the first weights after an update makes a canary that loads in place."""
    deployment = launch("--dp", 2)
    first, _ = weights(deployment)
    output_of(deployment, "update-weights", write_tiny_model(tmp_path / "new", seed=2))
    old = weights(deployment)
    output_of(deployment, "restart", "--rolling", "--model", tiny_model, "--canary", 1)
    wait_for(lambda: weights(deployment)[0] == first)
    body = {
        "prompt": "Once",
        "max_tokens": 40,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    headers = {"x-dp-weights": first}
    expected = deployment.post("/v1/completions", body, headers=headers).json()["choices"][0]["token_ids"]
    deployment.set_fault("hold", 20)
    stream = Stream(deployment.post("/v1/completions", body | {"stream": True}, headers=headers, stream=True))
    assert stream.read_tokens(10).rank == 0
    rollback = ThreadPoolExecutor().submit(output_of, deployment, "rollback")
    wait_for(lambda: deployment.ranks()[0]["state"] == "waiting")
    deployment.kill_rank(0)
    deployment.clear_fault("hold")
    assert stream.read().token_ids == expected
    assert "rolled back" in rollback.result()
    wait_for(lambda: weights(deployment) == old)


def test_a_canary_that_fails_requests_is_rolled_back_and_no_client_notices(deployment):
    deployment.set_fault("fail_with_seqs", 7)
    output_of(deployment, "restart", "--rolling", "--max-num-seqs", 7, "--canary", 1)

    def has_rolled_back():
        assert deployment.complete(max_tokens=2).status_code == 200
        return "the new ranks have failed" in deployment.output

    wait_for(has_rolled_back)
    wait_for(lambda: not deployment.get("/status").json()["models"][0]["comparison"])
    assert "no canary" in is_refused(deployment, "promote")
