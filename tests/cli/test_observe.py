"""`status` and `logs` against a real head and a worker node."""

import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from msgspec.structs import replace
from rich.console import Console

from fastdeploy_dp.cli.observe import HEADINGS, StatusSnapshot, as_text
from harness.deployment import ROOT, free_port, wait_for
from tests.cli.test_operate import description


@pytest.fixture(scope="module")
def head(launch_shared):
    """Rank 0 is its own, and rank 1 is `head.worker`'s."""
    flags = ["--dp", 1, "--head", f"127.0.0.1:{free_port()}", "--routing", "round-robin"]
    head = launch_shared(*flags, "--api-key", "sesame", wait=False)
    wait_for(lambda: "is the head" in head.output)
    head.worker = launch_shared(*flags)
    head.wait_ready().headers = {"authorization": "Bearer sesame"}
    wait_for(lambda: len(head.wait_healed()) == 2)
    return head


@contextmanager
def running(output, head, *arguments):
    with output.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "fastdeploy_dp.cli", *arguments, "--url", head.url],
            cwd=ROOT,
            env=head.env,
            stdout=file,
            stderr=file,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def test_the_table_shows_the_work_of_own_and_joined_ranks(cli, head):
    for _ in range(4):
        head.complete(prompt="m" * 40, max_tokens=1)
    for launcher in (head, head.worker):
        launcher.set_fault("slow", 0.05)
    streams = [head.stream(prompt="m" * 40, max_tokens=8000).read_tokens(1) for _ in range(4)]

    def busy_rows():
        lines = cli("status", "--url", head.url).out.splitlines()
        assert lines[-4].split() == " ".join(HEADINGS).split()
        rows = [line.split() for line in lines[-2:]]
        return all(row[4] == "2" and int(row[5]) > 0 for row in rows) and rows

    own, joined = wait_for(busy_rows)
    assert own[:2] == ["0", "mixed"] and own[3] == "ready"
    assert joined[2].startswith(head.ranks()[1]["node_id"] + ":")
    assert own[6:] == joined[6:] == ["60%", "0", "-"]  # 32 of 40 tokens, in 3 of 4 prompts
    for stream in streams:
        stream.response.close()
    for launcher in (head, head.worker):
        launcher.clear_fault("slow")
    wait_for(lambda: [rank["load"] for rank in cli("status", "--json", "--url", head.url).ranks] == [0, 0])


def test_watching_and_following_go_on_through_a_restart_and_a_rotation(head, tmp_path):
    table, log, file = tmp_path / "table", tmp_path / "log", head.log_dir / "rank-0.log"
    with running(table, head, "status", "--watch", "--json") as watch, running(log, head, "logs", "0", "-f"):
        first_incarnation = wait_for(log.read_text)
        wait_for(table.read_text)
        file.replace(f"{file}.1")
        head.kill_rank(0)
        head.wait_healed(restarts=1)
        whole = file.with_name("rank-0.log.1").read_text() + file.read_text()
        wait_for(lambda: log.read_text().startswith(whole))
        assert len(whole) > len(first_incarnation)

        def shows_the_restart():
            rank = json.loads(table.read_text().split("\n")[-2])["ranks"][0]
            return (rank["state"], rank["restarts"]) == ("ready", 1) and "SIGKILL" in rank["last_error"]

        wait_for(shows_the_restart)
        watch.send_signal(signal.SIGINT)
        assert watch.wait(30) == 130 and "Traceback" not in table.read_text()


def test_a_log_cannot_steer_the_terminal(cli, head):
    with (head.log_dir / "api-0.log").open("ab") as file:
        file.write(b"\x1b[31mred\x1b[0m \x1b]0;title\x07\x1b[2J\r\xc2\x9b\xff\n")
    assert (
        cli("logs", "api-0", "-n", 1, "--url", head.url).out
        == "red \\x1b]0;title\\x07\\x1b[2J\\r\\x9b\ufffd\n"
    )


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["7"], 1, "there is no rank 7; this launcher has 0, 1"),
        (["../rank-0"], 2, "expected a rank's number"),
        (["0", "-n", "some"], 2, "--lines"),
    ],
)
def test_a_log_that_is_not_there_is_refused(cli, head, words, code, message):
    outcome = cli("logs", *words, "--url", head.url)
    assert outcome.code == code and message in outcome.err


def test_the_log_of_a_joined_rank_is_followed_until_its_launcher_stops(head, tmp_path):
    with running(log := tmp_path / "log", head, "logs", "1", "--follow") as follow:
        wait_for(log.read_text)
        head.worker.process.terminate()
        assert follow.wait(60) == 0
    assert log.read_text() == (head.worker.log_dir / "rank-1.log").read_text() + "the launcher has stopped\n"


def test_a_small_screen_keeps_the_ranks_in_trouble_and_their_errors_as_text():
    base = description(8000)
    [member] = base.membership.members
    members = [replace(member, rank=rank, last_error=None) for rank in range(64)]
    members[50] = replace(member, rank=50, state="failed", last_error="[red]\x1b[2J" + "long " * 10)
    crowd = replace(base, membership=replace(base.membership, members=members))
    console, snapshot = Console(width=100, height=24, color_system=None), StatusSnapshot(crowd, None, 0)
    with console.capture() as screen:
        console.print(as_text(snapshot, snapshot, console, one_screen=True))
    assert re.search(r"─\n +50 .* failed ", screen.get()) and "63 of 64 ranks ready" in screen.get()
    assert "rank 50 [red]\\x1b[2Jlong" in screen.get()
