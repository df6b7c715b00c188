"""What happens when an engine finds its port taken, and what is said when it raises an exception."""

import shlex
import socket
import sys
from types import SimpleNamespace

import pytest

from fastdeploy_dp.external import process
from fastdeploy_dp.external.process import Diagnosis
from fastdeploy_dp.launcher.groups import PORT_TRIES
from harness.deployment import wait_for
from tests.external.doubles import HERE

pytestmark = pytest.mark.slow

# Notes each start's port. The first few starts then find that port taken.
UNLUCKY_ENGINE = """
import os, pathlib, runpy, socket, sys, time, toy
ports = pathlib.Path(os.environ["TEST_FAULTS"], "ports")
with ports.open("a") as file:
    print(sys.argv[-1], file=file)
if len(ports.read_text().split()) <= int(toy.fault("unlucky_starts")):
    if toy.fault("says_nothing"):
        while not toy.tell(sys.argv[-1]):
            time.sleep(0.01)
        sys.exit(1)
    holder = socket.create_server(("127.0.0.1", int(sys.argv[-1])))
runpy.run_module("vllm_server")
"""
# Its first request fails in the model. It then stops listening, and takes its time to shut down.
RAISING_ENGINE = """
import sys, time, traceback, socket
with socket.create_server(("127.0.0.1", int(sys.argv[-1]))) as server:
    while b"POST" not in (connection := server.accept()[0]).recv(9999):
        connection.sendall(b'HTTP/1.0 200 OK\\r\\ncontent-length: 11\\r\\n\\r\\n{"data":[]}')
try:
    raise MemoryError("the batch does not fit")
except MemoryError:
    traceback.print_exc()
print(*(f"shutting down, step {step}" for step in range(50)), sep="\\n", flush=True)
connection.close()
time.sleep(600)
"""


@pytest.fixture
def start(launch, tmp_path):
    def start(source, **faults):
        (script := tmp_path / "engine.py").write_text(source)
        command = shlex.join(
            ["env", f"PYTHONPATH={HERE}", sys.executable, str(script), "serve", "toy", "--port", "{port}"]
        )
        deployment = launch(
            "--engine", "command", "--engine-command", command, "--dp", 1, faults=faults, wait=False
        )
        deployment.expected_exceptions += ["OSError: [Errno 98]", "MemoryError: the batch does not fit"]
        return deployment

    return start


def ports_tried(deployment):
    file = deployment.folder / "faults/ports"
    return file.read_text().split() if file.exists() else []


def test_another_port_is_tried_if_the_engine_says_that_its_own_is_taken(start):
    deployment = start(UNLUCKY_ENGINE, unlucky_starts=1).wait_ready()
    assert deployment.complete().ok and len(ports_tried(deployment)) == 2


def test_another_port_is_tried_if_another_program_listens_on_it(start):
    deployment = start(UNLUCKY_ENGINE, unlucky_starts=1, says_nothing="")
    (port,) = wait_for(lambda: ports_tried(deployment))
    with socket.create_server(("127.0.0.1", int(port))):
        assert deployment.wait_ready().complete().ok


def test_ports_are_not_tried_for_ever(start):
    deployment = start(UNLUCKY_ENGINE, unlucky_starts=99)
    assert deployment.wait_exit() == 1 and len(ports_tried(deployment)) == PORT_TRIES
    assert "taken one of its ports" in deployment.output.rpartition("\nerror: ")[2]


def test_the_message_shows_an_exception_that_a_long_shutdown_follows(start):
    deployment = start(RAISING_ENGINE)
    assert deployment.wait_exit() == 1
    summary, _, tail = deployment.output.rpartition("\nerror: ")[2].partition("\n")
    assert "MemoryError: the batch does not fit" in summary and "MemoryError" not in tail


def test_the_first_recent_exceptions_and_the_last_are_picked_from_vllms_log(monkeypatch):
    def read(now, *lines):
        monkeypatch.setattr(process, "time", SimpleNamespace(monotonic=lambda: now))
        for line in lines:
            found.read(line.encode())

    found, core = Diagnosis(), "\x1b[0;36m(EngineCore pid=7)\x1b[0;0m ERROR 12-25 [core.py:9] "
    read(0, "(APIServer pid=6) ValueError: a bad request, long ago")
    read(
        600,
        "WARNING 12-25 [importing.py:1] ImportError: harmless",
        core + '    raise RuntimeError("a line of source")',
        *[core + "torch.OutOfMemoryError: CUDA out of memory"] * 2,
        *(f"{core}RuntimeError: worker {number} failed" for number in range(3)),
        "(APIServer pid=6) vllm.v1.engine.exceptions.EngineDeadError",
    )
    assert found.exceptions() == [
        "torch.OutOfMemoryError: CUDA out of memory",
        "RuntimeError: worker 0 failed",
        "vllm.v1.engine.exceptions.EngineDeadError",
    ]
    assert not found.saw_taken_port
