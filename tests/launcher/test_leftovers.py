import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from fastdeploy_dp.procs import keeper
from harness.deployment import is_running, wait_for

SETSID_CHILD = {"setsid_child": ""}
PROMISED_SECONDS = 5


def tree_of(deployment, rank):
    process = psutil.Process(deployment.ranks()[rank]["pid"])
    wait_for(lambda: len(process.children(recursive=True)) >= 3)
    return [process, *process.children(recursive=True)]


def assert_nothing_left(deployment, folder):
    wait_for(lambda: not deployment.processes() and not folder.exists(), PROMISED_SECONDS)


@pytest.mark.parametrize("phase", ["fetching", "importing the engine", "Serving"])
def test_sigkill_of_the_launcher_leaves_nothing_even_if_all_else_is_frozen(launch, phase):
    deployment = launch("--dp", 1, faults=SETSID_CHILD, wait=False)
    folder = deployment.run_folder()
    wait_for(lambda: phase in deployment.output)
    for process in deployment.processes() if phase != "fetching" else ():
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    deployment.process.kill()
    assert_nothing_left(deployment, folder)


def test_a_keeper_that_comes_up_after_the_clean_up_starts_nothing_and_says_nothing(tmp_path):
    parents, lifeline = socket.socketpair()
    parents.close()
    arguments = [str(lifeline.fileno()), tmp_path / "removed", "echo", "started"]
    with lifeline:
        ended = subprocess.run(
            [sys.executable, keeper.__file__, *arguments], pass_fds=[lifeline.fileno()], capture_output=True
        )
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"", b"")


@pytest.mark.slow
def test_a_killed_rank_or_keeper_loses_its_whole_tree_but_a_child_that_the_launcher_inherited_stays(launch):
    script = 'setsid sleep 601 & until [ "$(cat /proc/$!/comm)" = sleep ]; do :; done; exec "$@"'
    deployment = launch("--dp", 1, faults=SETSID_CHILD, prefix=["sh", "-c", script, "sh"])
    (foreign,) = (process for process in deployment.processes() if process.cmdline() == ["sleep", "601"])
    for restarts, victim in enumerate(["rank", "keeper"], 1):
        tree = tree_of(deployment, 0)
        tree[-1].suspend()
        (tree[0] if victim == "rank" else tree[0].parent()).kill()
        wait_for(lambda old=tree[0].pid: deployment.ranks()[0]["pid"] not in (None, old))
        assert not any(map(is_running, tree))  # before its replacement has started
        deployment.wait_healed(restarts)
        assert deployment.complete().ok
    deployment.process.terminate()
    assert deployment.wait_exit() == 0
    assert deployment.processes() == [foreign]


@pytest.mark.slow
def test_ten_crashes_in_a_row_leave_files_and_descriptors_flat(launch):
    deployment = launch("--dp", 1, faults=SETSID_CHILD)
    folder = deployment.run_folder()
    watched = [psutil.Process(deployment.process.pid)]
    watched.append(psutil.Process(deployment.get("/status").json()["controller_pid"]))
    watched.append(psutil.Process(deployment.get("/status").json()["api_servers"][0]["pid"]))

    def footprint():
        return [len(list(folder.iterdir())), len(deployment.processes()), *(p.num_fds() for p in watched)]

    assert deployment.complete().ok
    before = footprint()
    for crash in range(1, 11):
        deployment.kill_rank(0)
        deployment.wait_healed(restarts=crash)
    assert deployment.complete().ok
    wait_for(lambda: all(now <= then for now, then in zip(footprint(), before, strict=True)), 10)


@pytest.mark.alone  # any other start would sweep
def test_the_next_start_sweeps_up_after_all_were_killed_at_once_and_spares_the_living(launch):
    bystander = launch("--dp", 1, faults=SETSID_CHILD)
    killed = launch("--dp", 1, faults=SETSID_CHILD)
    folder, spared = killed.run_folder(), bystander.processes()
    survivors = [process for process in tree_of(killed, 0) if process.name() in ("sh", "sleep")]
    doomed = [process for process in killed.processes() if process not in survivors]
    # Youngest first, so that no keeper is there to be woken by the launcher's death.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in sorted(doomed, key=lambda process: process.pid == killed.process.pid):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    wait_for(lambda: not any(map(is_running, doomed)))
    assert folder.exists() and all(map(is_running, survivors))

    launch("--dp", 1, wait=False)
    wait_for(lambda: not killed.processes() and not folder.exists())
    assert all(map(is_running, spared))
    assert bystander.complete().ok
