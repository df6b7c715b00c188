"""The worker with the real SDK's loop, against a mock queue."""

import asyncio
import json
import signal

import psutil
import pytest

from fastdeploy_dp.client.api import ApiClient
from fastdeploy_dp.platforms.runpod_jobs import JobHandler
from harness.deployment import wait_for
from tests.platforms.guards import guarded
from tests.platforms.job_queue import JobQueue

KEY = "sesame-0123"
GREEDY = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], **GREEDY}
COMPLETION = {"prompt": "Once", **GREEDY}

pytestmark = pytest.mark.slow  # in a network namespace


@pytest.fixture(scope="module", autouse=True)
def surroundings():
    with guarded():
        yield


def start(launch, model, queue, *flags, env=(), wait=True):
    env = {**queue.env, **dict(env)}
    worker = launch("--model", model, *flags, subcommand=["runpod"], env=env, wait=wait)
    if wait:
        wait_for(lambda: queue.open_polls)
    return worker


@pytest.fixture
def own_queue():
    with JobQueue() as queue:
        yield queue


@pytest.fixture(scope="module")
def queue():
    with JobQueue() as queue:
        yield queue


@pytest.fixture(scope="module")
def shared_worker(launch_shared, tiny_model, queue):
    flags = ("--dp", 2, "--max-num-seqs", 2, "--served-model-name", "tiny")
    worker = start(launch_shared, tiny_model, queue, *flags, env={"FD_DP_API_KEY": KEY})
    worker.headers = {"Authorization": f"Bearer {KEY}"}
    return worker


@pytest.fixture
def worker(shared_worker, queue):
    yield shared_worker
    shared_worker.clear_fault("hold")
    queue.accepting.set()


def text_of(chunks):
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return "".join(
        c["text"] if "text" in c else c.get("delta", c.get("message")).get("content", "") for c in choices
    )


@pytest.mark.parametrize(("route", "body"), [("/v1/chat/completions", CHAT), ("/v1/completions", COMPLETION)])
def test_each_shape_gives_the_answer_of_a_direct_call_streamed_only_on_request(worker, queue, route, body):
    expected = text_of([worker.post(route, body).json()])
    assert expected

    named, wrapped = {"openai_route": route}, {"openai_input": body}
    for job in (body, named | wrapped, wrapped, named | body):
        (whole,) = queue.output(job)
        assert (text_of([whole]), whole["model"], whole["usage"]["completion_tokens"]) == (
            expected,
            "tiny",
            24,
        )

    job = queue.submit({**body, "stream": True})
    chunks = queue.result(job)["output"]
    assert chunks == queue.streamed[job]
    assert text_of(chunks) == expected and chunks[-1]["choices"][0]["finish_reason"] == "length"

    raw = queue.output({"openai_route": route, "openai_input": {**body, "stream": True}})
    assert all(piece.startswith("data: ") and piece.endswith("\n\n") for piece in raw)
    *events, done, rest = "".join(raw).split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert text_of(json.loads(event.removeprefix("data: ")) for event in events) == expected


def test_models_are_listed_with_get(worker, queue):
    (listing,) = queue.output({"openai_route": "/v1/models"})
    assert [card["id"] for card in listing["data"]] == ["tiny"]


@pytest.mark.parametrize(
    ("job", "status", "param"),
    [
        ("Hello", 400, "input"),
        ({"openai_route": "/status"}, 400, "openai_route"),
        ({**COMPLETION, "temperature": -1, "stream": True}, 400, "temperature"),
        ({**COMPLETION, "model": "other"}, 404, "model"),
    ],
)
def test_a_bad_job_fails_with_an_error_in_json(worker, queue, job, status, param):
    error = queue.error(queue.submit(job))
    assert (error["status"], error["param"]) == (status, param)
    assert param in error["message"]


def test_it_takes_as_many_jobs_as_the_ranks_run_and_reports_them(worker, queue):
    worker.set_fault("hold", 1)
    jobs = [queue.submit({**COMPLETION, "prompt": f"{n} times"}) for n in range(6)]
    wait_for(lambda: worker.metric("sequences_open") == 4)
    wait_for(lambda: queue.pings and set(queue.pings[-1].get("job_id", "").split(",")) == set(jobs[:4]))
    assert len(queue.waiting) == 2
    worker.clear_fault("hold")
    assert all(queue.result(job)["output"][0]["usage"]["completion_tokens"] == 24 for job in jobs)


@pytest.mark.parametrize("stream", [False, True])
def test_cancelling_a_job_aborts_its_request(worker, queue, stream):
    """A stream is cancelled while the SDK posts an output, which the handler does not get to see."""
    worker.set_fault("hold", 8)
    queue.accepting.clear()
    job = queue.submit({**CHAT, "stream": stream})
    wait_for(lambda: worker.total("running") == 1 and (queue.streamed[job] or not stream))
    queue.cancel(job)
    wait_for(lambda: worker.total("running") == 0)
    assert job not in queue.results


