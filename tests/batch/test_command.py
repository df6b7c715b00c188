"""How the command finds its server, and what it says."""

import threading
from unittest.mock import Mock

from fastdeploy_dp.cli import batch
from fastdeploy_dp.cli.batch import progress_line
from fastdeploy_dp.client.batch import sender
from fastdeploy_dp.client.batch.job import BatchCounts
from tests.batch.scripted_server import never_answer, refusal


def test_the_plain_variables_name_a_server_only_with_from_env(job, cli, server):
    job.write({"prompt": "a"})
    command = ["batch", job.input, "-o", job.output]
    variables = {"SKIP_SERVER_LAUNCH": "True", "BASE_URL": server.url + "/v1", "SERVED_MODEL_NAME": "adapter"}
    unstartable = ["--model", job.input.parent / "gone"]
    assert "gone" in cli(*command, *unstartable, **variables).err
    assert "gone" in cli(*command, *unstartable, "--from-env", **{**variables, "SKIP_SERVER_LAUNCH": "0"}).err
    assert "set BASE_URL" in cli(*command, "--from-env", **{**variables, "BASE_URL": ""}).err
    assert not server.bodies
    assert cli(*command, "--from-env", **variables).code == 0
    assert server.bodies[0]["model"] == "adapter"


def test_a_mistake_about_the_server_costs_no_rows(job, cli, server, shut_url, monkeypatch):
    monkeypatch.setattr(sender, "UNREACHABLE_TIMEOUT", 0)
    job.write({"prompt": "a"})
    assert "pass --model with one of: echo, adapter" in job.run("--model", "other").err
    assert "--dp is for starting a deployment" in job.run("--dp", 2).err
    assert "--extra-body: expected a JSON object" in job.run("--extra-body", "{top_p: 1}").err
    ran = cli("batch", job.input, "-o", job.output, "--url", shut_url)
    assert ran.code == 1 and "Connection refused; check the URL" in ran.err
    server.key = "k"
    assert "set FD_DP_API_KEY" in job.run().err
    assert job.results == {}
    assert job.run(FD_DP_API_KEY="k").code == 0


def test_it_waits_for_a_server_that_is_loading(job, server):
    server.script["/health"] = [refusal(503)] * 2
    assert "raise --startup-timeout" in job.write({"prompt": "a"}).run("--startup-timeout", 1e-9).err
    ran = job.run()
    assert ran.code == 0 and "Waiting for the server: HTTP 503" in ran.err


def test_several_urls_share_a_job(job, server, other_server):
    ran = job.write(*({"prompt": str(number)} for number in range(10))).run("--url", other_server.url)
    assert ran.code == 0 and "up to 256 at a time" in ran.err
    assert (len(server.bodies), len(other_server.bodies)) == (5, 5)


def test_a_server_that_is_gone_stops_the_job_instead_of_failing_the_rest(job, server):
    closing = threading.Thread(target=server.close)

    async def shut_down(request):
        closing.start()
        await never_answer(request)

    server.script["b"] = [shut_down]
    ran = job.write(*({"prompt": letter} for letter in "abcd")).run("--concurrency", 1, "--retries", 1)
    closing.join()
    assert ran.code == 1 and "once the server is back" in ran.err and "Stopped with 3 to do" in ran.out
    assert job.results == {"1": "A"}


def test_text_from_the_input_cannot_steer_the_terminal(job):
    job.write({"custom_id": "\x1b[2J[bold]", "prompt": "long"}).run("--max-tokens", 1)
    ran = job.run("--fail-cut-off")
    assert "id \\x1b[2J[bold]: the answer was cut off" in ran.out


def test_rate_and_time_left_come_from_this_run_alone():
    counts = BatchCounts(10_000, succeeded=2_990, failed=10, new_output_tokens=5_000)
    assert progress_line(counts, 100, 100) == (
        "3,000 of 10,000 done, 10 failed; 1.0 requests/s, 50 output tokens/s; 1:56:40 left"
    )
    assert "3.0 requests/min" in progress_line(counts, 5, 100)
    assert progress_line(counts, 0, 0) == "3,000 of 10,000 done, 10 failed"


def test_a_worker_node_is_refused_and_stopped(job, cli, monkeypatch):
    joined = Mock(urls=[], exit_code=None)
    monkeypatch.setattr(batch, "LauncherProcess", lambda *_: Mock(start=lambda: joined))
    ran = cli("batch", job.write({"prompt": "a"}).input, "-o", job.output)
    assert ran.code == 2
    assert "give --url" in ran.err
    joined.stop.assert_called_once()
