"""The operator's commands against stand-in launchers. What a real one does with them is tested end to end."""

import io
import json
import os
import socket
import socketserver
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from fastdeploy_dp.client.drill import DrillReport, DrillRound
from fastdeploy_dp.client.drill_streams import ClientImpact
from fastdeploy_dp.ipc import control, run_folder
from fastdeploy_dp.ipc.messages import Load
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION


def description(port):
    member = control.Member(
        rank=0,
        role="mixed",
        state="ready",
        devices=("0",),
        group=0,
        pid=4242,
        restarts=1,
        crashes=1,
        last_error="was killed [SIGKILL]",
        announcement=None,
        node_id="host-8000",
        earlier_prefill_tokens=0,
    )
    membership = control.Membership(
        version=1,
        stage="serving",
        members=[member],
        api_servers=[control.ApiServerInfo(4343, port, 0)],
        served=[control.ServedModel(0, ["tiny"], "tiny", [])],
        models={},
    )
    return control.Description(
        protocol=PROTOCOL_VERSION,
        pid=os.getpid(),
        host="127.0.0.1",
        ports=[port],
        log_dir="/logs",
        stall_timeout=1,
        startup_timeout=1,
        membership=membership,
        loads={0: Load(running=3)},
    )


class StandIn(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path, port):
        super().__init__(str(path), Handler)
        self.description = description(port)
        self.replies = [control.Progress("draining"), control.Done("done")]
        self.commands = []
        self.suspended = self.suspend_on_command = False


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        server, line = self.server, self.rfile.readline()
        command = control.decode_command(line)
        replies = [server.description]
        if not isinstance(command, control.Describe):
            server.commands.append(command)
            server.suspended |= server.suspend_on_command
            replies = server.replies
        with suppress(ConnectionError):
            if server.suspended:
                self.rfile.read()
            else:
                self.wfile.write(b"".join(map(as_line, replies)))


def as_line(reply):
    """Bytes are sent as they are, to stand for the messages of another version."""
    return reply + b"\n" if isinstance(reply, bytes) else control.to_line(reply)


@pytest.fixture(autouse=True)
def deploy(monkeypatch):
    """Starts stand-ins under a root of their own, so that no command can find a real deployment."""
    with ExitStack() as resources:
        # Not tmp_path, which can be too long for a socket.
        root = Path(resources.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        monkeypatch.setattr(run_folder, "_root", lambda: root)

        def deploy(port=8000):
            (folder := run_folder.folder_path(port)).mkdir(mode=0o700)
            server = resources.enter_context(StandIn(folder / control.CONTROL_SOCKET, port))
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            resources.callback(server.shutdown)
            return server

        yield deploy


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("restart 0", control.Restart(0)),
        ("restart --force 1", control.Restart(1, force=True)),
        ("restart --rolling", control.RollingRestart()),
        (
            "restart --rolling --force --model acme/tiny --max_num_seqs 4 --kernels PLAIN",
            control.RollingRestart(
                {"model": "acme/tiny", "max_num_seqs": "4", "kernels": "plain"}, force=True
            ),
        ),
        ("restart --rolling --remove-engine-args a,b", control.RollingRestart(remove_engine_args=("a", "b"))),
        ("scale 3 --url localhost:8000/v1", control.Scale(3)),
    ],
)
def test_a_command_reaches_the_launcher(cli, deploy, line, command):
    launcher = deploy()
    outcome = cli(*line.split(), FD_DP_MODEL="not/asked-for")
    assert (outcome.code, outcome.out, outcome.err) == (0, "done\n", "draining\n")
    assert launcher.commands == [command]


