"""An engine's standard output and error, on their way to its rank's log."""

import shlex
import signal
import sys

import pytest

from fastdeploy_dp.external.process import MAX_BACKLOG_LINES
from harness.deployment import wait_for

pytestmark = pytest.mark.slow

# The last line is on standard error, is not UTF-8, looks like a format string and has no newline.
FAILING_ENGINE = """
import os, sys
sys.stdout.write("".join("line %d\\n" % number for number in range(int(sys.argv[1]))))
sys.stdout.flush()
os.write(2, b"\\xff 100%s out of memory")
os._exit(3)
"""


def test_an_engine_that_logs_a_lot_keeps_serving_while_the_launcher_is_stopped(launch, vllm):
    deployment = launch(*vllm, "--dp", 1)
    log = deployment.log_dir / "rank-0.log"
    deployment.set_fault("verbose", 1000)  # about 100 KB per request; a pipe holds 64 KiB
    deployment.process.send_signal(signal.SIGSTOP)
    try:
        for _ in range(30):
            assert deployment.post("/v1/completions", {"prompt": "Once"}, timeout=30).ok
    finally:
        deployment.process.send_signal(signal.SIGCONT)

    deployment.set_fault("verbose", 1)
    # Lines are still dropped until the backlog has been written.
    wait_for(lambda: deployment.complete(prompt="After waking").ok and "After waking" in log.read_text())
    assert "dropped" in log.read_text()
    assert deployment.total("restarts") == 0


@pytest.mark.parametrize("lines", [MAX_BACKLOG_LINES // 4, MAX_BACKLOG_LINES * 3])
def test_a_failed_start_quotes_the_engines_last_lines(launch, tmp_path, lines):
    (script := tmp_path / "engine.py").write_text(FAILING_ENGINE)
    command = shlex.join([sys.executable, str(script), str(lines), "{port}"])
    flags = "--engine", "command", "--engine-command", command, "--crash-budget", 1
    deployment = launch(*flags, "--dp", 1, wait=False)
    assert deployment.wait_exit() == 1
    error = deployment.output.rpartition("error: ")[2]
    last_lines = [*(f"line {number}" for number in range(lines - 10, lines)), "\ufffd 100%s out of memory"]
    assert "exited with code 3" in error and "\n  ".join(last_lines) in error
    if lines < MAX_BACKLOG_LINES:
        assert "dropped" not in deployment.output
