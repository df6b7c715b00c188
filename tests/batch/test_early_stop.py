"""A job that is bound to fail stops with the remedy, and any other job goes on."""

import asyncio

from fastdeploy_dp.client.batch.job import FIRST_REQUESTS
from tests.batch.scripted_server import refusal


def naming(*models):
    return [{"url": "/v1/chat/completions", "body": {"model": model, "prompt": "a"}} for model in models]


def test_a_file_for_hosted_models_stops_until_the_model_is_overridden(job, server):
    ran = job.write(*naming("gpt-4o-mini", "gpt-4o") * 500).run("--concurrency", 8)
    assert ran.code == 2 and "pass --override-model to send them to echo" in ran.err
    assert job.results == {} and len(server.bodies) <= 8

    assert job.run("--override-model", "--model", "adapter").code == 0
    assert [body["model"] for body in server.bodies] == ["adapter"] * 1000
    assert job.run().code == 0 and not server.bodies


def test_a_file_with_one_served_model_goes_on(job):
    assert job.write(*naming("gpt-4o", "gpt-4o", "adapter")).run("--concurrency", 1).code == 3
    assert job.results == {"1": "line 1: HTTP 404: not now", "2": "line 2: HTTP 404: not now", "3": "A"}


def test_a_server_that_takes_any_name_gets_the_name_in_the_file(job, server):
    server.checks_model = False
    assert job.write(*naming("gpt-4o")).run().code == 0
    assert server.bodies[0]["model"] == "gpt-4o"


def test_a_file_for_a_route_that_the_server_lacks_stops(job):
    embeddings = [{"url": "/v1/embeddings", "input": "a"}] * 3
    ran = job.write(*embeddings).run()
    assert ran.code == 2 and "every request is for /v1/embeddings" in ran.err and job.results == {}
    assert job.write(*embeddings, {"prompt": "a"}).run().code == 3 and job.results["4"] == "A"


def test_one_failure_of_all_the_first_requests_stops_the_job_once(job, server):
    server.script["bad"] = [refusal(400)] * 3 * FIRST_REQUESTS
    ran = job.write(*[{"prompt": "bad"}] * 3 * FIRST_REQUESTS, {"prompt": "good"}).run("--concurrency", 1)
    assert ran.code == 1 and "all failed with 'HTTP 400: not now'" in ran.err
    assert len(job.results) == FIRST_REQUESTS
    assert job.run("--concurrency", 1).code == 3 and "GOOD" in job.results.values()


def test_quick_failures_do_not_stop_a_job_whose_first_request_is_slow(job, server):
    async def after_the_others(request):
        while server.script["bad"]:
            await asyncio.sleep(0.01)

    server.script = {"bad": [refusal(400)] * 2 * FIRST_REQUESTS, "slow": [after_the_others]}
    ran = job.write({"prompt": "slow"}, *[{"prompt": "bad"}] * 2 * FIRST_REQUESTS).run("--concurrency", 2)
    assert ran.code == 3 and job.results["1"] == "SLOW"


def test_a_real_deployment_on_ipv6_stops_such_jobs_and_takes_azures_file(job, cli, launch):
    deployment = launch("--dp", 1, "--host", "::1")
    address = deployment.url.removeprefix("http://")
    assert address.startswith("[::1]:") and deployment.command("status").returncode == 0

    def run(url, body, *flags):
        job.write({"custom_id": "a", "method": "POST", "url": url, "body": body})
        return cli("batch", job.input, "-o", job.output, "--url", address, *flags)

    chat = {"model": "my-deployment", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    assert "pass --override-model" in run("/chat/completions", chat).err
    assert "does not offer" in run("/embeddings", {"input": "a"}).err
    assert "does not offer" in run("/v1/moderations", {"input": "a"}).err
    assert run("/chat/completions", chat, "--override-model").code == 0