def test_a_model_folder_is_sent_as_an_absolute_path(cli, deploy, tmp_path, monkeypatch):
    launcher = deploy()
    (tmp_path / "next").mkdir()
    monkeypatch.chdir(tmp_path)
    cli("restart", "--rolling", "--model", "next")
    assert launcher.commands[0].settings == {"model": str(tmp_path.resolve() / "next")}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("restart", "either a RANK or --rolling"),
        ("restart 0 --rolling", "either a RANK or --rolling"),
        ("restart first", "RANK: expected"),
        ("restart 0 --model acme/tiny", "needs --rolling"),
        ("restart --rolling --max-num-seqs 0", "--max-num-seqs: expected"),
        ("restart --rolling --model ./absent", "no such folder"),
        ("restart --rolling --port 1", "--port is a flag of `serve`"),
        ("restart 0 --url=", "--url is empty"),
        ("scale", "required"),
        ("scale 0", "N: expected"),
        ("drill --streams 0", "--streams: expected"),
        ("drill", "pass --yes"),
    ],
)
def test_bad_usage_sends_nothing(cli, deploy, monkeypatch, line, message):
    launcher = deploy()
    monkeypatch.setattr("sys.stdin", io.StringIO("yes\n"))
    outcome = cli(*line.split())
    assert (outcome.code, launcher.commands) == (2, [])
    assert message in outcome.err


@pytest.mark.parametrize(
    ("replies", "code", "message"),
    [
        ([control.Failed("pass --force")], 1, "error: pass --force"),
        ([control.Failed("too many ranks", 2)], 2, "error: too many ranks"),
        ([control.Progress("draining")], 1, "stopped before the command was done"),
        ([control.StartupPhase("of another version")], 1, "use the version that started it"),
    ],
)
def test_a_failed_command_is_one_message(cli, deploy, replies, code, message):
    deploy().replies = replies
    outcome = cli("restart", 0)
    assert (outcome.code, outcome.out) == (code, "") and message in outcome.err


NEXT_PROTOCOL = PROTOCOL_VERSION + 1
NEXT_DESCRIPTION = b'{"type":"Description","protocol":%d,"fleet":{}}' % NEXT_PROTOCOL


@pytest.mark.parametrize("reply", [NEXT_DESCRIPTION, replace(description(8000), protocol=NEXT_PROTOCOL)])
def test_a_launcher_of_another_protocol_gets_no_command(cli, deploy, reply):
    launcher = deploy()
    launcher.description = reply
    outcome = cli("restart", 0)
    assert (outcome.code, launcher.commands) == (1, [])
    assert f"the launcher speaks protocol {NEXT_PROTOCOL}, and this program {PROTOCOL_VERSION}" in outcome.err
    assert "versions of fastdeploy-dp differ" in outcome.err and "use the version that" in outcome.err


@pytest.mark.parametrize(
    "reply",
    [
        b'{"type":"Description"}',
        b'{"type":"Description","protocol":%d}' % PROTOCOL_VERSION,
        b'{"type":"Description","protocol":"next"}',
        b'{"type":"Done","text":"not a description"}',
        b'{"type":"Failed","message":"\xff"}',
        b"[]",
        b"not JSON",
        b"x" * 5000,
    ],
    ids=lambda reply: repr(reply[:45]),
)
def test_an_unreadable_reply_without_another_protocol_names_none(cli, deploy, monkeypatch, reply):
    monkeypatch.setattr(control, "MAX_LINE_BYTES", 4096)
    deploy().description = reply
    outcome = cli("status")
    assert outcome.code == 1 and "fastdeploy-dp differ; use the version that started it" in outcome.err


def test_a_launcher_of_another_version_does_not_hide_the_others(cli, deploy):
    deploy(8000).description = NEXT_DESCRIPTION
    other = deploy(8001)
    assert "1 that gave no readable answer; choose one with --url" in cli("restart", 0).err
    assert "fastdeploy-dp differ" in cli("restart", 0, "--url", "127.0.0.1:8000").err
    assert other.commands == []
    assert cli("restart", 0, "--url", "127.0.0.1:8001").code == 0