def test_a_job_past_its_time_fails_and_frees_the_rank(worker):
    async def run():
        async with ApiClient([worker.url], KEY) as client:
            handler = JobHandler(client, "tiny", streaming=True, timeout=0.3)
            return [output async for output in handler.outputs({"input": {**CHAT, "stream": True}})]

    worker.set_fault("hold", 8)
    assert json.loads(asyncio.run(run())[-1]["error"])["status"] == 504
    wait_for(lambda: worker.metric("sequences_open") == worker.total("running") == 0)


def test_tokens_that_pile_up_behind_a_slow_queue_go_out_together(worker, queue):
    body = {**COMPLETION, "max_tokens": 200, "return_token_ids": True}
    expected = worker.post("/v1/completions", body).json()["choices"][0]
    before = worker.metric("generation_tokens_total")
    queue.accepting.clear()
    job = queue.submit({**body, "stream": True})
    wait_for(lambda: worker.metric("generation_tokens_total") == before + 200)
    queue.accepting.set()
    chunks = queue.result(job)["output"]
    assert len(chunks) < 20
    assert text_of(chunks) == expected["text"]
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == expected["token_ids"]


def test_the_api_is_on_loopback_and_neither_key_nor_answers_are_logged(worker, queue):
    (answer,) = queue.output(COMPLETION)
    assert worker.url.startswith("http://127.0.0.1:")
    assert worker.get("/v1/models", headers={}).status_code == 401
    assert KEY not in worker.output and answer["id"] not in worker.output
    assert not any(KEY in " ".join(process.cmdline()) for process in worker.processes())


def test_a_job_outlives_its_rank(worker, queue):
    expected = text_of(queue.output(COMPLETION))
    worker.set_fault("hold", 8)
    job = queue.submit({**COMPLETION, "stream": True})
    (busy,) = wait_for(lambda: queue.streamed[job] and [r["rank"] for r in worker.ranks() if r["running"]])
    worker.kill_rank(busy)
    worker.clear_fault("hold")
    assert text_of(queue.result(job)["output"]) == expected


def test_sigterm_finishes_every_job_that_was_taken_and_takes_no_more(launch, tiny_model, own_queue):
    queue = own_queue
    worker = start(launch, tiny_model, queue, "--dp", 1)
    worker.set_fault("hold", 8)
    running, cancelled = queue.submit({**COMPLETION, "stream": True}), queue.submit(COMPLETION)
    wait_for(lambda: worker.total("running") == 2 and queue.open_polls)
    worker.process.terminate()
    wait_for(lambda: "taking no more jobs" in worker.output)
    last = queue.submit(COMPLETION)  # the poll that was open gets it
    wait_for(lambda: not queue.waiting)
    queue.submit(COMPLETION)
    queue.cancel(cancelled)
    wait_for(lambda: f"{cancelled} | Job stopped" in worker.output)
    worker.clear_fault("hold")
    assert worker.wait_exit() == 0
    assert queue.results.keys() == {running, last} and len(queue.waiting) == 1
    assert text_of(queue.results[running]["output"]) == text_of(queue.results[last]["output"])
    assert not worker.processes()


def test_a_worker_whose_launcher_dies_fails_its_jobs_and_exits(launch, tiny_model, own_queue):
    worker = start(launch, tiny_model, own_queue, "--dp", 1)
    worker.set_fault("hold", 8)
    job = own_queue.submit({**COMPLETION, "stream": True})
    wait_for(lambda: own_queue.streamed[job])
    (launcher,) = psutil.Process(worker.process.pid).children()
    launcher.send_signal(signal.SIGKILL)
    assert worker.wait_exit() == 1
    assert own_queue.error(job)["status"] == 502
    assert "error: the launcher was killed by signal 9" in worker.output
    wait_for(lambda: not worker.processes())


def test_a_missing_gpu_is_reported_before_any_model_is_looked_for(launch, own_queue):
    worker = start(launch, "/no/such/model", own_queue, env={"RUNPOD_GPU_COUNT": "1"}, wait=False)
    assert worker.wait_exit() == 1
    (ping,) = own_queue.pings
    assert ping["status"] == "unhealthy" and "no GPU is visible" in ping["reason"]
    assert not worker.log_dir.exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "RUNPOD_WEBHOOK_GET_JOB is not set"),
        (("--from-env",), "REQUEST_TIMEOUT_S: expected a number of seconds"),
        (("--test-input", '{"prompt": "Hi"}'), "--test-input: expected a job"),
    ],
)
def test_bad_settings_are_refused_at_once(launch, flags, words):
    worker = launch(
        "--model", "a/b", *flags, subcommand=["runpod"], env={"REQUEST_TIMEOUT_S": "soon"}, wait=False
    )
    assert worker.wait_exit() == 2
    assert words in worker.output
