"""Several models behind one endpoint."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployment import wait_for
from harness.tiny_models import write_tiny_model
from tests.operating import BODY, ConfigFile, is_refused, output_of, pids, succeeds, under_load


@pytest.fixture(scope="module")
def incomplete(launch_shared, tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("models")
    entries = {
        "a": {"model": tiny_model, "served_model_name": ["a", "first"], "dp": 2},
        "b": {"model": write_tiny_model(folder / "b", seed=7), "served_model_name": "b", "max_model_len": 64},
        "late": {"model": folder / "late", "served_model_name": "late"},
    }
    config = ConfigFile(
        folder, models=list(entries.values()), retry_interval=1, crash_budget=1, host_cache_tokens=0
    )
    deployment = launch_shared("--config", config.path, model=None)
    deployment.config, deployment.entries = config, entries
    return deployment


@pytest.fixture
def served(incomplete, tiny_model):
    if not incomplete.entries["late"]["model"].exists():
        add_the_late_model(incomplete, tiny_model)
    return incomplete


def add_the_late_model(deployment, tiny_model):
    shutil.copytree(tiny_model, draft := deployment.config.path.with_name("draft"))
    draft.rename(deployment.entries["late"]["model"])
    wait_for(lambda: models(deployment)["late"] == "serving")


def models(deployment):
    return {model["name"]: model["state"] for model in deployment.get("/status").json()["models"]}


def of_model(deployment, name):
    return [rank for rank in deployment.ranks() if rank["model"] == name]


def test_a_model_that_cannot_start_leaves_the_others_serving_and_comes_when_it_can(incomplete, tiny_model):
    assert models(incomplete) == {"a": "serving", "b": "serving", "late": "failed"}
    assert incomplete.get("/health").ok
    refusal = incomplete.complete(model="late")
    assert refusal.status_code == 503 and refusal.json()["error"]["code"] == "model_unavailable"
    assert "late cannot serve" in incomplete.output and "late cannot serve" in output_of(incomplete, "status")
    add_the_late_model(incomplete, tiny_model)


def test_requests_go_by_name_or_alias(served):
    streams = {name: served.stream(model=name, **BODY) for name in ("a", "first", "b", "late")}
    assert streams["a"].whole() == streams["first"].whole() == streams["late"].whole() != streams["b"].whole()
    assert [streams[name].rank for name in ("b", "late")] == [2, 3]  # though `late` has the weights of `a`
    assert served.complete().json()["model"] == "a"
    assert "use 'a' or 'b' or 'late'" in served.complete(model="c").json()["error"]["message"]
    cards = {card["id"]: card["max_model_len"] for card in served.get("/v1/models").json()["data"]}
    assert list(cards) == ["a", "first", "b", "late"] and cards["a"] > cards["b"] == 64
    assert served.metric("generation_tokens_total", model_name="b") == BODY["max_tokens"]
    assert (
        served.post("/v1/responses", {"model": "b", "input": "Hi", "max_output_tokens": 2}).headers[
            "x-dp-rank"
        ]
        == "2"
    )


def test_commands_name_a_model_and_other_models_are_no_backup(served):
    others = pids(of_model(served, "a"))
    assert "choose one of a, b, late with --name" in is_refused(served, "scale", 2)
    assert "no other rank is ready" in is_refused(served, "restart", "--rolling")
    assert "no other rank is ready" in is_refused(served, "disable", 2)
    assert len(succeeds(served, "scale", 2, "--name", "b")) == 5
    succeeds(served, "restart", "--rolling", "--name", "b", "--max-model-len", 60)
    assert [(rank["rank"], rank["restarts"]) for rank in of_model(served, "b")] == [(2, 1), (4, 1)]
    assert pids(of_model(served, "a")) == others


def test_reload_adds_and_removes_models_without_disturbing_the_others(served, tiny_model):
    a, b, late = served.entries.values()
    kept, unbroken = (
        pids(of_model(served, "a") + of_model(served, "b")),
        served.stream(model="late", **BODY).whole(),
    )
    with under_load(served, model="a") as answers, ThreadPoolExecutor() as pool:
        served.set_fault("hold.3", 5)
        stream = served.stream(model="late", **BODY).read_tokens(5)
        new = {"model": tiny_model, "served_model_name": "new", "max_num_seqs": 3}
        served.config.edit(models=[a | {"served_model_name": ["a", "second"]}, b, new])
        reloading = pool.submit(output_of, served, "reload")
        wait_for(lambda: served.get("/v1/models/late").status_code == 404)
        served.clear_fault("hold.3")
        assert stream.whole() == unbroken
        assert "late: removed\nnew: added" in reloading.result()
        assert [served.complete(model=name).status_code for name in ("new", "second", "first")] == [
            200,
            200,
            404,
        ]

        served.set_fault("bad_setting", 5)
        served.config.edit(models=[*served.config.settings["models"], late | {"max_num_seqs": 5}])
        assert "late was not added: rank 5" in is_refused(served, "reload", code=1)
    assert len(answers) == 1 and list(models(served)) == ["a", "b", "new"]
    assert pids(of_model(served, "a") + of_model(served, "b")) == kept  # so the `scale` was not undone either


def test_requests_for_a_model_whose_ranks_have_failed_do_not_wait(served):
    served.set_fault("exit_loading.3")
    served.kill_rank(3)
    wait_for(lambda: models(served)["new"] == "failed")
    assert served.complete(model="new").status_code == 503 and served.complete(model="b").ok
