import os
import signal
from contextlib import suppress

import requests

from harness.deployment import free_port, wait_for
from tests.gateway.clients import error_of


def test_health_waits_until_no_api_server_would_refuse_a_request_as_too_early(launch):
    def status(url):
        with suppress(requests.ConnectionError):
            return deployment.get("/status", url=url).json()

    ports = free_port(), free_port()
    first, second = (f"http://127.0.0.1:{port}" for port in ports)
    deployment = launch("--ports", f"{ports[0]},{ports[1]}", faults={"hang_loading": ""}, wait=False)
    wait_for(lambda: status(second))
    pid = wait_for(lambda: status(first)["api_servers"][1]["pid"])
    os.kill(pid, signal.SIGSTOP)
    try:
        deployment.clear_fault("hang_loading")
        wait_for(lambda: status(first)["stage"] == "serving")
        assert error_of(deployment.get("/health", url=first), 503)["code"] == "starting"
    finally:
        os.kill(pid, signal.SIGCONT)
    wait_for(lambda: deployment.get("/health", url=first).ok)
    assert deployment.complete(url=second, max_tokens=1).ok
