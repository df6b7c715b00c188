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


@pytest.mark.parametrize(("field", "theirs"), [({}, 1), ({"protocol": 99}, 99)])
def test_the_head_refuses_a_worker_of_another_version_in_words_that_it_can_read(head, field, theirs):
    with zmq.Context() as context, context.socket(zmq.DEALER) as worker:
        worker.linger, worker.rcvtimeo = 0, 60_000
        worker.connect(f"tcp://{head[1]}")
        worker.send_json({"name": "other/1", "layout": {}, "membership": {}, **field})
        answer = worker.recv_json()
    assert (answer["type"], answer["exit_code"]) == ("Failed", 2)
    assert f"protocol {PROTOCOL_VERSION}, but this launcher speaks protocol {theirs}" in answer["message"]


def test_the_first_releases_commands_are_understood_and_unknown_ones_explained(head):
    assert send_command(head[0], {"type": "Describe"})["protocol"] == PROTOCOL_VERSION
    assert send_command(head[0], {"type": "SetRole", "rank": 0, "role": "mixed"})["type"] == "Done"
    refusal = send_command(head[0], {"type": "Teleport"})
    assert refusal["exit_code"] == 2 and "the version of fastdeploy-dp that started it" in refusal["message"]


@pytest.mark.parametrize("module", ["service", "gateway"])
def test_a_child_of_an_older_launcher_says_that_the_package_has_changed(module):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = [sys.executable, "-m", f"fastdeploy_dp.{module}", str(theirs.fileno())]
        child = subprocess.run(command, input=b'{"epoch": 1}', cwd=ROOT, pass_fds=[theirs.fileno()])
        message = json.loads(ours.recv(4096))
    assert child.returncode == 1 and message["type"] == "Failed"
    assert "the running launcher speaks protocol 1; restart the launcher" in message["message"]
