"""With the doubles: weights that a trainer sends itself, FastDeploy's routes, and whole answers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployment import wait_for
from harness.tiny_models import write_tiny_model
from tests.external.conftest import fastdeploy, vllm  # noqa: F401
from tests.external.engines import held_stream, lose_engine, seen
from tests.operating import is_refused, output_of, pids


@pytest.fixture(scope="module")
def deployment(launch_shared, vllm):  # noqa: F811
    return launch_shared(*vllm, "--dp", 2, "--admin-port", 0)


def join(deployment):
    size = deployment.admin("GET", "/get_world_size").json()["world_size"]
    info = {"master_address": "127.0.0.1", "rank_offset": 1, "world_size": size + 1}
    return deployment.admin("POST", "/init_weight_transfer_engine", {"init_info": info})


def broadcast(deployment, name):
    calls = [("/start_weight_update", {}), ("/update_weights", {"update_info": {"names": [name]}})]
    return [
        deployment.admin("POST", *call)
        for call in (*calls, ("/finish_weight_update", {"weight_version": name}))
    ]


def text(deployment):
    return deployment.complete(max_tokens=30).json()["choices"][0]["text"]


def test_an_answer_that_is_not_streamed_continues_on_another_rank(deployment):
    unbroken, before = deployment.complete(max_tokens=60).json(), deployment.total("generation_tokens_total")
    deployment.set_fault("hold", 30)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(deployment.complete, max_tokens=60)
        wait_for(lambda: deployment.total("generation_tokens_total") >= before + 25)
        healed = lose_engine(deployment, next(r["rank"] for r in deployment.ranks() if r["running"]))
    assert answer.result().json() | {"id": ""} == unbroken | {"id": ""}
    assert seen(deployment, "body", "/v1/completions")[-1]["body"]["max_tokens"] <= 35
    healed()


def test_abort_ends_a_stream_with_what_it_has(deployment):
    stream = held_stream(deployment, 10, max_tokens=60)
    assert deployment.admin("POST", "/abort_requests", {}).ok
    deployment.clear_fault("hold")
    assert stream.read().done and stream.choices[-1]["finish_reason"] == "abort"
    assert len({event["id"] for event in stream.events}) == 1 and text(deployment)


def test_a_rank_that_has_missed_a_broadcast_stays_out_until_the_next(deployment):
    launched = text(deployment)
    deployment.set_fault("no_transfer")
    assert deployment.admin("POST", "/start_weight_update", {}).status_code == 500
    deployment.clear_fault("no_transfer")
    assert text(deployment) == launched and join(deployment).ok
    joined = seen(deployment, "body", "/init_weight_transfer_engine")
    assert sorted(each["body"]["init_info"]["rank_offset"] for each in joined) == [1, 3]
    assert all(each.ok for each in broadcast(deployment, "step-1"))
    trained = text(deployment)
    assert trained != launched

    lose_engine(deployment, 0)
    out = wait_for(lambda: (rank := deployment.ranks()[0])["state"] == "waiting" and rank)
    assert "only the trainer can send the weights step-1" in out["phase"]
    answers = [deployment.complete(max_tokens=30) for _ in range(4)]
    assert {(a.headers["x-dp-weights"], a.json()["choices"][0]["text"]) for a in answers} == {
        ("step-1", trained)
    }
    assert "/init_weight_transfer_engine" in broadcast(deployment, "step-2")[0].json()["error"]["message"]
    assert "would lack the weights" in is_refused(deployment, "restart", "--rolling")
    assert "use `call --all`" in is_refused(deployment, "call", 1, "POST", "/update_weights", "{}")

    assert join(deployment).ok
    output_of(deployment, "call", "--all", "POST", "/update_weights", '{"update_info": 2}')
    assert {rank["state"] for rank in deployment.ranks()} == {"ready"} and text(deployment) != trained


@pytest.mark.parametrize("is_tied", [True, False])
def test_vllm_on_a_cpu_restarts_for_an_update_if_its_embeddings_are_tied(launch, vllm, tmp_path, is_tied):  # noqa: F811
    old, new = (write_tiny_model(tmp_path / str(n), seed=n, tie_word_embeddings=is_tied) for n in (0, 1))
    deployment = launch(*vllm, "--dp", 2, "--admin-port", 0, model=old)
    before, launched = pids(deployment.ranks(), "engine_pid"), text(deployment)
    output_of(deployment, "update-weights", new)
    assert (pids(deployment.ranks(), "engine_pid") != before) == is_tied
    assert is_tied or text(deployment) != launched


def test_fastdeploy_updates_by_its_own_routes_and_so_does_a_replacement(launch, fastdeploy, tmp_path):  # noqa: F811
    deployment = launch(
        *fastdeploy, "--dp", 1, "--", "--dynamic-load-weight", env={"CUDA_VISIBLE_DEVICES": "0"}
    )
    launched = text(deployment)
    output_of(deployment, "update-weights", write_tiny_model(tmp_path, seed=1), "--version", "step-1")
    trained = text(deployment)
    lose_engine(deployment, 0)()
    assert launched != trained == text(deployment)
    calls = [each["path"] for each in seen(deployment, "body") if "completions" not in each["path"]]
    assert [path for path in calls if path.startswith("/v1/")][-3:] == [
        "/v1/pause",
        "/v1/update_weights",
        "/v1/resume",
    ]
