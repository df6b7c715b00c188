"""Processes of different versions either understand each other, or say why they do not."""

import json
import socket
import subprocess
import sys

import pytest
import zmq

from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from harness.deployment import ROOT, free_port


@pytest.fixture(scope="module")
def head(launch_shared):
    address = f"127.0.0.1:{free_port()}"
    return launch_shared("--dp", 1, "--head", address), address


def send_command(deployment, command):
    with socket.socket(socket.AF_UNIX) as control:
        control.settimeout(60)
        control.connect(str(deployment.run_folder() / "control.sock"))
        control.sendall(json.dumps(command).encode() + b"\n")
        return json.loads(control.makefile().readlines()[-1])


def test_the_head_refuses_a_worker_of_another_version_in_words_that_it_can_read(head):
    with zmq.Context() as context, context.socket(zmq.DEALER) as worker:
        worker.linger, worker.rcvtimeo = 0, 60_000
        worker.connect(f"tcp://{head[1]}")
        worker.send_json({"name": "other/1", "layout": {}, "membership": {}, "protocol": 2})
        answer = worker.recv_json()
    assert (answer["type"], answer["exit_code"]) == ("Failed", 2)
    assert f"protocol {PROTOCOL_VERSION}, but this launcher speaks protocol 2" in answer["message"]


def test_a_command_of_another_version_learns_the_protocol_or_gets_a_remedy(head):
    assert send_command(head[0], {"type": "Describe"})["protocol"] == PROTOCOL_VERSION
    refusal = send_command(head[0], {"type": "Teleport"})
    assert refusal["exit_code"] == 2 and "the version of fastdeploy-dp that started it" in refusal["message"]


@pytest.mark.parametrize("module", ["service", "gateway"])
def test_a_child_of_an_older_launcher_says_that_the_package_has_changed(module):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = [sys.executable, "-m", f"fastdeploy_dp.{module}", str(theirs.fileno())]
        child = subprocess.run(command, input=b'{"protocol": 2}', cwd=ROOT, pass_fds=[theirs.fileno()])
        message = json.loads(ours.recv(4096))
    assert child.returncode == 1 and message["type"] == "Failed"
    assert "the running launcher speaks protocol 2; restart the launcher" in message["message"]
