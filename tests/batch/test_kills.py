"""The command as a process, with real ranks, under real kills."""

import os
import re
import signal
import subprocess
import sys
import uuid

import psutil
import pytest
import requests

from harness.deployment import PATIENCE, ROOT, processes_with, wait_for
from tests.batch.jobs import lines_of, read_rows, text_of


class Run:
    """One run of the command, which starts a deployment of its own."""

    def __init__(self, folder, model, *flags):
        self._said = folder / f"said-{uuid.uuid4().hex}"
        env = {name: value for name, value in os.environ.items() if not name.startswith("FD_")}
        env |= {"PYTHONPATH": str(ROOT / "harness/faults"), "TEST_FAULTS": str(folder)}
        files = [folder / "in.jsonl", "-o", folder / "out.jsonl", "--log-dir", folder / "logs"]
        flags = [*files, "--model", model, "--device", "cpu", *flags]
        with self._said.open("w") as said:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "fastdeploy_dp.cli", "batch", *map(str, flags)],
                cwd=ROOT,
                env={**env, "TEST_RUN": str(self._said)},
                stdout=said,
                stderr=said,
            )

    @property
    def said(self):
        return self._said.read_text()

    def wait_for(self, condition):
        def while_it_runs():
            assert self.process.poll() is None, self.said
            return condition()

        return wait_for(while_it_runs)

    def ranks(self):
        url = re.search(r"Sending to \S+ at (\S+),", self.said)[1]
        with requests.Session() as session:
            session.trust_env = False
            return session.get(f"{url}/status", timeout=PATIENCE).json()["ranks"]

    def processes(self):
        return processes_with("TEST_RUN", str(self._said))


@pytest.fixture
def start(tmp_path, tiny_model, cache_dir):
    runs = []
    yield lambda *flags: runs.append(Run(tmp_path, tiny_model, "--cache-dir", cache_dir, *flags)) or runs[-1]
    for run in runs:
        run.process.kill()
        run.process.wait()
        assert "Traceback" not in run.said


@pytest.mark.slow
def test_a_job_survives_a_rank_kill_and_a_kill_of_the_command(start, tmp_path):
    # Each question is asked twice, half a job apart, and both must get the same answer.
    questions = [{"prompt": f"Question {number}", "seed": number} for number in range(500)]
    (tmp_path / "in.jsonl").write_text(lines_of(questions * 2))
    output = tmp_path / "out.jsonl"
    flags = ["--max-tokens", 6, "--extra-body", '{"ignore_eos": true}', "--concurrency", 16, "--retries", 0]

    def rows_written():
        return output.read_bytes().count(b"\n")

    (tmp_path / "slow").write_text("0.02")
    first = start("--dp", 2, *flags)
    first.wait_for(lambda: "Sending" in first.said and rows_written() >= 50)
    victim = first.wait_for(lambda: next((rank for rank in first.ranks() if rank["running"]), None))
    os.kill(victim["pid"], signal.SIGKILL)
    so_far = rows_written()
    first.wait_for(lambda: rows_written() >= so_far + 50)
    first.process.kill()
    wait_for(lambda: not first.processes())
    kept = output.read_bytes().rpartition(b"\n")[0] + b"\n"
    done = kept.count(b"\n")
    assert 100 <= done < 1000

    (tmp_path / "slow").unlink()
    second = start("--dp", 1, *flags)
    assert second.process.wait(PATIENCE) == 0, second.said
    assert not second.processes()
    assert f"Kept from earlier runs: {done}\nSent now: {1000 - done} in" in second.said
    assert "POST /v1" not in second.said
    assert output.read_bytes().startswith(kept)
    rows = read_rows(output)
    assert rows.keys() == {str(number) for number in range(1, 1001)}
    assert all(row["response"]["body"]["usage"]["completion_tokens"] == 6 for row in rows.values())
    texts = [text_of(rows[str(number)]) for number in range(1, 1001)]
    assert texts[:500] == texts[500:] and len(set(texts)) > 400

    finished = start()
    assert finished.process.wait(PATIENCE) == 0 and "[launcher]" not in finished.said


@pytest.mark.parametrize("ended", ["command", "launcher"])
@pytest.mark.slow
def test_a_job_that_cannot_go_on_says_where_it_stopped_and_leaves_nothing(start, tmp_path, ended):
    (tmp_path / "in.jsonl").write_text(lines_of([{"prompt": "a"}]))
    (tmp_path / "hold").write_text("0")
    run = start("--dp", 1)
    run.wait_for(lambda: "0 of 1 done" in run.said)
    if ended == "command":
        run.process.terminate()
        assert run.process.wait(PATIENCE) == 128 + signal.SIGTERM
    else:
        psutil.Process(run.process.pid).children()[0].kill()
        assert run.process.wait(PATIENCE) == 1 and "the launcher was killed by signal 9" in run.said
    assert "Stopped with 1 to do" in run.said and not read_rows(tmp_path / "out.jsonl")
    wait_for(lambda: not run.processes())