def test_status(cli, deploy, monkeypatch):
    monkeypatch.setattr("fastdeploy_dp.cli.observe.RATE_INTERVAL", 0)
    deploy()
    table = cli("status").out
    assert "tiny is serving at http://127.0.0.1:8000" in table
    assert " ".join(table.splitlines()[-1].split()) == "0 mixed 0 ready 3 - - 1 was killed [SIGKILL]"
    status = json.loads(cli("status", "--json").out)
    assert {"rank": 0, "state": "ready", "pid": 4242, "running": 3}.items() <= status["ranks"][0].items()
    assert status["api_servers"] == [{"pid": 4343, "port": 8000, "restarts": 0, "version": None}]


def test_what_a_killed_deployment_left_does_not_count(cli, deploy):
    (folder := run_folder.folder_path("dead")).mkdir()
    with socket.socket(socket.AF_UNIX) as left:
        left.bind(str(folder / control.CONTROL_SOCKET))
    run_folder.folder_path("empty").mkdir()
    outcome = cli("status")
    assert outcome.code == 1 and "no deployment is running" in outcome.err
    deploy()
    assert cli("status").code == 0


def test_among_several_deployments_the_url_chooses(cli, deploy):
    first, second = deploy(8000), deploy(8001)
    assert "choose one with --url" in cli("restart", 0).err
    assert "running: http://127.0.0.1:8000" in cli("restart", 0, "--url", "127.0.0.1:8002").err
    assert cli("restart", 0, FD_DP_URL="http://localhost:8001").code == 0
    assert (first.commands, second.commands) == ([], [control.Restart(0)])


@pytest.mark.slow
def test_a_suspended_launcher_is_reported_and_no_other_takes_its_command(cli, deploy, monkeypatch):
    monkeypatch.setattr("fastdeploy_dp.client.admin.ANSWER_TIMEOUT", 0.5)
    deploy(8000).suspend_on_command = True
    assert "gave no answer" in cli("restart", 0).err
    other = deploy(8001)
    assert "choose one with --url" in cli("restart", 0).err
    assert other.commands == []


class Terminal(io.StringIO):
    def isatty(self):
        return True


def report(problem=None, **losses):
    clean = {"failed": 0, "tokens_lost": 0, "tokens_repeated": 0, "changed_texts": 0}
    seen = ClientImpact(requests=9, longest_pause=0.25, failures=(), **clean | losses)
    return DrillReport([DrillRound("kill", seen, None if problem else 1.5, problem)], seen)


@pytest.fixture
def drills(deploy, monkeypatch):
    """The reports that drills are to give, each removed as its drill runs."""
    deploy()
    reports = []

    async def run_drill(*_, **__):
        return reports.pop()

    monkeypatch.setattr("fastdeploy_dp.cli.drill.run_drill", run_drill)
    return reports


@pytest.mark.parametrize(("typed", "runs"), [("y\n", True), ("\n", False), ("no\n", False), ("", False)])
def test_a_drill_asks_first(cli, drills, monkeypatch, typed, runs):
    drills.append(report())
    monkeypatch.setattr("sys.stdin", Terminal(typed))
    outcome = cli("drill")
    assert "rolling restart is forced" in outcome.err
    assert (not drills, outcome.code) == (runs, 0 if runs else 1)


@pytest.mark.parametrize(
    "losses",
    [{"failed": 1}, {"tokens_lost": 1}, {"tokens_repeated": 1}, {"changed_texts": 1}, {"problem": "dead"}],
)
def test_any_loss_fails_the_drill(cli, drills, losses):
    drills += [report(**losses)] * 2
    outcome = cli("drill", "--yes")
    assert outcome.code == 1 and "FAILED" in outcome.out
    lenient = cli("drill", "--yes", "--json", "--allow-changed-texts")
    assert json.loads(lenient.out)["passed"] == (lenient.code == 0) == ("changed_texts" in losses)


@pytest.mark.parametrize("line", ["bench", "drill --yes"])
def test_a_worker_node_without_an_api_gets_no_load_and_no_fault(cli, deploy, line):
    worker = deploy()
    worker.description = msgspec.structs.replace(worker.description, ports=[], is_worker=True)
    outcome = cli(*line.split())
    assert outcome.code == 1 and "serves no API" in outcome.err
    assert not worker.commands
