"""The CPU time that a coding agent's request of 33,000 tokens costs in front of an external engine."""

import argparse
import sys

import psutil

from benchmarks.programs import Server
from benchmarks.rig import Verdicts, deployed
from harness.agent_requests import PATHS, agent_request

TARGET_MS = 10
SIZE = {"turns": 30, "prompt_words": 15_000, "result_words": 600}  # the paced server makes each word a token


def milliseconds_per_request(deployment, agent, count):
    """Of the API server and the rank together."""
    status = deployment.get("/status").json()
    processes = [psutil.Process(entry["pid"]) for entry in status["api_servers"] + status["ranks"]]
    body = agent_request(agent, **SIZE) | {"max_output_tokens" if agent == "codex" else "max_tokens": 4}

    def cpu_seconds_after(requests):
        for _ in range(requests):
            answer = deployment.post(PATHS[agent], body)
            assert answer.ok and answer.headers["x-dp-failover"] != "none", answer.text
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = cpu_seconds_after(5)
    return (cpu_seconds_after(count) - before) / count * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200, metavar="N", help="per agent; default: 200")
    count, verdicts = parser.parse_args().requests, Verdicts()
    with (
        Server([sys.executable, "-m", "benchmarks.paced.server", "--interval", 0.001]) as engine,
        deployed("--attach", engine.wait_ready().url) as deployment,
    ):
        for agent in PATHS:
            cost = milliseconds_per_request(deployment, agent, count)
            verdicts.check(cost <= TARGET_MS, f"{agent}: {cost:.1f} ms a request; target at most {TARGET_MS}")
    verdicts.exit()


if __name__ == "__main__":
    main()
